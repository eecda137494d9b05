"""Merges the totals of a projection's tiles into `token_stats`, and guards its exponentials against overflow."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block
from .._common.tiling import token_pitch
from .._common.token_stats import Wanted
from .intrinsics import INTERPRETED
from .launcher import launch
from .layout import EARLIER, EXP_OFFSET, IGNORED, TARGET, WANT_TOP1
from .numerics import SAFE_BITS, tempered
from .scores import write_scores
from .tiles import Tile, constant
from .totals import load_totals, merge, store_totals

_LOADS_IN_FLIGHT = 48


class EpilogueOutputs(NamedTuple):
    """The buffers that a projection's epilogue writes, and the constants that it needs to fill them."""

    token_stats: Tensor | None
    stats_pitch: int
    partials: Tensor  # [column tiles, totals, pitch]
    pitch: int
    per_column: float  # 1 / V
    totals: tl.constexpr
    wanted: tl.constexpr
    excludes_selected: tl.constexpr
    selected: Any = None
    argmax: Any = None


def new_epilogue_outputs(block: Block, tile: Tile, token_stats: Tensor | None, wanted: Wanted) -> EpilogueOutputs:
    col_tiles, pitch = math.ceil(block.weight.shape[0] / tile.cols), token_pitch(block.hidden.shape[0])
    partials = block.hidden.new_empty(col_tiles, wanted.totals, pitch, dtype=torch.float32)
    stats_pitch, constants = (
        0 if token_stats is None else token_stats.stride(0),
        map(constant, (wanted.totals, int(wanted), int(block.excludes_selected))),
    )
    return EpilogueOutputs(token_stats, stats_pitch, partials, pitch, 1 / block.vocab, *constants)


@triton.jit
def store_partials(outputs: tl.tuple, place: tl.tuple, totals: tl.tuple, TILE: tl.tuple) -> None:
    partials = outputs.partials + (place.col // TILE.cols).to(tl.int64) * outputs.totals * outputs.pitch + place.rows
    store_totals(partials, outputs.pitch, place.in_block, totals, outputs.wanted, IN_LAYOUT=True)


@triton.jit
def _guard(
    outputs: tl.tuple,
    redo_tiles: tl.tensor,
    summed: tl.tensor,
    width: tl.tensor,
    numbers: tl.tensor,
    exists: tl.tensor,
    top: tl.tensor,
    log2_factor: tl.tensor,
) -> None:
    """Raises EXP_OFFSET in the rows whose exponentials are unsafe, and flags their row tile to be projected again."""
    token_stats = outputs.token_stats + numbers
    exp_offset = tl.load(token_stats + EXP_OFFSET * outputs.stats_pitch, exists, 0.0)
    peak = tl.maximum(top, tl.load(token_stats + TARGET * outputs.stats_pitch, exists, 0.0))
    unsafe = exists & ((peak - exp_offset) * log2_factor > SAFE_BITS)
    any_unsafe = tl.max(unsafe.to(tl.int32))
    tl.store(redo_tiles + tl.program_id(0), any_unsafe)
    if any_unsafe != 0:
        if summed is not None:
            decay = tl.exp2((exp_offset - peak) * log2_factor)[:, None]
            for start in range(0, width, 32):
                inner = start + tl.arange(0, 32)[None, :]
                addresses, mask = (
                    summed + numbers.to(tl.int64)[:, None] * width + inner,
                    unsafe[:, None] & (inner < width),
                )
                tl.store(addresses, tl.load(addresses, mask, 0.0) * decay, mask)
        tl.debug_barrier()  # Several threads may have read one row's EXP_OFFSET.
        tl.store(token_stats + EXP_OFFSET * outputs.stats_pitch, peak, unsafe)


@triton.jit(do_not_specialize=["targets", "rows", "col_tiles", "first", "first_row", "finishes"])
def merge_kernel(
    outputs: tl.tuple,
    targets: tl.tensor,
    redo_tiles: tl.tensor,
    summed: tl.tensor,
    count: tl.tensor,
    rows: tl.int32,
    col_tiles: tl.int32,
    first: tl.int32,
    first_row: tl.int32,
    width: tl.int32,
    finishes: tl.int32,
    transform: tl.tuple,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    BATCH: tl.constexpr,
) -> None:
    """Merges one tile after another, so the bits are the same wherever the blocks were cut."""
    numbers = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.minimum(rows, tl.load(count) - first_row)
    exists = numbers < rows
    token_stats, partials = outputs.token_stats + numbers, outputs.partials + numbers
    totals = load_totals(token_stats, outputs.stats_pitch, exists, outputs.wanted)
    target = tl.load(targets + numbers, exists, IGNORED)
    target_tile = tl.where(target < first, -1, (target - first) // TILE_COLS)
    earlier = tl.load(token_stats + EARLIER * outputs.stats_pitch, exists, 0.0)
    log2_factor = tempered(transform.log2_factor, transform, numbers, exists)
    for start in range(0, col_tiles, BATCH):
        # Loading a whole batch of tiles before merging any pays memory's latency only once. Tiles past the end load as
        # empty totals, which change no bit.
        batch = ()
        for step in tl.static_range(BATCH):
            present = numbers < tl.where(start + step < col_tiles, rows, 0)
            batch += (load_totals(partials, outputs.pitch, present, outputs.wanted),)  # type: ignore[assignment]
            partials += outputs.totals * outputs.pitch
        for step in tl.static_range(BATCH):
            if WANT_TOP1 & outputs.wanted:
                earlier = tl.where(target_tile == start + step, tl.maximum(earlier, totals[0]), earlier)
            totals = merge(totals, batch[step], log2_factor, outputs.wanted)
    store_totals(token_stats, outputs.stats_pitch, exists, totals, outputs.wanted)
    tl.store(token_stats + EARLIER * outputs.stats_pitch, earlier, exists)
    if redo_tiles is not None:
        _guard(outputs, redo_tiles, summed, width, numbers, exists, totals[0], log2_factor)
    if finishes != 0:
        tl.debug_barrier()  # Other threads may have stored what `write_scores` loads.
        write_scores(
            token_stats, outputs.stats_pitch, target, exists, transform, numbers, outputs.per_column, outputs.wanted
        )


def merge_tiles(
    block: Block, tile: Tile, outputs: EpilogueOutputs, guarded: bool, summed: Tensor | None, finishes: bool
) -> Tensor | None:
    """If `guarded`, returns the flags of the row tiles that must be projected again."""
    rows, width = block.hidden.shape
    row_tiles = math.ceil(rows / tile.rows)
    redo_tiles = block.targets.new_empty(row_tiles) if guarded else None
    launch(
        merge_kernel,
        row_tiles,
        *(outputs, block.targets, redo_tiles, summed, block.device_count, rows, outputs.partials.shape[0]),
        *(block.first, block.first_row, width, int(finishes), block.transform),
        TILE_ROWS=tile.rows,
        TILE_COLS=tile.cols,
        BATCH=2 if INTERPRETED else _LOADS_IN_FLIGHT // outputs.totals.value,
        num_warps=tile.rows // 64 if torch.version.hip else tile.rows // 32,
    )
    return redo_tiles
