"""Kernels on logits that already exist: one read in forward, one read and one write in backward."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Logits, Terms, Upstream
from .._table import Row, Wanted, token_pitch
from .gradients import gradient_of
from .intrinsics import narrow
from .layout import (
    EARLIER,
    IGNORED,
    TARGET,
    WANT_TOP1,
)
from .numerics import LOG2E, NEG_INF, row_sums, to_levels
from .scores import write_scores
from .strided import row_addresses, rows_of
from .terms import contiguous, whole_terms
from .tiles import launch
from .tokens import to_targets
from .totals import empty, merge, rebase, store_totals, summarise

_LANES, _STEPS, _SCORE_WARPS = 1024, 8, 4
_GRADIENT_COLS, _GRADIENT_WARPS = 4096, 4


@triton.jit
def _across_lanes(values: tl.tensor) -> tl.tensor:
    return tl.sum(row_sums(values[None, :]))


@triton.jit(do_not_specialize=["labels", "ignore_index"])
def score_logits_kernel(
    logits: tl.tuple,
    labels: tl.tensor,
    ignore_index: tl.int64,
    targets: tl.tensor,
    table: tl.tensor,
    pitch: tl.int64,
    vocab: tl.int32,
    natural_gain: tl.float32,
    gain: tl.float32,
    squash: tl.tensor,
    per_column: tl.float32,
    WANTED: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Each lane keeps totals of its own columns, so threads meet only at the target and at the end of the row."""
    row = tl.program_id(0)
    target = to_targets(tl.load(labels + row), vocab, ignore_index)
    tl.store(targets + row, target)
    table += row
    lanes, steps = tl.arange(0, LANES), tl.arange(0, STEPS)[None, :] * LANES
    addresses = row_addresses(logits, row, lanes[:, None] + steps)
    totals = empty(tl.full((LANES,), NEG_INF, tl.float32))

    for start in range(0, tl.where(target == IGNORED, 0, vocab), LANES * STEPS):
        # Comparing the constant steps with a bound for each lane spares registers for the column numbers.
        room, to_target = vocab - start - lanes, target - start - lanes
        exists, is_target = steps < room[:, None], steps == to_target[:, None]
        raw = tl.load(
            addresses + tl.cast(start, tl.int64) * logits.step, lanes[:, None] + steps < vocab - start, NEG_INF
        )
        levels = to_levels(raw.to(tl.float32), squash)
        if squash is not None:
            levels = tl.where(exists, levels, NEG_INF)
        if (target >= start) & (target < start + LANES * STEPS):
            tl.store(table + TARGET * pitch, tl.sum(tl.sum(tl.where(is_target, levels, 0.0), 1)))
            if WANT_TOP1 & WANTED:
                earlier = tl.max(tl.where(steps < to_target[:, None], levels, NEG_INF), 1)
                tl.store(table + EARLIER * pitch, tl.max(tl.maximum(earlier, totals[0])))
            levels = tl.where(is_target, NEG_INF, levels)
        more, _exps = summarise(
            levels, tl.max(levels, 1), tl.sum((exists & ~is_target).to(tl.int32), 1), gain, per_column, WANTED
        )
        totals = merge(totals, more, gain, WANTED)

    top = tl.max(totals[0])
    _, mass, moment, tail, squares, depth, share = rebase(totals, top, gain, WANTED)
    sums = (
        _across_lanes(mass),
        _across_lanes(moment),
        _across_lanes(tail),
        _across_lanes(squares),
        _across_lanes(depth),
        _across_lanes(share),
    )
    store_totals(table, pitch, None, (top,) + sums, WANTED)
    tl.debug_barrier()
    one = tl.zeros((1,), tl.int32)
    write_scores(table + one, pitch, one + target, one == 0, natural_gain, squash, per_column, WANTED)


def score_logits(logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted) -> Tensor:
    transform, table = logits.transform, labels.new_zeros(len(Row), token_pitch(len(labels)), dtype=torch.float32)
    if len(labels):
        launch(
            score_logits_kernel,
            len(labels),
            *(rows_of(logits.values), labels.contiguous(), ignore_index, logits.targets, table, table.stride(0)),
            *(logits.columns, transform.gain, transform.gain * LOG2E.value, transform.squash, 1 / logits.vocab),
            WANTED=wanted.value,
            LANES=_LANES,
            STEPS=_STEPS,
            num_warps=_SCORE_WARPS,
        )
    return table


@triton.jit
def logits_gradient_kernel(
    logits: tl.tuple,
    out: tl.tuple,
    targets: tl.tensor,
    table: tl.tensor,
    pitch: tl.int64,
    upstream: tl.tuple,
    vocab: tl.int32,
    cols: tl.int32,
    chain: tl.float32,
    gain: tl.float32,
    squash: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    col_tiles = tl.cdiv(cols, COLS)
    row, col_tile = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles
    target = tl.load(targets + row)
    columns = col_tile * COLS + tl.arange(0, COLS)[None, :]
    scored = columns < tl.where(target == IGNORED, 0, vocab)
    levels = to_levels(tl.load(row_addresses(logits, row, columns), scored, 0.0).to(tl.float32), squash)

    ref, linear, slope, entry = whole_terms(
        table + row, pitch, tl.load(upstream.logprobs + row), upstream, row, chain, squash
    )
    terms = Terms(ref, linear, None if upstream.entropy is None else slope, None, entry)
    local_target = tl.zeros((1,), tl.int32) + (target - col_tile * COLS)
    values = gradient_of(levels, local_target, None, None, gain, squash, terms)
    values = tl.where(scored, values, 0.0)
    tl.store(row_addresses(out, row, columns), narrow(values, out.base.dtype.element_ty), columns < cols)


def logits_gradient(logits: Logits, table: Tensor, upstream: Upstream, out: Tensor) -> None:
    source, cols, transform = rows_of(logits.values), out.shape[-1], logits.transform
    launch(
        logits_gradient_kernel,
        len(logits.targets) * math.ceil(cols / _GRADIENT_COLS),
        *(source, source._replace(base=out) if out.stride() == logits.values.stride() else rows_of(out)),
        *(logits.targets, table, table.stride(0), contiguous(upstream), logits.columns, cols),
        *(transform.chain, transform.gain * LOG2E.value, transform.squash),
        COLS=_GRADIENT_COLS,
        num_warps=_GRADIENT_WARPS,
    )
