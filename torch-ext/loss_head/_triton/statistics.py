"""Forward's epilogue: it turns a tile into totals and exponentials, and records the target and selected logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block, Selected, Terms
from .._common.tiling import col_pitch, even_rows, spans
from .._common.token_stats import Stat, Wanted
from .gemm import column_parts
from .gradients import gradient_epilogue
from .intrinsics import opaque, store_in_layout
from .layout import EARLIER, EXP_OFFSET, TARGET, WANT_TOP1
from .merge import merge_tiles, new_epilogue_outputs, store_partials
from .numerics import LOWEST, NEG_INF, as_column, split_columns, tempered, times_slope
from .projection import Projection, store_part
from .top_k import Argmax, merge_top, record_argmax
from .totals import add, empty, summarise


class _SelectedByTile(NamedTuple):
    columns: Tensor
    unscaled_logits: Tensor
    edges: Tensor  # [rows, column tiles + 1]: the flat index in `columns` of a row's first entry in each tile


@triton.jit
def _any_target(place: tl.tuple, start: tl.constexpr, stop: tl.constexpr) -> tl.tensor:
    found = tl.zeros((32,), tl.int32)
    for run in tl.static_range(len(place.warp_targets)):
        found |= ((place.warp_targets[run] >= start) & (place.warp_targets[run] < stop)).to(tl.int32)
    return tl.max(found) != 0


@triton.jit
def _take_out_targets(unscaled_logits: tl.tensor, place: tl.tuple, outputs: tl.tuple, TILE: tl.tuple) -> tl.tuple:
    """Writes TARGET and EARLIER. Returns the tile with -inf at the targets and past the edge, and its row maxima."""
    COLS: tl.constexpr = TILE.cols // TILE.parts
    coarse, fine = split_columns(TILE.cols)

    # A mask costs as much as the statistics, so only the few parts with the block's edge or a target get one.
    if place.width < TILE.cols:
        unscaled_logits = tl.where(coarse < place.width - fine, unscaled_logits, NEG_INF)
    unscaled_logit = tl.zeros((TILE.rows,), tl.float32)
    for part in tl.static_range(TILE.parts):
        if _any_target(place, part * COLS, (part + 1) * COLS):
            # `coarse // COLS == part` is a constant in each register, so no code is emitted for the other parts.
            is_target = (coarse // COLS == part) & (coarse == place.targets[:, None] - fine)
            unscaled_logit += tl.sum(column_parts(tl.where(is_target, unscaled_logits, 0.0), TILE.parts)[part], 1)
            unscaled_logits = opaque(tl.where(is_target, NEG_INF, unscaled_logits))
    top = tl.max(unscaled_logits, 1)
    if outputs.argmax is not None:
        record_argmax(unscaled_logits, top, unscaled_logit, place, outputs.argmax)

    token_stats, has_target = (outputs.token_stats + place.rows, (place.targets >= 0) & (place.targets < TILE.cols))
    store_in_layout(token_stats + TARGET * outputs.stats_pitch, unscaled_logit, has_target)
    if WANT_TOP1 & outputs.wanted:
        # EARLIER is needed from this tile only if the target ties with the highest of the tile's other columns.
        if _any_target(place, 0, TILE.cols):
            if tl.max((has_target & (top == unscaled_logit)).to(tl.int32)) != 0:
                earlier = tl.max(tl.where(coarse < place.targets[:, None] - fine, unscaled_logits, NEG_INF), 1)
                tl.store(token_stats + EARLIER * outputs.stats_pitch, earlier, has_target)
    return unscaled_logits, top


@triton.jit
def _record_selected(unscaled_logits: tl.tensor, place: tl.tuple, outputs: tl.tuple, TILE: tl.tuple) -> tl.tensor:
    """Records the tile's selected logits. Each step takes one from every row, until the fullest row is done.

    It returns the tile, which has -inf at those that are excluded.
    """
    selected = outputs.selected
    coarse, fine = split_columns(TILE.cols)
    col_tiles = tl.cdiv(place.col + place.width, TILE.cols)
    edges = selected.edges + place.rows.to(tl.int64) * (col_tiles + 1) + place.col // TILE.cols
    start, stop = tl.load(edges, place.in_block, 0), tl.load(edges + 1, place.in_block, 0)
    most = tl.max(stop - start)
    if most > 0:  # This branch hides the inner loop: Triton does not pipeline a loop that directly holds another.
        step = 0
        while step < most:
            present = start + step < stop
            local = tl.load(selected.columns + start + step, present, -1) % TILE.cols
            unscaled_logit = tl.sum(tl.where(coarse == local[:, None] - fine, unscaled_logits, 0.0), 1)
            store_in_layout(selected.unscaled_logits + start + step, unscaled_logit, present)
            if outputs.excludes_selected:
                local = tl.where(present & (local != place.targets), local, -TILE.cols)
                unscaled_logits = opaque(tl.where(coarse == local[:, None] - fine, NEG_INF, unscaled_logits))
            step += 1
    return unscaled_logits


@triton.jit
def _statistics_epilogue(
    unscaled_logits: tl.tensor,
    place: tl.tuple,
    exps_out: tl.tensor,
    transform: tl.tuple,
    outputs: tl.tuple,
    TILE: tl.tuple,
) -> None:
    if exps_out is not None:
        exp_offset = tl.load(outputs.token_stats + place.rows + EXP_OFFSET * outputs.stats_pitch, place.in_block, 0.0)
    log2_factor = tempered(transform.log2_factor, transform, place.rows, place.in_block)
    if outputs.selected is not None:
        unscaled_logits = _record_selected(unscaled_logits, place, outputs, TILE)
    unscaled_logits, top = _take_out_targets(unscaled_logits, place, outputs, TILE)
    parts, totals = column_parts(unscaled_logits, TILE.parts), empty(top)
    COLS: tl.constexpr = TILE.cols // TILE.parts
    for part in tl.static_range(TILE.parts):
        # The branch keeps a part's arithmetic after the previous part's store, which drains to memory meanwhile.
        if True if exps_out is None or part == 0 else place.width > part * COLS:
            has_target = (place.targets >= part * COLS) & (place.targets < (part + 1) * COLS)
            count = tl.minimum(tl.maximum(place.width - part * COLS, 0), COLS) - has_target.to(tl.int32)
            more, exps = summarise(
                parts[part], top, count, as_column(log2_factor, transform), outputs.per_column, outputs.wanted
            )
            if exps_out is not None:
                exps *= tl.exp2((tl.maximum(top, LOWEST) - exp_offset) * log2_factor)[:, None]
                store_part(
                    exps_out,
                    times_slope(exps, tl.maximum(parts[part], -1.0), transform.tanh_scale),
                    place,
                    part * COLS,
                    TILE,
                )
            totals = add(totals, more)
    store_partials(outputs, place, totals, TILE)


def _selected_by_tile(selected: Selected, first: int, tile_cols: int, col_tiles: int) -> _SelectedByTile:
    columns, (rows, count) = selected.columns, selected.columns.shape
    if rows * count >= 2**31:
        raise ValueError(f"ids and support must name under 2**31 columns in a block, got {rows} tokens of {count}")
    options: Any = {"dtype": torch.int32, "device": columns.device}
    firsts = torch.arange(first, first + (col_tiles + 1) * tile_cols, tile_cols, **options)
    edges = torch.searchsorted(columns, firsts.repeat(rows, 1), out_int32=True)
    edges.add_(torch.arange(0, rows * count, count, **options)[:, None])
    return _SelectedByTile(columns, selected.unscaled_logits, edges)


def score_block(
    block: Block,
    token_stats: Tensor,
    wanted: Wanted,
    exps: Tensor | None = None,
    summed: Tensor | None = None,
    finishes: bool = False,
) -> None:
    if block.top_keys is None or block.top_keys.shape[1] == 1:
        _score(block, token_stats, wanted, exps, summed, finishes, None)
        return
    # The top k are found in stored FP32 logits, so the block is taken as many rows at a time as the workspace holds.
    assert summed is None
    tokens, pitch = len(block.hidden), col_pitch(len(block.weight))
    height = even_rows(tokens, block.workspace // (4 * pitch))
    stored = token_stats.new_empty(height, pitch)
    for rows in spans(tokens, height):
        own_exps, own_logits = None if exps is None else exps[rows], stored[: rows.stop - rows.start]
        _score(block.of(rows), token_stats[:, rows], wanted, own_exps, None, finishes, own_logits)


def _score(
    block: Block,
    token_stats: Tensor,
    wanted: Wanted,
    exps: Tensor | None,
    summed: Tensor | None,
    finishes: bool,
    logits_out: Tensor | None,
) -> None:
    projection = Projection(block, exps)
    outputs = new_epilogue_outputs(block, projection.tile, token_stats, wanted)
    state = outputs
    if block.selected is not None:
        by_tile = _selected_by_tile(block.selected, block.first, projection.tile.cols, len(outputs.partials))
        state = state._replace(selected=by_tile)
    if block.top_keys is not None and logits_out is None:
        state = state._replace(argmax=Argmax(block.top_keys, block.first))
    projection.run(_statistics_epilogue, state, logits_out=logits_out)
    if logits_out is not None:
        merge_top(block, logits_out, outputs.partials, projection.tile.cols)
    redo_tiles = merge_tiles(block, projection.tile, outputs, exps is not None, summed, finishes)
    if exps is not None:
        projection.run(gradient_epilogue, Terms(token_stats[Stat.EXP_OFFSET]), redo_tiles)
