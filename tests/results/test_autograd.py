"""The functions as ordinary torch ops."""

import dataclasses
import gc
import itertools
import math

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    ALL_OUTPUTS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    assert_fields,
    assert_gradients,
    compare,
    expect,
    gradients,
    head,
    logits,
    pair,
    randn,
    same_bits,
    tensor,
    token_ids,
)

LOGPROBS, CE = "linear_logprobs", "linear_cross_entropy"
INPUTS = ("hidden", "weight", "bias")
SUBSETS = [subset for size in range(4) for subset in itertools.combinations(INPUTS, size)]


@pytest.mark.parametrize("train", SUBSETS, ids="+".join)
@pytest.mark.parametrize(("name", "size"), [(LOGPROBS, TWO_BLOCKS), (CE, ONE_CHUNK)])
def test_any_subset_frozen(backend, name, size, train):
    result, grads = compare(name, head(bias=True, train=train), backend=backend, memory_budget=size)
    assert set(grads) == set(train)
    assert (result.loss if name == CE else result.logprobs).requires_grad == bool(train)


def test_a_frozen_head_allocates_nothing_of_its_size(backend):
    inputs = head(tokens=4, width=512, vocab=8192, train=("hidden",))
    with torch.profiler.profile(profile_memory=True) as profile:
        loss_head.linear_cross_entropy(**inputs, backend=backend).loss.backward()
    sizes = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert 0 < max(size for size, event in zip(sizes, profile.events()) if event.name.startswith("aten::empty")) < 2**22


@pytest.mark.parametrize("compiles", [False, True])
def test_no_reference_cycle_holds_a_finished_call_s_tensors(compiles):
    """Such a cycle would keep the scratch until Python collects it, and the compiler's CUDA graphs would raise."""

    def loss(hidden, weight, labels):
        return loss_head.linear_cross_entropy(hidden * 2, weight, labels).loss

    function = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiles else loss
    function(**head()).backward()
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        function(**head()).backward()
        gc.collect()
        assert [value.shape for value in gc.garbage if type(value) is torch.Tensor] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_per_token_upstream(backend):
    _, grads = compare(LOGPROBS, head(tokens=4, bias=True), {"logprobs": tensor([0, 1, -2, 0.5])}, backend=backend)
    assert not grads["hidden"][0].any()


@pytest.mark.parametrize("size", [None, ONE_CHUNK])
@pytest.mark.parametrize("factor", [2.0, 0.0, -0.25])
def test_scalar_upstream(backend, size, factor):
    compare(CE, head(bias=True), {"loss": tensor(factor)}, backend=backend, memory_budget=size)


@pytest.mark.parametrize("strides", [(0, 0), (1, 3), (0, 2)], ids=str)
def test_expanded_and_strided_upstream(backend, strides):
    values = torch.arange(1.0, 16, device=DEVICE).as_strided((3, 5), strides)
    compare(CE, head(tokens=(3, 5)), {"loss": values}, backend=backend, reduction="none")
    compare("token_logprobs", logits((3, 5)), {"logprobs": values, "entropy": values}, backend=backend)


@pytest.mark.parametrize("name", ["entropy", "logsumexp"])
def test_without_the_logprobs(backend, name):
    compare(LOGPROBS, head(tokens=9), (name,), backend=backend, outputs=(name,))
    compare("token_logprobs", logits(), (name,), backend=backend, outputs=(name,))


@pytest.mark.parametrize(
    ("dtype", "train", "size", "first", "second"),
    [
        (BF16, None, None, "logprobs", "logprobs"),
        (BF16, None, None, "logprobs", "entropy"),
        (BF16, None, None, "entropy", "logprobs"),
        (BF16, None, None, "entropy", "entropy"),
        (FP16, None, None, "logprobs", "logprobs"),
        (BF16, None, ONE_TILE, "logprobs", "logprobs"),
        (BF16, ("hidden",), ONE_TILE, "entropy", "logprobs"),
        (BF16, None, ONE_CHUNK, "loss", "loss"),
        (FP32, None, 2 * ONE_CHUNK, "loss", "loss"),
    ],
)
def test_second_backward(backend, dtype, train, size, first, second):
    name, inputs = CE if first == "loss" else LOGPROBS, head(dtype=dtype, bias=True, train=train)
    result = getattr(loss_head, name)(**inputs, backend=backend, memory_budget=size)
    for output in (first, second):
        upstream = {output: randn(*getattr(result, output).shape)}
        actual = gradients(result, upstream, inputs, retain_graph=True)
        assert_gradients(actual, expect(name, inputs, upstream)[1], inputs)
        for grad in actual.values():
            grad.fill_(math.nan)


