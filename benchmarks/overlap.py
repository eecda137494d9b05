"""Measures how much of dX's all-reduce one rank hides behind dW, on one GPU.

In place of the all-reduce, a kernel on a side stream holds some multiprocessors for a fixed time, as NCCL's does.
"""

from __future__ import annotations

import argparse
import functools
import types
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import triton
import triton.language as tl

import command_line
import jobs
import loss_head
import timing

_JOB, _RANKS = jobs.JOBS["ce-shard"], 4
_COLLECTIVE_MS = 3
_HELD = (0, 16, 32)


@triton.jit
def _wait_kernel(finished: tl.tensor, nanoseconds: tl.int32) -> None:
    now = tl.extra.cuda.globaltimer()
    deadline = now + nanoseconds
    while now < deadline:
        now = tl.extra.cuda.globaltimer()
    tl.store(finished, now)


def race(rounds: int) -> None:
    inputs, side = jobs.make_inputs(_JOB, torch.device("cuda")), torch.cuda.Stream(priority=-1)
    finished = torch.zeros(1, dtype=torch.int64, device="cuda")
    operands: Any = inputs[:3]

    def all_reduce(held: int, *_: Any, **__: Any) -> Any:
        side.wait_stream(torch.cuda.current_stream())
        if held:  # A GEMM needs all of a multiprocessor's registers, so it cannot share one with these programs.
            with torch.cuda.stream(side):
                _wait_kernel[(held,)](finished, _COLLECTIVE_MS * 10**6, num_warps=32)
        return types.SimpleNamespace(wait=lambda: torch.cuda.current_stream().wait_stream(side))

    def step(held: int) -> None:
        with mock.patch.object(dist, "all_reduce", functools.partial(all_reduce, held)):
            scores: Any = loss_head.linear_logprobs(*operands, skip_ignored=False, vocab_group=dist.group.WORLD)
            torch.autograd.grad(scores.logprobs, inputs.leaves, inputs.upstream)

    steps = {str(held): functools.partial(step, held) for held in _HELD}
    for run in steps.values():
        run()
    times = timing.median_ms(steps, rounds)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    print(f"{torch.cuda.get_device_name()}: one rank of {_RANKS}, {_JOB.tokens} x {_JOB.width} x {_JOB.vocab}")
    print(f"forward and backward take {times['0']:.2f} ms alone")
    for held in _HELD[1:]:
        added, share = times[str(held)] - times["0"], _COLLECTIVE_MS * held / multiprocessors
        print(
            f"{_COLLECTIVE_MS} ms on {held} multiprocessors add {added:.2f} ms; that share of the card is {share:.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the median is over this many turns (default: 7)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    command_line.require_gpu(parser)

    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=_RANKS)
    race(arguments.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
