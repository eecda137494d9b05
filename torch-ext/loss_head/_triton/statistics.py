"""Forward: the epilogue that makes totals and exponentials, the merge of its tiles, and the guard."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _table
from .._primitives import Block, Terms
from .._table import Row, Wanted, token_pitch
from .gradients import gradient_epilogue
from .intrinsics import INTERPRETED, opaque, store_in_layout
from .layout import EARLIER, REF, TARGET, WANT_TOP1
from .numerics import LOG2E, LOWEST, NEG_INF, split_columns, times_slope
from .projection import column_parts, project, store_part
from .tiles import choose_tile, constant, launch
from .totals import add, empty, load_totals, merge, store_totals, summarise

_SAFE_BITS = tl.constexpr(_table.SAFE_NATS * LOG2E.value)
_LOADS_IN_FLIGHT = 48


class _PicksByTile(NamedTuple):
    columns: Tensor
    levels: Tensor
    edges: Tensor  # [rows, column tiles + 1]: where a row's picks in each tile start, counted through all rows


class _Sinks(NamedTuple):
    table: Tensor
    table_pitch: int
    partials: Tensor  # [column tiles, totals, pitch]
    pitch: int
    per_column: float  # 1 / V
    totals: tl.constexpr
    wanted: tl.constexpr
    picks: _PicksByTile | None


@triton.jit
def _any_target(place: tl.tuple, start: tl.constexpr, stop: tl.constexpr) -> tl.tensor:
    found = tl.zeros((32,), tl.int32)
    for run in tl.static_range(len(place.warp_targets)):
        found |= ((place.warp_targets[run] >= start) & (place.warp_targets[run] < stop)).to(tl.int32)
    return tl.max(found) != 0


@triton.jit
def _take_out_targets(levels: tl.tensor, place: tl.tuple, sinks: tl.tuple, TILE: tl.tuple) -> tl.tuple:
    """Records what the table needs of the targets. Returns the others' levels, with -inf elsewhere, and their top."""
    COLS: tl.constexpr = TILE.cols // TILE.parts
    coarse, fine = split_columns(TILE.cols)

    # Few parts have an edge or a target, and masks cost as much as the statistics.
    if place.width < TILE.cols:
        levels = tl.where(coarse < place.width - fine, levels, NEG_INF)
    level = tl.zeros((TILE.rows,), tl.float32)
    for part in tl.static_range(TILE.parts):
        if _any_target(place, part * COLS, (part + 1) * COLS):
            # The first test is a constant in each register, so the other parts get no code.
            is_target = (coarse // COLS == part) & (coarse == place.targets[:, None] - fine)
            level += tl.sum(column_parts(tl.where(is_target, levels, 0.0), TILE.parts)[part], 1)
            levels = opaque(tl.where(is_target, NEG_INF, levels))
    top = tl.max(levels, 1)

    table, has_target = sinks.table + place.rows, (place.targets >= 0) & (place.targets < TILE.cols)
    store_in_layout(table + TARGET * sinks.table_pitch, level, has_target)
    if WANT_TOP1 & sinks.wanted:
        # Which side of the target its tile's other columns lie on matters only in a tie.
        if _any_target(place, 0, TILE.cols):
            if tl.max((has_target & (top == level)).to(tl.int32)) != 0:
                earlier = tl.max(tl.where(coarse < place.targets[:, None] - fine, levels, NEG_INF), 1)
                tl.store(table + EARLIER * sinks.table_pitch, earlier, has_target)
    return levels, top


@triton.jit
def _record_picks(levels: tl.tensor, place: tl.tuple, picks: tl.tuple, TILE: tl.tuple) -> None:
    """Takes one pick from every row at a time, as often as the tile's fullest row needs."""
    coarse, fine = split_columns(TILE.cols)
    col_tiles = tl.cdiv(place.col + place.width, TILE.cols)
    edges = picks.edges + place.rows.to(tl.int64) * (col_tiles + 1) + place.col // TILE.cols
    start, stop = tl.load(edges, place.in_block, 0), tl.load(edges + 1, place.in_block, 0)
    most = tl.max(stop - start)
    if most > 0:  # Triton does not pipeline a loop that has another directly inside it.
        step = 0
        while step < most:
            present = start + step < stop
            local = tl.load(picks.columns + start + step, present, -1) % TILE.cols
            level = tl.sum(tl.where(coarse == local[:, None] - fine, levels, 0.0), 1)
            store_in_layout(picks.levels + start + step, level, present)
            step += 1


@triton.jit
def _statistics_epilogue(
    levels: tl.tensor,
    place: tl.tuple,
    exps_out: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    sinks: tl.tuple,
    TILE: tl.tuple,
) -> None:
    if exps_out is not None:
        ref = tl.load(sinks.table + place.rows + REF * sinks.table_pitch, place.in_block, 0.0)
    if sinks.picks is not None:
        _record_picks(levels, place, sinks.picks, TILE)
    levels, top = _take_out_targets(levels, place, sinks, TILE)
    parts, totals = column_parts(levels, TILE.parts), empty(top)
    COLS: tl.constexpr = TILE.cols // TILE.parts
    for part in tl.static_range(TILE.parts):
        # The branch keeps a part's arithmetic behind the store of the part before, which drains meanwhile.
        if True if exps_out is None or part == 0 else place.width > part * COLS:
            has_target = (place.targets >= part * COLS) & (place.targets < (part + 1) * COLS)
            count = tl.minimum(tl.maximum(place.width - part * COLS, 0), COLS) - has_target.to(tl.int32)
            more, exps = summarise(parts[part], top, count, gain, sinks.per_column, sinks.wanted)
            if exps_out is not None:
                exps *= tl.exp2((tl.maximum(top, LOWEST) - ref) * gain)[:, None]
                store_part(exps_out, times_slope(exps, tl.maximum(parts[part], -1.0), squash), place, part * COLS, TILE)
            totals = add(totals, more)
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
    unsafe = exists & ((peak - ref) * gain > _SAFE_BITS)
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


@triton.jit(do_not_specialize=["rows", "col_tiles", "first", "first_row"])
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


def _picks_by_tile(block: Block, col_tiles: int, tile_cols: int) -> _PicksByTile | None:
    if block.picks is None:
        return None
    columns, (rows, count) = block.picks.columns, block.picks.columns.shape
    if rows * count >= 2**31:
        raise ValueError(f"ids and support must name under 2**31 columns in a block, got {rows} tokens of {count}")
    options: Any = {"dtype": torch.int32, "device": columns.device}
    firsts = torch.arange(block.first, block.first + (col_tiles + 1) * tile_cols, tile_cols, **options)
    edges = torch.searchsorted(columns, firsts.repeat(rows, 1), out_int32=True)
    return _PicksByTile(
        columns, block.picks.levels, edges.add_(torch.arange(0, rows * count, count, **options)[:, None])
    )


def score_block(
    block: Block, table: Tensor, wanted: Wanted, exps: Tensor | None = None, summed: Tensor | None = None
) -> None:
    tile, (rows, width) = choose_tile(block.weight), block.hidden.shape
    row_tiles, col_tiles = math.ceil(rows / tile.rows), math.ceil(len(block.weight) / tile.cols)
    partials = table.new_empty(col_tiles, wanted.totals, token_pitch(rows))
    picks = _picks_by_tile(block, col_tiles, tile.cols)
    constants = (constant(wanted.totals), constant(wanted.value))
    sinks = _Sinks(table, table.stride(0), partials, partials.shape[2], 1 / block.vocab, *constants, picks)
    project(block, _statistics_epilogue, sinks, exps)

    tripped = None if exps is None else table.new_empty(row_tiles, dtype=torch.int32)
    gain = block.transform.gain * LOG2E.value
    launch(
        merge_kernel,
        row_tiles,
        *(sinks._replace(picks=None), block.targets, tripped, summed, block.device_count),
        *(rows, col_tiles, block.first, block.first_row, width, gain),
        TILE_ROWS=tile.rows,
        TILE_COLS=tile.cols,
        BATCH=2 if INTERPRETED else _LOADS_IN_FLIGHT // wanted.totals,
        num_warps=tile.rows // 64 if torch.version.hip else tile.rows // 32,
    )
    if exps is not None:
        project(block, gradient_epilogue, Terms(table[Row.REF]), exps, tripped)
