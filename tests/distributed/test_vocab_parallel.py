"""Sliced heads on 1, 2 and 4 ranks, against the one-process oracle."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import loss_head
from free_memory import pretending
from harness import (
    ALL_OUTPUTS,
    BF16,
    FP16,
    FP32,
    ONE_TILE,
    assert_fields,
    assert_gradients,
    expect,
    head,
    head_for,
    logits,
    pair,
    pair_for,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)
from loss_head._api import linear_call
from loss_head._engine.backend import choose_backend
from ranks import Outcome, compare, joined, logged_collectives, one_rank, own_inputs

LOGITS, LOGPROBS, CE, JSD = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"
# With 300 columns on a rank: 128 whole rows, and all of 152 rows in blocks of 256 columns.
CHUNKED, BLOCKED = 95_000, 90_000
SCORES = ("logprobs", "entropy", "logsumexp")


def inputs_for(name, tokens=152, vocab=600, **options):
    if name == LOGITS:
        inputs = logits(12, vocab, options.get("dtype", BF16))
        inputs["labels"][1] = -100
        return inputs
    return (pair if name == JSD else head)(tokens, vocab=vocab, **{"ignored": 0.1, "bias": True} | options)


def padded(inputs, vocab_size):
    """Padding holds NaN, and no label names it."""
    for name, value in inputs.items():
        if name.endswith(("weight", "bias", "logits")):
            (value.detach().T if name == "logits" else value.detach())[vocab_size:] = math.nan
    if "labels" in inputs:
        inputs["labels"] = torch.where(inputs["labels"] < 0, inputs["labels"], inputs["labels"] % vocab_size)
    return inputs


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, CE, JSD])
def test_every_function(ranks, backend, name, sequence_parallel, size):
    options = {"backend": backend, "sequence_parallel": sequence_parallel, "temperature": 0.7}
    if name.endswith("logprobs"):
        compare(ranks, size, name, inputs_for(name, (8, 3)), SCORES, outputs=ALL_OUTPUTS, **options)
    else:
        compare(ranks, size, name, inputs_for(name, (8, 3)), **options)


PLANS = {
    "no gradient": (LOGPROBS, {"train": ()}, {"memory_budget": ONE_TILE}),
    "frozen": (LOGPROBS, {"train": ("hidden",)}, {"memory_budget": ONE_TILE, "softcap": 8.0}),
    "head alone": (LOGPROBS, {"train": ("weight",)}, {}),
    "blocks": (LOGPROBS, {}, {"memory_budget": BLOCKED}),
    "tiles": (CE, {}, {"memory_budget": ONE_TILE, "reduction": "none", "skip_ignored": False}),
    "chunks": (CE, {}, {"memory_budget": CHUNKED, "z_loss": 0.01}),
    "smoothed": (CE, {}, {"label_smoothing": 0.2}),
    "smoothed chunks": (CE, {}, {"label_smoothing": 0.2, "memory_budget": CHUNKED}),
    "nothing kept": (CE, {}, {"label_smoothing": 0.2, "softcap": 8.0}),
    "divergence, no gradient": (JSD, {"train": ()}, {"beta": 1}),
    "divergence, frozen": (JSD, {"train": ("hidden",)}, {"beta": 0, "teacher_softcap": 8.0}),
    "divergence, chunks": (JSD, {}, {"memory_budget": ONE_TILE, "softcap": 8.0}),
    "divergence, again": (JSD, {}, {"memory_budget": ONE_TILE, "reduction": "none", "beta": 1}),
}


@pytest.mark.parametrize(("dtype", "sequence_parallel"), [(BF16, True), (FP16, False)])
@pytest.mark.parametrize("plan", PLANS)
def test_every_plan(ranks, backend, plan, dtype, sequence_parallel):
    name, shape, options = PLANS[plan]
    inputs = inputs_for(name, dtype=dtype, **shape)
    compare(ranks, 2, name, inputs, backend=backend, sequence_parallel=sequence_parallel, **options)


@pytest.mark.parametrize("plan", PLANS)
def test_every_plan_with_a_rank_of_padding_and_ranks_on_different_backends(ranks, triton_tiles, plan):
    """`load` may fall back on one rank alone. Here the third rank has 7 columns and the fourth has none."""
    name, shape, options = PLANS[plan]
    inputs = padded(inputs_for(name, vocab=1200, **shape), 607)
    _, whole = compare(ranks, 4, name, inputs, backend="mixed", vocab_size=607, **options)
    assert all(not whole[key][607:].any() for key in whole.keys() - {"hidden"})


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, CE])
def test_five_tokens_padded_to_eight(ranks, backend, name, size):
    inputs = inputs_for(name, 4, vocab=8, dtype=FP32, bias=False, ignored=0)
    inputs["labels"] = inputs["labels"].abs() % 5
    key = "logits" if name == LOGITS else "weight"
    inputs[key].detach().zero_()
    upstream = {"loss": tensor(1.0)} if name == CE else {"logprobs": randn(len(inputs["labels"]))}
    outcomes = ranks.run(size, one_rank, name, inputs, upstream, {"vocab_size": 5, "backend": backend})
    for outcome in outcomes:
        losses = outcome.result.loss if name == CE else -outcome.result.logprobs
        torch.testing.assert_close(losses, torch.full_like(losses, math.log(5)))
    rows = joined(outcomes)[key].T if name == LOGITS else joined(outcomes)[key]
    assert rows.any(1).tolist() == [True] * 5 + [False] * 3


@pytest.mark.parametrize(
    ("name", "shape", "supported"),
    [
        (LOGITS, {}, False),
        (LOGITS, {}, True),
        (LOGPROBS, {}, False),
        (LOGPROBS, {}, True),
        (LOGPROBS, {"train": ("hidden",)}, False),
        (LOGPROBS, {"train": ("hidden",)}, True),
        (LOGPROBS, {"dtype": FP16}, False),
        (LOGPROBS, {"dtype": FP16, "train": ("hidden",)}, False),
    ],
)
@pytest.mark.parametrize("count", [5, 40])
def test_ids_and_support(ranks, backend, name, shape, supported, count):
    inputs = padded(inputs_for(name, 24, vocab=1200, **shape), 607)
    labels = inputs["labels"]
    inputs["ids"] = token_ids(labels.shape, count, 607, including=labels)
    if supported:
        inputs["support"] = torch.cat((inputs["ids"], token_ids(labels.shape, 3, 607)), -1)
    compare(ranks, 4, name, inputs, ("logprobs", "id_logprobs"), backend=backend, vocab_size=607)


def test_a_confident_id_on_another_rank_leaves_the_rest_their_fp16_range(ranks, backend):
    rows = randn(4, 600)
    rows[:, 7] = 28
    inputs = head_for(rows, [400] * 4, FP16) | {"ids": tensor([[7]] * 4)}
    upstream = {"id_logprobs": torch.full((4, 1), 2.0**30, device=rows.device)}
    _, whole = compare(ranks, 2, LOGPROBS, inputs, upstream, backend=backend)
    exact = expect(LOGPROBS, inputs, upstream)[1]
    assert relative_error(whole["weight"][300:], exact["weight"][300:]) < 6e-3


def test_all_labels_on_the_first_rank_with_transposed_hidden_states(ranks, backend):
    inputs = head((3, 8), vocab=600)
    inputs["hidden"] = inputs["hidden"].detach().transpose(0, 1).requires_grad_()
    inputs["labels"] = inputs["labels"].T % 300
    _, whole = compare(ranks, 2, CE, inputs, backend=backend)
    assert whole["weight"][300:].any(1).all()


@pytest.mark.parametrize("name", [LOGITS, LOGPROBS])
def test_ties_across_ranks_go_to_the_first_index(ranks, backend, name):
    rows, labels = torch.zeros(4, 8), [1, 6, 6, 3]
    rows[0, [1, 6]], rows[1, [1, 6]], rows[2, [6, 7]], rows[3, [2, 3]] = 5, 5, 5, 5
    inputs = head_for(rows, labels, train=())
    if name == LOGITS:
        inputs = {"logits": inputs["weight"].T, "labels": inputs["labels"]}
    first, _ = compare(ranks, 4, name, inputs, outputs=("is_top1",), backend=backend)
    assert first.result.is_top1.tolist() == [True, False, True, False]


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("plan", ["kept", "frozen", "chunks"])
def test_slices_far_apart(ranks, backend, plan, dtype):
    """Each rank stores exponentials about an offset of its own, which another rank's logits may dwarf."""
    inputs = head(152, vocab=600, bias=True, dtype=dtype, train=("hidden",) if plan == "frozen" else None)
    bias = inputs["bias"].detach()
    bias[:300] += 200
    bias[:256] -= 120  # The sampled columns, too, are far below the first rank's others.
    budget = CHUNKED * dtype.itemsize // 2 if plan == "chunks" else None
    compare(ranks, 2, CE, inputs, backend=backend, memory_budget=budget, error=max(2e-4, 6e-3 * (dtype != FP32)))


