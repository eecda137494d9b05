"""A low-rank term on the head, such as LoRA's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    compare,
    gradients,
    head,
    keywords,
    low_rank,
    pair,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)

LOGPROBS, CE, JSD = NAMES = "linear_logprobs", "linear_cross_entropy", "linear_jsd"


def adapted(name=CE, tokens=150, rank=4, low_dtype=None, **shape):
    inputs = (pair if name == JSD else head)(tokens, **{"train": ("hidden",)} | shape)
    return inputs | low_rank(inputs, rank, low_dtype)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [None, ONE_TILE, TWO_BLOCKS, ONE_CHUNK])
def test_every_plan_with_garbage_in_ignored_rows(backend, name, size):
    inputs = adapted(name, 260, ignored=0.2)
    inputs["low_hidden"].data[~inputs["mask"] if name == JSD else inputs["labels"] == -100] = torch.nan
    compare(name, inputs, backend=backend, memory_budget=size, skip_ignored=size != TWO_BLOCKS)


@pytest.mark.parametrize("size", [None, ONE_CHUNK])
def test_a_frozen_head_takes_two_large_gemms(backend, gemms, size):
    inputs = adapted(width=256)
    compare(CE, inputs, backend=backend, memory_budget=size)
    assert gemms(inputs) == pytest.approx(2 + 2 * 16 / 256)


@pytest.mark.parametrize("shift", [-200.0, 200.0])
def test_a_term_that_shifts_every_logit_leaves_the_gradient_in_range(backend, shift):
    inputs = adapted(train=None, dtype=FP32)
    inputs["low_hidden"].data[:, 0], inputs["low_weight"].data[:, 0] = shift, 1
    compare(LOGPROBS, inputs, backend=backend, atol=3e-4, error=3e-4)


@pytest.mark.parametrize(("dtype", "low_dtype"), [(BF16, FP32), (FP16, FP32), (BF16, FP16), (FP32, BF16)], ids=str)
def test_factors_of_another_dtype_are_not_rounded(backend, dtype, low_dtype):
    compare(LOGPROBS, adapted(dtype=dtype, low_dtype=low_dtype), backend=backend)


@pytest.mark.parametrize("size", [None, ONE_TILE, ONE_CHUNK])
@pytest.mark.parametrize("upstream", [1e-4, 1e8])
def test_fp32_factors_get_gradients_beyond_the_range_of_an_fp16_head(backend, size, upstream):
    inputs = adapted(tokens=260, dtype=FP16, low_dtype=FP32, train=())
    inputs["low_weight"].data *= 1e-3
    compare(CE, inputs, {"loss": tensor(upstream)}, backend=backend, memory_budget=size, error=2e-3)


def out_of_range(name, sizes, **shape):
    """Each column of `low_weight` has one of `sizes`, and that of `low_hidden` its inverse."""
    inputs = adapted(name, dtype=FP16, low_dtype=FP32, **shape)
    inputs["low_weight"].data *= tensor(sizes)
    inputs["low_hidden"].data /= tensor(sizes)
    return inputs


@pytest.mark.parametrize(
    ("name", "size", "sizes"),
    [
        (LOGPROBS, None, 1e-7),
        (LOGPROBS, ONE_TILE, 1e6),
        (CE, ONE_CHUNK, [1e-7, 1e6, 1, 1e-12]),
        (JSD, None, 1e-7),
        (JSD, ONE_TILE, 1e6),
    ],
)
def test_fp32_factors_may_lie_outside_the_range_of_an_fp16_head(backend, name, size, sizes):
    inputs = out_of_range(name, sizes, tokens=260, ignored=0.2)
    inputs["low_hidden"].data[~inputs["mask"] if name == JSD else inputs["labels"] == -100] = 1e38
    upstream = None if name == LOGPROBS else {"loss": tensor(1024.0)}
    compare(name, inputs, upstream, backend=backend, memory_budget=size, atol=3e-5)


@pytest.mark.parametrize("factor", ["low_hidden", "low_weight"])
@pytest.mark.parametrize("size", [1e-7, 0.0])
def test_a_factor_too_small_for_fp16_still_gives_the_other_its_gradient(backend, factor, size):
    inputs = adapted(LOGPROBS, tokens=20, dtype=FP16, low_dtype=FP32)
    inputs[factor].data *= size
    compare(LOGPROBS, inputs, backend=backend)


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.made += [value.numel() for value in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(value)]
        return result


def test_fp32_factors_do_not_widen_the_head():
    inputs = adapted(tokens=4, width=256, low_dtype=FP32)
    with Sizes() as sizes:
        loss_head.linear_cross_entropy(**keywords(inputs), backend="torch").loss.backward()
    assert 0 < max(sizes.made) < inputs["weight"].numel()


def test_under_autocast_the_factors_are_cast_as_the_head_is(backend):
    inputs, upstream = adapted(low_dtype=FP32), {"loss": randn()}
    cast = inputs | {name: inputs[name].detach().bfloat16().requires_grad_() for name in ("low_hidden", "low_weight")}
    with torch.autocast(DEVICE.type, BF16):
        result = loss_head.linear_cross_entropy(**keywords(inputs), backend=backend)
    expected, expected_gradients = compare(CE, cast, upstream, backend=backend)
    assert same_bits(result.loss, expected.loss)
    assert same_bits(gradients(result, upstream, inputs)["low_weight"], expected_gradients["low_weight"].float())


def test_under_a_support_and_in_a_second_backward(backend):
    inputs, upstream = adapted(LOGPROBS), {"logprobs": randn(150)}
    inputs["support"] = token_ids((150,), 5, 400, including=inputs["labels"])
    _, expected = compare(LOGPROBS, inputs, upstream, backend=backend)
    result = loss_head.linear_logprobs(**keywords(inputs), backend=backend)
    for retain_graph in (True, False):
        actual = gradients(result, upstream, inputs, retain_graph)
        assert all(same_bits(actual[name], expected[name]) for name in expected)


def test_it_is_the_lora_of_peft():
    peft = pytest.importorskip("peft")
    inputs, model = head(dtype=FP32), torch.nn.Sequential(torch.nn.Linear(32, 400, bias=False)).to(DEVICE)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0"], init_lora_weights=False)
    layer = peft.inject_adapter_in_model(config, model)[0]
    hidden, labels, factors = inputs["hidden"], inputs["labels"], [layer.lora_A.default, layer.lora_B.default]
    pair_of_factors = factors[0](hidden) * layer.scaling["default"], factors[1].weight
    ours = loss_head.linear_cross_entropy(hidden, layer.base_layer.weight, labels, low_rank=pair_of_factors).loss
    theirs, wanted = torch.nn.functional.cross_entropy(layer(hidden), labels), [hidden, *(f.weight for f in factors)]
    torch.testing.assert_close(ours, theirs)
    for actual, expected in zip(torch.autograd.grad(ours, wanted), torch.autograd.grad(theirs, wanted)):
        assert relative_error(actual, expected.double()) < 3e-5
