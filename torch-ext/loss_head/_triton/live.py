"""Brings the rows that have a gradient to the front of their block, moving as few as it can."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.tiling import TILE_ROWS, col_pitch
from .compiling import is_compile_only, launched_once
from .launcher import launch
from .tiles import rows_per_program

_TOKENS, _COLS = 2048, 4096
_ROWS = rows_per_program(1)
_TILE_ROWS = tl.constexpr(TILE_ROWS)


@triton.jit(do_not_specialize=["scale", "tokens", "height"])
def list_live_kernel(
    scale: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    holes: tl.tensor,
    tokens: tl.int32,
    height: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    first, lanes = tl.program_id(0) * height, tl.arange(0, TOKENS)
    stop = tl.minimum(first + height, tokens)
    tally = tl.zeros((TOKENS,), tl.int32)
    for start in range(first, stop, TOKENS):
        tally += (tl.load(scale + start + lanes, start + lanes < stop, 0.0) != 0).to(tl.int32)
    edge = tl.minimum(first + tl.maximum(tl.cdiv(tl.sum(tally), _TILE_ROWS), 1) * _TILE_ROWS, stop)
    tl.store(counts + tl.program_id(0), edge - first)

    found = first
    for start in range(first, edge, TOKENS):
        numbers = start + lanes
        is_hole = tl.load(scale + numbers, numbers < edge, 1.0) == 0
        tl.store(holes + found + tl.cumsum(is_hole.to(tl.int32)) - 1, numbers, is_hole)
        tl.store(order + numbers, numbers, numbers < edge)
        found += tl.sum(is_hole.to(tl.int32))
    tl.debug_barrier()
    # A hole is a row before `edge` that has no gradient. The k-th live row from `edge` on swaps with the k-th hole.
    filled = first
    for start in range(edge, stop, TOKENS):
        numbers = start + lanes
        moves = tl.load(scale + numbers, numbers < stop, 0.0) != 0
        places = tl.load(holes + filled + tl.cumsum(moves.to(tl.int32)) - 1, moves, 0)
        tl.store(order + numbers, tl.where(moves, places, numbers), numbers < stop)
        tl.store(order + places, numbers, moves)
        filled += tl.sum(moves.to(tl.int32))


def list_live(scale: Tensor, height: int) -> tuple[Tensor, Tensor]:
    tokens, blocks = len(scale), math.ceil(len(scale) / height)
    order, counts, holes = (scale.new_empty(size, dtype=torch.int32) for size in (tokens, blocks, tokens))
    launch(list_live_kernel, blocks, scale, order, counts, holes, tokens, height, TOKENS=_TOKENS, num_warps=8)
    return order.zero_() if is_compile_only.get() else order, counts  # Torch indexes with the order.


@triton.jit(do_not_specialize=["rows"])
def move_rows_kernel(
    values: tl.tensor, order: tl.tensor, rows: tl.int32, pitch: tl.int32, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    sources = tl.load(order + numbers, numbers < rows, 0)
    moves = sources > numbers
    for start in range(0, tl.max(moves.to(tl.int32)) * pitch, COLS):
        columns = start + tl.arange(0, COLS)[None, :]
        mask = moves & (columns < pitch)
        moved = tl.load(values + sources.to(tl.int64) * pitch + columns, mask)
        tl.store(values + numbers.to(tl.int64) * pitch + columns, moved, mask)


def move_rows(values: Tensor, order: Tensor) -> None:
    rows, bits = len(values), values.view(torch.int16)
    launch(move_rows_kernel, math.ceil(rows / _ROWS), bits, order, rows, values.stride(0), ROWS=_ROWS, COLS=_COLS)


@launched_once
def compile_for(device: torch.device) -> None:
    """Compiles the kernels that move rows. Only long calls launch them, and a new token count must compile nothing."""
    order, _ = list_live(torch.ones(1, dtype=torch.float32, device=device), 1)
    move_rows(order.new_empty(1, col_pitch(1), dtype=torch.int16), order)
