"""Kernels on `[tokens, H]`: the reference level before the projection, and the row scales around dX and dW."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .. import _table
from .._primitives import Block, WeightRows
from .._table import Row
from .intrinsics import narrow
from .layout import NO_COLUMN
from .numerics import LOWEST, to_levels
from .tiles import launch, rows_per_program

_DOT_SLACK = tl.constexpr(_table.DOT_SLACK)
_ROWS, _COLS = rows_per_program(8), 512


@triton.jit
def _weight_rows(
    weight: tl.tensor, strides: tl.tuple, columns: tl.tensor, inner: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Zeros for a negative column."""
    addresses = weight + columns.to(tl.int64)[:, None] * strides[0] + inner.to(tl.int64) * strides[1]
    return tl.load(addresses, (columns >= 0)[:, None] & (inner < width), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def choose_ref_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    strides: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    ref: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    squash: tl.tensor,
    headroom: tl.float32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.load(targets + numbers, numbers < rows, -1)
    lower_bounds = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, width, COLS):
        inner = start + tl.arange(0, COLS)[None, :]
        x = tl.load(
            hidden + numbers.to(tl.int64)[:, None] * width + inner, (columns >= 0)[:, None] & (inner < width), 0.0
        )
        products = x.to(tl.float32) * _weight_rows(weight, strides, columns, inner, width)
        lower_bounds += products - _DOT_SLACK * tl.abs(products)
    raw = tl.sum(lower_bounds, 1)
    if bias is not None:
        raw += tl.load(bias + columns, columns >= 0, 0.0)
    level = tl.minimum(tl.maximum(to_levels(raw, squash) + headroom, LOWEST), -LOWEST)
    tl.store(ref + numbers, tl.where(columns >= 0, level, -LOWEST), numbers < rows)


def choose_ref(block: Block, table: Tensor) -> None:
    rows, width = block.hidden.shape
    launch(
        choose_ref_kernel,
        math.ceil(rows / _ROWS),
        *(block.hidden, block.weight, block.weight.stride(), block.bias, block.targets, table[Row.REF]),
        *(rows, width, block.transform.squash, _table.HEADROOM_NATS / block.transform.gain),
        ROWS=_ROWS,
        COLS=_COLS,
    )


@triton.jit(do_not_specialize=["scale", "gather", "plus_count", "rows"])
def scale_rows_kernel(
    source: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    plus: tl.tuple,
    plus_strides: tl.tuple,
    plus_count: tl.int32,
    rows: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col_tiles = tl.cdiv(width, COLS)
    numbers = tl.program_id(0) // col_tiles * ROWS + tl.arange(0, ROWS)
    inner = tl.program_id(0) % col_tiles * COLS + tl.arange(0, COLS)[None, :]
    exists = numbers < rows
    mask = exists[:, None] & (inner < width)

    source_rows = numbers if gather is None else tl.load(gather + numbers, exists, 0)
    values = tl.load(source + source_rows.to(tl.int64)[:, None] * width + inner, mask, 0.0).to(tl.float32)
    if plus is not None:
        for k in range(plus_count):
            places = numbers.to(tl.int64) * plus_count + k
            entries = tl.load(plus.entries + places, exists, 0.0)
            columns = tl.load(plus.columns + places, exists, -1)
            columns = tl.where((entries == 0) | (columns == NO_COLUMN), -1, columns)
            values = tl.fma(entries[:, None], _weight_rows(plus.weight, plus_strides, columns, inner, width), values)
    factors = tl.load(scale + numbers, exists, 0.0)[:, None]
    values = narrow(tl.where(factors == 0, 0.0, values * factors), out.dtype.element_ty)
    out_rows = numbers if scatter is None else tl.load(scatter + numbers, exists, 0)
    tl.store(out + out_rows.to(tl.int64)[:, None] * width + inner, values, mask)


def scale_rows(
    source: Tensor,
    scale: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    plus: WeightRows | None = None,
) -> None:
    rows, width = len(scale), source.shape[1]
    launch(
        scale_rows_kernel,
        math.ceil(rows / _ROWS) * math.ceil(width / _COLS),
        *(source, scale, out, gather, scatter, plus),
        *((None, 0) if plus is None else (plus.weight.stride(), plus.entries.shape[1])),
        *(rows, width),
        ROWS=_ROWS,
        COLS=_COLS,
    )