@pytest.mark.parametrize("name", [LOGPROBS, CE, "token_logprobs"])
def test_outputs_edited_in_place(backend, name):
    inputs = logits((2, 3)) if name == "token_logprobs" else head(tokens=(2, 3))
    options = {"reduction": "none", "z_loss": 0.1}
    if name != CE:
        options = {"outputs": ALL_OUTPUTS, "ids": token_ids((2, 3), 4, 300), "top_k": 2}
    result = getattr(loss_head, name)(**inputs, backend=backend, **options)
    upstream = {key: randn(2, 3) for key in (("loss",) if name == CE else ("logprobs", "entropy", "logsumexp"))}
    upstream |= {} if name == CE else {"id_logprobs": randn(2, 3, 4), "top_logprobs": randn(2, 3, 2)}
    fields = {key: value for key, value in vars(result).items() if key not in ("tail_logprob", "mask")}
    if name == CE:
        fields |= {f"token {key}": value for key, value in vars(fields.pop("per_token")).items() if value is not None}
        assert {"token logprobs", "token entropy", "token is_top1"} < set(fields)
    for key, value in fields.items():
        assert value.requires_grad == (key in upstream)
        value.mul_(2) if value.requires_grad else value.zero_()
    doubled = {key: 2 * value for key, value in upstream.items()}
    assert_gradients(gradients(result, upstream, inputs), expect(name, inputs, doubled, **options)[1], inputs)


def test_a_means_metrics_are_separate_tensors(backend):
    result, factor = loss_head.linear_cross_entropy(**head(tokens=5), backend=backend), tensor(1.0).requires_grad_()
    product = factor * result.entropy
    result.nll.detach_().div_(2)
    result.accuracy.detach_().zero_()
    assert torch.autograd.grad(product, factor)[0] == result.entropy


def test_second_backward_under_hooks_that_copy_small_tensors(backend):
    inputs, upstream = head(), {"entropy": randn(150)}
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: t.clone() if t.numel() < 10_000 else t):
        scores = loss_head.linear_logprobs(**inputs, backend=backend)
    for _ in range(2):
        actual = gradients(scores, upstream, inputs, retain_graph=True)
        assert_gradients(actual, expect(LOGPROBS, inputs, upstream)[1], inputs)


