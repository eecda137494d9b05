"""Activation offloading moves nothing that the linear functions save, and checkpointing still frees it."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import BF16, DEVICE, FP32, ONE_CHUNK, head, pair, same_bits
from loss_head._engine import loop


def total(name, inputs, **options):
    result = getattr(loss_head, name)(**inputs, **options)
    return (result.logprobs if name == "linear_logprobs" else result.loss).sum()


def offloading(moved):
    return saved_tensors_hooks(lambda value: (moved.append(value.shape), value.clone())[1], lambda value: value)


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_cross_entropy", "linear_jsd"])
@pytest.mark.parametrize(("dtype", "budget"), [(BF16, None), (BF16, ONE_CHUNK), (FP32, None)], ids=str)
def test_nothing_of_the_head_is_offloaded_and_later_activations_still_are(name, dtype, budget):
    inputs, moved = (pair if name == "linear_jsd" else head)(dtype=dtype), []
    options, leaves = {"memory_budget": budget, "backend": "torch"}, (inputs["hidden"], inputs["weight"])
    with torch.autocast(DEVICE.type, BF16):
        expected = torch.autograd.grad(total(name, inputs, **options).square(), leaves)
        with offloading(moved), offloading(moved):
            loss = total(name, inputs, **options).square()
    assert moved == [()]
    assert all(map(same_bits, torch.autograd.grad(loss, leaves), expected))


def test_the_hooks_come_back_after_an_error():
    inputs, moved = head(), []
    with offloading(moved):
        with pytest.raises(ValueError, match="labels must be in"):
            total("linear_logprobs", inputs | {"labels": inputs["labels"] + 10**6}, backend="torch")
        inputs["hidden"].square()
    assert moved == [inputs["hidden"].shape]


@pytest.mark.parametrize("offloaded", ["nowhere", "around", "inside"])
def test_a_checkpoint_frees_the_scratch(offloaded, monkeypatch):
    inputs, buffers, begin = head(), [], loop._begin

    def watched(*args):
        call = begin(*args)
        buffers.append(weakref.ref(call.saved_buffer))
        return call

    def at(place):
        return offloading([]) if offloaded == place else contextlib.nullcontext()

    def forward(hidden):
        with at("inside"):
            return total("linear_logprobs", inputs | {"hidden": hidden}, backend="torch")

    monkeypatch.setattr(loop, "_begin", watched)
    plain = total("linear_logprobs", inputs, backend="torch")
    with at("around"):
        loss = checkpoint(forward, inputs["hidden"], use_reentrant=False)
    gc.collect()
    assert [buffer() is None for buffer in buffers] == [False, True]
    assert same_bits(*(torch.autograd.grad(each, inputs["weight"])[0] for each in (plain, loss)))


def test_a_saved_input_may_still_change_where_torch_allows_that():
    inputs = head()
    expected = torch.autograd.grad(total("linear_logprobs", inputs, backend="torch"), inputs["weight"])
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        hidden = inputs["hidden"].clone()
        loss = total("linear_logprobs", inputs | {"hidden": hidden}, backend="torch")
        hidden.mul_(2)
        torch.testing.assert_close(torch.autograd.grad(loss, inputs["weight"]), expected)
