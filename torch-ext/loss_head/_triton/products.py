"""Computes dX and dW on our GEMM's main loop, with the row scale, the cast and the FP32 sum in the epilogue.

Where cuBLAS is faster, it takes the product instead.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import matmul
from .._common.tiling import round_up
from . import live, tiles
from .compiling import launched_once
from .gemm import NO_STRIDES, Strides, column_parts, constants_of, locate, main_loop, schedule
from .intrinsics import add_to_tile, narrow
from .launcher import descriptor, launch
from .rows import scale_rows
from .tiles import Tile

# cuBLAS has more tile shapes, so it wins where the result fills less than this share of our whole waves of tiles.
_LEAST_FILL = 0.93
# It also wins where the sum has fewer terms than these: too few to hide our epilogue, which is longer when it adds.
_LEAST_DEPTH, _LEAST_DEPTH_TO_ADD = 2048, 8192
# A program for each tile cannot load during the previous tile's epilogue. From this many terms on, that does not show.
_LEAST_DEPTH_TO_SHARE = 4096
# Up to this many multiply-adds, a product takes as long as its launches, and our kernel needs fewer than cuBLAS.
_NEGLIGIBLE = 2**26


@triton.jit
def _store_rows(
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    exists: tl.tensor,
    col: tl.tensor,
    cols: tl.tensor,
    values: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    columns = col + tl.arange(0, values.shape[1])[None, :]
    addresses = out + rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64) * strides[1]
    mask = exists[:, None] & (columns < cols)
    if ADD:
        values += tl.load(addresses, mask, 0.0)
    tl.store(addresses, narrow(values, out.dtype.element_ty), mask)


@triton.jit
def _clear_rows(
    out: tl.tensor, strides: tl.tuple, scatter: tl.tensor, start: tl.tensor, stop: tl.tensor, cols: tl.tensor
) -> None:
    for first in range(start + tl.program_id(0) * 16, stop, tl.num_programs(0) * 16):
        numbers = first + tl.arange(0, 16)
        rows = tl.load(scatter + numbers, numbers < stop, 0)
        for col in range(0, cols, 256):
            _store_rows(out, strides, rows, numbers < stop, col, cols, tl.zeros((16, 256), tl.float32), False)


@triton.jit
def store_tile(
    total: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    factor: tl.tensor,
    factor_step: tl.tensor,
    scatter: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
    TILE: tl.tuple,
) -> None:
    """Scales a product's FP32 tile, and stores or adds it."""
    numbers = row + tl.arange(0, TILE.rows)
    if factor is not None:
        factors = tl.load(factor + numbers * factor_step, numbers < rows, 0.0)[:, None]
        total = tl.where(factors == 0, 0.0, total * factors)
    places = numbers if scatter is None else tl.load(scatter + numbers, numbers < rows, 0)
    parts = column_parts(total, TILE.parts)
    for part in tl.static_range(TILE.parts):
        offset = col + part * (TILE.cols // TILE.parts)
        if scatter is not None or not TILE.descriptors:
            _store_rows(out, strides.out, places, numbers < rows, offset, width, parts[part], ADD)
        elif ADD:
            add_to_tile(out, row, offset, parts[part])
        else:
            out.store([row, offset], narrow(parts[part], out.dtype))


@triton.jit(
    do_not_specialize=[
        "factor",
        "factor_step",
        "scatter",
        "count",
        "has_count",
        "tokens",
        "out_rows",
        "vocab",
        "start",
        "stop",
    ]
)
def product_kernel(
    gradient: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    factor: tl.tensor,
    factor_step: tl.int32,
    scatter: tl.tensor,
    count: tl.tensor,
    has_count: tl.int32,
    tokens: tl.int32,
    out_rows: tl.int32,
    vocab: tl.int32,
    width: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    VOCAB_UNIT: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.tuple,
) -> None:
    live, vocab = tl.minimum(tokens, tl.load(count, has_count != 0, tokens)), vocab // VOCAB_UNIT * VOCAB_UNIT
    if TILE.left_across:
        rows, depth = vocab, live
    else:
        rows, depth = live, vocab
    if scatter is not None:
        _clear_rows(out, strides.out, scatter, tl.where(start == 0, live, out_rows), out_rows, width)
    tl.assume(depth > 0)
    row_tiles, col_tiles = tl.cdiv(rows, TILE.rows), tl.cdiv(width, TILE.cols)
    start, step, stop = start + tl.program_id(0), tl.num_programs(0), tl.minimum(stop, row_tiles * col_tiles)
    finished = start - step
    for tile in tl.range(start, stop, step, flatten=TILE.flatten):
        row_tile, col_tile = locate(tile, row_tiles, col_tiles, TILE.group)
        total = main_loop(
            gradient, other, strides, (rows, width, depth), row_tile * TILE.rows, col_tile * TILE.cols, TILE
        )

        finished += step
        row_tile, col_tile = locate(finished, row_tiles, col_tiles, TILE.group)
        row, col = row_tile * TILE.rows, col_tile * TILE.cols
        store_tile(total, row, col, out, strides, factor, factor_step, scatter, rows, width, ADD, TILE)


def product_operands(
    tile: Tile, out: Tensor, a: Tensor, b: Tensor, scatters: bool = False
) -> tuple[Tile, tuple[Any, ...], Strides]:
    """Returns the tile with its parts, then `a`, `b` and `out` as a kernel takes them, and then their strides."""
    if not tile.descriptors:
        return tile, (a, b, out), Strides(a.stride(), b.stride()[::-1], out.stride())
    # The pipeline's stages leave 32 KiB of shared memory, so each stored part has that size.
    tile = tile._replace(parts=out.element_size())
    blocks = (a, tile.rows, tile.depth) if a.stride(1) == 1 else (a.T, tile.depth, tile.rows)
    operands = (
        descriptor(*blocks),
        descriptor(b, tile.depth, tile.cols),
        out if scatters else descriptor(out, tile.rows, tile.cols // tile.parts),
    )
    return tile, operands, Strides(out=out.stride()) if scatters else NO_STRIDES


def _launch_product(
    tile: Tile,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    add: bool,
    factor: Tensor | None,
    scatter: Tensor | None,
    count: Tensor | None,
    shares_device: bool = False,
) -> None:
    across, (rows, depth), width = a.stride(1) != 1, a.shape, b.shape[1]
    tokens, vocab = (depth, rows) if across else (rows, depth)
    tile, operands, strides = product_operands(tile, out, a, b, scatter is not None)
    programs, launches = schedule(tile, rows, width, depth, a.device, shares_device)
    # Without a count the kernel still gets a pointer, which it does not read, so that it is compiled once.
    counted = (a.new_empty(1, dtype=torch.int32), 0) if count is None else (count, 1)
    for span in launches:
        launch(
            product_kernel,
            programs,
            *(*operands, strides, factor, 0 if factor is None else factor.ndim, scatter, *counted),
            *(tokens, tokens if scatter is None else scatter.shape[0], vocab, width, span.start, span.stop),
            VOCAB_UNIT=1 if tile.descriptors else math.gcd(vocab, 8),  # This shows the compiler that loads can be wide.
            ADD=add,
            TILE=constants_of(tile, tile.descriptors, left_across=across, right_across=True),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _is_faster(rows: int, cols: int, depth: int, add: bool, device: torch.device) -> bool:
    """Returns whether our descriptor GEMM should beat cuBLAS at this size."""
    tile = tiles.HOPPER_PRODUCT
    if max(rows, tile.rows) * max(cols, tile.cols) * depth <= _NEGLIGIBLE:
        return True
    if depth < (_LEAST_DEPTH_TO_ADD if add else _LEAST_DEPTH):
        return False
    processors = tiles.processor(device).multiprocessors
    waves = math.ceil(math.ceil(rows / tile.rows) * math.ceil(cols / tile.cols) / processors)
    return rows * cols >= _LEAST_FILL * waves * processors * tile.rows * tile.cols


@launched_once
def _compile_both_ways(
    device: torch.device,
    dtypes: tuple[torch.dtype, ...],
    width: int,
    across: bool,
    add: bool,
    scaled: bool,
    scattered: bool,
) -> None:
    """Runs a tiny product on our kernel and on cuBLAS, to compile the kernels that each way needs.

    The token count chooses between the two, and a new count must compile nothing.
    """
    out = torch.zeros(8, width, dtype=dtypes[0], device=device)
    b = out.new_zeros(8, round_up(width, 8), dtype=dtypes[1])[:, :width]
    if not tiles.product_tile(b, out).descriptors:
        return
    a, factor = b.new_zeros(8, 8), out.new_ones(8, dtype=torch.float32) if scaled else None
    operands = out, a.T if across else a, b, add, factor, torch.arange(8, device=device).int() if scattered else None
    _launch_product(tiles.HOPPER_PRODUCT, *operands, None)
    matmul.multiply(scale_rows, *operands)


def multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    add: bool = False,
    factor: Tensor | None = None,
    scatter: Tensor | None = None,
    count: Tensor | None = None,
    shares_device: bool = False,
    is_sparse: bool = False,
) -> None:
    (rows, depth), width, dtype, device = a.shape, b.shape[1], a.dtype, a.device
    across, is_scaled = a.stride(1) != 1, factor is not None
    shares_device = shares_device and depth >= _LEAST_DEPTH_TO_SHARE
    if dtype == torch.float32:
        is_ours = False
    elif not matmul.has_out_dtype(device, dtype) or (count is not None and (across or is_sparse)):
        is_ours = True
    else:
        _compile_both_ways(device, (out.dtype, dtype), width, across, add, is_scaled, scatter is not None)
        # cuBLAS cannot apply the factor of an fp16 dW, which would take another pass over an FP32 copy of it.
        is_ours = (across and is_scaled) or _is_faster(rows, width, depth, add, device)
        # Beside a collective, cuBLAS loses more time than its better tile shapes gain.
        is_ours = (is_ours or shares_device) and tiles.product_tile(b, out).descriptors
    if is_ours:
        _launch_product(tiles.product_tile(b, out), out, a, b, add, factor, scatter, count, shares_device)
    else:
        matmul.multiply(scale_rows, out, a, b, add, factor, scatter)


def skips_rows(weight: Tensor, exact: tuple[Tensor | None, int, int, bool] | None = None) -> bool:
    if weight.dtype == torch.float32:
        return False
    if exact is None or not matmul.has_out_dtype(weight.device, weight.dtype):
        return True
    out, rows, cols, add = exact
    if not tiles.product_tile(weight, weight if out is None else out).descriptors or weight.shape[1] % 8:
        return False
    live.compile_for(weight.device)
    sizes = (rows, weight.shape[1], cols) if out is None else (cols, weight.shape[1], rows)
    return _is_faster(*sizes, add, weight.device)
