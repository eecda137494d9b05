"""`vocab_start` and `reduce_hidden_grad`, crossed with the other options across ranks."""

import random
from unittest import mock

import pytest
import torch

import harness
import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    expect,
    head,
    logits,
    low_rank,
    operands_of,
    pair,
    randn,
    relative_error,
    token_ids,
)
from ranks import compare, one_rank, own_inputs

LOGITS, LOGPROBS, CE, JSD = NAMES = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"


@pytest.mark.parametrize("seed", range(24))
def test_drawn_slices_and_options(ranks, backend, seed):
    draw, _, name = random.Random(seed), torch.manual_seed(seed), NAMES[seed % 4]
    size, columns, dtype = draw.choice([2, 4]), draw.choice([40, 600]), draw.choice([BF16, BF16, FP16, FP32])
    tokens, vocab = 8 if name == LOGITS else draw.choice([8, 136]), draw.choice([columns, columns - 15])
    options = {"vocab_size": draw.choice([vocab, None]) if vocab == columns else vocab, "backend": backend}
    if name == LOGITS:
        inputs = logits(tokens, columns, dtype)
    else:
        shape = {"bias": draw.random() < 0.5, "ignored": 0.2, "train": draw.choice([None, None, ("hidden",)])}
        inputs = (pair if name == JSD else head)(tokens, 16, columns, dtype, **shape)
        inputs |= low_rank(inputs) if draw.random() < 0.5 else {}
        options |= {"memory_budget": draw.choice([None, 0, 100_000]), "sequence_parallel": draw.random() < 0.3}
    if draw.random() < 0.8:
        inputs["edges"] = [0, *sorted(draw.sample(range(1, columns), size - 1)), columns]
    if draw.random() < 0.5:
        options["temperature"] = 0.5 + torch.rand(tokens).to(DEVICE)
    differentiate = None
    if name != JSD:
        inputs["labels"].clamp_max_(vocab - 1)
    if name in (LOGITS, LOGPROBS):
        options |= {"outputs": harness.ALL_OUTPUTS, "top_k": draw.choice([1, 24])}
        differentiate = ["logprobs", draw.choice(["entropy", "top_logprobs", "top_logprobs"])]
        if draw.random() < 0.5:
            inputs["support"] = token_ids((tokens,), 9, vocab, including=inputs["labels"])
            inputs["use_support"] = randn(tokens) > 0
    compare(ranks, size, name, inputs, differentiate, error=2e-4 if dtype == FP32 else 1e-2, **options)


@pytest.mark.parametrize("name", [LOGPROBS, CE, JSD])
@pytest.mark.parametrize("budget", [None, 100_000, 200_000, 330_000])
def test_a_slice_much_wider_than_the_average_takes_the_same_chunks(ranks, name, budget):
    inputs = (pair if name == JSD else head)(300, 16, 640, FP32) | {"edges": [0, 10, 600, 630, 640]}
    compare(ranks, 4, name, inputs, backend="torch", vocab_size=640, memory_budget=budget)


def test_ties_go_to_the_first_id_across_ranks(ranks, backend):
    inputs = logits(2, 12) | {"logits": torch.zeros(2, 12, device=DEVICE).requires_grad_(), "edges": [0, 1, 3, 9, 12]}
    outcome, _ = compare(ranks, 4, LOGITS, inputs, backend=backend, top_k=10, outputs=["is_top1"])
    assert outcome.result.top_ids.tolist() == [list(range(10))] * 2


def test_only_a_missing_vocab_size_costs_a_collective(ranks):
    inputs = head(8, 16, 63) | {"edges": [0, 32, 63]}
    given, missing = (compare(ranks, 2, CE, inputs, backend="torch", vocab_size=size)[0] for size in (63, None))
    assert [kind for kind, _ in given.forward] == ["all_gather"]
    assert missing.forward == [("all_reduce", 1), *given.forward]


def with_starts(group, name, inputs, starts, vocab_size):
    """Returns the error on the CPU, and the scores that a GPU gives in its place."""
    inputs, message = own_inputs(group, inputs) | {"vocab_start": starts[group.rank()]}, None
    options = {"vocab_group": group, "vocab_size": vocab_size, "backend": "torch"}
    if DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="vocab_start must make") as caught:
            getattr(loss_head, name)(**inputs, **options)
        message = str(caught.value)
    with mock.patch("loss_head._engine.shard.reject_gaps"):
        return message, getattr(loss_head, name)(**inputs, **options).entropy


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("starts", "vocab_size", "spans"),
    [((0, 31), None, "0 to 32, 31 to 62"), ((31, 0), 63, "31 to 63, 0 to 31"), ((0, 32), 64, "0 to 32, 32 to 63")],
)
def test_slices_that_do_not_cover_the_vocabulary(ranks, name, starts, vocab_size, spans):
    inputs = operands_of(name, 8, 63)
    for message, entropy in ranks.run(2, with_starts, name, inputs, starts, vocab_size):
        assert DEVICE.type != "cpu" or spans in message
        assert entropy.isnan().all()


def compiled_loss(group, inputs):
    inputs = own_inputs(group, inputs) | {"vocab_group": group, "backend": "torch"}
    torch.compiler.reset()
    compiled = torch.compile(loss_head.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(Exception, match="vocab_start needs vocab_size"):
        compiled(**inputs)
    loss = compiled(**inputs, vocab_size=63).loss
    return loss, torch.autograd.grad(loss, inputs["weight"])[0]


def test_compiled(ranks):
    inputs = head(8, 16, 63, FP32)
    expected, gradients = expect(CE, inputs, {"loss": torch.ones((), device=DEVICE)})
    losses, parts = zip(*ranks.run(2, compiled_loss, inputs | {"edges": [0, 20, 63]}))
    assert [loss.item() for loss in losses] == pytest.approx([expected.loss.item()] * 2)
    assert relative_error(torch.cat(parts), gradients["weight"]) < 1e-5


@pytest.mark.parametrize(
    ("name", "train", "budget"),
    [(LOGPROBS, None, 0), (LOGPROBS, ("hidden",), None), (CE, None, 260_000), (JSD, None, None)],
)
def test_unreduced_parts_add_up_to_the_whole_gradient(ranks, backend, name, train, budget):
    inputs = (pair if name == JSD else head)(260, 16, 600, FP32, ignored=0.2, train=train)
    inputs |= {} if train else low_rank(inputs)
    upstream = {"logprobs": randn(260)} if name == LOGPROBS else {"loss": randn()}
    options = {"backend": backend, "memory_budget": budget, "reduce_hidden_grad": False}
    outcomes, expected = ranks.run(2, one_rank, name, inputs, upstream, options), expect(name, inputs, upstream)[1]
    assert [outcome.backward for outcome in outcomes] == [[], []]
    for key, whole in expected.items():
        parts = [outcome.gradients[key] for outcome in outcomes]
        assert relative_error(sum(parts) if key.endswith("hidden") else torch.cat(parts), whole) < 3e-5


def refusals(group):
    inputs = head(4, vocab=8) | {"vocab_group": group}
    with pytest.raises(ValueError, match="reduce_hidden_grad=False cannot go with sequence_parallel=True"):
        loss_head.linear_logprobs(**inputs, reduce_hidden_grad=False, sequence_parallel=True)
    with pytest.raises(ValueError, match="got vocab_start=-1"):
        loss_head.linear_logprobs(**inputs, vocab_start=-1)


def test_refused_options(ranks):
    ranks.run(2, refusals)
