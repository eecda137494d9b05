"""`tail_logprob`: the mass outside a row's ids."""

import math

import pytest
import torch

import loss_head
from harness import (
    BF16,
    FP16,
    FP32,
    TWO_BLOCKS,
    compare,
    head,
    head_for,
    logits,
    randn,
    relative_error,
    tensor,
    token_ids,
)

LOGPROBS, TAIL = "linear_logprobs", {"outputs": ("entropy", "tail_logprob")}


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("lead", [0, 25, 200])
@pytest.mark.parametrize("label", [0, 3])
@pytest.mark.parametrize("train", [("weight",), ("hidden",)])
def test_ids_that_lead_by_far_keep_the_tails_digits(backend, dtype, lead, label, train):
    inputs = head_for([[lead, lead - 1, 0, 1, -2, 0.5]], [label], dtype, train) | {"ids": tensor([[1, 0, -1, 0]])}
    result, _ = compare(LOGPROBS, inputs, {"tail_logprob": tensor([1.0])}, backend=backend, error=2e-2, **TAIL)
    assert result.tail_logprob.item() < 2 - lead


@pytest.mark.parametrize("name", [LOGPROBS, "token_logprobs"])
def test_ids_that_cover_the_vocabulary_leave_no_tail(backend, name):
    inputs = (head if name == LOGPROBS else logits)(3, vocab=4, dtype=FP32)
    inputs["ids"] = tensor([[3, 1, 0, 2], [0, 0, -1, -1], [-1, -1, -1, -1]])
    result, _ = compare(name, inputs, ["logprobs", "id_logprobs", "entropy"], backend=backend, **TAIL)
    assert result.tail_logprob[0] == -math.inf
    assert abs(result.tail_logprob[2]) < 1e-6


def test_ignored_rows_and_masked_columns(backend):
    inputs = head(20, bias=True, ignored=0.3, train=("hidden", "weight"))
    inputs["bias"][100:] = -math.inf
    inputs["labels"] = torch.where(inputs["labels"] < 0, -100, inputs["labels"] % 100)
    inputs["hidden"].data[inputs["labels"] < 0] = math.nan
    compare(LOGPROBS, inputs | {"ids": token_ids((20,), 8, 400)}, ["tail_logprob"], backend=backend, **TAIL)


@pytest.mark.parametrize(("size", "expected"), [(None, 3), (TWO_BLOCKS, 4)])
def test_it_takes_no_gemm_of_its_own(backend, gemms, size, expected):
    inputs = head() | {"labels": None, "ids": token_ids((150,), 8, 400)}
    compare(LOGPROBS, inputs, ["id_logprobs", "tail_logprob"], backend=backend, memory_budget=size, **TAIL)
    assert gemms(inputs) <= expected


@pytest.mark.parametrize("tolerance", [None, 0.003])
@pytest.mark.parametrize("source", ["ids beside a metric", "top_k"])
def test_near_a_teacher_a_second_pass_costs_no_digits(backend, gemms, source, tolerance):
    """The gradients of the ids and of the tail nearly cancel there."""
    inputs = head() | {"labels": None}
    logprobs = (inputs["hidden"].double() @ inputs["weight"].double().T).log_softmax(1)
    top = logprobs.topk(4)
    exact = torch.cat((top.values, logprobs.scatter(1, top.indices, -math.inf).logsumexp(1, True)), 1)
    teacher = (exact.detach() + 0.01 * randn(150, 5)).softmax(1)
    asked = {"top_k": 4} if source == "top_k" else {"ids": top.indices}
    outputs = ["tail_logprob", *([] if source == "top_k" else ["mean_logits"])]
    scores = loss_head.linear_logprobs(**inputs, **asked, outputs=outputs, grad_tolerance=tolerance, backend=backend)
    ours = torch.cat(
        (scores.top_logprobs if source == "top_k" else scores.id_logprobs, scores.tail_logprob[:, None]), 1
    )
    leaves = inputs["hidden"], inputs["weight"]
    actual, expected = (torch.autograd.grad((teacher * each).sum(), leaves) for each in (ours, exact))
    assert max(relative_error(one, other.double()) for one, other in zip(actual, expected)) < 1e-2
    assert gemms(inputs) <= 4


@pytest.mark.parametrize("asked", ["ids", "top_k"])
def test_it_compiles_into_one_graph(backend, asked):
    torch.compiler.reset()
    inputs = head(9, dtype=FP32) | {asked: token_ids((9,), 5, 400) if asked == "ids" else 5}

    def tail():
        return loss_head.linear_logprobs(**inputs, **TAIL, backend=backend).tail_logprob

    values = tail(), torch.compile(tail, fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close(*([value, torch.autograd.grad(value.sum(), inputs["weight"])] for value in values))


def test_it_needs_ids_or_a_top_k():
    with pytest.raises(ValueError, match=r"tail_logprob.*ids or top_k"):
        loss_head.linear_logprobs(**head(), **TAIL)
