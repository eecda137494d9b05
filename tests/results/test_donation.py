"""An FP32 head's dW takes the memory of what forward saved, and nobody can tell but by the peak."""

import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    GRADIENT_ERROR,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    assert_gradients,
    budget,
    expect,
    gradients,
    head,
    pair,
    randn,
    same_bits,
    token_ids,
)
from loss_head._engine.gradients import GradientSums

LOGPROBS, CE, JSD = "linear_logprobs", "linear_cross_entropy", "linear_jsd"


def fp32_head(name, dtype, **shape):
    """The weight's values fit `dtype`, so the oracle sees what the GEMMs do."""
    inputs = (pair if name == JSD else head)(dtype=dtype, ignored=0.1, **shape)
    return inputs | {"weight": inputs["weight"].detach().float().requires_grad_()}


def call(name, inputs, dtype, **options):
    with torch.autocast(DEVICE.type, BF16 if dtype == FP32 else dtype, enabled=dtype != FP32):
        return getattr(loss_head, name)(**inputs, **options)


def upstream_of(result, fields):
    return {field: randn(*getattr(result, field).shape) for field in fields}


@pytest.mark.parametrize(
    ("name", "dtype", "size", "fields", "options"),
    [
        (LOGPROBS, BF16, None, ["logprobs"], {}),
        (LOGPROBS, BF16, TWO_BLOCKS, ["logprobs", "entropy"], {"softcap": 9.0}),
        (LOGPROBS, FP16, ONE_TILE, ["logprobs"], {"vocab_size": 390}),
        (LOGPROBS, BF16, ONE_TILE, ["logprobs"], {"support": 9}),
        (CE, BF16, ONE_CHUNK, ["loss"], {"vocab_size": 390}),
        (CE, FP32, ONE_CHUNK, ["loss"], {"label_smoothing": 0.1}),
        (CE, FP32, ONE_CHUNK, ["loss"], {"vocab_size": 390}),
        (JSD, BF16, None, ["loss"], {}),
        (JSD, BF16, ONE_CHUNK, ["loss"], {"reduction": "none"}),
        (JSD, FP32, ONE_CHUNK, ["loss"], {}),
    ],
    ids=str,
)
def test_a_second_backward_whatever_became_of_the_first_gradients(backend, name, dtype, size, fields, options):
    inputs, options = fp32_head(name, dtype, bias=True), dict(options)
    if name != JSD:
        inputs["labels"].clamp_(max=389)
    if "support" in options:
        inputs["support"] = token_ids((150,), options.pop("support"), 400, including=inputs["labels"])
    weight = inputs["weight"].detach().clone()
    result = call(name, inputs, dtype, backend=backend, memory_budget=budget(size, dtype), **options)
    upstream = upstream_of(result, fields)
    expected = expect(name, inputs, upstream, **options)[1]
    for retain_graph in (True, False):
        actual = gradients(result, upstream, inputs, retain_graph)
        assert_gradients(actual, expected, inputs, GRADIENT_ERROR[dtype])
        for gradient in actual.values():
            gradient.fill_(torch.nan)
    assert same_bits(inputs["weight"], weight)
    with pytest.raises(RuntimeError, match="a second time"):
        gradients(result, upstream, inputs)


@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("name", [CE, JSD])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_only_the_last_backward_takes_saved_memory(name, dtype, retain_graph):
    inputs, returned = fp32_head(name, dtype), []
    loss = call(name, inputs, dtype, backend="torch", memory_budget=budget(ONE_CHUNK, dtype)).loss
    saved = [value for value in loss.grad_fn.saved_tensors if value is not None]
    loss.grad_fn.register_hook(lambda grads, _: returned.append(grads[1]))
    loss.backward(retain_graph=retain_graph)
    assert (returned[0].data_ptr() in {value.data_ptr() for value in saved}) is not retain_graph
    assert returned[0].data_ptr() != inputs["weight"].data_ptr()


def test_a_backward_that_failed_on_its_way_cannot_be_tried_again(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    loss = call(CE, fp32_head(CE, BF16), BF16, backend="torch").loss
    with monkeypatch.context() as failing:
        failing.setattr(GradientSums, "results", fail)
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        loss.backward()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_accumulate_under_checkpointing(dtype, reentrant):
    inputs, options = fp32_head(CE, dtype), {"backend": "torch", "memory_budget": budget(ONE_CHUNK, dtype)}

    def loss(hidden):
        return call(CE, inputs | {"hidden": hidden}, dtype, **options).loss

    for _ in range(3):
        checkpoint(loss, inputs["hidden"], use_reentrant=reentrant).backward()
    expected = expect(CE, inputs, {"loss": torch.tensor(3.0, device=DEVICE)})[1]
    assert_gradients({name: inputs[name].grad for name in expected}, expected, inputs, GRADIENT_ERROR[dtype])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_gradients_accumulate_under_an_offloader_that_reuses_its_buffers(dtype):
    inputs, buffers = fp32_head(CE, dtype), {}

    def unpack(packed):
        place, value = packed
        return buffers.setdefault(place, torch.empty_like(value)).copy_(value)

    for _ in range(3):
        places = itertools.count()
        with torch.autograd.graph.saved_tensors_hooks(lambda value, p=places: (next(p), value.clone()), unpack):
            call(CE, inputs, dtype, backend="torch", memory_budget=budget(ONE_CHUNK, dtype)).loss.backward()
    expected = expect(CE, inputs, {"loss": torch.tensor(3.0, device=DEVICE)})[1]
    assert_gradients({name: inputs[name].grad for name in expected}, expected, inputs, GRADIENT_ERROR[dtype])


def test_two_calls_on_one_transposed_head_under_one_autocast():
    inputs = fp32_head(LOGPROBS, BF16)
    inputs["weight"] = inputs["weight"].detach().T.contiguous().T.requires_grad_()
    with torch.autocast(DEVICE.type, BF16):
        first, second = (loss_head.linear_logprobs(**inputs, backend="torch") for _ in range(2))
    upstream = upstream_of(first, ["logprobs"])
    for result in (first, second):
        assert_gradients(gradients(result, upstream, inputs), expect(LOGPROBS, inputs, upstream)[1], inputs)
