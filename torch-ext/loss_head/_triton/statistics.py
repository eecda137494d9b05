"""Forward: the epilogue that makes totals and exponentials, and takes the targets and picks out of a tile."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Block, Terms
from .._table import Row, Wanted
from .gemm import column_parts
from .gradients import gradient_epilogue
from .intrinsics import opaque, store_in_layout
from .layout import EARLIER, REF, TARGET, WANT_TOP1
from .merge import merge_tiles, new_sinks, store_partials
from .numerics import LOWEST, NEG_INF, split_columns, times_slope
from .projection import Projection, store_part
from .tiles import choose_tile
from .totals import add, empty, summarise


class _PicksByTile(NamedTuple):
    columns: Tensor
    levels: Tensor
    edges: Tensor  # [rows, column tiles + 1]: where a row's picks in each tile start, counted through all rows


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
    store_partials(sinks, place, totals, TILE)


def _picks_by_tile(block: Block, col_tiles: int) -> _PicksByTile | None:
    if block.picks is None:
        return None
    columns, (rows, count) = block.picks.columns, block.picks.columns.shape
    if rows * count >= 2**31:
        raise ValueError(f"ids and support must name under 2**31 columns in a block, got {rows} tokens of {count}")
    tile_cols = choose_tile(block.weight).cols
    options: Any = {"dtype": torch.int32, "device": columns.device}
    firsts = torch.arange(block.first, block.first + (col_tiles + 1) * tile_cols, tile_cols, **options)
    edges = torch.searchsorted(columns, firsts.repeat(rows, 1), out_int32=True)
    return _PicksByTile(
        columns, block.picks.levels, edges.add_(torch.arange(0, rows * count, count, **options)[:, None])
    )


def score_block(
    block: Block, table: Tensor, wanted: Wanted, exps: Tensor | None = None, summed: Tensor | None = None
) -> None:
    sinks = new_sinks(block, table, wanted)
    projection = Projection(block, exps)
    projection.run(_statistics_epilogue, sinks._replace(picks=_picks_by_tile(block, sinks.partials.shape[0])))
    tripped = merge_tiles(block, sinks, exps is not None, summed)
    if exps is not None:
        projection.run(gradient_epilogue, Terms(table[Row.REF]), tripped)