def test_a_low_slice_keeps_its_own_gradient(ranks, backend):
    inputs = head(8, vocab=600, bias=True, spread=1)
    inputs["labels"] %= 300
    inputs["bias"].detach()[300:] -= 60
    inputs["bias"].detach()[300:556] -= 45
    upstream = {"logprobs": randn(8)}
    _, whole = compare(ranks, 2, LOGPROBS, inputs, upstream, backend=backend)
    exact = expect(LOGPROBS, inputs, upstream)[1]
    assert relative_error(whole["weight"][300:], exact["weight"][300:]) < 6e-3


@pytest.mark.parametrize("name", [LOGPROBS, CE, JSD])
def test_a_slice_that_is_all_masked(ranks, backend, name):
    inputs = inputs_for(name, 8, ignored=0)
    for key in inputs.keys() & {"bias", "teacher_bias"}:
        inputs[key].detach()[:300] = -math.inf
    if name != JSD:
        inputs["labels"] = inputs["labels"] % 300 + 300
    compare(ranks, 2, name, inputs, backend=backend)


def test_an_offset_that_the_rows_share_cancels_between_ranks(ranks, backend):
    """Under a support dZ stays FP32, so only rounding the ranks' parts of dX could leave the offset in."""
    inputs = head(8, vocab=600, train=("hidden",))
    inputs["weight"] = (inputs["weight"] + 20 * randn(32)).to(BF16)
    inputs["support"] = torch.stack((inputs["labels"], (inputs["labels"] + 300) % 600), 1)
    compare(ranks, 2, LOGPROBS, inputs, backend=backend, atol=1e-3)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_self_distillation_is_exactly_zero(ranks, backend, beta):
    inputs = pair(8, vocab=600)
    inputs |= {f"teacher_{key}": inputs[key].detach() for key in ("hidden", "weight")}
    for outcome in ranks.run(4, one_rank, JSD, inputs, {"loss": tensor(1.0)}, {"beta": beta, "backend": backend}):
        assert outcome.result.loss == 0
        assert not any(gradient.any() for gradient in outcome.gradients.values())


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_near_its_teacher_keeps_its_digits(ranks, backend, beta):
    student = randn(8, 64)
    inputs = pair_for(student, student + 1e-4 * randn(8, 64), FP32)
    compare(ranks, 4, JSD, inputs, beta=beta, backend=backend, error=1e-5)


