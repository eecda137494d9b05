"""A read of logits has the values of their call or raises, and they hold its operands no longer than they must."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from heads import beside_oracle, loss, new_batch, new_head, picked
from loss_head_adapters import LoadError, patch_head

pytestmark = pytest.mark.usefixtures("default_backend")


def swap_data(head, hidden):
    head.weight.data = torch.zeros_like(head.weight)


def swap_parameter(head, hidden):
    head.weight = nn.Parameter(torch.zeros_like(head.weight))


def fused_step(head, hidden):
    head.weight.grad = torch.ones_like(head.weight)
    torch.optim.AdamW([head.weight], fused=True).step()


CHANGES = {
    "a swap of data": (swap_data, False),
    "a swap of Parameters": (swap_parameter, False),
    "a write to the head": (lambda head, hidden: head.weight.detach()[3, 3].add_(1), True),
    "a write through data": (lambda head, hidden: head.weight.data.lerp_(torch.zeros_like(head.weight), 0.01), True),
    "a write to one row through data": (lambda head, hidden: head.weight.data[-3].zero_(), True),
    "a write to the bias": (lambda head, hidden: head.bias.data.mul_(2), True),
    "a write to the hidden states": (lambda head, hidden: hidden.detach()[0, 1].zero_(), True),
    "a fused optimizer": (fused_step, False),
}


@pytest.mark.parametrize("read", [loss, lambda z, y: z.square().mean()], ids=["served", "dense"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_read_after_a_change_has_the_calls_values_or_raises(name, read):
    (change, raises), head, (hidden, labels) = CHANGES[name], new_head(bias=True), new_batch()
    with beside_oracle(head) as (_, oracle, _), torch.no_grad():
        logits, expected = head(hidden), read(oracle(hidden.double()), labels)
        change(head, hidden)
        if raises:
            with pytest.raises(LoadError, match="has changed since the model's call"):
                read(logits, labels)
        else:
            torch.testing.assert_close(read(logits, labels), expected.float())


def test_a_result_that_is_first_used_after_the_optimizers_step_has_the_calls_values():
    head, (hidden, _) = new_head(), new_batch()
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.no_grad():
        kept = head(hidden).logsumexp(-1).mean()
        fused_step(head, hidden)
        torch.testing.assert_close(kept.item(), oracle(hidden.double()).logsumexp(-1).mean().item(), rtol=1e-5, atol=0)


def test_a_write_to_hidden_states_from_inference_mode_changes_nothing():
    head = new_head()
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.inference_mode():
        hidden = new_batch()[0].repeat(1, 9, 1)
        logits, expected = head(hidden), oracle(hidden.double()).logsumexp(-1)
        hidden[:, 1].zero_()
        torch.testing.assert_close(logits.logsumexp(-1), expected.float())


@pytest.mark.parametrize("learns", [False, True])
def test_kept_results_hold_no_hidden_states_and_make_a_tensor(learns):
    head, kept, memories = new_head(), [], []
    with beside_oracle(head, logits="never"), torch.set_grad_enabled(learns):
        for seed in range(3):
            hidden, labels = new_batch(seed=seed)
            memories.append(weakref.ref((hidden := hidden * 1).untyped_storage()))
            logits = head(hidden)
            other = (logits.gather(-1, labels[..., None]) - logits.logsumexp(-1, True)).mean()
            value = torch.stack([picked(*pair) for pair in zip(logits, labels)]).mean()
            if learns:
                (value + other).backward()
            kept += [value.detach(), other.detach()]
            del hidden, logits, value, other
    gc.collect()
    assert [memory() for memory in memories] == [None] * 3
    torch.testing.assert_close(*torch.tensor(kept).view(3, 2).T)


def test_nothing_outlives_a_step_but_its_loss():
    head, (leaf, labels) = new_head(), new_batch()
    gc.disable()
    try:
        with patch_head(head, warm_up=False):
            for _ in range(2):
                hidden = leaf * 2
                memory, logits = weakref.ref(hidden.untyped_storage()), head(hidden)
                value = picked(logits, labels).sum() + logits.logsumexp(-1).sum()
                value.backward()
                del hidden, logits
                assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("keep", [lambda z: z[0, -1].detach().clone(), lambda z: z.detach()], ids=["a row", "all"])
@pytest.mark.filterwarnings("ignore::loss_head_adapters.FallbackWarning")
def test_logits_that_are_kept_do_not_each_keep_a_head(keep):
    def train(head):
        optimizer, kept, memories = torch.optim.SGD(head.parameters(), lr=0.1), [], []
        for seed in range(6):
            hidden, labels = new_batch(seed=seed)
            memories.append(weakref.ref((hidden := hidden.detach()).untyped_storage()))
            loss(logits := head(hidden), labels).backward()
            kept.append(keep(logits))
            del logits
            optimizer.step()
        return kept, sum(memory() is not None for memory in memories[:3])

    twin = copy.deepcopy(head := new_head())
    with patch_head(head, warm_up=False):
        kept, held = train(head)
    torch.testing.assert_close(kept, train(twin)[0], atol=1e-4, rtol=1e-4)
    assert held == 0
