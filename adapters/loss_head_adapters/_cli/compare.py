"""`loss-head compare`: whether a program gets its stock results under the patch, and what it saves."""

from __future__ import annotations

import functools
import json
import math
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._run.launch import require_startup_file
from .._run.recorder import Record
from .trial import run_steps

# The relative differences of the loss and of the gradient norm that the stock head's rounding explains at step 1.
_ALLOWED_IN_FP32, _ALLOWED_IN_16_BITS = (1e-3, 1e-2), (1e-2, 3e-2)
# Later steps start from weights that differ a little too.
_LATER_FACTOR = 4
# A policy loss may be near 0, as a difference of larger terms. A smaller loss counts as this large.
_LEAST_LOSS = 0.1


class _Gap(NamedTuple):
    size: float  # This is a multiple of the difference that is allowed.
    place: str


def compare(command: Sequence[str], options: dict[str, Any], steps: int, as_json: bool) -> int:
    require_startup_file(command)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # Exiting ends the program's processes too.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    run = functools.partial(run_steps, command=command, options=options, steps=steps, started=time.time())
    stock, patched = run("stock"), run("patched")
    is_exact = patched[0].is_fp32 and not (options.get("grad_samples") or options.get("grad_tolerance"))
    allowed = _ALLOWED_IN_FP32 if is_exact else _ALLOWED_IN_16_BITS
    gap, reporter = _largest_gap(stock, patched, allowed), max(patched, key=lambda record: record.served[-1])
    *_, earlier, served = 0, *reporter.served
    is_served = served > earlier  # A head may be served at first, and then go back to the stock path.
    if not is_served:
        verdict = "The head was not served in the last step." if served else "The head was not served."
    elif not any(math.isfinite(norm + (loss or 0)) for loss, norm in zip(stock[0].losses, stock[0].grad_norms)):
        gap, verdict = gap._replace(size=math.inf), "No stock step has a finite loss and gradient to compare with."
    elif gap.size <= 1:
        verdict = "The runs agree, within the stock head's own rounding."
    elif _largest_gap(stock, run("second stock"), allowed).size > min(gap.size / 4, 1):
        verdict = (
            f"The runs differ in {gap.place}, but so do two stock runs: the program does not repeat itself. "
            "Seed all of its randomness, and compare again."
        )
    else:
        verdict = f"The runs differ in {gap.place}, and two stock runs agree: loss-head changes this program's results."
    summaries = {"stock": _summary(stock), "patched": _summary(patched)}
    print(_table(summaries["stock"], summaries["patched"], patched[0].device))
    if stock[0].action:
        print(f"Each run was stopped after step {len(stock[0].losses)}, before the program could {stock[0].action}.")
    print(f"The patched run {reporter.summary or 'served 0'}.\n{verdict}")
    if as_json:
        summaries["patched"] |= {"served": served, "declined": reporter.declined}
        result = json.dumps({"agree": gap.size <= 1, **summaries})
        print(json.dumps(json.loads(result, parse_constant=lambda _: None)))  # JSON has no NaN.
    return 0 if is_served and gap.size <= 1 else 1


def _largest_gap(first: list[Record], second: list[Record], allowed: tuple[float, float]) -> _Gap:
    if len(first[0].losses) != len(second[0].losses):
        return _Gap(math.inf, "their number of steps")
    gaps = []
    for one, other in zip(first, second):
        for step, values in enumerate(zip(one.losses, other.losses, one.grad_norms, other.grad_norms), 1):
            factor = 1 if step == 1 else _LATER_FACTOR
            loss, norm = _relative(*values[:2], _LEAST_LOSS), _relative(*values[2:], 1e-8)
            gaps.append(_Gap(loss / allowed[0] / factor, f"the loss of step {step}"))
            gaps.append(_Gap(norm / allowed[1] / factor, f"the gradient norm of step {step}"))
    return max(gaps, key=lambda gap: gap.size)


def _relative(one: float | None, other: float | None, least: float) -> float:
    if one is None or other is None or not math.isfinite(one + other):
        return 0.0 if repr(one) == repr(other) else math.inf
    return abs(one - other) / max(abs(one), abs(other), least)


def _summary(records: list[Record]) -> dict[str, Any]:
    """The losses are the mean of the ranks'. The time leaves out the first step, which includes the start."""
    steps = ([loss for loss in step if loss is not None] for step in zip(*(record.losses for record in records)))
    first = records[0]
    return {
        "losses": [sum(losses) / len(losses) if losses else math.nan for losses in steps],
        "grad_norms": first.grad_norms,
        "step_seconds": statistics.median_low(first.seconds[1:] or first.seconds),
        "peak_bytes": max(record.peak_bytes for record in records),
    }


def _table(stock: dict[str, Any], patched: dict[str, Any], device: str) -> str:
    lines = [f"{'':12}{'loss':>24}{'gradient norm':>24}", f"{'step':12}" + f"{'stock':>12}{'patched':>12}" * 2]
    columns = stock["losses"], patched["losses"], stock["grad_norms"], patched["grad_norms"]
    lines += [f"{step:<12}" + "".join(f" {x:11.6g}" for x in row) for step, row in enumerate(zip(*columns), 1)]
    lines += ["", f"{'':12}{'stock':>12}{'patched':>12}    on {device}"]
    lines.append("step time   " + "".join(f"{1000 * run['step_seconds']:9.1f} ms" for run in (stock, patched)))
    lines.append("peak memory " + "".join(f"{run['peak_bytes'] / 2**30:8.2f} GiB" for run in (stock, patched)))
    return "\n".join([*lines, ""])
