"""Merges FP32 logits into each token's top k, and reads only the tiles of columns that hold one of those.

A tile's highest key bounds all its others. Each step takes the highest of the tiles' bounds and of the keys found so
far. If a tile wins, the step reads it, and its next key becomes its bound. Per-token values have the shape `[ROWS, 1]`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import top_keys as keys
from .._common.blocks import Block, Logits
from .launcher import launch
from .numerics import NEG_INF, split_columns, to_unscaled_logits
from .strided import row_addresses, rows_of
from .tiles import rows_per_program

_LAST_COLUMN, _NO_KEY, _ABOVE_ALL_KEYS = (tl.constexpr(value) for value in (keys.LAST_COLUMN, keys.NO_KEY, 2**63 - 1))
# A program holds the bounds of this many tiles at a time.
_TILES = tl.constexpr(128)
_LOGITS_TILE_COLS = 256


class Argmax(NamedTuple):
    """Where a projection's epilogue records the top 1, which needs no stored logits."""

    top_keys: Tensor
    first: int  # the block's first column


class _TileTops(NamedTuple):
    """The maxima that a projection's epilogue has written. They leave out the target."""

    partials: Tensor
    pitch: int
    device_count: Tensor


@triton.jit
def _to_keys(unscaled_logits: tl.tensor, columns: tl.tensor) -> tl.tensor:
    bits = tl.where(unscaled_logits == 0, 0.0, unscaled_logits).to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) + (columns * -1 + _LAST_COLUMN).to(tl.int64)


@triton.jit
def record_argmax(
    unscaled_logits: tl.tensor, top: tl.tensor, target_logit: tl.tensor, place: tl.tuple, argmax: tl.tuple
) -> None:
    """Raises each row's one key to a projected tile's highest. The tile and its maxima, `top`, leave out the targets.

    A maximum does not depend on the order in which the tiles arrive.
    """
    COLS: tl.constexpr = unscaled_logits.shape[1]
    coarse, fine = split_columns(COLS)
    first = argmax.first + place.col
    key = _to_keys(top, first + tl.min(tl.where(unscaled_logits == top[:, None], coarse, COLS) + fine, 1))
    has_target = (place.targets >= 0) & (place.targets < COLS)
    key = tl.maximum(key, tl.where(has_target, _to_keys(target_logit, first + place.targets), _NO_KEY))
    tl.atomic_max(argmax.top_keys + place.rows, key, place.in_block, sem="relaxed")


@triton.jit
def _read(
    logits: tl.tuple, numbers: tl.tensor, columns: tl.tensor, mask: tl.tensor, tanh_scale: tl.tensor
) -> tl.tensor:
    raw = tl.load(row_addresses(logits, numbers, columns), mask, 0.0)
    return tl.where(mask, to_unscaled_logits(raw.to(tl.float32), tanh_scale), NEG_INF)


@triton.jit(do_not_specialize=["targets", "rows", "cols", "first", "first_row", "k"])
def top_k_kernel(
    logits: tl.tuple,
    tanh_scale: tl.tensor,
    tile_tops: tl.tuple,
    targets: tl.tensor,
    top_keys: tl.tensor,
    merged: tl.tensor,
    rows: tl.int32,
    cols: tl.int32,
    first: tl.int32,
    first_row: tl.int32,
    k: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = numbers < (rows if tile_tops is None else tl.minimum(rows, tl.load(tile_tops.device_count) - first_row))
    numbers = tl.minimum(numbers, rows - 1).to(tl.int64)
    top_keys += numbers * k
    merged += numbers * k
    lanes, inner = tl.arange(0, _TILES)[None, :], tl.arange(0, COLS)[None, :]

    for start in range(0, cols, _TILES * COLS):
        starts = start + lanes * COLS
        if tile_tops is None:
            tops = tl.full((ROWS, _TILES), NEG_INF, tl.float32)
            for col in range(start, tl.minimum(start + _TILES * COLS, cols), COLS):
                tile = _read(logits, numbers, col + inner, exists & (col + inner < cols), tanh_scale)
                tops = tl.where(starts == col, tl.max(tile, 1)[:, None], tops)
        else:
            partials = tile_tops.partials + (starts // COLS).to(tl.int64) * tile_tops.pitch + numbers
            target = tl.load(targets + numbers) - first
            own = _read(logits, numbers, target, exists & (target >= 0) & (target < cols), tanh_scale)
            tops = tl.load(partials, exists & (starts < cols), NEG_INF)
            tops = tl.maximum(tops, tl.where((target >= starts) & (target < starts + COLS), own, NEG_INF))
        # Tiles share no column, so a tile's first column breaks ties as the column of its maximum would.
        bounds = tl.where(exists & (starts < cols), _to_keys(tops, first + starts), _NO_KEY)

        best = tl.max(bounds, 1)[:, None]
        taken, last = tl.zeros((ROWS, 1), tl.int32), tl.full((ROWS, 1), _ABOVE_ALL_KEYS, tl.int64)
        for step in range(k):
            key = tl.load(top_keys + taken, exists, 0)
            wins = exists & (best > key)
            if tl.max(wins.to(tl.int32)) != 0:
                winner = ((best & _LAST_COLUMN).to(tl.int32) * -1 + _LAST_COLUMN - first) // COLS * COLS
                inside = wins & (winner + inner < cols)
                left = _to_keys(_read(logits, numbers, winner + inner, inside, tanh_scale), first + winner + inner)
                left = tl.where(inside & (left < last), left, _NO_KEY)
                key = tl.where(wins, tl.max(left, 1)[:, None], key)
                following = tl.max(tl.where(left < key, left, _NO_KEY), 1)[:, None]
                bounds = tl.where(wins & (starts == winner), following, bounds)
                best = tl.max(bounds, 1)[:, None]
            taken += tl.where(wins, 0, 1)
            last = key
            tl.store(merged + step, key, exists)

        tl.debug_barrier()
        for place in range(0, k, _TILES):
            present = exists & (place + lanes < k)
            tl.store(top_keys + place + lanes, tl.load(merged + place + lanes, present), present)
        tl.debug_barrier()


def _launch(values: Tensor, top_keys: Tensor, arguments: tuple[Any, ...], sizes: tuple[int, ...], cols: int) -> None:
    (rows, k), height = top_keys.shape, rows_per_program(1)
    launch(
        top_k_kernel,
        math.ceil(rows / height),
        *(rows_of(values), *arguments, top_keys, torch.empty_like(top_keys), rows, *sizes, k),
        ROWS=height,
        COLS=cols,
        num_warps=1,  # The steps depend on each other, and one warp takes a maximum without a barrier.
    )


def merge_top(block: Block, unscaled_logits: Tensor, partials: Tensor, tile_cols: int) -> None:
    assert block.top_keys is not None
    arguments = None, _TileTops(partials, partials.stride(0), block.device_count), block.targets
    _launch(unscaled_logits, block.top_keys, arguments, (len(block.weight), block.first, block.first_row), tile_cols)


def find_top(logits: Logits, top_keys: Tensor) -> None:
    arguments = logits.transform.tanh_scale, None, None
    _launch(logits.values, top_keys, arguments, (logits.columns, 0, 0), _LOGITS_TILE_COLS)
