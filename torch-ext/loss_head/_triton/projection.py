"""The projection GEMM. An epilogue gets each FP32 tile of unscaled logits while it is still in registers."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block
from .._common.tiling import col_pitch, round_up, token_pitch
from .gemm import NO_STRIDES, Strides, column_parts, constants_of, locate, main_loop, schedule
from .intrinsics import narrow, opaque
from .launcher import descriptor, launch
from .low_rank import add_low_rank, low_rank_of
from .numerics import to_unscaled_logits
from .tiles import choose_tile, fits_descriptor, lies_across

# A launch that redoes tiles usually finds none, so it has at most this many programs, and each takes several tiles.
_MOST_REDO_PROGRAMS = 2048
# FP32 logits that are stored beside E go in parts of this width, so that shared memory holds a part of each.
_LOGITS_PART_COLS = tl.constexpr(64)


class Place(NamedTuple):
    """Where a tile lies, for its epilogue."""

    row: Any  # its first row and column in the block
    col: Any
    rows: Any  # all of its row numbers
    in_block: Any  # which of those rows exist
    targets: Any  # each row's target, counted from `col`
    warp_targets: Any  # the targets in runs of 32, which every warp holds and so can search without a barrier
    width: Any  # the number of the block's columns from `col` on
    out_pitch: Any


@triton.jit
def _any_flag(flags: tl.tensor, count: tl.tensor) -> tl.tensor:
    found = tl.zeros((256,), tl.int32)
    for start in range(0, count, 256):
        numbers = start + tl.arange(0, 256)
        found |= tl.load(flags + numbers, numbers < count, 0)
    return tl.max(found) != 0


@triton.jit
def store_part(out: tl.tensor, values: tl.tensor, place: tl.tuple, offset: tl.tensor, TILE: tl.tuple) -> None:
    """Stores one part of a tile. It also writes the padding of `out`'s rows, which keeps the stores wide."""
    if TILE.descriptors:
        out.store([place.row, place.col + offset], narrow(values, out.dtype))
    else:
        columns = place.col + offset + tl.arange(0, values.shape[1])[None, :]
        addresses = out + place.rows.to(tl.int64)[:, None] * place.out_pitch + columns
        # Without `opaque`, the compiler would move the logits into the store's layout and compute `values` again there.
        values = narrow(opaque(values), out.dtype.element_ty)
        tl.store(addresses, values, place.in_block[:, None] & (columns < place.out_pitch))


