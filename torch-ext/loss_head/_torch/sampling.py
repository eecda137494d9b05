"""Samples dX by zeroing the columns that are not kept. Gathering the others would need their count on the host."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from .._common.blocks import Sample
from .._common.matmul import matmul
from .._common.sampling import LEVELS, SEEDS, mix
from .._common.tiling import TILE_ROWS, round_up, spans
from .slabs import slab_spans


def _sampled(values: Tensor, sample: Sample) -> Tensor:
    (rows, cols), rates, device = values.shape, sample.rates[:, None], values.device
    tiles, columns = math.ceil(rows / TILE_ROWS), torch.arange(sample.first_col, sample.first_col + cols, device=device)
    padded, shares = rates.new_zeros(2, tiles * TILE_ROWS, cols)
    padded[:rows].copy_(values).masked_fill_(rates == 0, 0)
    torch.mul(padded[:rows], rates, out=shares[:rows]).masked_fill_(
        (sample.targets[:, None] == columns) & (rates != 0), 1
    )
    norms = torch.linalg.vector_norm(shares.view(tiles, TILE_ROWS, cols), dim=1)
    chances = torch.where(norms < 1, (norms * LEVELS).ceil_() / LEVELS, 1)  # A NaN is kept, and so shows in dX.

    keys = mix(sample.seed + sample.first_row // TILE_ROWS + torch.arange(tiles, device=device))
    numbers = mix(mix(columns) ^ keys[:, None]) // (SEEDS // LEVELS)
    padded.view(tiles, TILE_ROWS, cols).mul_(torch.where(numbers < chances * LEVELS, 1 / chances, 0)[:, None])
    return padded[:rows].to(values.dtype)


def multiply_sampled(
    out: Tensor, a: Tensor, b: Tensor, sample: Sample, add: bool = False, factor: Tensor | None = None
) -> None:
    heights, widths = slab_spans(round_up(len(a), TILE_ROWS), a.shape[1], sample.scratch, a.device)
    for rows, cols in itertools.product(spans(len(a), heights[0].stop // TILE_ROWS * TILE_ROWS), widths):
        values = _sampled(a[rows, cols], sample.of(rows, cols))
        matmul(out[rows], values, b[cols], add=add or cols.start > 0, factor=None if factor is None else factor[rows])
