"""The main loop of all three GEMMs, and the order in which programs take its tiles."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .._common.tiling import spans
from . import tiles
from .intrinsics import add_dot
from .tiles import Tile, constant

# Persistent programs drift apart until they no longer share their operands in L2, which triples the reads from memory.
# A new launch lines them up again, each time they have advanced this far along the summed dimension in all.
_DEPTH_PER_LAUNCH = 2**17


class TileConstants(NamedTuple):
    rows: tl.constexpr
    cols: tl.constexpr
    depth: tl.constexpr
    group: tl.constexpr
    parts: tl.constexpr
    descriptors: tl.constexpr
    persistent: tl.constexpr
    swapped: tl.constexpr
    flatten: tl.constexpr
    tf32: tl.constexpr
    # An operand lies "across" when it is contiguous along the result's rows or columns, rather than along the sum.
    left_across: tl.constexpr
    right_across: tl.constexpr


@functools.cache
def constants_of(tile: Tile, flatten: bool, left_across: bool = False, right_across: bool = False) -> TileConstants:
    shape = tile.rows, tile.cols, tile.depth, tile.group, tile.parts, tile.descriptors, tile.persistent, tile.swapped
    return TileConstants(*map(constant, (*shape, flatten, tile.tf32, left_across or tile.swapped, right_across)))


def schedule(
    tile: Tile, rows: int, cols: int, depth: int, device: torch.device, shares_device: bool = False
) -> tuple[int, list[slice]]:
    """Returns the number of programs, and the span of tiles that each launch computes.

    Persistent programs have equal shares of the tiles, so if another kernel holds a multiprocessor, the whole GEMM
    waits for that one's share. With `shares_device` each tile has its own program, which runs wherever there is room.
    Torch's SM carve-out names multiprocessors to leave alone, which only persistent programs can do.
    """
    count = math.ceil(rows / tile.rows) * math.ceil(cols / tile.cols)
    carveout = torch._C._get_sm_carveout_experimental() or 0
    if not tile.persistent or (shares_device and carveout <= 0):
        return count, [slice(0, count)]
    programs = min(count, max(tiles.processor(device).multiprocessors - max(carveout, 0), 1))
    return programs, spans(count, programs * max(_DEPTH_PER_LAUNCH // depth, 1))


@triton.jit
def locate(tile: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    # The tensor cores wait for these divisions, and unsigned ones are shorter.
    tile, per_group = tl.cast(tile, tl.uint32), (col_tiles * GROUP).to(tl.uint32)
    first, within = tile // per_group * GROUP, tile % per_group
    height = tl.minimum(row_tiles.to(tl.uint32) - first, GROUP)
    return (first + within % height).to(tl.int32), (within // height).to(tl.int32)


@triton.jit
def _load_tile(
    operand: tl.tensor,
    strides: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    start: tl.tensor,
    depth: tl.tensor,
    SIZE: tl.constexpr,
    ACROSS: tl.constexpr,
    RIGHT: tl.constexpr,
    TILE: tl.tuple,
) -> tl.tensor:
    """Loads `[SIZE, TILE.depth]`, with zeros past `depth`. Rows from `count` on are junk that no epilogue keeps."""
    if TILE.descriptors:
        values = operand.load([start, first]).T if ACROSS else operand.load([first, start])
    elif ACROSS and RIGHT:
        # For Ampere's MMAs, Triton copies an operand that lies across asynchronously only if no transpose follows its
        # load. This one cancels the main loop's.
        inner, outer = start + tl.arange(0, TILE.depth)[:, None], first + tl.arange(0, SIZE)[None, :]
        addresses = operand + outer.to(tl.int64) * strides[0] + inner.to(tl.int64) * strides[1]
        values = tl.load(addresses, (inner < depth) & (outer < count), 0.0).T
    else:
        outer, inner = first + tl.arange(0, SIZE)[:, None], start + tl.arange(0, TILE.depth)[None, :]
        # Clamping to the last row saves a mask, but it would narrow the loads of an operand that lies across.
        if ACROSS:
            mask = (inner < depth) & (outer < count)
        else:
            mask, outer = inner < depth, tl.minimum(outer, count - 1)
        values = tl.load(operand + outer.to(tl.int64) * strides[0] + inner.to(tl.int64) * strides[1], mask, 0.0)
    return values


@triton.jit
def main_loop(
    left: tl.tensor,
    right: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    col: tl.tensor,
    TILE: tl.tuple,
) -> tl.tensor:
    """Returns one tile of `[rows, depth] @ [cols, depth].T`, in FP32."""
    rows, cols, depth = sizes
    total = tl.zeros((TILE.cols, TILE.rows) if TILE.swapped else (TILE.rows, TILE.cols), tl.float32)
    for start in range(0, depth, TILE.depth):
        x = _load_tile(left, strides.left, row, rows, start, depth, TILE.rows, TILE.left_across, False, TILE)
        w = _load_tile(right, strides.right, col, cols, start, depth, TILE.cols, TILE.right_across, True, TILE)
        total = add_dot(total, w, x.T, TILE.tf32) if TILE.swapped else add_dot(total, x, w.T, TILE.tf32)
    return total.T if TILE.swapped else total


class Strides(NamedTuple):
    """The strides of a GEMM's pointers. An operand that is a descriptor holds its own."""

    left: tuple[int, ...] = (0, 0)
    right: tuple[int, ...] = (0, 0)
    out: tuple[int, ...] = (0, 0)


NO_STRIDES = Strides()


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """Splits a tile's columns into parts, so that one part can drain to memory while the next is computed."""
    if PARTS == 1:
        parts = (tile,)
    elif PARTS == 2:
        parts = _halves(tile)
    else:
        tl.static_assert(PARTS == 4)
        left, right = _halves(tile)
        first, second = _halves(left)
        third, fourth = _halves(right)
        parts = (first, second, third, fourth)  # type: ignore[assignment]
    return parts
