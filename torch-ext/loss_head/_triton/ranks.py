"""Merges the ranks' totals into one `token_stats`, and raises EXP_OFFSET where the merged maximum is too high."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .._common import token_stats as stats
from .._common.options import Transform
from .._common.token_stats import Wanted
from .intrinsics import narrow
from .launcher import launch
from .layout import EARLIER, EXP_OFFSET, TARGET, TOP
from .numerics import NEG_INF, SAFE_BITS, tempered
from .tiles import rows_per_program
from .totals import empty, load_totals, merge, store_totals

_TOKENS = 128
_GUARD_ROWS, _GUARD_COLS = rows_per_program(8), 512
_FIRST_BITS, _FIRST_DECAY = tl.constexpr(stats.FIRST_DECAY_BITS), tl.constexpr(2.0**-stats.FIRST_DECAY_BITS)


@triton.jit(do_not_specialize=["count", "tokens"])
def join_kernel(
    parts: tl.tensor,
    part_pitch: tl.int64,
    pitch: tl.int64,
    count: tl.int32,
    token_stats: tl.tensor,
    stats_pitch: tl.int64,
    owners: tl.tensor,
    tokens: tl.int32,
    transform: tl.tuple,
    WANTED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    exists = numbers < tokens
    parts += numbers
    token_stats += numbers
    log2_factor = tempered(transform.log2_factor, transform, numbers, exists)
    earlier = tl.full((TOKENS,), NEG_INF, tl.float32)
    totals = empty(earlier)
    if owners is not None:
        owner = tl.maximum(tl.load(owners + numbers, exists, 0), 0)
    for part in range(count):
        if owners is not None:
            earlier = tl.where(owner == part, totals[0], earlier)
        totals = merge(totals, load_totals(parts + part * part_pitch, pitch, exists, WANTED), log2_factor, WANTED)
    store_totals(token_stats, stats_pitch, exists, totals, WANTED)
    if owners is not None:
        parts += owner * part_pitch
        tl.store(token_stats + TARGET * stats_pitch, tl.load(parts + TARGET * pitch, exists, 0.0), exists)
        earlier = tl.maximum(earlier, tl.load(parts + EARLIER * pitch, exists, 0.0))
        tl.store(token_stats + EARLIER * stats_pitch, earlier, exists)


def join(
    parts: Tensor, token_stats: Tensor, transform: Transform, wanted: Wanted, owners: Tensor | None = None
) -> None:
    launch(
        join_kernel,
        math.ceil(token_stats.shape[1] / _TOKENS),
        *(parts, parts.stride(0), parts.stride(1), len(parts), token_stats, token_stats.stride(0), owners),
        *(token_stats.shape[1], transform),
        WANTED=wanted.value,
        TOKENS=_TOKENS,
    )


@triton.jit(do_not_specialize=["rows", "cols"])
def raise_exp_offset_kernel(
    token_stats: tl.tensor,
    stats_pitch: tl.int64,
    stored: tl.tensor,
    pitch: tl.int64,
    rows: tl.int32,
    cols: tl.int32,
    transform: tl.tuple,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exists = numbers < rows
    token_stats += numbers
    log2_factor = tempered(transform.log2_factor, transform, numbers, exists)
    peak = tl.maximum(
        tl.load(token_stats + TOP * stats_pitch, exists, 0.0), tl.load(token_stats + TARGET * stats_pitch, exists, 0.0)
    )
    rise = (peak - tl.load(token_stats + EXP_OFFSET * stats_pitch, exists, 0.0)) * log2_factor
    unsafe = rise > SAFE_BITS
    if tl.max(unsafe.to(tl.int32)) != 0:
        # Without `.value`, the interpreter would wrap the difference in a constexpr.
        decay = tl.exp2(_FIRST_BITS.value - rise)[:, None]
        for start in range(0, cols, COLS):
            columns = start + tl.arange(0, COLS)[None, :]
            addresses, mask = (
                stored + numbers.to(tl.int64)[:, None] * pitch + columns,
                unsafe[:, None] & (columns < cols),
            )
            values = tl.load(addresses, mask, 0.0).to(tl.float32) * _FIRST_DECAY * decay
            tl.store(addresses, narrow(values, stored.dtype.element_ty), mask)
        tl.debug_barrier()  # Several threads may have read one row's EXP_OFFSET.
        tl.store(token_stats + EXP_OFFSET * stats_pitch, peak, unsafe)


def raise_exp_offset(token_stats: Tensor, stored: Tensor, transform: Transform) -> None:
    launch(
        raise_exp_offset_kernel,
        math.ceil(len(stored) / _GUARD_ROWS),
        *(token_stats, token_stats.stride(0), stored, stored.stride(0), *stored.shape, transform),
        ROWS=_GUARD_ROWS,
        COLS=_GUARD_COLS,
    )