def test_a_kept_cross_entropy_makes_one_collective_each_way(ranks, backend):
    inputs = head(48, vocab=600)
    first, _ = compare(ranks, 2, CE, inputs, backend=backend)
    assert (first.forward, first.backward) == ([("all_gather", 16 + 9 * 48)], [("all_reduce", 48 * 32)])
    first, _ = compare(ranks, 2, CE, inputs, backend=backend, sequence_parallel=True)
    assert first.forward == [("all_gather", 24 * 32), ("all_gather", 16 + 9 * 48)]
    assert first.backward == [("reduce_scatter", 48 * 32)]


@pytest.mark.parametrize("budget", [None, 180_000])
def test_rows_without_a_gradient(ranks, backend, budget):
    inputs, upstream = inputs_for(LOGPROBS, 300, bias=False), {"logprobs": (randn(300) - 0.5).relu()}
    options = {"memory_budget": budget, "skip_ignored": False, "sequence_parallel": True}
    compare(ranks, 2, LOGPROBS, inputs, upstream, backend=backend, **options)


def order_of_backward(group, name, inputs):
    inputs, events = own_inputs(group, inputs), []
    loss = getattr(loss_head, name)(**inputs, vocab_group=group).loss
    backend = choose_backend("auto", loss.device)
    all_reduce, multiply = dist.all_reduce, backend.multiply

    def started(*args, async_op=False, **options):
        events.append("reduce" if async_op else "blocking reduce")
        work = all_reduce(*args, async_op=async_op, **options)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def product(out, gradient, *args, **options):
        events.append("dX" if gradient.stride(1) == 1 else "dW")
        multiply(out, gradient, *args, **options)

    with mock.patch.object(dist, "all_reduce", started), mock.patch.object(backend, "multiply", product):
        loss.backward()
    return events


