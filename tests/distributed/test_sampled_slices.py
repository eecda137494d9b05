"""`grad_samples` with a split vocabulary."""

import pytest
import torch

import loss_head
from harness import FP32, gradients, language_head, randn, relative_error, same_bits
from ranks import joined, one_rank

LOGPROBS, CE = "linear_logprobs", "linear_cross_entropy"


def seeded(group, *arguments):
    torch.manual_seed(1)
    return one_rank(group, *arguments)


@pytest.mark.parametrize(
    ("name", "train", "edges", "options"),
    [
        (LOGPROBS, None, [0, 90, 600], {}),
        (CE, None, None, {"memory_budget": 200_000, "sequence_parallel": True}),
        (LOGPROBS, ("hidden",), None, {"memory_budget": 0}),
    ],
    ids=["unequal", "chunks", "frozen"],
)
def test_the_ranks_sample_as_one_would(ranks, backend, name, train, edges, options):
    inputs = language_head(260, 16, 600, FP32, train=train)
    upstream = {"loss": randn()} if name == CE else {"logprobs": randn(260)}
    split = inputs | ({"edges": edges} if edges else {})
    exact, sampled = (
        joined(
            ranks.run(2, seeded, name, split, upstream, options | {"backend": backend, "grad_samples": count}),
            name == CE,
        )
        for count in (None, 10)
    )
    assert train or same_bits(sampled["weight"], exact["weight"])
    assert 0.01 < relative_error(sampled["hidden"], exact["hidden"].double()) < 0.15
    if not train:  # A frozen head samples before the ranks' sums are merged, and so keeps more columns.
        torch.manual_seed(1)
        whole = gradients(getattr(loss_head, name)(**inputs, grad_samples=10), upstream, inputs)
        assert relative_error(sampled["hidden"], whole["hidden"].double()) < 1e-3
