"""A caller's loss, distillation's mixtures, tails and sampled rows over a split vocabulary."""

import pytest
import torch

from harness import BF16, DEVICE, FP16, ONE_TILE, confident_head, head, logits, pair, randn, relative_error, token_ids
from harness import expect as exactly
from ranks import compare, one_rank

CHUNKED = 95_000  # With 300 columns on a rank, this holds 128 whole rows.


def squared(scores, weights):
    return (scores.logprobs.square() * weights + scores.entropy) / 300


@pytest.mark.parametrize(("dtype", "sequence_parallel"), [(BF16, True), (FP16, False)])
def test_a_callers_loss(ranks, backend, dtype, sequence_parallel):
    inputs, options = head((10, 30), vocab=600, dtype=dtype, bias=True, ignored=0.1), {"memory_budget": CHUNKED}
    options |= {"loss_fn": squared, "data": [randn(10, 30)], "sequence_parallel": sequence_parallel}
    compare(ranks, 2, "linear_loss", inputs, backend=backend, **options)


@pytest.mark.parametrize("has_logits", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0, "sequence_parallel": True},
        {"beta": 0.5, "memory_budget": ONE_TILE, "softcap": 8.0},
        {"beta": 1, "memory_budget": ONE_TILE, "reduction": "none", "vocab_size": 307},
    ],
    ids=["whole", "chunks", "a rank of padding"],
)
def test_mixtures(ranks, backend, has_logits, options):
    inputs = pair(24, vocab=600, ignored=0.1) | {"labels": torch.randint(307, (24,)).to(DEVICE)}
    if has_logits:
        inputs = {name: value for name, value in inputs.items() if "teacher" not in name}
        inputs["teacher_logits"] = randn(24, 600).bfloat16()
    terms = {"ce_weight": 0.3, "tv_weight": randn(24).abs(), "temperature": 2.0, "outputs": ["agreement"]}
    compare(ranks, 4, "linear_jsd", inputs, backend=backend, **terms, **options)


@pytest.mark.parametrize("name", ["linear_logprobs", "token_logprobs"])
@pytest.mark.parametrize("top_k", [None, 3])
def test_tails(ranks, backend, name, top_k):
    inputs = (head if name == "linear_logprobs" else logits)(12, vocab=600)
    inputs["labels"] %= 307
    inputs |= {} if top_k else {"ids": token_ids((12,), 9, 307, including=inputs["labels"])}
    options = {"outputs": ["entropy", "tail_logprob"], "top_k": top_k, "vocab_size": 307}
    compare(ranks, 4, name, inputs, ["logprobs", "entropy", "tail_logprob"], backend=backend, **options)


def with_own_seed(group, *arguments):
    torch.manual_seed(group.rank())
    return one_rank(group, *arguments)


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_cross_entropy", "linear_loss"])
def test_ranks_with_different_seeds_leave_out_the_same_rows(ranks, backend, name):
    inputs, options = confident_head(260, vocab=600), {"memory_budget": 2 * CHUNKED, "grad_tolerance": 0.02}
    options |= {"loss_fn": squared, "data": [randn(260)]} if name == "linear_loss" else {}
    upstream = {"logprobs": randn(260)} if name == "linear_logprobs" else {"loss": randn()}
    outcomes = ranks.run(
        2, with_own_seed, name, inputs, upstream, options | {"backend": backend, "reduce_hidden_grad": False}
    )
    first, second = (outcome.gradients["hidden"] for outcome in outcomes)
    assert torch.equal(first.any(1), second.any(1))
    assert first.any(1).float().mean() < 0.7
    exact = exactly(name, inputs, upstream, **options)[1]
    assert relative_error(first + second, exact["hidden"]) < 0.04
    assert relative_error(torch.cat([outcome.gradients["weight"] for outcome in outcomes]), exact["weight"]) < 0.04
