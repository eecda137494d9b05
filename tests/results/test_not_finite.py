"""A row that has no softmax gives nothing plausible, and a call that scores nothing gives zeros."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

import loss_head
from harness import (
    ALL_OUTPUTS,
    BF16,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    budget,
    gradients,
    head,
    leaves,
    pair,
    randn,
    tensor,
)

INF, NAN, VOCAB = math.inf, math.nan, 300
# The label is column 5, and the support is columns 5 and 6. Each row's other logits are 0, and the label's is 1.
FAULTS = {
    "inf at the label": {5: INF},
    "inf in the support": {6: INF},
    "inf outside it": {299: INF},
    "two of inf": {0: INF, 299: INF},
    "NaN at the label": {5: NAN},
    "NaN in the support": {6: NAN},
    "NaN outside it": {299: NAN},
    "NaN beside a mask": {7: -INF, 8: NAN},
}


def row_with(fault):
    row = torch.zeros(VOCAB).index_fill_(0, torch.tensor(5), 1)
    row[list(FAULTS[fault])] = torch.tensor(list(FAULTS[fault].values()))
    return tensor(row.tolist())


def head_with(bias, train=("hidden", "weight")):
    """One token whose logits are `bias`."""
    inputs = head(1, vocab=VOCAB, train=train) | {"bias": bias, "labels": tensor([5])}
    inputs["hidden"].detach().zero_()
    return inputs


def assert_nothing_plausible(result):
    for path, value in pytree.tree_leaves_with_path(result):
        name = pytree.keystr(path)
        if name != ".num_tokens":
            assert (~value if value.dtype == torch.bool else value.isnan()).all(), f"{name}: {value}"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("source", ["logits", "head", "frozen head"])
def test_scores(backend, source, supported, fault):
    options = {"ids": tensor([[6, 9]]), "support": tensor([[5, 6]]) if supported else None, "outputs": ALL_OUTPUTS}
    if source == "logits":
        inputs = {"logits": row_with(fault)[None].requires_grad_(), "labels": tensor([5])}
        result = loss_head.token_logprobs(**inputs, **options, backend=backend)
    else:
        inputs = head_with(row_with(fault), ("hidden", "weight") if source == "head" else ("hidden",))
        result = loss_head.linear_logprobs(**inputs, **options, backend=backend)
    assert_nothing_plausible(result)
    assert not any(grad.isfinite().all() for grad in gradients(result, {"logprobs": randn(1)}, inputs).values())


@pytest.mark.parametrize("fault", ["inf outside it", "NaN outside it"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_a_top_k_with_its_tail(backend, top_k, fault):
    scores = loss_head.linear_logprobs(
        **head_with(row_with(fault)), top_k=top_k, outputs=["tail_logprob"], backend=backend
    )
    assert_nothing_plausible([scores.logprobs, scores.top_logprobs, scores.tail_logprob])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy(backend, reduction, fault):
    inputs = head_with(row_with(fault))
    assert_nothing_plausible(loss_head.linear_cross_entropy(**inputs, reduction=reduction, backend=backend))


@pytest.mark.parametrize("fault", ["inf outside it", "NaN outside it", "NaN beside a mask"])
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize("faulty", [["bias"], ["teacher_bias"], ["bias", "teacher_bias"]], ids=str)
def test_divergence(backend, faulty, beta, fault):
    inputs = pair(1, vocab=VOCAB) | dict.fromkeys(faulty, row_with(fault))
    metrics = ["agreement", "total_variation"]
    assert_nothing_plausible(loss_head.linear_jsd(**inputs, beta=beta, outputs=metrics, backend=backend))
    result = loss_head.linear_jsd(**inputs, beta=beta, backend=backend)
    assert_nothing_plausible(result)
    assert gradients(result, {"loss": randn()}, inputs)["hidden"].isnan().all()


def test_a_row_that_is_all_masked(backend):
    logits, options = tensor([[-INF] * 3]), {"support": tensor([[0, 1]]), "outputs": ALL_OUTPUTS, "backend": backend}
    scores = loss_head.token_logprobs(logits, tensor([0]), **options)
    assert (scores.logsumexp.item(), scores.mean_logits.item(), scores.is_top1.item()) == (-INF, -INF, False)
    assert torch.cat((scores.logprobs, scores.entropy, scores.log_sum_sq_probs)).isnan().all()


def test_one_bad_row_spoils_the_mean_accuracy_but_no_other_row(backend):
    inputs = head(4)
    inputs["hidden"].detach()[2] = NAN
    assert loss_head.linear_cross_entropy(**inputs, backend=backend).accuracy.isnan()
    accuracy = loss_head.linear_cross_entropy(**inputs, reduction="none", backend=backend).accuracy
    assert accuracy.isnan().tolist() == [False, False, True, False]


@pytest.mark.parametrize("skip_ignored", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("linear_cross_entropy", {}, {}),
        ("linear_cross_entropy", {}, {"memory_budget": ONE_TILE}),
        ("linear_cross_entropy", {"dtype": FP16}, {"memory_budget": TWO_BLOCKS, "z_loss": 0.1}),
        ("linear_cross_entropy", {}, {"memory_budget": ONE_CHUNK}),
        ("linear_cross_entropy", {"dtype": FP32}, {"memory_budget": ONE_CHUNK, "label_smoothing": 0.1}),
        ("linear_cross_entropy", {}, {"memory_budget": ONE_CHUNK, "weight_grad": True}),
        ("linear_cross_entropy", {"train": ("hidden",)}, {}),
        ("linear_jsd", {}, {}),
        ("linear_jsd", {"dtype": FP16}, {"memory_budget": ONE_TILE}),
        ("linear_jsd", {"train": ("hidden",)}, {}),
    ],
)
def test_nothing_scored_gives_no_gradient_even_if_the_loss_is_divided_by_zero(
    backend, name, shape, options, skip_ignored
):
    inputs = (pair if name == "linear_jsd" else head)(bias=True, ignored=1.0, **shape)
    buffer = torch.zeros_like(inputs["weight"], dtype=FP32) if "weight_grad" in options else None
    size = budget(options.get("memory_budget"), shape.get("dtype", BF16))
    options = options | {"memory_budget": size, "weight_grad": buffer, "skip_ignored": skip_ignored}
    result = getattr(loss_head, name)(**inputs, **options, reduction="sum", backend=backend)
    (result.loss / result.num_tokens).backward()
    for key, value in leaves(inputs).items():
        assert not (buffer if key == "weight" and buffer is not None else value.grad).any(), key
