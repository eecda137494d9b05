"""Time and peak memory of several ways to do one job on a GPU."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]

# Long enough for the card to reach the clocks that its power limit allows.
_BURST_MS = 120.0


def peak_gib(step: Step) -> float:
    """The most that one step holds above what was allocated before it, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def _mean_ms(step: Step, repeats: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def median_ms(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """The steps take turns, each round starting one later, so that all of them meet the card at every temperature."""
    names = list(steps)
    repeats = {name: math.ceil(_BURST_MS / _mean_ms(step, 1)) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_mean_ms(steps[name], repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}
