"""Samples dX by zeroing the columns that are not kept. Gathering the others would need their count on the host."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .._common.blocks import Sample
from .._common.matmul import matmul
from .._common.sampling import FIRST_MULTIPLIER, LEVELS, SECOND_MULTIPLIER, SEEDS
from .._common.tiling import TILE_ROWS, round_up, spans
from .slabs import slab_spans


def _mix(bits: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64."""
    for shift, multiplier in ((16, FIRST_MULTIPLIER), (13, SECOND_MULTIPLIER), (16, 1)):
        bits = bits & (SEEDS - 1)
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits


def _sampled(values: Tensor, rates: Tensor, seed: Tensor, first_row: int, first_col: int) -> Tensor:
    (rows, cols), tiles = values.shape, round_up(len(values), TILE_ROWS) // TILE_ROWS
    padded = rates.new_zeros(tiles * TILE_ROWS, cols)
    padded[:rows].copy_(values).masked_fill_(rates[:, None] == 0, 0)
    by_tile, rates = padded.view(tiles, TILE_ROWS, cols), torch.nn.functional.pad(rates, (0, -rows % TILE_ROWS))
    norms = torch.linalg.vector_norm(by_tile * rates.view(tiles, TILE_ROWS, 1), dim=1)
    chances = torch.where(norms < 1, (norms * LEVELS).ceil_() / LEVELS, 1)  # A NaN is kept, so that it shows in dX.

    keys = _mix(seed + first_row // TILE_ROWS + torch.arange(tiles, device=values.device))
    columns = torch.arange(first_col, first_col + cols, device=values.device)
    numbers = _mix(_mix(columns) ^ keys[:, None]) // (SEEDS // LEVELS)
    by_tile *= torch.where(numbers < chances * LEVELS, 1 / chances, 0)[:, None]
    return padded[:rows].to(values.dtype)


def multiply_sampled(
    out: Tensor, a: Tensor, b: Tensor, sample: Sample, add: bool = False, factor: Tensor | None = None
) -> None:
    heights, widths = slab_spans(a.shape[0], a.shape[1], sample.scratch, a.device)
    for rows, cols in itertools.product(spans(len(a), round_up(heights[0].stop, TILE_ROWS)), widths):
        firsts = sample.first_row + rows.start, sample.first_col + cols.start
        values = _sampled(a[rows, cols], sample.rates[rows], sample.seed, *firsts)
        matmul(out[rows], values, b[cols], add=add or cols.start > 0, factor=None if factor is None else factor[rows])
