"""Inputs that were made under `torch.inference_mode()`, as a teacher's or a frozen model's often are."""

import pytest
import torch

import loss_head
from harness import (
    DEVICE,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    assert_fields,
    assert_gradients,
    expect,
    gradients,
    head,
    keywords,
    low_rank,
    pair,
    randn,
)

LOGPROBS, CE, JSD = "linear_logprobs", "linear_cross_entropy", "linear_jsd"


def constants_from_inference_mode(inputs):
    with torch.inference_mode():
        return {
            name: value.clone() if torch.is_tensor(value) and not value.requires_grad else value
            for name, value in inputs.items()
        }


def check(name, inputs, **options):
    given = constants_from_inference_mode(inputs)
    result, field = getattr(loss_head, name)(**given, **options), "logprobs" if name == LOGPROBS else "loss"
    upstream = {field: randn(*getattr(result, field).shape)}
    expected, exact = expect(name, inputs, upstream, **options)
    assert_fields(result, expected)
    with torch.inference_mode():  # A model that runs in a CUDA graph writes its next output into the same tensor.
        for key in given.keys() & {"hidden", "teacher_hidden"}:
            if given[key].is_inference():
                given[key].zero_()
    assert_gradients(gradients(result, upstream, given), exact, inputs)


@pytest.mark.parametrize("train", [None, ("hidden",), ("weight",)], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        (JSD, {"reduction": "none"}),
        (JSD, {"reduction": "none", "memory_budget": ONE_TILE}),
        (JSD, {"memory_budget": ONE_TILE}),
        (CE, {"memory_budget": ONE_CHUNK}),
        (CE, {"reduction": "none", "memory_budget": ONE_TILE}),
        (LOGPROBS, {}),
    ],
)
def test_every_input_without_a_gradient(backend, name, options, train):
    inputs = (pair if name == JSD else head)(bias=True, ignored=0.1, train=train)
    inputs |= {"token_weights": randn(150)} if name == CE else {}
    check(name, inputs, backend=backend, **options)


@pytest.mark.parametrize(
    "change",
    [lambda head: head.mul_(0.5), lambda head: head[7, 3].add_(1), lambda head: head.copy_(head.flip(1))],
    ids=["halved", "one entry", "columns"],
)
@pytest.mark.parametrize(
    ("name", "key", "options"),
    [
        (LOGPROBS, "weight", {}),
        (CE, "weight", {}),
        (CE, "weight", {"label_smoothing": 0.1}),
        (JSD, "weight", {}),
        (JSD, "teacher_weight", {"reduction": "none", "memory_budget": ONE_TILE}),
    ],
)
def test_a_head_that_changes_before_backward_gives_no_gradient(backend, monkeypatch, name, key, options, change):
    inputs = (pair if name == JSD else head)(20, train=None if key == "teacher_weight" else ("hidden",))
    inputs, field = constants_from_inference_mode(inputs), "logprobs" if name == LOGPROBS else "loss"
    loss = getattr(getattr(loss_head, name)(**inputs, **options, backend=backend), field).sum()
    with torch.inference_mode():
        change(inputs[key])
    if DEVICE.type == "cpu":
        with pytest.raises(RuntimeError, match=f"{key} has been modified"):
            loss.backward(retain_graph=True)
        monkeypatch.setattr("loss_head._autograd.context.is_plain", lambda _: False)  # The CPU now acts as a GPU does.
    assert torch.autograd.grad(loss, inputs["hidden"])[0].isnan().all()


def test_a_low_rank_factor_is_copied(backend):
    inputs = head(20, train=("hidden",))
    inputs |= low_rank(inputs, rank=16, train=("low_hidden",))
    given, upstream = constants_from_inference_mode(inputs), {"logprobs": randn(20)}
    result = loss_head.linear_logprobs(**keywords(given), backend=backend)
    with torch.inference_mode():
        given["low_weight"].mul_(0.5)
    assert_gradients(gradients(result, upstream, given), expect(LOGPROBS, inputs, upstream)[1], inputs)


def test_a_buffer_that_backward_could_not_write_is_refused():
    inputs = head()
    with torch.inference_mode():
        buffer = torch.zeros_like(inputs["weight"], dtype=FP32)
    with pytest.raises(ValueError, match=r"weight_grad .* inference mode"):
        loss_head.linear_cross_entropy(**inputs, weight_grad=buffer)
    frozen = inputs | {"weight": inputs["weight"].detach()}
    loss_head.linear_cross_entropy(**frozen, weight_grad=buffer).loss.backward()
    assert not buffer.any()


def test_backward_may_run_under_an_autocast_of_another_dtype():
    inputs = head(dtype=torch.float16, train=("hidden",))
    loss = loss_head.linear_cross_entropy(**constants_from_inference_mode(inputs), backend="torch").loss
    (expected,) = torch.autograd.grad(loss, inputs["hidden"], retain_graph=True)
    with torch.autocast(loss.device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(loss, inputs["hidden"])[0], expected)