@pytest.mark.parametrize("name", [CE, JSD])
def test_dx_is_reduced_while_dw_is_computed(ranks, name):
    assert ranks.run(2, order_of_backward, name, inputs_for(name, bias=False)) == [["dX", "reduce", "dW", "wait"]] * 2


@pytest.mark.parametrize("plan", ["frozen", "blocks", "chunks", "divergence, chunks", "divergence, again"])
def test_the_data_chooses_no_collective(ranks, backend, plan):
    """All is scored; one rank's tokens are not, and the other has more than a chunk; nothing is."""
    name, shape, options = PLANS[plan]
    inputs, logs = inputs_for(name, 272, ignored=0, **shape), []
    for ignored in (0, 136, 272):
        scored = torch.arange(272, device=inputs["hidden"].device) >= ignored
        inputs |= {"mask": scored} if name == JSD else {"labels": inputs["labels"].masked_fill(~scored, -100)}
        inputs["hidden"].detach()[:ignored] = math.nan
        first, _ = compare(ranks, 2, name, inputs, backend=backend, sequence_parallel=True, **options)
        logs.append((first.forward, first.backward))
    assert logs[0] == logs[1] == logs[2]


@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, CE, JSD])
def test_no_tokens(ranks, backend, name):
    inputs = logits(0, 600) if name == LOGITS else inputs_for(name, 0)
    compare(ranks, 2, name, inputs, backend=backend, sequence_parallel=True)


def test_scores_have_the_same_bits_in_any_batch_and_plan(ranks, triton_tiles):
    inputs, upstream = head(152, vocab=600), {"logprobs": randn(152)}
    whole = ranks.run(2, one_rank, LOGPROBS, inputs, upstream, {"backend": "triton"})[0].result
    few = {"hidden": inputs["hidden"].detach()[140:], "weight": inputs["weight"].detach()}
    few["labels"] = inputs["labels"][140:]
    alone = ranks.run(2, one_rank, LOGPROBS, few, {}, {"backend": "triton", "memory_budget": ONE_TILE})[0].result
    assert same_bits(alone.logprobs, whole.logprobs[140:])
    assert same_bits(alone.entropy, whole.entropy[140:])


def twice_into_a_buffer(group, name, inputs, upstream, options):
    inputs, compiled = own_inputs(group, inputs, True), options.pop("compiled", False)
    buffer = torch.zeros_like(inputs["weight"], dtype=FP32)

    def loss_of(inputs):
        return getattr(loss_head, name)(**inputs, **options, vocab_group=group, weight_grad=buffer).loss

    loss = (torch.compile(loss_of, fullgraph=True, backend="aot_eager") if compiled else loss_of)(inputs)
    if not compiled:
        loss.backward(upstream["loss"] / 4, retain_graph=True)
    loss.backward(upstream["loss"] * (1 if compiled else 0.75))
    assert inputs["weight"].grad is None
    return Outcome(None, {"hidden": inputs["hidden"].grad, "weight": buffer.to(BF16)}, [], [])


