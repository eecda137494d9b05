"""Ranks that disagree find out, and a trainer's own wrapper of a process group serves as one."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

import loss_head
from harness import (
    DEVICE,
    assert_fields,
    assert_gradients,
    expect,
    gradients,
    logits,
    operands_of,
    randn,
    tensor,
)
from ranks import COLLECTIVES, Outcome, joined, logged_collectives, own_inputs

LOGITS, LOGPROBS, CE, JSD = NAMES = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"
OPTION = "an option"


def inputs_for(name, tokens=8, vocab=64):
    inputs = operands_of(name, tokens, vocab)
    return inputs if name == JSD else inputs | {"labels": inputs["labels"] % 60}


def scores_of(result):
    return "loss" if hasattr(result, "loss") else "logprobs"


def disagree(group, name, inputs, changes, backend):
    """Returns the error's message on the CPU, and the results that a GPU gives in place of an error."""
    inputs, function, message = own_inputs(group, inputs), getattr(loss_head, name), None
    inputs |= changes[group.rank()]
    if DEVICE.type == "cpu":
        with pytest.raises(ValueError, match="ranks of vocab_group") as caught:
            function(**inputs, vocab_group=group, backend=backend)
        message = str(caught.value)
    with mock.patch("loss_head._engine.shard.reject_differences"), logged_collectives(log := []):
        result = function(**inputs, vocab_group=group, backend=backend)
    scores = getattr(result, scores_of(result))
    return message, scores, gradients(result, {scores_of(result): torch.ones_like(scores)}, inputs), len(log)


def assert_found(ranks, name, inputs, changes, backend, cause):
    for message, scores, grads, collectives in ranks.run(2, disagree, name, inputs, changes, backend):
        assert DEVICE.type != "cpu" or cause in message
        assert scores.isnan().all()
        assert all(grad.isnan().any() for grad in grads.values())
        assert collectives == 1 + (name == JSD or "support" in inputs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("vocab_size", [None, 62])
def test_unequal_slices(ranks, backend, name, vocab_size):
    inputs = inputs_for(name, vocab=63) | {"vocab_size": vocab_size}
    assert_found(ranks, name, inputs, [{}, {}], backend, "[32, 31] columns")


def test_unequal_slices_under_a_support(ranks, backend):
    inputs = inputs_for(LOGPROBS, vocab=63)
    assert_found(ranks, LOGPROBS, inputs | {"support": inputs["labels"][:, None]}, [{}, {}], backend, "columns")


@pytest.mark.parametrize(
    ("name", "ours", "theirs", "cause"),
    [
        *[(name, {}, {"temperature": 0.7}, OPTION) for name in NAMES],
        (LOGITS, {}, {"vocab_size": 61}, OPTION),
        (LOGITS, {}, {"outputs": ("mean_logits",)}, OPTION),
        (LOGPROBS, {}, {"softcap": 30.0}, OPTION),
        (CE, {}, {"label_smoothing": 0.1}, OPTION),
        (CE, {}, {"reduction": "sum"}, OPTION),
        (CE, {"num_items_in_batch": 8}, {"num_items_in_batch": 9}, "num_items_in_batch"),
        (JSD, {"num_items_in_batch": torch.tensor(8)}, {"num_items_in_batch": tensor(9)}, "num_items_in_batch"),
        (JSD, {}, {"beta": 0.4}, OPTION),
        (JSD, {}, {"teacher_logit_scale": 2}, OPTION),
        (LOGITS, {"labels": tensor([0, 1] * 4)}, {"labels": tensor([1, 0] * 4)}, "labels"),
        (CE, {"labels": tensor([0] * 8)}, {"labels": tensor([1] + [0] * 7)}, "labels"),
        (CE, {"labels": tensor([40, 10] + [0] * 6)}, {"labels": tensor([0, 30] + [0] * 6)}, "labels"),
        (JSD, {"mask": tensor([True, False] * 4)}, {"mask": tensor([False, True] * 4)}, "mask"),
        (JSD, {"mask": tensor([0, 1, 1, 0] * 2).bool()}, {"mask": tensor([1, 0, 0, 1] * 2).bool()}, "mask"),
        (LOGPROBS, {"weight": randn(32, 32).bfloat16()}, {}, "need a gradient"),
    ],
)
def test_other_options_or_labels(ranks, backend, name, ours, theirs, cause):
    assert_found(ranks, name, inputs_for(name), [ours, theirs], backend, cause)


def test_another_number_of_tokens_in_a_message_of_the_same_size(ranks, backend):
    fewer = logits(7, 32)
    assert_found(ranks, LOGITS, inputs_for(LOGITS), [{}, fewer], backend, "numbers of tokens")


def agree(group, inputs, changes):
    return loss_head.linear_cross_entropy(**own_inputs(group, inputs), **changes[group.rank()], vocab_group=group)


def test_equal_options_in_other_forms_agree(ranks):
    inputs, ours = inputs_for(CE), {"temperature": 2, "z_loss": 0.0, "num_items_in_batch": 5}
    theirs = {"temperature": 2.0, "z_loss": -0.0, "num_items_in_batch": tensor([5]), "memory_budget": 2**30}
    for result in ranks.run(2, agree, inputs, [ours, theirs]):
        assert_fields(result, expect(CE, inputs, {}, **ours)[0])


def graphs_for_counts(group, inputs):
    torch.compiler.reset()
    inputs, counter = own_inputs(group, inputs), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(loss_head.linear_cross_entropy, fullgraph=True, backend=counter)
    for count in (3.5, 4.5, 5.5, 6.5, 7.5):
        compiled(**inputs, num_items_in_batch=count, vocab_group=group, backend="torch")
    return counter.frame_count


def test_the_compared_count_is_no_constant_of_a_graph(ranks):
    assert max(ranks.run(2, graphs_for_counts, inputs_for(CE))) <= 2


class Wrapper(dist.ProcessGroup):
    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group


def wrapped(group, name, inputs, upstream, replaced, backend):
    def unwrapping(real):
        return lambda *tensors, group, **options: real(*tensors, group=group.group, **options)

    inputs = own_inputs(group, inputs, sequence_parallel=True)
    with contextlib.ExitStack() as stack:
        for collective in filter(lambda collective: hasattr(dist, collective), replaced):
            stack.enter_context(mock.patch.object(dist, collective, unwrapping(getattr(dist, collective))))
        result = getattr(loss_head, name)(**inputs, vocab_group=Wrapper(group), sequence_parallel=True, backend=backend)
        gc.collect()
        return Outcome(result, gradients(result, upstream, inputs), [], [])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("newer_names", [False, True])
def test_a_wrapped_group(ranks, name, newer_names):
    replaced = [collective for collective in COLLECTIVES if newer_names or not collective.endswith("single")]
    inputs, upstream = inputs_for(name), {"logprobs": randn(8)} if name.endswith("logprobs") else {"loss": randn()}
    outcomes, (expected, exact) = (
        ranks.run(2, wrapped, name, inputs, upstream, replaced, "auto"),
        expect(name, inputs, upstream),
    )
    assert_fields(outcomes[1].result, expected)
    assert_gradients(joined(outcomes, sequence_parallel=True), exact, inputs)
