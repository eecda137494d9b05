"""The merge of a projection's tiles into the table, and the guard on its exponentials."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Block
from .._table import Wanted, token_pitch
from .intrinsics import INTERPRETED
from .layout import EARLIER, REF, TARGET, WANT_TOP1
from .numerics import LOG2E, SAFE_BITS
from .tiles import choose_tile, constant, launch
from .totals import load_totals, merge, store_totals

_LOADS_IN_FLIGHT = 48


class Sinks(NamedTuple):
    """Where an epilogue writes."""

    table: Tensor | None
    table_pitch: int
    partials: Tensor  # [column tiles, totals, pitch]
    pitch: int
    per_column: float  # 1 / V
    totals: tl.constexpr
    wanted: tl.constexpr
    picks: Any = None


def new_sinks(block: Block, table: Tensor | None, wanted: Wanted) -> Sinks:
    col_tiles = math.ceil(len(block.weight) / choose_tile(block.weight).cols)
    partials = block.hidden.new_empty(col_tiles, wanted.totals, token_pitch(len(block.hidden)), dtype=torch.float32)
    constants = constant(wanted.totals), constant(wanted.value)
    return Sinks(
        table, 0 if table is None else table.stride(0), partials, partials.shape[2], 1 / block.vocab, *constants
    )


@triton.jit
def store_partials(sinks: tl.tuple, place: tl.tuple, totals: tl.tuple, TILE: tl.tuple) -> None:
    partials = sinks.partials + (place.col // TILE.cols).to(tl.int64) * sinks.totals * sinks.pitch + place.rows
    store_totals(partials, sinks.pitch, place.in_block, totals, sinks.wanted, IN_LAYOUT=True)


@triton.jit
def _guard(
    sinks: tl.tuple,
    tripped: tl.tensor,
    summed: tl.tensor,
    width: tl.tensor,
    numbers: tl.tensor,
    exists: tl.tensor,
    top: tl.tensor,
    gain: tl.tensor,
) -> None:
    """Raises REF in the rows whose exponentials are unsafe, and flags their row tile to be projected again."""
    table = sinks.table + numbers
    ref = tl.load(table + REF * sinks.table_pitch, exists, 0.0)
    peak = tl.maximum(top, tl.load(table + TARGET * sinks.table_pitch, exists, 0.0))
    unsafe = exists & ((peak - ref) * gain > SAFE_BITS)
    any_unsafe = tl.max(unsafe.to(tl.int32))
    tl.store(tripped + tl.program_id(0), any_unsafe)
    if any_unsafe != 0:
        if summed is not None:
            decay = tl.exp2((ref - peak) * gain)[:, None]
            for start in range(0, width, 32):
                inner = start + tl.arange(0, 32)[None, :]
                addresses, mask = (
                    summed + numbers.to(tl.int64)[:, None] * width + inner,
                    unsafe[:, None] & (inner < width),
                )
                tl.store(addresses, tl.load(addresses, mask, 0.0) * decay, mask)
        tl.debug_barrier()  # Several threads may have read one row's REF.
        tl.store(table + REF * sinks.table_pitch, peak, unsafe)


@triton.jit(do_not_specialize=["targets", "rows", "col_tiles", "first", "first_row"])
def merge_kernel(
    sinks: tl.tuple,
    targets: tl.tensor,
    tripped: tl.tensor,
    summed: tl.tensor,
    count: tl.tensor,
    rows: tl.int32,
    col_tiles: tl.int32,
    first: tl.int32,
    first_row: tl.int32,
    width: tl.int32,
    gain: tl.float32,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Merges one tile after another, so the bits are the same wherever the blocks were cut."""
    numbers = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.minimum(rows, tl.load(count) - first_row)
    exists = numbers < rows
    table, partials = sinks.table + numbers, sinks.partials + numbers
    totals = load_totals(table, sinks.table_pitch, exists, sinks.wanted)
    targets_here = tl.load(targets + numbers, exists, -1) - first
    target_tile = tl.where(targets_here < 0, -1, targets_here // TILE_COLS)
    earlier = tl.load(table + EARLIER * sinks.table_pitch, exists, 0.0)
    for start in range(0, col_tiles, BATCH):
        # Loading a batch first pays memory's latency once. Past the end come empty totals, which change no bit.
        batch = ()
        for step in tl.static_range(BATCH):
            present = numbers < tl.where(start + step < col_tiles, rows, 0)
            batch += (load_totals(partials, sinks.pitch, present, sinks.wanted),)  # type: ignore[assignment]
            partials += sinks.totals * sinks.pitch
        for step in tl.static_range(BATCH):
            if WANT_TOP1 & sinks.wanted:
                earlier = tl.where(target_tile == start + step, tl.maximum(earlier, totals[0]), earlier)
            totals = merge(totals, batch[step], gain, sinks.wanted)
    store_totals(table, sinks.table_pitch, exists, totals, sinks.wanted)
    tl.store(table + EARLIER * sinks.table_pitch, earlier, exists)
    if tripped is not None:
        _guard(sinks, tripped, summed, width, numbers, exists, totals[0], gain)


def merge_tiles(block: Block, sinks: Sinks, guarded: bool, summed: Tensor | None) -> Tensor | None:
    """If `guarded`, returns the flags of the row tiles that must be projected again."""
    tile, (rows, width) = choose_tile(block.weight), block.hidden.shape
    row_tiles = math.ceil(rows / tile.rows)
    tripped = sinks.partials.new_empty(row_tiles, dtype=torch.int32) if guarded else None
    launch(
        merge_kernel,
        row_tiles,
        *(sinks, block.targets, tripped, summed, block.device_count),
        *(rows, len(sinks.partials), block.first, block.first_row, width, block.transform.gain * LOG2E.value),
        TILE_ROWS=tile.rows,
        TILE_COLS=tile.cols,
        BATCH=2 if INTERPRETED else _LOADS_IN_FLIGHT // sinks.totals.value,
        num_warps=tile.rows // 64 if torch.version.hip else tile.rows // 32,
    )
    return tripped
