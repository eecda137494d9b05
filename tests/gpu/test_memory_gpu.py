"""Calls under a limit on this process's memory, which leaves the card to the other workers."""

import contextlib
import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import BF16, DEVICE, FP32, large_head, relative_error, same_bits
from loss_head._api import linear_call

pytestmark = pytest.mark.gpu
MIB = 2**20
TOKENS, WIDTH, VOCAB = 16384, 256, 32000  # E takes 1000 MiB, and the default budget is 543 MiB.


@contextlib.contextmanager
def only(free):
    gc.collect()
    torch.cuda.empty_cache()
    # Earlier tests may have pinned segments that are mostly free. Those gaps are filled, so that they add nothing.
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_type"] == "large"]
    gaps = sorted(block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive")
    fillers = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in reversed(gaps)]
    capacity = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + free) / capacity)
    try:
        yield
    finally:
        fillers.clear()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()


@pytest.fixture
def budgets(monkeypatch):
    """What each "auto" has come to."""
    chosen, real = [], linear_call.auto_budget
    monkeypatch.setattr(linear_call, "auto_budget", lambda *args: (chosen.append(real(*args)), chosen[-1])[1])
    return chosen


def operands():
    return tuple(large_head(TOKENS, WIDTH, VOCAB).values())


def step(inputs, budget):
    logprobs = loss_head.linear_logprobs(*inputs, memory_budget=budget).logprobs
    return logprobs.detach(), *torch.autograd.grad(logprobs.sum(), inputs[:2])


@pytest.mark.parametrize(("free", "least", "most"), [(800, 0, 0), (1600, 700, 1100), (3000, 1142, 1143)])
def test_auto_follows_the_free_memory(budgets, free, least, most):
    inputs = operands()
    expected = step(inputs, None)
    with only(free * MIB):
        actual = step(inputs, "auto")
    assert least <= (budgets[0] or 0) / MIB <= most
    assert same_bits(actual[0], expected[0])
    assert all(relative_error(ours, theirs.double()) < 4e-3 for ours, theirs in zip(actual[1:], expected[1:]))


def test_auto_goes_on_when_the_free_memory_cannot_be_had(budgets, monkeypatch):
    inputs = operands()
    expected = step(inputs, None)
    monkeypatch.setattr("loss_head._engine.auto_budget._allocatable", lambda _: 2**40)
    with only(800 * MIB):
        assert all(map(same_bits, step(inputs, "auto"), expected))
    assert budgets == [None]


def test_auto_is_the_default_under_checkpointing_and_capture(budgets):
    inputs = operands()

    def total(hidden):
        return loss_head.linear_logprobs(hidden, *inputs[1:], memory_budget="auto").logprobs.sum()

    checkpoint(total, inputs[0], use_reentrant=False).backward()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        total(inputs[0])
    assert budgets == [None] * 3


@pytest.mark.parametrize("autocast", [True, False])
def test_an_fp32_head_takes_three_gemms_in_little_more_than_its_dw(gemms, backend, autocast):
    """dW takes 1000 MiB, and so does E under autocast, or else the early dW. There is no room for both."""
    hidden, weight, labels = large_head(4096, 2048, 128000, FP32).values()
    with only(1950 * MIB):
        with torch.autocast("cuda", BF16, enabled=autocast):
            loss = loss_head.linear_cross_entropy(hidden, weight, labels, backend=backend).loss
        loss.backward()
    assert gemms({"hidden": hidden, "weight": weight}) == pytest.approx(3)
