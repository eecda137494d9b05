"""The picks' levels, scores and entries of dZ. A program takes a few tokens, and their picks a stretch at a time.

Per-token values are columns, `[ROWS, 1]`. Programs past the last token repeat it, and store nothing.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Logits, Picks, Scored, Terms, Upstream
from .gradients import others_gradient
from .intrinsics import narrow
from .layout import (
    INVALID,
    LABEL_SLOT,
    LOGPROBS,
    MASS,
    NO_COLUMN,
    PICKS_PEAK,
    PICKS_REST,
    SUPPORT_SLOT,
    TAIL,
    TARGET,
    TOP,
)
from .numerics import LOG2E, LOWEST, NEG_INF, log1p, row_sums, times_slope, to_levels
from .scores import normaliser
from .strided import row_addresses, rows_of
from .terms import contiguous, whole_terms
from .tiles import launch, rows_per_program
from .totals import beside_top

_ROWS, _COLS = tl.constexpr(rows_per_program(4)), tl.constexpr(128)
_SIZES = ["tokens", "count", "id_count", "first", "cols"]


@triton.jit
def _token_numbers(tokens: tl.tensor) -> tl.tuple:
    numbers = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return tl.minimum(numbers, tokens - 1).to(tl.int64), numbers < tokens


@triton.jit
def _stretch(columns: tl.tensor, numbers: tl.tensor, exists: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tuple:
    """The next picks' places in all of the rows, their columns, and whether each starts a run."""
    lanes = start + tl.arange(0, _COLS)[None, :]
    places, inside = numbers * count + lanes, exists & (lanes < count)
    own = tl.load(columns + places, inside, NO_COLUMN)
    return places, own, (own != tl.load(columns + places - 1, inside & (lanes > 0), -1)) & (own != NO_COLUMN)


@triton.jit
def _run_goes_on(
    picks: tl.tuple, places: tl.tensor, end: tl.tensor, columns: tl.tensor, running: tl.tensor
) -> tl.tensor:
    return running & (tl.load(picks.columns + places, running & (places < end), -1) == columns)


@triton.jit
def _member_levels(picks: tl.tuple, places: tl.tensor, starts: tl.tensor, SUPPORTED: tl.constexpr) -> tl.tuple:
    """Which run starts have a probability, and their levels, with -inf elsewhere."""
    levels = tl.load(picks.levels + places, starts, NEG_INF)
    if SUPPORTED:
        starts &= (tl.load(picks.slots + places, starts, 0) == SUPPORT_SLOT) & (levels != NEG_INF)
    return starts, tl.where(starts, levels, NEG_INF)


@triton.jit
def _support_normaliser(
    picks: tl.tuple, numbers: tl.tensor, exists: tl.tensor, count: tl.tensor, gain: tl.tensor
) -> tl.tuple:
    peaks = tl.full((_ROWS, _COLS), LOWEST, tl.float32)
    for start in range(0, count, _COLS):
        places, _columns, starts = _stretch(picks.columns, numbers, exists, start, count)
        peaks = tl.maximum(peaks, _member_levels(picks, places, starts, True)[1])
    peak = tl.max(peaks, 1)[:, None]
    below, ties = tl.zeros((_ROWS, _COLS), tl.float32), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, _columns, starts = _stretch(picks.columns, numbers, exists, start, count)
        gaps = (_member_levels(picks, places, starts, True)[1] - peak) * gain
        below += tl.where(gaps == 0, 0.0, tl.exp(gaps))
        ties += tl.where(gaps == 0, 1.0, 0.0)
    return peak, (row_sums(below) + tl.maximum(row_sums(ties) - 1.0, 0.0))[:, None]


@triton.jit(do_not_specialize=_SIZES)
def score_picks_kernel(
    picks: tl.tuple,
    table: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    id_logprobs: tl.tensor,
    id_count: tl.int32,
    gain: tl.float32,
    tokens: tl.int32,
    count: tl.int32,
    SUPPORTED: tl.constexpr,
) -> None:
    numbers, exists = _token_numbers(tokens)
    table += numbers
    if SUPPORTED:
        peak, rest = _support_normaliser(picks, numbers, exists, count, gain)
        plain = rest
    else:
        # The label's score comes from `plain`, as in `finish`. Only a pick at the peak needs more digits.
        base, mass = tl.maximum(tl.load(table + TOP * pitch), LOWEST), tl.load(table + MASS * pitch)
        level = tl.load(table + TARGET * pitch)
        peak, plain = normaliser(base, mass, mass - 1.0, level, gain)
        rest = normaliser(base, mass, beside_top(mass, tl.load(table + TAIL * pitch)), level, gain)[1]
    peak = tl.where(tl.load(targets + numbers) == INVALID, float("nan"), peak)
    tl.store(table + PICKS_PEAK * pitch, peak, exists)
    tl.store(table + PICKS_REST * pitch, rest, exists)

    for start in range(0, count, _COLS):
        places, columns, running = _stretch(picks.columns, numbers, exists, start, count)
        gaps = (_member_levels(picks, places, running, SUPPORTED)[1] - peak) * gain
        scores = gaps - tl.where(gaps == 0, log1p(rest), log1p(plain))
        while tl.max(running.to(tl.int32)) != 0:
            slots = tl.load(picks.slots + places, running, SUPPORT_SLOT)
            tl.store(id_logprobs + numbers * id_count + slots, scores, slots >= 0)
            if SUPPORTED:
                tl.store(table + LOGPROBS * pitch + 0 * slots, scores, slots == LABEL_SLOT)
            places += 1
            running = _run_goes_on(picks, places, (numbers + 1) * count, columns, running)


