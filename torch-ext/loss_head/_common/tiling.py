"""How blocks are cut, and the sizes to which they and their buffers are rounded."""

from __future__ import annotations

import math

import torch
from torch import Tensor

MIB = 2**20

# Blocks start at multiples of these, which every backend's tiles divide.
TILE_ROWS = 128
TILE_COLS = 256
# A backend keeps one set of totals for at least this many columns.
NARROWEST_TILE = 128
# A low-rank term is summed this many products at a time, the fewest that tensor cores take.
LOW_RANK_STEP = 16


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def even_rows(tokens: int, limit: int) -> int:
    """Returns the height of the fewest, most equal spans of at most `limit` tokens."""
    if tokens <= max(limit, TILE_ROWS):
        return tokens
    count = math.ceil(tokens / max(limit // TILE_ROWS * TILE_ROWS, TILE_ROWS))
    return round_up(math.ceil(tokens / count), TILE_ROWS)


def rows_in(values: Tensor, rows: slice) -> Tensor:
    """`values[rows]`, without a new view where that is all of them: a short call's time goes by its number of ops."""
    return values if rows.start == 0 and rows.stop == values.shape[0] else values[rows]


def row_index(values: Tensor, rows: slice | Tensor) -> list[Tensor]:
    """Returns an index for each leading dimension. Together they select `rows` without flattening `values`."""
    leading = values.shape[:-1]
    flat = rows if isinstance(rows, Tensor) else torch.arange(rows.start, rows.stop, device=values.device)
    return [flat // math.prod(leading[dim + 1 :]) % size for dim, size in enumerate(leading)]


def token_pitch(tokens: int) -> int:
    """Triton specialises on alignment; a padded pitch keeps that the same for every token count."""
    return round_up(tokens, 16)


def col_pitch(cols: int) -> int:
    """Rows of E are aligned for the copy engine and for cuBLAS, whatever the vocabulary."""
    return round_up(cols, 64)