def test_a_batch_of_upstream_gradients_raises():
    inputs = head(4)
    logprobs = loss_head.linear_logprobs(**inputs).logprobs
    with pytest.raises(NotImplementedError, match="one upstream gradient at a time"):
        torch.autograd.grad(logprobs, inputs["hidden"], randn(3, 4), is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_gradient_that_vmap_hides_raises():
    hidden, weight, labels = head(tokens=(2, 4)).values()
    logprobs = torch.vmap(lambda x, y: loss_head.linear_logprobs(x, weight, y).logprobs)(hidden, labels)
    with pytest.raises(RuntimeError, match="hidden needs a gradient"):
        logprobs.sum().backward()


def test_inputs_edited_before_backward_raise(backend):
    inputs = head(tokens=4)
    loss = loss_head.linear_cross_entropy(**inputs, backend=backend).loss
    inputs["weight"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("how", ["checkpoint", "reentrant checkpoint", "offload", "copying hooks"])
@pytest.mark.parametrize("size", [None, ONE_TILE])
def test_checkpointing_and_offloading(backend, how, size):
    inputs = head(ignored=0.1)

    def total(hidden, weight):
        scores = loss_head.linear_logprobs(hidden, weight, inputs["labels"], backend=backend, memory_budget=size)
        return (scores.logprobs + scores.entropy).sum()

    operands = inputs["hidden"], inputs["weight"]
    expected = torch.autograd.grad(total(*operands), operands)
    if how == "offload":
        with torch.autograd.graph.save_on_cpu(pin_memory=DEVICE.type == "cuda"):
            loss = total(*operands)
    elif how == "copying hooks":
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            loss = total(*operands)
    else:
        loss = checkpoint(total, *operands, use_reentrant=how != "checkpoint")
    loss.backward()
    assert all(same_bits(operand.grad, grad) for operand, grad in zip(operands, expected))


@pytest.mark.parametrize("name", [LOGPROBS, CE])
@pytest.mark.parametrize("layout", ["transposed", "unaligned"])
def test_offloading_may_return_the_head_in_another_layout(backend, name, layout):
    # At this size, the widest block of columns leaves processors idle and a narrower one does not.
    tokens, vocab, size = (2048, 5000, 12_000_000) if DEVICE.type == "cuda" else (128, 1500, 300_000)
    inputs, upstream = head(tokens, vocab=vocab), {"logprobs" if name == LOGPROBS else "loss": randn(tokens)}
    weight, options = inputs["weight"].detach(), {} if name == LOGPROBS else {"reduction": "none"}
    moved = weight.T.contiguous().T if layout == "transposed" else weight.new_empty(weight.numel() + 1)[1:]
    inputs["weight"] = moved.view_as(weight).copy_(weight).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.new_empty(t.shape).copy_(t), lambda t: t):
        result = getattr(loss_head, name)(**inputs, backend=backend, memory_budget=size, **options)
    assert_gradients(gradients(result, upstream, inputs), expect(name, inputs, upstream, **options)[1], inputs)


@pytest.mark.parametrize("autocast", [BF16, FP16], ids=str)
@pytest.mark.parametrize("hidden_dtype", [FP32, BF16], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_autocast(backend, autocast, hidden_dtype, bias):
    inputs = head(dtype=FP32, bias=bias)
    inputs["hidden"] = inputs["hidden"].detach().to(hidden_dtype).requires_grad_()
    upstream = {"loss": tensor(256.0)}
    with torch.autocast(DEVICE.type, autocast):
        result = loss_head.linear_cross_entropy(**inputs, backend=backend)
        actual = gradients(result, upstream, inputs)
    rounded = {name: inputs[name].detach().to(autocast).requires_grad_() for name in ("hidden", "weight")}
    expected, expected_gradients = expect(CE, inputs | rounded, upstream)
    assert_fields(result, expected, atol=1e-5)
    assert_gradients(actual, expected_gradients, inputs, error=6e-3)


@pytest.mark.parametrize(("hidden_dtype", "weight_dtype"), [(FP32, BF16), (BF16, FP32), (FP16, BF16)], ids=str)
def test_mixed_dtypes_promote(backend, hidden_dtype, weight_dtype):
    inputs = head(tokens=20, dtype=FP32)
    for name, dtype in (("hidden", hidden_dtype), ("weight", weight_dtype)):
        inputs[name] = inputs[name].detach().to(dtype).requires_grad_()
    compare(LOGPROBS, inputs, backend=backend, atol=1e-5)


@pytest.mark.parametrize("tokens", [0, (2, 0), 5])
@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.parametrize("train", [None, ("hidden",)])
def test_nothing_to_score(backend, tokens, skip_ignored, train):
    inputs = head(tokens=tokens, bias=True, ignored=1.0, train=train)
    for name, options in ((CE, {}), (CE, {"num_items_in_batch": tensor(0)}), (LOGPROBS, {})):
        result = getattr(loss_head, name)(**inputs, backend=backend, skip_ignored=skip_ignored, **options)
        assert_fields(result, expect(name, inputs, {})[0], atol=0)
        output = "loss" if name == CE else "logprobs"
        grads = gradients(result, {output: torch.ones_like(getattr(result, output))}, inputs)
        assert all(grad.shape == inputs[key].shape and not grad.any() for key, grad in grads.items())
    compare("token_logprobs", logits(tokens) | {"labels": inputs["labels"]}, backend=backend)


def test_token_weights_can_learn(backend):
    inputs = head(ignored=0.2) | {"token_weights": torch.rand(150, device=DEVICE).requires_grad_()}
    for reduction in ("mean", "none"):
        compare(CE, inputs, backend=backend, reduction=reduction, memory_budget=ONE_CHUNK)


SMALL_CALLS = {CE: lambda: head(tokens=5), "linear_jsd": lambda: pair(tokens=5), "token_logprobs": logits}


@pytest.mark.parametrize("name", SMALL_CALLS)
@pytest.mark.parametrize("grad", [False, True])
def test_inference_mode(backend, name, grad):
    inputs = SMALL_CALLS[name]()
    with torch.inference_mode(), torch.set_grad_enabled(grad):
        result = getattr(loss_head, name)(**inputs, backend=backend)
    assert_fields(result, expect(name, inputs, {})[0])


@pytest.mark.parametrize("name", SMALL_CALLS)
@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_derivatives_raise(backend, name, grad):
    inputs = SMALL_CALLS[name]()
    key, value = next(iter(inputs.items()))

    def entropy(value):
        return getattr(loss_head, name)(**inputs | {key: value}, backend=backend).entropy

    with torch.set_grad_enabled(grad):
        with pytest.raises(NotImplementedError, match="no forward-mode"):
            torch.func.jvp(entropy, (value,), (torch.ones_like(value),))
        with forward_ad.dual_level():
            assert entropy(value).isfinite().all()
            with pytest.raises(NotImplementedError, match="no forward-mode"):
                entropy(forward_ad.make_dual(value, torch.ones_like(value)))


def test_meta_tensors_give_shapes():
    inputs = {name: value.to("meta") for name, value in head(tokens=(2, 3)).items()}
    scores = loss_head.linear_logprobs(**inputs)
    assert torch.autograd.grad(scores.logprobs.sum(), inputs["weight"])[0].shape == (400, 32)


def test_results_are_frozen_and_hold_only_what_was_asked(backend):
    scores = loss_head.token_logprobs(**logits(), outputs=["is_top1"], backend=backend)
    assert [name for name, value in vars(scores).items() if value is not None] == ["logprobs", "is_top1"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        scores.entropy = scores.logprobs


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("_loss_head"):
            self.calls.append((op, [arg.detach().clone() if torch.is_tensor(arg) else arg for arg in args]))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "train", "options"),
    [
        (LOGPROBS, None, {"outputs": ALL_OUTPUTS}),
        (LOGPROBS, ("hidden",), {}),
        (CE, None, {"memory_budget": ONE_CHUNK, "softcap": 20.0}),
        (CE, ("bias",), {"reduction": "none"}),
        (CE, ("hidden",), {"grad_samples": 9}),
        (LOGPROBS, ("hidden",), {"ids": token_ids((150,), 3, 400), "support": token_ids((150,), 5, 400)}),
        (LOGPROBS, None, {"top_k": 2, "temperature": tensor([0.5]), "low_rank": (randn(150, 3), randn(400, 3))}),
        ("linear_jsd", None, {}),
        ("linear_jsd", ("weight",), {"memory_budget": ONE_TILE, "reduction": "none"}),
    ],
)
def test_opcheck_linear(backend, name, train, options):
    torch.use_deterministic_algorithms(True, warn_only=True)  # Fills the unused ends of saved buffers.
    inputs = (pair if name == "linear_jsd" else head)(bias=True, ignored=0.1, train=train)
    with OpRecorder() as recorder:
        result = getattr(loss_head, name)(**inputs, backend=backend, **options)
        (result.logprobs if name == LOGPROBS else result.loss).sum().backward()
    (forward, forward_args), (backward, backward_args) = recorder.calls
    for arg, key in zip(forward_args, INPUTS):
        arg.requires_grad_(inputs[key].requires_grad)
    assert set(torch.library.opcheck(forward, forward_args).values()) == {"SUCCESS"}
    # The schema check would object to the target's entries, which backward writes into its own saved scratch.
    checks = ("test_faketensor", "test_autograd_registration")
    assert set(torch.library.opcheck(backward, backward_args, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("inplace", [False, True])
def test_opcheck_logits(backend, inplace):
    with OpRecorder() as recorder:
        ids = token_ids((2, 2), 3, 300) if inplace else None
        scores = loss_head.token_logprobs(**logits((2, 2)), ids=ids, backend=backend, inplace_backward=inplace)
        scores.logprobs.sum().backward()
    (forward, forward_args), (backward, backward_args) = recorder.calls
    forward_args[0].requires_grad_(not inplace)
    for op, args in ((forward, forward_args), (backward, backward_args)):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
