"""The projection GEMM. An epilogue gets each FP32 tile of levels while it is still in registers."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .._primitives import Block
from .._table import round_up, spans
from .intrinsics import add_dot, narrow, opaque
from .numerics import to_levels
from .tiles import choose_tile, constant, fits_descriptor, launch, processor

# Persistent programs drift apart until they no longer share their operands in L2, which triples the reads from memory.
# A new launch lines them up again, each time they have advanced this far along the hidden dimension in all.
_DEPTH_PER_LAUNCH = 2**17


class Place(NamedTuple):
    """Where a tile lies, for its epilogue."""

    row: Any  # its first row and column in the block
    col: Any
    rows: Any  # all of its row numbers
    in_block: Any  # which of those exist
    targets: Any  # counted from `col`
    warp_targets: Any  # the same in runs of 32, which every warp holds and so can search without a barrier
    width: Any  # the block's columns from `col` on
    out_pitch: Any


@triton.jit
def _locate(tile: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    # The tensor cores wait for these divisions, and unsigned ones are shorter.
    tile, per_group = tl.cast(tile, tl.uint32), (col_tiles * GROUP).to(tl.uint32)
    first, within = tile // per_group * GROUP, tile % per_group
    height = tl.minimum(row_tiles.to(tl.uint32) - first, GROUP)
    return (first + within % height).to(tl.int32), (within // height).to(tl.int32)


@triton.jit
def _any_flag(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    found = tl.zeros((256,), tl.int32)
    for start in range(0, count, 256):
        numbers = start + tl.arange(0, 256)
        found |= tl.load(flags + numbers, numbers < count, 0)
    return tl.max(found) != 0


@triton.jit
def _main_loop(
    hidden: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    sizes: tl.tuple,
    row: tl.tensor,
    col: tl.tensor,
    TILE: tl.tuple,
) -> tl.tensor:
    rows, cols, width = sizes
    total = tl.zeros((TILE.rows, TILE.cols), tl.float32)
    if not TILE.descriptors:
        # Rows past the edge repeat the last one: they need no mask, and no epilogue keeps them.
        steps = tl.arange(0, TILE.depth)
        hidden += tl.minimum(row + tl.arange(0, TILE.rows), rows - 1).to(tl.int64)[:, None] * strides.hidden
        weight += tl.minimum(col + tl.arange(0, TILE.cols), cols - 1).to(tl.int64)[:, None] * strides.weight_row
    for start in range(0, width, TILE.depth):
        if TILE.descriptors:
            x, w = hidden.load([row, start]), weight.load([col, start])
        else:
            inner = (start + steps)[None, :]
            x = tl.load(hidden + inner, inner < width, 0.0)
            w = tl.load(weight + inner.to(tl.int64) * strides.weight_col, inner < width, 0.0)
        total = add_dot(total, x, w.T, TILE.tf32)
    return total


@triton.jit
def column_parts(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """A tile is stored in parts, so that one drains to memory while the next is computed."""
    if PARTS == 1:
        parts = (tile,)
    else:
        tl.static_assert(PARTS == 2)
        parts = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
    return parts


@triton.jit
def store_part(out: tl.tensor, values: tl.tensor, place: tl.tuple, offset: tl.tensor, TILE: tl.tuple) -> None:
    """Writes through the padding of `out`'s rows, which keeps the stores wide."""
    if TILE.descriptors:
        out.store([place.row, place.col + offset], narrow(values, out.dtype))
    else:
        columns = place.col + offset + tl.arange(0, values.shape[1])[None, :]
        addresses = out + place.rows.to(tl.int64)[:, None] * place.out_pitch + columns
        tl.store(addresses, narrow(values, out.dtype.element_ty), place.in_block[:, None] & (columns < place.out_pitch))


