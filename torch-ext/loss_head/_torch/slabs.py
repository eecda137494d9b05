"""Makes FP32 unscaled logits in slabs: parts of a block so small that torch's temporaries fit in the workspace."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .._common.blocks import Block, Logits
from .._common.matmul import matmul
from .._common.options import Transform
from .._common.terms import is_one
from .._common.tiling import MIB, TILE_COLS, TILE_ROWS, row_index, spans

# A slab's temporaries take at most this many bytes for each entry.
_BYTES_PER_ENTRY = 20
# On the CPU, larger slabs are no faster. This is also the workspace of calls that have no budget.
MAX_WORKSPACE = 128 * MIB
# A slab takes some forty launches, so a GPU stays busy only if it has tens of millions of entries.
_MAX_GPU_WORKSPACE = 640 * MIB


def slab_spans(height: int, width: int, workspace: int, device: torch.device) -> tuple[list[slice], list[slice]]:
    """A block is always cut the same way, so projecting it again makes the same GEMM calls and gives the same bits."""
    workspace = min(workspace, MAX_WORKSPACE if device.type == "cpu" else _MAX_GPU_WORKSPACE)
    entries = max(workspace // _BYTES_PER_ENTRY, TILE_ROWS * TILE_COLS)
    rows = min(height, max(entries // width, math.isqrt(entries)))
    cols = entries // rows
    if 4 * TILE_COLS <= cols < width:  # The fastest GEMMs need aligned rows.
        cols -= cols % TILE_COLS
    return spans(height, rows), spans(width, cols)


def as_column(factor: float | Tensor) -> float | Tensor:
    """Lets a factor for each token multiply the rows of a matrix."""
    return factor[:, None] if isinstance(factor, Tensor) else factor


def times_factor(values: Tensor, factor: float | Tensor) -> Tensor:
    """Multiplies in place. The usual factor of 1 takes no pass."""
    return values if is_one(factor) else values.mul_(factor)


def row_spans(height: int, width: int) -> list[slice]:
    """Cuts a `[tokens, width]` tensor into spans of rows for which eight FP32 temporaries fit in MAX_WORKSPACE."""
    return spans(height, max(MAX_WORKSPACE // 32 // width, 1))


def to_unscaled_logits(raw: Tensor, transform: Transform) -> Tensor:
    """Applies the softcap's tanh, if there is one, in place."""
    return raw if transform.tanh_scale is None else raw.mul_(transform.tanh_scale).tanh_()


def times_slope(values: Tensor, unscaled_logits: Tensor, transform: Transform) -> Tensor:
    """Multiplies by the softcap's derivative, in place."""
    return values if transform.tanh_scale is None else values.mul_(1 - unscaled_logits).mul_(1 + unscaled_logits)


def projected_logits(block: Block, rows: slice, cols: slice) -> Tensor:
    raw = block.hidden.new_empty(rows.stop - rows.start, cols.stop - cols.start, dtype=torch.float32)
    matmul(raw, block.hidden[rows], block.weight[cols].T)
    if block.low_rank is not None:
        matmul(raw, block.low_rank.hidden[rows], block.low_rank.weight[cols].T, add=True)
    if block.bias is not None:
        raw += block.bias[cols]
    return to_unscaled_logits(raw, block.transform)


def logits_slabs(logits: Logits) -> Iterator[tuple[slice, slice, tuple[Tensor | slice, ...], Tensor]]:
    """Yields each slab's rows, its columns, its index into `logits.values`, and its unscaled logits."""
    slabs = slab_spans(len(logits.targets), logits.columns, MAX_WORKSPACE, logits.values.device)
    for rows, cols in itertools.product(*slabs):
        index: tuple[Tensor | slice, ...] = (*row_index(logits.values, rows), cols)
        raw = logits.values[index].to(torch.float32, copy=logits.values.ndim == 1).reshape(rows.stop - rows.start, -1)
        yield rows, cols, index, to_unscaled_logits(raw, logits.transform)
