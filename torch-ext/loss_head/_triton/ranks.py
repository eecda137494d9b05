"""The ranks' totals into one table, and the guard that follows."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import _table
from .._table import Wanted
from .intrinsics import narrow
from .layout import EARLIER, REF, TARGET, TOP
from .numerics import LOG2E, NEG_INF, SAFE_BITS
from .tiles import launch, rows_per_program
from .totals import empty, load_totals, merge, store_totals

_TOKENS = 128
_GUARD_ROWS, _GUARD_COLS = rows_per_program(8), 512
_FIRST_BITS, _FIRST_DECAY = tl.constexpr(_table.FIRST_DECAY_BITS), tl.constexpr(2.0**-_table.FIRST_DECAY_BITS)


@triton.jit(do_not_specialize=["count", "tokens"])
def join_kernel(
    parts: tl.tensor,
    part_pitch: tl.int64,
    pitch: tl.int64,
    count: tl.int32,
    table: tl.tensor,
    table_pitch: tl.int64,
    owners: tl.tensor,
    tokens: tl.int32,
    gain: tl.float32,
    WANTED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    exists = numbers < tokens
    parts += numbers
    table += numbers
    earlier = tl.full((TOKENS,), NEG_INF, tl.float32)
    totals = empty(earlier)
    if owners is not None:
        owner = tl.maximum(tl.load(owners + numbers, exists, 0), 0)
    for part in range(count):
        if owners is not None:
            earlier = tl.where(owner == part, totals[0], earlier)
        totals = merge(totals, load_totals(parts + part * part_pitch, pitch, exists, WANTED), gain, WANTED)
    store_totals(table, table_pitch, exists, totals, WANTED)
    if owners is not None:
        parts += owner * part_pitch
        tl.store(table + TARGET * table_pitch, tl.load(parts + TARGET * pitch, exists, 0.0), exists)
        earlier = tl.maximum(earlier, tl.load(parts + EARLIER * pitch, exists, 0.0))
        tl.store(table + EARLIER * table_pitch, earlier, exists)


def join(parts: Tensor, table: Tensor, gain: float, wanted: Wanted, owners: Tensor | None = None) -> None:
    launch(
        join_kernel,
        math.ceil(table.shape[1] / _TOKENS),
        *(parts, parts.stride(0), parts.stride(1), len(parts), table, table.stride(0), owners),
        *(table.shape[1], gain * LOG2E.value),
        WANTED=wanted.value,
        TOKENS=_TOKENS,
    )


@triton.jit(do_not_specialize=["rows", "cols"])
def raise_ref_kernel(
    table: tl.tensor,
    table_pitch: tl.int64,
    stored: tl.tensor,
    pitch: tl.int64,
    rows: tl.int32,
    cols: tl.int32,
    gain: tl.float32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    exists = numbers < rows
    table += numbers
    peak = tl.maximum(
        tl.load(table + TOP * table_pitch, exists, 0.0), tl.load(table + TARGET * table_pitch, exists, 0.0)
    )
    rise = (peak - tl.load(table + REF * table_pitch, exists, 0.0)) * gain
    unsafe = rise > SAFE_BITS
    if tl.max(unsafe.to(tl.int32)) != 0:
        decay = tl.exp2(_FIRST_BITS.value - rise)[:, None]  # The interpreter would make the result a constant.
        for start in range(0, cols, COLS):
            columns = start + tl.arange(0, COLS)[None, :]
            addresses, mask = (
                stored + numbers.to(tl.int64)[:, None] * pitch + columns,
                unsafe[:, None] & (columns < cols),
            )
            values = tl.load(addresses, mask, 0.0).to(tl.float32) * _FIRST_DECAY * decay
            tl.store(addresses, narrow(values, stored.dtype.element_ty), mask)
        tl.debug_barrier()  # Several threads may have read one row's REF.
        tl.store(table + REF * table_pitch, peak, unsafe)


def raise_ref(table: Tensor, stored: Tensor, gain: float) -> None:
    launch(
        raise_ref_kernel,
        math.ceil(len(stored) / _GUARD_ROWS),
        *(table, table.stride(0), stored, stored.stride(0), *stored.shape, gain * LOG2E.value),
        ROWS=_GUARD_ROWS,
        COLS=_GUARD_COLS,
    )