@triton.jit(do_not_specialize=_SIZES)
def picks_gradient_kernel(
    picks: tl.tuple,
    table: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    upstream: tl.tuple,
    grad_ids: tl.tensor,
    id_count: tl.int32,
    out: tl.tuple,
    gain: tl.float32,
    chain: tl.float32,
    squash: tl.tensor,
    tokens: tl.int32,
    count: tl.int32,
    SUPPORTED: tl.constexpr,
) -> None:
    numbers, exists = _token_numbers(tokens)
    entries, largest_out, total_out = out
    table += numbers
    peak, rest = tl.load(table + PICKS_PEAK * pitch), tl.load(table + PICKS_REST * pitch)
    grad_label = tl.load(upstream.logprobs + numbers)

    leading, trailing = tl.zeros((_ROWS, _COLS), tl.float32), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(picks.columns, numbers, exists, start, count)
        running, levels = _member_levels(picks, places, starts, SUPPORTED)
        grads, walked = tl.zeros((_ROWS, _COLS), tl.float32), places
        while tl.max(running.to(tl.int32)) != 0:
            slots = tl.load(picks.slots + walked, running, SUPPORT_SLOT)
            grads += tl.where(slots == LABEL_SLOT, grad_label, 0.0)
            if grad_ids is not None:
                grads += tl.load(grad_ids + numbers * id_count + slots, slots >= 0, 0.0)
            walked += 1
            running = _run_goes_on(picks, walked, (numbers + 1) * count, columns, running)
        tl.store(entries + places, grads, starts)
        leads = ((levels - peak) * gain == 0) & (rest < 1.0)
        leading += tl.where(leads, grads, 0.0)
        trailing += tl.where(leads, 0.0, grads)
    behind = row_sums(trailing)[:, None]
    total = behind + row_sums(leading)[:, None]
    tl.debug_barrier()

    ref, linear, slope, entry = whole_terms(table, pitch, tl.zeros_like(peak), upstream, numbers, chain, squash)
    dense = Terms(ref, linear, None if upstream.entropy is None else slope, None, None)
    target, largest = tl.load(targets + numbers), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(picks.columns, numbers, exists, start, count)
        gaps = (_member_levels(picks, places, starts, SUPPORTED)[1] - peak) * gain
        grads, levels = tl.load(entries + places, starts, 0.0), tl.load(picks.levels + places, starts, 0.0)
        # Where one pick has most of the mass, its 1 - p is the others' mass and not a subtraction.
        leads = (gaps == 0) & (rest < 1.0)
        own = tl.where(leads, (grads * rest - behind) / (1.0 + rest), grads - tl.exp(gaps) / (1.0 + rest) * total)
        own = times_slope(own * chain, levels, squash)
        own += tl.where(columns == target, entry, others_gradient(levels, None, None, gain * LOG2E, squash, dense))
        own = tl.where(starts, own, 0.0)
        tl.debug_barrier()
        tl.store(entries + places, own, exists & (places < (numbers + 1) * count))
        largest = tl.maximum(largest, tl.where(own == own, tl.abs(own), float("inf")))  # A maximum drops NaN.
    tl.store(largest_out + numbers, tl.max(largest, 1)[:, None], exists)
    tl.store(total_out + numbers, total, exists)


@triton.jit(do_not_specialize=_SIZES)
def read_picks_kernel(logits: tl.tuple, picks: tl.tuple, squash: tl.tensor, tokens: tl.int32, count: tl.int32) -> None:
    numbers, exists = _token_numbers(tokens)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(picks.columns, numbers, exists, start, count)
        raw = tl.load(row_addresses(logits, numbers, columns), starts, 0.0)
        tl.store(picks.levels + places, to_levels(raw.to(tl.float32), squash), starts)


@triton.jit(do_not_specialize=_SIZES)
def put_picks_kernel(
    out: tl.tuple,
    columns: tl.tensor,
    entries: tl.tensor,
    first: tl.int32,
    cols: tl.int32,
    tokens: tl.int32,
    count: tl.int32,
) -> None:
    numbers, exists = _token_numbers(tokens)
    for start in range(0, count, _COLS):
        places, own, starts = _stretch(columns, numbers, exists, start, count)
        writes = starts & (own >= first) & (own < first + cols)
        values = tl.zeros((_ROWS, _COLS), tl.float32) if entries is None else tl.load(entries + places, writes, 0.0)
        tl.store(row_addresses(out, numbers, own - first), narrow(values, out.base.dtype.element_ty), writes)


def _launch(kernel: Any, columns: Tensor, *args: Any, **options: Any) -> None:
    launch(kernel, math.ceil(len(columns) / _ROWS.value), *args, *columns.shape, **options)


def score_picks(scored: Scored, picks: Picks, id_logprobs: Tensor) -> None:
    table, targets, transform, supported = scored
    arguments = (picks, table, table.stride(0), targets, id_logprobs, id_logprobs.shape[1], transform.gain)
    _launch(score_picks_kernel, picks.columns, *arguments, SUPPORTED=supported)


def picks_gradient(
    scored: Scored, picks: Picks, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    table, targets, transform, supported = scored
    out = torch.empty_like(picks.levels), table.new_empty(len(targets)), table.new_empty(len(targets))
    _launch(
        picks_gradient_kernel,
        picks.columns,
        *(picks, table, table.stride(0), targets, contiguous(upstream)),
        *((None, 0) if grad_ids is None else (grad_ids.contiguous(), grad_ids.shape[1])),
        *(out, transform.gain, transform.chain, transform.squash),
        SUPPORTED=supported,
    )
    return out


def read_picks(logits: Logits, picks: Picks) -> None:
    _launch(read_picks_kernel, picks.columns, rows_of(logits.values), picks, logits.transform.squash)


def put_picks(out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
    _launch(put_picks_kernel, columns, rows_of(out), columns, entries, first, out.shape[-1])