@triton.jit(do_not_specialize=["targets", "rows", "cols", "first", "first_row", "start", "stop"])
def project_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    tripped: tl.tensor,
    count: tl.tensor,
    strides: tl.tuple,
    rows: tl.int32,
    cols: tl.int32,
    first: tl.int32,
    first_row: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    width: tl.int32,
    gain: tl.float32,
    squash: tl.tensor,
    state: tl.tuple,
    EPILOGUE: tl.constexpr,
    TILE: tl.tuple,
) -> None:
    tl.assume(width > 0)
    if count is not None:
        rows = tl.minimum(rows, tl.load(count) - first_row)
    row_tiles, col_tiles = tl.cdiv(rows, TILE.rows), tl.cdiv(cols, TILE.cols)
    start, step, stop = start + tl.program_id(0), tl.num_programs(0), tl.minimum(stop, row_tiles * col_tiles)
    if tripped is not None and TILE.descriptors:
        # Usually no flag is set, and a persistent program would take 0.1 ms to find that out tile by tile.
        stop = tl.where(_any_flag(tripped, row_tiles), stop, 0)
    # A counter of its own unties the epilogue from the next tile's loads, which can then start before it.
    finished = start - step
    for tile in tl.range(start, stop, step, flatten=TILE.flatten):
        row_tile, col_tile = _locate(tile, row_tiles, col_tiles, TILE.group)
        finished += step
        if True if tripped is None else tl.load(tripped + row_tile) != 0:
            raw = _main_loop(
                hidden, weight, strides, (rows, cols, width), row_tile * TILE.rows, col_tile * TILE.cols, TILE
            )

            row_tile, col_tile = _locate(finished, row_tiles, col_tiles, TILE.group)
            row, col = row_tile * TILE.rows, col_tile * TILE.cols
            numbers = row + tl.arange(0, TILE.rows)
            local_targets = tl.load(targets + numbers, numbers < rows, -1) - (first + col)
            runs = ()
            for run in tl.static_range(TILE.rows // 32):
                some = row + run * 32 + tl.arange(0, 32)
                runs += (tl.load(targets + some, some < rows, -1) - (first + col),)  # type: ignore[assignment]
            place = Place(row, col, numbers, numbers < rows, local_targets, runs, cols - col, strides.out)
            if bias is not None:
                columns = col + tl.arange(0, TILE.cols)
                raw += tl.load(bias + columns, columns < cols, 0.0)[None, :]
            EPILOGUE(to_levels(opaque(raw), squash), place, out, gain, squash, state, TILE)


class _Strides(NamedTuple):
    hidden: int | None = None
    weight_row: int | None = None
    weight_col: int | None = None
    out: int = 0


class _TileConstants(NamedTuple):
    rows: tl.constexpr
    cols: tl.constexpr
    depth: tl.constexpr
    group: tl.constexpr
    parts: tl.constexpr
    descriptors: tl.constexpr
    flatten: tl.constexpr
    tf32: tl.constexpr


def _tf32_allowed(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    # From torch 2.9, reading allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"


def _aligned(hidden: Tensor) -> Tensor:
    """A batch's alignment must not choose the kernel."""
    if hidden.stride(0) == hidden.shape[1] and fits_descriptor(hidden):
        return hidden
    rows, width = hidden.shape
    return hidden.new_empty(rows, round_up(width, 16 // hidden.element_size()))[:, :width].copy_(hidden)


def project(block: Block, epilogue: Any, state: Any, out: Tensor | None, tripped: Tensor | None = None) -> None:
    """Runs `epilogue(levels, place, out, gain, squash, state, TILE)` on each tile.

    The epilogue's `gain` is in bits. With `tripped`, only the row tiles whose flag is set are projected.
    """
    tile, hidden, weight = choose_tile(block.weight), _aligned(block.hidden), block.weight
    (rows, width), cols = hidden.shape, len(weight)
    tiles = programs = per_launch = math.ceil(rows / tile.rows) * math.ceil(cols / tile.cols)
    operands: tuple[Any, Any, Any] = (hidden, weight, out)
    strides = _Strides(hidden.stride(0), weight.stride(0), weight.stride(1), 0 if out is None else out.stride(0))
    if tile.descriptors:
        programs, strides = min(programs, processor(weight.device).multiprocessors), _Strides()
        if tripped is None:
            per_launch = programs * max(_DEPTH_PER_LAUNCH // width, 1)
        operands = (
            TensorDescriptor.from_tensor(hidden, [tile.rows, tile.depth]),
            TensorDescriptor.from_tensor(weight, [tile.cols, tile.depth]),
            None
            if out is None
            else TensorDescriptor(out, [rows, out.stride(0)], out.stride(), [tile.rows, tile.cols // tile.parts]),
        )
    flatten, tf32 = tile.descriptors and tripped is None, weight.dtype == torch.float32 and _tf32_allowed(weight.device)
    constants = (tile.rows, tile.cols, tile.depth, tile.group, tile.parts, tile.descriptors, flatten, tf32)
    for span in spans(tiles, per_launch):
        launch(
            project_kernel,
            programs,
            *(*operands, block.bias, block.targets, tripped, block.device_count, strides),
            *(rows, cols, block.first, block.first_row, span.start, span.stop, width),
            *(block.transform.gain * math.log2(math.e), block.transform.squash, state),
            EPILOGUE=epilogue,
            TILE=_TileConstants(*map(constant, constants)),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
