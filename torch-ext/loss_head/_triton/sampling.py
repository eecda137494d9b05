"""Samples dX. One kernel draws columns of dZ and packs them, and another multiplies them by their rows of W.

Several programs draw for each tile of tokens. Each takes a *segment*: every few steps' worth of columns, in turn, so
that they share the frequent tokens evenly. The k-th column that segment s keeps goes to place `k * SEGMENTS + s` of the
packed tile. So no program needs another's count, and the order of the sum does not depend on their timing.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import sampling
from .._common.blocks import Sample
from .._common.tiling import TILE_COLS, TILE_ROWS, even_rows, round_up, spans
from . import tiles
from .gemm import constants_of, locate, main_loop
from .intrinsics import INTERPRETED, NVIDIA, add_dot, narrow, opaque, reciprocal
from .launcher import launch
from .products import product_operands, store_tile

_SEGMENTS = tl.constexpr(4 if INTERPRETED else 16)  # The interpreter is faster with fewer programs.
_STEP, _TILE_ROWS = tl.constexpr(64), tl.constexpr(TILE_ROWS)  # A program reads this many columns and rows at a time.
# A preview reads one step in so many. A tile that would keep over this share of those takes the exact product.
_PREVIEW_STEPS, _FLAT_SHARE = tl.constexpr(16), tl.constexpr(0.45)
_SEEDS, _LEVELS = tl.constexpr(sampling.SEEDS), tl.constexpr(sampling.LEVELS)
_FIRST_MULTIPLIER = tl.constexpr(sampling.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(sampling.SECOND_MULTIPLIER)
# A segment reports this count where its tile is to take the exact product.
_EXACT = tl.constexpr(-1)


class _Packed(NamedTuple):
    entries: Tensor  # [tiles, places, TILE_ROWS]: each kept column, divided by its probability
    columns: Tensor  # [tiles, places], int32: its number in the block
    counts: Tensor  # [tiles, SEGMENTS], int32


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _later(earlier: tl.tensor, later: tl.tensor) -> tl.tensor:
    return later


@triton.jit
def _one_per_thread(sums: tl.tensor) -> tl.tensor:
    """Returns the same values. Every thread that took part in a sum holds it, and would repeat the work that follows.

    The compiler spreads a scan's operand over the threads, and keeps its result that way.
    """
    return tl.associative_scan(sums, 0, _later) if NVIDIA else sums


@triton.jit
def _read(rows: tl.tensor, rate: tl.tensor, target: tl.tensor, columns: tl.tensor, cols: tl.tensor) -> tl.tuple:
    """Returns these columns of a tile, and the chance that each is kept."""
    # Reading into the rows' padding keeps the loads wide.
    readable = (rate != 0) & (columns[None, :] < tl.cdiv(cols, 8) * 8)
    values = tl.load(rows + columns[None, :], readable, 0.0).to(tl.float32)
    shares = tl.where(target == columns[None, :], 1.0, values * rate)
    norms = tl.sqrt(_one_per_thread(tl.sum(shares * shares, 0)))
    chances = tl.where(norms < 1, tl.ceil(norms * _LEVELS) * (1 / _LEVELS), 1.0)  # A NaN is kept, and so shows in dX.
    return values, tl.where(columns < cols, chances, 0.0)


@triton.jit(
    do_not_specialize=["rates", "targets", "seed", "rows", "cols", "first_row", "first_col", "limit", "capacity"]
)
def draw_kernel(
    gradient: tl.tensor,
    pitch: tl.int32,
    rates: tl.tensor,
    targets: tl.tensor,
    seed: tl.tensor,
    packed: tl.tuple,
    rows: tl.int32,
    cols: tl.int32,
    first_row: tl.int32,
    first_col: tl.int32,
    limit: tl.int32,
    capacity: tl.int32,
) -> None:
    tile, segment = tl.program_id(0) // _SEGMENTS, tl.program_id(0) % _SEGMENTS
    lanes, first, stride = tl.arange(0, _TILE_ROWS), segment * _STEP, _SEGMENTS * _STEP
    numbers = tile * _TILE_ROWS + lanes
    rate = tl.load(rates + numbers, numbers < rows, 0.0)[:, None]
    target = tl.where(rate != 0, tl.load(targets + numbers, numbers < rows, -1)[:, None] - first_col, -1)
    gradient += numbers.to(tl.int64)[:, None] * pitch

    # A few steps from across the segment show a flat softmax, so that it costs no pass over the block.
    excess = tl.zeros((_STEP,), tl.float32)
    for start in range(first + stride * (_PREVIEW_STEPS // 2), cols, stride * _PREVIEW_STEPS):
        excess += _read(gradient, rate, target, start + tl.arange(0, _STEP), cols)[1] - _FLAT_SHARE
    is_flat = tl.sum(excess) > 0

    key = _mix(tl.load(seed) + first_row // _TILE_ROWS + tile)
    first_place = tile.to(tl.int64) * capacity * _SEGMENTS + segment
    count, expected = 0, tl.zeros((_STEP,), tl.float32)
    for start in range(first, tl.where(is_flat, 0, cols), stride):
        columns = start + tl.arange(0, _STEP)
        values, chances = _read(gradient, rate, target, columns, cols)
        is_kept = (_mix(_mix(first_col + columns) ^ key) // (_SEEDS // _LEVELS)).to(tl.float32) < chances * _LEVELS
        ranks = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        places, fits = first_place + ranks * _SEGMENTS, is_kept & (ranks < capacity)
        weighted = narrow(values * reciprocal(chances)[None, :], packed.entries.dtype.element_ty)
        tl.store(packed.entries + places[None, :] * _TILE_ROWS + lanes[:, None], weighted, fits[None, :])
        tl.store(packed.columns + places, columns, fits)
        count += tl.sum(is_kept.to(tl.int32))
        expected += chances
    # The expected count decides. If the drawn one did, the samples that are used would lean towards the small ones.
    is_exact = is_flat | (tl.sum(expected) > limit) | (count > capacity)
    tl.store(packed.counts + tl.program_id(0), tl.where(is_exact, _EXACT, count))


@triton.jit(do_not_specialize=["factor", "add", "rows", "cols", "capacity"])
def sampled_product_kernel(
    gradient: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    weight: tl.tensor,
    pitch: tl.int64,
    packed: tl.tuple,
    factor: tl.tensor,
    add: tl.int32,
    rows: tl.int32,
    cols: tl.int32,
    width: tl.int32,
    capacity: tl.int32,
    COLS_UNIT: tl.constexpr,
    GATHER_STAGES: tl.constexpr,
    TILE: tl.tuple,
) -> None:
    """`other` is the same matrix as `weight`, but may be a descriptor, which cannot gather."""
    row_tile, col_tile = locate(tl.program_id(0), tl.cdiv(rows, TILE.rows), tl.cdiv(width, TILE.cols), TILE.group)
    row, col, lanes = row_tile * TILE.rows, col_tile * TILE.cols, tl.arange(0, TILE.depth)
    counts = tl.load(packed.counts + row_tile * _SEGMENTS + lanes % _SEGMENTS)
    if tl.min(counts) == _EXACT:
        total = main_loop(gradient, other, strides, (rows, width, cols // COLS_UNIT * COLS_UNIT), row, col, TILE)
        _store(total, row, col, out, strides, factor, add, rows, width, TILE)
    else:
        total, outer = tl.zeros((TILE.rows, TILE.cols), tl.float32), col + tl.arange(0, TILE.cols)[None, :]
        first_place = row_tile.to(tl.int64) * capacity * _SEGMENTS
        for start in tl.range(0, tl.max(counts) * _SEGMENTS, TILE.depth, num_stages=GATHER_STAGES):
            places, is_filled = first_place + start + lanes, (start + lanes) // _SEGMENTS < counts
            columns = tl.load(packed.columns + places, is_filled, 0).to(tl.int64)
            addresses = packed.entries + places[:, None] * TILE.rows + tl.arange(0, TILE.rows)[None, :]
            values = tl.load(addresses, is_filled[:, None], 0.0)
            gathered = tl.load(weight + columns[:, None] * pitch + outer, outer < width, 0.0)
            total = add_dot(total, values.T, gathered, TILE.tf32)
        _store(total, row, col, out, strides, factor, add, rows, width, TILE)


@triton.jit
def _store(
    total: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    factor: tl.tensor,
    add: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    TILE: tl.tuple,
) -> None:
    """`add` is not a constant, because the token count decides whether a product is cut, and must compile nothing."""
    total = opaque(total)
    if add != 0:
        store_tile(total, row, col, out, strides, factor, 1, None, rows, width, True, TILE)
    else:
        store_tile(total, row, col, out, strides, factor, 1, None, rows, width, False, TILE)


def _room(cols: int) -> tuple[int, int]:
    """Returns how many columns a segment may expect to keep, and for how many it has room.

    Beyond half of its own, sampling saves little. But a few steps may all hold frequent tokens, while the other
    segments have none. The room has 8 standard deviations to spare.
    """
    own = round_up(math.ceil(cols / _SEGMENTS.value), _STEP.value)
    limit = own if own <= 4 * _STEP.value else own // 2
    return limit, min(limit + 8 * math.isqrt(limit), own)


def _packed_bytes(cols: int, itemsize: int) -> int:
    """Returns the bytes of one packed tile."""
    return _room(cols)[1] * _SEGMENTS.value * (TILE_ROWS * itemsize + 4)


def multiply_sampled(
    out: Tensor, a: Tensor, b: Tensor, sample: Sample, add: bool = False, factor: Tensor | None = None
) -> None:
    """Where the scratch is too small, this cuts the rows while they still fill the GPU twice, and then the columns.

    A cut through the columns costs another pass over `out`.
    """
    (tokens, vocab), cols, tile = a.shape, round_up(a.shape[1], TILE_COLS), tiles.sampled_tile(b, out)
    filling = math.ceil(2 * tiles.processor(a.device).multiprocessors / math.ceil(b.shape[1] / tile.cols))
    least_tiles = min(math.ceil(tokens / TILE_ROWS), filling)
    while cols > _SEGMENTS.value * _STEP.value and least_tiles * _packed_bytes(cols, a.itemsize) > sample.scratch:
        cols = round_up(cols // 2, TILE_COLS)
    height = even_rows(tokens, sample.scratch // _packed_bytes(cols, a.itemsize) * TILE_ROWS)
    for rows, span in itertools.product(spans(tokens, height), spans(vocab, cols)):
        operands, own_factor = (out[rows], a[rows, span], b[span]), None if factor is None else factor[rows]
        _multiply_part(tile, *operands, sample.of(rows, span), add or span.start > 0, own_factor)


def _multiply_part(
    tile: tiles.Tile, out: Tensor, a: Tensor, b: Tensor, sample: Sample, add: bool, factor: Tensor | None
) -> None:
    (rows, cols), width, (limit, capacity) = a.shape, b.shape[1], _room(a.shape[1])
    row_tiles, places = math.ceil(rows / TILE_ROWS), capacity * _SEGMENTS.value
    packed = _Packed(
        a.new_empty(row_tiles, places, TILE_ROWS),
        a.new_empty(row_tiles, places, dtype=torch.int32),
        a.new_empty(row_tiles, _SEGMENTS.value, dtype=torch.int32),
    )
    tile, operands, strides = product_operands(tile, out, a, b)
    launch(
        draw_kernel,
        row_tiles * _SEGMENTS.value,
        *(a, a.stride(0), sample.rates, sample.targets, sample.seed, packed, rows, cols),
        *(sample.first_row, sample.first_col, limit, capacity),
        num_warps=4,
        num_stages=1,
    )
    launch(
        sampled_product_kernel,
        row_tiles * math.ceil(width / tile.cols),
        *(*operands, strides, b, b.stride(0), packed, factor, int(add), rows, cols, width, capacity),
        COLS_UNIT=1 if tile.descriptors else math.gcd(cols, 8),
        GATHER_STAGES=2 * tile.stages - 1,  # Triton spends half of the stages on the columns' numbers.
        TILE=constants_of(tile, False, right_across=True),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
