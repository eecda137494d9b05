"""Stray accesses, streams, long runs and real sizes."""

import math
import os
import random
import re
import shutil
import subprocess
import sys

import pytest
import torch

import loss_head
from harness import DEVICE, assert_gradients, expect, gradients, head, large_head, pair, randn, same_bits
from processes import SUPPORT

pytestmark = pytest.mark.gpu


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    "part", ["descriptors", "pointers", "fp32", "others", "plans", "options", "sampled", "one pass"]
)
def test_memcheck_finds_only_the_planted_fault(part):
    """Without torch's pool, each tensor is an allocation of its own."""
    command = [
        "compute-sanitizer",
        "--padding",
        "1024",
        "--kernel-name",
        "regex=^[a-z_]+_kernel$",
        "--show-backtrace",
        "no",
    ]
    command += ["--report-api-errors", "no", sys.executable, str(SUPPORT / "ragged.py"), part]
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run(command, capture_output=True, text=True, env=variables)
    report = (process.stdout + process.stderr)[-3000:]
    if "Device not supported" in process.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert "launched all" in process.stdout, report
    assert set(re.findall(r"=+ +at (\w+_kernel)", process.stdout)) == {"planted_kernel"}, report


@pytest.mark.parametrize("name", ["linear_logprobs", "linear_cross_entropy", "linear_jsd"])
def test_two_side_streams_at_once(name):
    """Each stream gets its inputs late, so work queued on any other stream would read NaN."""
    batches = [(pair if name == "linear_jsd" else head)(2500, 256, 4001, ignored=0.1) for _ in range(2)]
    options = {"reduction": "none"} if name == "linear_jsd" else {}
    masked = randn(2500) * (randn(2500) > 0)
    upstream = {"logprobs" if name == "linear_logprobs" else "loss": randn() if "entropy" in name else masked}

    def step(inputs, skip_ignored):
        result = getattr(loss_head, name)(**inputs, **options, skip_ignored=skip_ignored)
        return [result.entropy, *gradients(result, upstream, inputs).values()]

    expected = [step(inputs, bool(index)) for index, inputs in enumerate(batches)]
    late = [torch.full_like(inputs["hidden"], math.nan) for inputs in batches]
    torch.cuda.synchronize()
    actual = []
    for index, (inputs, hidden) in enumerate(zip(batches, late)):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            hidden.copy_(inputs["hidden"].detach()).requires_grad_()
            weight = inputs["weight"].detach().requires_grad_()
            actual += step(inputs | {"hidden": hidden, "weight": weight}, bool(index))
    torch.cuda.synchronize()
    assert all(map(same_bits, actual, expected[0] + expected[1]))


def test_a_cuda_graph_skips_other_rows_in_each_replay():
    inputs, upstream = large_head(4224, 1024, 16896), {"logprobs": randn(4224)}

    def step():
        return gradients(loss_head.linear_logprobs(**inputs), upstream, inputs)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        actual = step()
    for keep in (0.5, 0.0, 1.0, 0.01):
        upstream["logprobs"].copy_(randn(4224) * (torch.rand(4224) < keep).to(DEVICE))
        graph.replay()
        assert_gradients(actual, expect("linear_logprobs", inputs, upstream)[1], inputs, 4e-3)


def test_1000_lengths_compile_nothing_and_hold_nothing(monkeypatch):
    """The first two steps show each plan. They are too short for our own dX and dW, which later ones get."""
    import triton

    inputs, compiled = large_head(12000, 1024, 32000), []

    def step(tokens, budget=None):
        hidden, labels = inputs["hidden"][-tokens:], inputs["labels"][-tokens:].clone()
        labels[1 :: 2 + tokens % 5] = -100
        operands = hidden, inputs["weight"], labels
        loss = loss_head.linear_cross_entropy(*operands, memory_budget=budget).loss
        loss = loss + loss_head.linear_logprobs(*operands, memory_budget=budget).logprobs[::2].mean()
        # Autograd's own thread may let go of the gradients a moment after they are returned.
        with torch.autograd.set_multithreading_enabled(False):
            return all(grad.isfinite().all() for grad in torch.autograd.grad(loss, operands[:2]))

    assert step(300)
    assert step(700, 12_000_000)
    real = triton.JITFunction._do_compile
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda *args: (compiled.append(args[:2]), real(*args))[1])
    held, lengths = torch.cuda.memory_allocated(), random.Random(0)
    peaks = []
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        for tokens in (12000, *(lengths.randint(1, 12000) for _ in range(499))):
            assert step(tokens)
            assert torch.cuda.memory_allocated() == held
        peaks.append(torch.cuda.max_memory_allocated())
    assert compiled == []
    assert peaks[1] <= 1.02 * peaks[0]
    torch.cuda.empty_cache()


def test_logprobs_have_the_same_bits_at_a_real_size():
    hidden, weight, labels = large_head(8191, 1024, 151936).values()

    def scores(rows=slice(None), weight=weight, **options):
        return loss_head.linear_logprobs(hidden[rows], weight, labels[rows], **options).logprobs.detach()

    whole = scores(memory_budget=math.inf)
    assert same_bits(scores(), whole)
    assert same_bits(scores(memory_budget=2**26), whole)
    assert same_bits(scores(weight=weight.detach()), whole)
    with torch.no_grad():
        assert same_bits(torch.cat([scores(slice(start, start + 1000)) for start in range(0, 8191, 1000)]), whole)
        assert same_bits(scores(slice(8190, None)), whole[8190:])
    torch.cuda.empty_cache()