@pytest.mark.parametrize("name", [CE, JSD])
@pytest.mark.parametrize("options", [{}, {"memory_budget": CHUNKED}, {"compiled": True}], ids=str)
def test_weight_grad_with_a_second_backward_or_compiled(ranks, backend, name, options):
    inputs, upstream = inputs_for(name, bias=False), {"loss": tensor(2.0)}
    options = options | {"backend": backend, "sequence_parallel": True}
    whole = joined(ranks.run(2, twice_into_a_buffer, name, inputs, upstream, options), True)
    assert_gradients(whole, expect(name, inputs, upstream)[1], inputs)


def in_place(group, inputs, upstream, backend):
    inputs = own_inputs(group, inputs)
    made = inputs["logits"] * 1
    result = loss_head.token_logprobs(made, inputs["labels"], inplace_backward=True, vocab_group=group, backend=backend)
    (gradient,) = torch.autograd.grad(result.logprobs, made, upstream["logprobs"])
    assert gradient.data_ptr() == made.data_ptr()
    return Outcome(result, {"logits": gradient}, [], [])


def test_logits_in_place(ranks, backend):
    inputs, upstream = inputs_for(LOGITS), {"logprobs": randn(12)}
    outcomes, (expected, exact) = ranks.run(2, in_place, inputs, upstream, backend), expect(LOGITS, inputs, upstream)
    assert_fields(outcomes[1].result, expected)
    assert_gradients(joined(outcomes), exact, inputs)


def refusals(group, backend):
    inputs, both, log = head(8, vocab=300), pair(8, vocab=300, teacher_vocab=310), []
    cases = [
        (CE, inputs | {"labels": inputs["labels"] + 600}, {}, r"labels must be in \[0, 600\)"),
        (CE, inputs, {"vocab_size": 601}, "vocab_size must be between 1 and the head's 600 columns"),
        (CE, inputs, {"sequence_parallel": True}, r"labels must have shape \[16\], that of the 2 ranks' hidden"),
        (LOGPROBS, head((), vocab=300), {"sequence_parallel": True}, r"needs hidden of shape \[tokens, ..., H\]"),
        (JSD, both, {"vocab_size": 500}, "teacher_weight must have weight's 300 rows"),
    ]
    for name, given, options, message in cases:
        with pytest.raises(ValueError, match=message), logged_collectives(log):
            getattr(loss_head, name)(**given, **options, vocab_group=group, backend=backend)
    return log


def test_bad_input_is_named_before_any_collective(ranks, backend):
    assert ranks.run(2, refusals, backend) == [[], []]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sequence_parallel": True}, ValueError, "sequence_parallel=True needs a vocab_group"),
        ({"sequence_parallel": 1}, TypeError, "sequence_parallel must be True or False"),
        ({"vocab_group": dist.GroupMember.NON_GROUP_MEMBER}, TypeError, "vocab_group must be a process group that"),
    ],
)
@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, CE, JSD])
def test_bad_groups(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(loss_head, name)(**inputs_for(name), **options)


def with_free_memory(group, free, fits, *call):
    budgets, real = [], linear_call.auto_budget
    spy = mock.patch.object(linear_call, "auto_budget", lambda *args: (budgets.append(real(*args)), budgets[0])[1])
    with pretending(free[group.rank()], fits[group.rank()]), spy:
        return one_rank(group, *call), budgets[0]


@pytest.mark.parametrize("name", [CE, JSD])
@pytest.mark.parametrize(
    ("free", "fits", "budget"),
    [((2**30, 2**18), (True, True), 2**17), ((2**30, 0), (True, True), None), ((2**18, 2**18), (False, True), None)],
)
def test_ranks_with_unequal_free_memory_take_one_plan(ranks, name, free, fits, budget):
    inputs, upstream = inputs_for(name, 300), {"loss": tensor(1.0)}
    options = {"backend": "torch", "memory_budget": "auto"}
    outcomes, budgets = zip(*ranks.run(2, with_free_memory, free, fits, name, inputs, upstream, options))
    assert budgets == (budget, budget)
    assert_gradients(joined(outcomes), expect(name, inputs, upstream)[1], inputs)
