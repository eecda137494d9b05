"""Kernels on logits that already exist: one read in forward, one read and one write in backward."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Logits, Terms, Upstream
from .._common.tiling import token_pitch
from .._common.token_stats import STAT_COUNT, Wanted
from .gradients import gradient_of
from .intrinsics import NVIDIA, narrow
from .launcher import launch
from .layout import EARLIER, IGNORED, TARGET, WANT_TOP1
from .numerics import NEG_INF, row_sums, tempered, to_unscaled_logits
from .scores import write_scores
from .strided import row_addresses, rows_of
from .terms import contiguous, whole_terms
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
    token_stats: tl.tensor,
    pitch: tl.int64,
    vocab: tl.int32,
    transform: tl.tuple,
    per_column: tl.float32,
    WANTED: tl.constexpr,
    LANES: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each lane keeps totals of its own columns, so threads meet only at the target and at the end of the row."""
    row = tl.program_id(0)
    target = to_targets(tl.load(labels + row), vocab, ignore_index)
    tl.store(targets + row, target)
    token_stats += row
    lanes, steps = tl.arange(0, LANES), tl.arange(0, STEPS)[None, :] * LANES
    addresses = row_addresses(logits, row, lanes[:, None] + steps)
    totals = empty(tl.full((LANES,), NEG_INF, tl.float32))
    log2_factor = tempered(transform.log2_factor, transform, row, None)

    for start in tl.range(0, tl.where(target == IGNORED, 0, vocab), LANES * STEPS, num_stages=STAGES):
        # Comparing the constant `steps` with a bound for each lane keeps the column numbers out of registers.
        room, to_target = vocab - start - lanes, target - start - lanes
        exists, is_target = steps < room[:, None], steps == to_target[:, None]
        raw = tl.load(
            addresses + tl.cast(start, tl.int64) * logits.step, lanes[:, None] + steps < vocab - start, NEG_INF
        )
        unscaled_logits = to_unscaled_logits(raw.to(tl.float32), transform.tanh_scale)
        if transform.tanh_scale is not None:
            unscaled_logits = tl.where(exists, unscaled_logits, NEG_INF)
        if (target >= start) & (target < start + LANES * STEPS):
            tl.store(token_stats + TARGET * pitch, tl.sum(tl.sum(tl.where(is_target, unscaled_logits, 0.0), 1)))
            if WANT_TOP1 & WANTED:
                earlier = tl.max(tl.where(steps < to_target[:, None], unscaled_logits, NEG_INF), 1)
                tl.store(token_stats + EARLIER * pitch, tl.max(tl.maximum(earlier, totals[0])))
            unscaled_logits = tl.where(is_target, NEG_INF, unscaled_logits)
        more, _exps = summarise(
            unscaled_logits,
            tl.max(unscaled_logits, 1),
            tl.sum((exists & ~is_target).to(tl.int32), 1),
            log2_factor,
            per_column,
            WANTED,
        )
        totals = merge(totals, more, log2_factor, WANTED)

    top = tl.max(totals[0])
    _, mass, moment, tail, squares, depth, share = rebase(totals, top, log2_factor, WANTED)
    sums = (
        _across_lanes(mass),
        _across_lanes(moment),
        _across_lanes(tail),
        _across_lanes(squares),
        _across_lanes(depth),
        _across_lanes(share),
    )
    store_totals(token_stats, pitch, None, (top,) + sums, WANTED)
    tl.debug_barrier()
    one = tl.zeros((1,), tl.int32)
    write_scores(token_stats + one, pitch, one + target, one == 0, transform, one + row, per_column, WANTED)


def score_logits(logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted) -> Tensor:
    tokens = labels.shape[0]
    token_stats = labels.new_zeros(STAT_COUNT, token_pitch(tokens), dtype=torch.float32)
    if tokens:
        launch(
            score_logits_kernel,
            tokens,
            *(rows_of(logits.values), labels.contiguous(), ignore_index, logits.targets),
            *(token_stats, token_pitch(tokens), logits.columns, logits.transform, 1 / logits.vocab),
            WANTED=wanted.value,
            LANES=_LANES,
            STEPS=_STEPS,
            # With 3 stages the loads run two steps ahead. FP32 logits would take too much shared memory for that.
            STAGES=3 if NVIDIA and logits.values.itemsize == 2 else None,
            num_warps=_SCORE_WARPS,
        )
    return token_stats


@triton.jit
def logits_gradient_kernel(
    logits: tl.tuple,
    out: tl.tuple,
    targets: tl.tensor,
    token_stats: tl.tensor,
    pitch: tl.int64,
    upstream: tl.tuple,
    vocab: tl.int32,
    cols: tl.int32,
    transform: tl.tuple,
    COLS: tl.constexpr,
) -> None:
    col_tiles = tl.cdiv(cols, COLS)
    row, col_tile = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles
    target = tl.load(targets + row)
    columns = col_tile * COLS + tl.arange(0, COLS)[None, :]
    scored = columns < tl.where(target == IGNORED, 0, vocab)
    unscaled_logits = to_unscaled_logits(
        tl.load(row_addresses(logits, row, columns), scored, 0.0).to(tl.float32), transform.tanh_scale
    )

    exp_offset, linear, slope, entry = whole_terms(
        token_stats + row, pitch, tl.load(upstream.logprobs + row), upstream, row, transform
    )
    terms = Terms(exp_offset, linear, None if upstream.entropy is None else slope, None, entry)
    log2_factor = tempered(transform.log2_factor, transform, row, None)
    local_target = tl.zeros((1,), tl.int32) + (target - col_tile * COLS)
    values = gradient_of(unscaled_logits, local_target, None, None, log2_factor, transform.tanh_scale, terms)
    values = tl.where(scored, values, 0.0)
    tl.store(row_addresses(out, row, columns), narrow(values, out.base.dtype.element_ty), columns < cols)


def logits_gradient(logits: Logits, token_stats: Tensor, upstream: Upstream, out: Tensor) -> None:
    source, cols = rows_of(logits.values), out.shape[-1]
    launch(
        logits_gradient_kernel,
        len(logits.targets) * math.ceil(cols / _GRADIENT_COLS),
        *(source, source._replace(base=out) if out.stride() == logits.values.stride() else rows_of(out)),
        *(logits.targets, token_stats, token_stats.stride(0), contiguous(upstream), logits.columns, cols),
        logits.transform,
        COLS=_GRADIENT_COLS,
        num_warps=_GRADIENT_WARPS,
    )