@triton.jit
def _finish(
    raw: tl.tensor,
    row_tile: tl.tensor,
    col_tile: tl.tensor,
    low_rank: tl.tuple,
    bias: tl.tensor,
    logits_out: tl.tensor,
    given: tl.tuple,
    transform: tl.tuple,
    TILE: tl.tuple,
) -> tl.tuple:
    """Returns a projected tile's unscaled logits, and its `Place`. `logits_out` gets those logits too."""
    targets, first, rows, cols, out_pitch = given
    row, col = row_tile * TILE.rows, col_tile * TILE.cols
    numbers = row + tl.arange(0, TILE.rows)
    local_targets = tl.load(targets + numbers, numbers < rows, -1) - (first + col)
    runs = ()
    for run in tl.static_range(TILE.rows // 32):
        some = row + run * 32 + tl.arange(0, 32)
        runs += (tl.load(targets + some, some < rows, -1) - (first + col),)  # type: ignore[assignment]
    place = Place(row, col, numbers, numbers < rows, local_targets, runs, cols - col, out_pitch)
    if low_rank is not None:
        raw = add_low_rank(raw, low_rank, tl.minimum(numbers, rows - 1), col, cols, TILE)
    if bias is not None:
        columns = col + tl.arange(0, TILE.cols)
        raw += tl.load(bias + columns, columns < cols, 0.0)[None, :]
    unscaled_logits = to_unscaled_logits(opaque(raw), transform.tanh_scale)
    if logits_out is not None:
        parts = column_parts(unscaled_logits, TILE.cols // _LOGITS_PART_COLS)
        for part in tl.static_range(len(parts)):
            store_part(logits_out, parts[part], place, part * _LOGITS_PART_COLS, TILE)
    return unscaled_logits, place


@triton.jit(do_not_specialize=["targets", "count", "rows", "cols", "first", "first_row", "start", "stop"])
def project_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    low_rank: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    count: tl.tensor,
    strides: tl.tuple,
    rows: tl.int32,
    cols: tl.int32,
    first: tl.int32,
    first_row: tl.int32,
    redo_tiles: tl.tensor,
    logits_out: tl.tensor,
    start: tl.int32,
    stop: tl.int32,
    width: tl.int32,
    transform: tl.tuple,
    state: tl.tuple,
    EPILOGUE: tl.constexpr,
    TILE: tl.tuple,
) -> None:
    tl.assume(width > 0)
    rows = tl.minimum(rows, tl.load(count) - first_row)
    row_tiles, col_tiles = tl.cdiv(rows, TILE.rows), tl.cdiv(cols, TILE.cols)
    start, step, stop = start + tl.program_id(0), tl.num_programs(0), tl.minimum(stop, row_tiles * col_tiles)
    if redo_tiles is not None:
        # Usually no flag is set, and a persistent program would take 0.1 ms to find that out tile by tile.
        stop = tl.where(_any_flag(redo_tiles, row_tiles), stop, 0)
    # Rounding keeps the loads of an operand that lies across wide. Each aligned 16 bytes of the head hold a real entry.
    sizes = tl.cdiv(rows, 16) * 16 if TILE.swapped else rows, tl.cdiv(cols, 8) * 8 if TILE.right_across else cols, width
    given = targets, first, rows, cols, strides.out[0]
    if TILE.persistent or redo_tiles is not None:
        # The epilogue has its own tile counter, `finished`, so that the next tile's loads can start before it runs.
        finished = start - step
        for tile in tl.range(start, stop, step, flatten=TILE.flatten):
            row_tile, col_tile = locate(tile, row_tiles, col_tiles, TILE.group)
            finished += step
            if True if redo_tiles is None else tl.load(redo_tiles + row_tile) != 0:
                raw = main_loop(hidden, weight, strides, sizes, row_tile * TILE.rows, col_tile * TILE.cols, TILE)
                row_tile, col_tile = locate(finished, row_tiles, col_tiles, TILE.group)
                logits, place = _finish(raw, row_tile, col_tile, low_rank, bias, logits_out, given, transform, TILE)
                EPILOGUE(logits, place, out, transform, state, TILE)
    elif start < stop:
        # A loop of one step would have the epilogue's addresses hoisted out of it, and held through the main loop.
        row_tile, col_tile = locate(start, row_tiles, col_tiles, TILE.group)
        raw = main_loop(hidden, weight, strides, sizes, row_tile * TILE.rows, col_tile * TILE.cols, TILE)
        logits, place = _finish(raw, row_tile, col_tile, low_rank, bias, logits_out, given, transform, TILE)
        EPILOGUE(logits, place, out, transform, state, TILE)


def _transposed(hidden: Tensor) -> Tensor:
    """Returns a column-major copy of `hidden`. Zeros pad it to a multiple of 16 tokens, so all loads can be wide."""
    rows, width = hidden.shape
    padded = hidden.new_zeros(width, token_pitch(rows)).T
    padded[:rows] = hidden
    return padded[:rows]


def _aligned(hidden: Tensor) -> Tensor:
    """Returns `hidden`, or a copy with 16-byte aligned rows, so that every batch runs the same compiled kernel."""
    if hidden.stride(0) == hidden.shape[1] and fits_descriptor(hidden):
        return hidden
    rows, width = hidden.shape
    return hidden.new_empty(rows, round_up(width, 16 // hidden.element_size()))[:, :width].copy_(hidden)


class Projection:
    """Holds a block's operands in the form that the kernel takes. An epilogue stores its tiles in `out`."""

    def __init__(self, block: Block, out: Tensor | None) -> None:
        self.tile = tile = choose_tile(block.weight)
        hidden, weight = _transposed(block.hidden) if tile.swapped else _aligned(block.hidden), block.weight
        (rows, width), cols = hidden.shape, weight.shape[0]
        out_pitch = col_pitch(cols) if out is None else out.stride(0)
        operands: list[Any] = [hidden, weight, out]
        if tile.descriptors:
            strides = NO_STRIDES
            operands[:2] = descriptor(hidden, tile.rows, tile.depth), descriptor(weight, tile.cols, tile.depth)
            if out is not None:
                operands[2] = descriptor(out, tile.rows, tile.cols // tile.parts, shape=(rows, out_pitch))
        else:
            strides = Strides(hidden.stride(), weight.stride(), (out_pitch, 1))
        operands += (
            low_rank_of(block),
            block.bias,
            block.targets,
            block.device_count,
            strides,
            rows,
            cols,
            block.first,
            block.first_row,
        )
        self._operands, self._width, self._transform = operands, width, block.transform
        self._across = not tile.descriptors and lies_across(weight)
        # Further MMAs in the epilogue of a flattened loop make ptxas serialise all those of the main loop.
        self._flattens = tile.persistent and block.low_rank is None
        self._programs, self._launches = schedule(tile, rows, cols, width, weight.device)

    def run(self, epilogue: Any, state: Any, redo_tiles: Tensor | None = None, logits_out: Any = None) -> None:
        """Runs `epilogue(unscaled_logits, place, out, transform, state, TILE)` on each tile.

        With `redo_tiles`, only the row tiles whose flag is set are projected. `logits_out` is an FP32 matrix with
        the pitch of `out`, which receives the unscaled logits.
        """
        tile, programs, launches = self.tile, self._programs, self._launches
        if redo_tiles is not None:
            programs, launches = min(programs, _MOST_REDO_PROGRAMS), [slice(0, launches[-1].stop)]
        if logits_out is not None and tile.descriptors:
            logits_out = descriptor(logits_out, tile.rows, _LOGITS_PART_COLS.value)
        for span in launches:
            launch(
                project_kernel,
                programs,
                *(*self._operands, redo_tiles, logits_out, span.start, span.stop, self._width, self._transform, state),
                EPILOGUE=epilogue,
                TILE=constants_of(tile, self._flattens and redo_tiles is None, False, self._across),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
