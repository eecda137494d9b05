"""A temperature for each token."""

import math

import pytest
import torch

import loss_head
from harness import (
    ALL_OUTPUTS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    assert_gradients,
    compare,
    expect,
    gradients,
    head,
    head_for,
    operands_of,
    pair,
    randn,
    same_bits,
    tensor,
)

LOGITS, LOGPROBS, CE, JSD = NAMES = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"


def inputs_for(name):
    return operands_of(name, 5, 40)


def per_token(name, inputs, **options):
    """Returns each token's main score, and the result's name for it."""
    field = "loss" if name in (CE, JSD) else "logprobs"
    return getattr(loss_head, name)(**inputs, **options, **({"reduction": "none"} if field == "loss" else {})), field


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("name", "train", "size"),
    [(LOGPROBS, None, ONE_TILE), (LOGPROBS, ("hidden",), ONE_TILE), (CE, None, ONE_CHUNK), (JSD, None, ONE_TILE)],
)
def test_each_row_keeps_its_own_through_blocks_and_the_guard(backend, dtype, name, train, size):
    inputs = (pair if name == JSD else head)(300, dtype=dtype, ignored=0.2, train=train)
    temperature = tensor([0.1, 1.0, 5.0]).repeat(100)
    scaled = None if name == LOGPROBS else {"loss": tensor(1024.0)}  # A mean's gradient would be subnormal in fp16.
    compare(name, inputs, scaled, backend=backend, temperature=temperature, memory_budget=size, atol=5e-4)


def test_rows_that_move_for_backward_take_theirs_along(backend):
    upstream = {"logprobs": randn(300) * (torch.arange(300, device=DEVICE) > 200)}
    temperature = 0.3 + 2 * torch.rand(300).to(DEVICE)
    compare(LOGPROBS, head(300, ignored=0.1), upstream, backend=backend, temperature=temperature, memory_budget=180_000)


@pytest.mark.parametrize("name", NAMES)
def test_a_power_of_two_gives_the_bits_of_the_number(backend, name):
    inputs = inputs_for(name)
    mixed, field = per_token(name, inputs, backend=backend, temperature=tensor([0.5, 2, 0.5, 2, 2]))
    for value, rows in ((0.5, [0, 2]), (2.0, [1, 3, 4])):
        alone = per_token(name, inputs, backend=backend, temperature=value)[0]
        assert same_bits(getattr(mixed, field)[rows], getattr(alone, field)[rows])


def test_an_offset_costs_no_digits_and_a_greedy_row_stays_finite(backend):
    inputs = head_for([[1e6, 1e6 + 1, 1e6 - 2], [3.0, 1, 2], [3.0, 1, 2]], [0, 0, 2], FP32)
    result, _ = compare(LOGPROBS, inputs, backend=backend, temperature=tensor([0.7, 1e-8, 1e-8]), atol=1e-6)
    assert result.logprobs[1:].tolist() == [0, pytest.approx(-1e8)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [torch.tensor(2.0), tensor([2]), tensor([2.0] * 5, torch.float64)], ids=str)
def test_other_shapes_and_dtypes(name, value):
    inputs = inputs_for(name)
    (expected, field), (actual, _) = (per_token(name, inputs, backend="torch", temperature=t) for t in (2.0, value))
    assert same_bits(getattr(actual, field), getattr(expected, field))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("skip_ignored", [True, False])
def test_an_ignored_row_may_hold_anything(backend, name, skip_ignored):
    inputs = inputs_for(name) | ({} if name == LOGITS else {"skip_ignored": skip_ignored})
    inputs |= {"mask": tensor([1, 0, 0, 1, 1])} if name == JSD else {"labels": tensor([1, -100, -100, 2, 3])}
    compare(name, inputs, backend=backend, temperature=tensor([0.5, 0, math.nan, 1, 2]))


@pytest.mark.parametrize("name", NAMES if DEVICE.type == "cpu" else (LOGPROBS, CE))
@pytest.mark.parametrize("value", [0, -1, math.inf, math.nan, 1e-13])
def test_a_value_outside_the_range_raises(backend, name, value):
    with pytest.raises(ValueError, match=r"temperature must be positive and finite.*1 of 5"):
        per_token(name, inputs_for(name), backend=backend, temperature=tensor([1, 1, value, 1, 1.0]))


@pytest.mark.parametrize("name", NAMES)
def test_without_a_sync_it_makes_its_row_nan(backend, monkeypatch, name):
    if DEVICE.type == "cpu":  # Reading is free there, so the check has to be taken out.
        monkeypatch.setattr("loss_head._engine.tokens.reject_invalid", lambda *_: None)
    inputs, options = inputs_for(name), {"outputs": ALL_OUTPUTS} if name == LOGITS else {"skip_ignored": False}
    result, field = per_token(name, inputs, backend=backend, temperature=tensor([1, 0, -1, math.inf, 2]), **options)
    rows = gradients(result, {field: randn(5)}, inputs)["logits" if name == LOGITS else "hidden"]
    for values in (getattr(result, field), result.entropy, rows.sum(1)):
        assert values.isnan().tolist() == [False, True, True, True, False]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("compiles", [False, True])
def test_one_that_requires_grad_is_refused(name, compiles):
    torch.compiler.reset()
    inputs, function = inputs_for(name) | {"backend": "torch"}, getattr(loss_head, name)
    learned = tensor(0.5).requires_grad_()
    with pytest.raises(ValueError, match="temperature must not require grad"):
        (torch.compile(function, backend="eager") if compiles else function)(**inputs, temperature=learned)
    with torch.no_grad():
        assert same_bits(function(**inputs, temperature=learned).entropy, function(**inputs, temperature=0.5).entropy)


def test_dividing_hidden_and_the_bias_learns_one():
    inputs, upstream = head(5, dtype=FP32, bias=True, train=()), {"loss": tensor(1.0)}
    learned = {"temperature": tensor(0.7).requires_grad_()}
    divided = {name: inputs[name] / learned["temperature"] for name in ("hidden", "bias")}
    actual = gradients(loss_head.linear_cross_entropy(**inputs | divided, backend="torch"), upstream, learned)
    assert_gradients(actual, expect(CE, inputs | learned, upstream)[1], learned)


def test_it_may_be_edited_before_backward(backend):
    inputs, temperature, upstream = head(5), tensor([0.5] * 5), {"logprobs": randn(5)}
    result = loss_head.linear_logprobs(**inputs, temperature=temperature, backend=backend)
    temperature.fill_(3)
    expected = gradients(loss_head.linear_logprobs(**inputs, temperature=0.5, backend=backend), upstream, inputs)
    assert same_bits(gradients(result, upstream, inputs)["hidden"], expected["hidden"])
