"""The selected columns' logits, scores and entries of dZ. A run is a token's entries that name one column.

A program takes a few tokens, and walks their entries a stretch of `_COLS` at a time. Per-token values have the shape
`[ROWS, 1]`. Rows past the last token repeat it, and store nothing.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Logits, Scored, Selected, Terms, Upstream
from .gradients import non_target_gradient
from .intrinsics import narrow
from .launcher import launch
from .layout import (
    LABEL_SLOT,
    LOGPROBS,
    MASS,
    NO_COLUMN,
    SELECTED_PEAK,
    SELECTED_REST,
    SUPPORT_PEAK,
    SUPPORT_REST,
    SUPPORT_SLOT,
    TAIL,
    TARGET,
    TARGET_PROB,
    TOP,
)
from .numerics import LOG2E, LOWEST, NEG_INF, log1p, row_sums, tempered, times_slope, to_unscaled_logits
from .scores import normaliser
from .strided import row_addresses, rows_of
from .terms import contiguous, whole_terms
from .tiles import rows_per_program
from .totals import beside_top

_ROWS, _COLS = tl.constexpr(rows_per_program(4)), tl.constexpr(128)
_SIZES = ["tokens", "count", "id_count", "first", "cols"]


@triton.jit
def _token_numbers(tokens: tl.tensor) -> tl.tuple:
    numbers = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return tl.minimum(numbers, tokens - 1).to(tl.int64), numbers < tokens


@triton.jit
def _stretch(columns: tl.tensor, numbers: tl.tensor, exists: tl.tensor, start: tl.tensor, count: tl.tensor) -> tl.tuple:
    """Returns the flat indices of the stretch from `start`, its columns, and whether each entry starts a run."""
    lanes = start + tl.arange(0, _COLS)[None, :]
    places, inside = numbers * count + lanes, exists & (lanes < count)
    own = tl.load(columns + places, inside, NO_COLUMN)
    return places, own, (own != tl.load(columns + places - 1, inside & (lanes > 0), -1)) & (own != NO_COLUMN)


@triton.jit
def _run_goes_on(
    selected: tl.tuple, places: tl.tensor, end: tl.tensor, columns: tl.tensor, running: tl.tensor
) -> tl.tensor:
    return running & (tl.load(selected.columns + places, running & (places < end), -1) == columns)


@triton.jit
def _member_logits(selected: tl.tuple, places: tl.tensor, starts: tl.tensor, SUPPORTED: tl.constexpr) -> tl.tuple:
    """Returns which run starts have a probability, and their unscaled logits, with -inf in all other entries."""
    unscaled_logits = tl.load(selected.unscaled_logits + places, starts, NEG_INF)
    if SUPPORTED:
        starts &= (tl.load(selected.slots + places, starts, 0) == SUPPORT_SLOT) & (unscaled_logits != NEG_INF)
    return starts, tl.where(starts, unscaled_logits, NEG_INF)


@triton.jit
def _support_normaliser(
    selected: tl.tuple, numbers: tl.tensor, exists: tl.tensor, count: tl.tensor, logit_factor: tl.tensor
) -> tl.tuple:
    peaks = tl.full((_ROWS, _COLS), LOWEST, tl.float32)
    for start in range(0, count, _COLS):
        places, _columns, starts = _stretch(selected.columns, numbers, exists, start, count)
        peaks = tl.maximum(peaks, _member_logits(selected, places, starts, True)[1])
    peak = tl.max(peaks, 1)[:, None]
    below, ties = tl.zeros((_ROWS, _COLS), tl.float32), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, _columns, starts = _stretch(selected.columns, numbers, exists, start, count)
        gaps = (_member_logits(selected, places, starts, True)[1] - peak) * logit_factor
        below += tl.where(gaps == 0, 0.0, tl.exp(gaps))
        ties += tl.where(gaps == 0, 1.0, 0.0)
    return peak, (row_sums(below) + tl.maximum(row_sums(ties) - 1.0, 0.0))[:, None]


@triton.jit(do_not_specialize=_SIZES)
def score_selected_kernel(
    selected: tl.tuple,
    token_stats: tl.tensor,
    pitch: tl.int64,
    id_logprobs: tl.tensor,
    id_count: tl.int32,
    transform: tl.tuple,
    tokens: tl.int32,
    count: tl.int32,
    SUPPORTED: tl.constexpr,
) -> None:
    numbers, exists = _token_numbers(tokens)
    token_stats += numbers
    logit_factor = tempered(transform.logit_factor, transform, numbers, None)
    if SUPPORTED:
        peak, rest = _support_normaliser(selected, numbers, exists, count, logit_factor)
        plain = rest
    else:
        # `plain` is the remainder that `finish` uses, so an id equal to the label gets the label's score. Only a column
        # at the peak needs the further digits that TAIL gives to `rest`.
        base, mass = tl.maximum(tl.load(token_stats + TOP * pitch), LOWEST), tl.load(token_stats + MASS * pitch)
        unscaled_logit = tl.load(token_stats + TARGET * pitch)
        peak, plain = normaliser(base, mass, mass - 1.0, unscaled_logit, logit_factor)
        rest = normaliser(
            base, mass, beside_top(mass, tl.load(token_stats + TAIL * pitch)), unscaled_logit, logit_factor
        )[1]
    # A token without a softmax, or with an invalid label or id, gets NaN even where its support alone is finite.
    target_prob = tl.load(token_stats + TARGET_PROB * pitch)
    peak = tl.where(target_prob == target_prob, peak, target_prob)
    tl.store(token_stats + (SUPPORT_PEAK if SUPPORTED else SELECTED_PEAK) * pitch, peak, exists)
    tl.store(token_stats + (SUPPORT_REST if SUPPORTED else SELECTED_REST) * pitch, rest, exists)

    for start in range(0, count, _COLS):
        places, columns, running = _stretch(selected.columns, numbers, exists, start, count)
        gaps = (_member_logits(selected, places, running, SUPPORTED)[1] - peak) * logit_factor
        scores = gaps - tl.where(gaps == 0, log1p(rest), log1p(plain))
        while tl.max(running.to(tl.int32)) != 0:
            slots = tl.load(selected.slots + places, running, SUPPORT_SLOT)
            tl.store(id_logprobs + numbers * id_count + slots, scores, slots >= 0)
            if SUPPORTED:
                tl.store(token_stats + LOGPROBS * pitch + 0 * slots, scores, slots == LABEL_SLOT)
            places += 1
            running = _run_goes_on(selected, places, (numbers + 1) * count, columns, running)


@triton.jit(do_not_specialize=_SIZES)
def selected_gradient_kernel(
    selected: tl.tuple,
    token_stats: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    upstream: tl.tuple,
    grad_ids: tl.tensor,
    id_count: tl.int32,
    out: tl.tuple,
    transform: tl.tuple,
    tokens: tl.int32,
    count: tl.int32,
    SUPPORTED: tl.constexpr,
) -> None:
    numbers, exists = _token_numbers(tokens)
    entries, largest_out, total_out = out
    token_stats += numbers
    logit_factor = tempered(transform.logit_factor, transform, numbers, None)
    peak = tl.load(token_stats + (SUPPORT_PEAK if SUPPORTED else SELECTED_PEAK) * pitch)
    rest = tl.load(token_stats + (SUPPORT_REST if SUPPORTED else SELECTED_REST) * pitch)
    grad_label = tl.load(upstream.logprobs + numbers)
    grad_factor = tempered(transform.grad_factor, transform, numbers, None)

    leading, trailing = tl.zeros((_ROWS, _COLS), tl.float32), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(selected.columns, numbers, exists, start, count)
        running, unscaled_logits = _member_logits(selected, places, starts, SUPPORTED)
        grads, walked = tl.zeros((_ROWS, _COLS), tl.float32), places
        while tl.max(running.to(tl.int32)) != 0:
            slots = tl.load(selected.slots + walked, running, SUPPORT_SLOT)
            grads += tl.where(slots == LABEL_SLOT, grad_label, 0.0)
            if grad_ids is not None:
                grads += tl.load(grad_ids + numbers * id_count + slots, slots >= 0, 0.0)
            walked += 1
            running = _run_goes_on(selected, walked, (numbers + 1) * count, columns, running)
        tl.store(entries + places, grads, starts)
        leads = ((unscaled_logits - peak) * logit_factor == 0) & (rest < 1.0)
        leading += tl.where(leads, grads, 0.0)
        trailing += tl.where(leads, 0.0, grads)
    behind = row_sums(trailing)[:, None]
    total = behind + row_sums(leading)[:, None]
    tl.debug_barrier()

    exp_offset, linear, slope, entry = whole_terms(
        token_stats, pitch, tl.zeros_like(peak), upstream, numbers, transform
    )
    dense = Terms(exp_offset, linear, None if upstream.entropy is None else slope, None, None)
    target, largest = tl.load(targets + numbers), tl.zeros((_ROWS, _COLS), tl.float32)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(selected.columns, numbers, exists, start, count)
        gaps = (_member_logits(selected, places, starts, SUPPORTED)[1] - peak) * logit_factor
        grads, unscaled_logits = (
            tl.load(entries + places, starts, 0.0),
            tl.load(selected.unscaled_logits + places, starts, 0.0),
        )
        # Where one column has most of the mass, 1 - p would cancel, so it is taken as `rest / (1 + rest)`.
        leads = (gaps == 0) & (rest < 1.0)
        own = tl.where(leads, (grads * rest - behind) / (1.0 + rest), grads - tl.exp(gaps) / (1.0 + rest) * total)
        own = times_slope(own * grad_factor, unscaled_logits, transform.tanh_scale)
        own += tl.where(
            columns == target,
            entry,
            non_target_gradient(unscaled_logits, None, None, logit_factor * LOG2E, transform.tanh_scale, dense),
        )
        own = tl.where(starts, own, 0.0)
        tl.debug_barrier()
        tl.store(entries + places, own, exists & (places < (numbers + 1) * count))
        # NaN counts as infinity here, because `tl.maximum` would drop it.
        largest = tl.maximum(largest, tl.where(own == own, tl.abs(own), float("inf")))
    tl.store(largest_out + numbers, tl.max(largest, 1)[:, None], exists)
    tl.store(total_out + numbers, total, exists)


@triton.jit(do_not_specialize=_SIZES)
def read_selected_kernel(
    logits: tl.tuple, selected: tl.tuple, transform: tl.tuple, tokens: tl.int32, count: tl.int32
) -> None:
    numbers, exists = _token_numbers(tokens)
    for start in range(0, count, _COLS):
        places, columns, starts = _stretch(selected.columns, numbers, exists, start, count)
        raw = tl.load(row_addresses(logits, numbers, columns), starts, 0.0)
        tl.store(
            selected.unscaled_logits + places, to_unscaled_logits(raw.to(tl.float32), transform.tanh_scale), starts
        )


@triton.jit(do_not_specialize=_SIZES)
def put_selected_kernel(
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


def score_selected(scored: Scored, selected: Selected, id_logprobs: Tensor) -> None:
    token_stats, _, transform, supported = scored
    arguments = (selected, token_stats, token_stats.stride(0), id_logprobs, id_logprobs.shape[1], transform)
    _launch(score_selected_kernel, selected.columns, *arguments, SUPPORTED=supported)


def selected_gradient(
    scored: Scored, selected: Selected, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    token_stats, targets, transform, supported = scored
    out = (
        torch.empty_like(selected.unscaled_logits),
        token_stats.new_empty(len(targets)),
        token_stats.new_empty(len(targets)),
    )
    _launch(
        selected_gradient_kernel,
        selected.columns,
        *(selected, token_stats, token_stats.stride(0), targets, contiguous(upstream)),
        *((None, 0) if grad_ids is None else (grad_ids.contiguous(), grad_ids.shape[1])),
        *(out, transform),
        SUPPORTED=supported,
    )
    return out


def read_selected(logits: Logits, selected: Selected) -> None:
    _launch(read_selected_kernel, selected.columns, rows_of(logits.values), selected, logits.transform)


def put_selected(out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
    _launch(put_selected_kernel, columns, rows_of(out), columns, entries, first, out.shape[-1])
