"""FP32 levels, a slab at a time, so that torch's temporaries stay inside the workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._matmul import matmul
from .._plan import MIB, TILE_COLS, TILE_ROWS
from .._primitives import Block, Logits, Transform
from .._table import spans

# The most that the temporaries on one entry of a slab add up to.
_BYTES_PER_ENTRY = 32
# Larger slabs are no faster. This is also the workspace of calls that have no budget.
MAX_WORKSPACE = 128 * MIB


def slab_spans(height: int, width: int, workspace: int) -> tuple[list[slice], list[slice]]:
    """A block is always cut the same way, so projecting it again makes the same GEMM calls and gives the same bits."""
    entries = max(min(workspace, MAX_WORKSPACE) // _BYTES_PER_ENTRY, TILE_ROWS * TILE_COLS)
    rows = min(height, max(entries // width, math.isqrt(entries)))
    return spans(height, rows), spans(width, entries // rows)


def row_spans(height: int, width: int) -> list[slice]:
    """For work on `[tokens, H]`."""
    return spans(height, max(MAX_WORKSPACE // _BYTES_PER_ENTRY // width, 1))


def to_levels(raw: Tensor, transform: Transform) -> Tensor:
    """In place."""
    return raw if transform.squash is None else raw.mul_(transform.squash).tanh_()


def times_slope(values: Tensor, levels: Tensor, transform: Transform) -> Tensor:
    """Multiplies by the softcap's derivative, in place."""
    return values if transform.squash is None else values.mul_(1 - levels).mul_(1 + levels)


def projected_levels(block: Block, rows: slice, cols: slice) -> Tensor:
    raw = block.hidden.new_empty(rows.stop - rows.start, cols.stop - cols.start, dtype=torch.float32)
    matmul(raw, block.hidden[rows], block.weight[cols].T)
    if block.bias is not None:
        raw += block.bias[cols]
    return to_levels(raw, block.transform)


def row_index(values: Tensor, rows: slice) -> list[Tensor]:
    """An index for each leading dimension, which together select `rows` without flattening `values`."""
    leading, flat = values.shape[:-1], torch.arange(rows.start, rows.stop, device=values.device)
    return [flat // math.prod(leading[dim + 1 :]) % size for dim, size in enumerate(leading)]


def logits_slabs(logits: Logits) -> Iterator[tuple[slice, slice, tuple[Tensor | slice, ...], Tensor]]:
    """Yields the rows, the columns, their index into the logits, and their levels."""
    for rows, cols in itertools.product(*slab_spans(len(logits.targets), logits.columns, MAX_WORKSPACE)):
        index: tuple[Tensor | slice, ...] = (*row_index(logits.values, rows), cols)
        raw = logits.values[index].to(torch.float32, copy=logits.values.ndim == 1).reshape(rows.stop - rows.start, -1)
        yield rows, cols, index, to_levels(raw, logits.transform)


def column_numbers(cols: slice, device: torch.device, first: int = 0) -> Tensor:
    return torch.arange(first + cols.start, first + cols.stop, dtype=torch.int32, device=device)
