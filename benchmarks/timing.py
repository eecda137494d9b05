"""Time and peak memory of several ways to do one job on a GPU."""

from __future__ import annotations

import gc
import math
import random
import statistics
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]

# A card's clocks swing for a while after its load changes. The first third of a burst is not timed.
_BURST_MS = 300.0
# Those swings are a small part of a step this long, so one run of it is enough.
_LONG_STEP_MS = 250.0


def peak_gib(step: Step) -> float:
    """The most that one step holds above what was allocated before it, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def _mean_ms(step: Step, repeats: int, lead_in: bool = True) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    gc.disable()  # As timeit does: a full collection takes as long as a burst, whoever made the garbage.
    try:
        for _ in range(math.ceil(repeats / 2) if lead_in else 0):
            step()
        start.record()
        for _ in range(repeats):
            step()
        end.record()
    finally:
        gc.enable()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def median_ms(
    steps: Mapping[str, Step], rounds: int, agree: Callable[[float], float] = float, burst_ms: float = _BURST_MS
) -> dict[str, float]:
    """The steps take turns in shuffled order: a card's clocks depend on what it has just run.

    `agree` gives every rank the same time, so that all repeat a step equally often.
    """
    names = list(steps)
    first = {name: agree(_mean_ms(step, 1, lead_in=False)) for name, step in steps.items()}
    if min(first.values()) > _LONG_STEP_MS:
        return first
    repeats = {name: math.ceil(burst_ms * 2 / 3 / agree(_mean_ms(step, 1))) for name, step in steps.items()}
    times: dict[str, list[float]] = {name: [] for name in names}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(names, len(names)):
            times[name].append(agree(_mean_ms(steps[name], repeats[name])))
    return {name: statistics.median(values) for name, values in times.items()}
