"""Kernels on `[tokens, H]`: one chooses EXP_OFFSET before the projection, and one scales rows for dX and dW."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common import token_stats as stats
from .._common.blocks import Block, Gather, WeightRows
from .intrinsics import narrow
from .launcher import launch
from .layout import EXP_OFFSET, IGNORED, NO_COLUMN
from .low_rank import low_rank_of
from .numerics import LOWEST, to_unscaled_logits
from .tiles import rows_per_program

_DOT_SLACK = tl.constexpr(stats.DOT_SLACK)
_ROWS, _COLS = rows_per_program(8), 512


@triton.jit
def _weight_rows(
    weight: tl.tensor, strides: tl.tuple, columns: tl.tensor, inner: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Loads a matrix's rows, such as the head's for these `columns`, in FP32. A negative index gives zeros."""
    addresses = weight + columns.to(tl.int64)[:, None] * strides[0] + inner.to(tl.int64) * strides[1]
    return tl.load(addresses, (columns >= 0)[:, None] & (inner < width), 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "copied_rows"])
def exp_offset_kernel(
    hidden: tl.tensor,
    positions: tl.tensor,
    copy: tl.tensor,
    copied_rows: tl.int32,
    weight: tl.tensor,
    strides: tl.tuple,
    low_rank: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    token_stats: tl.tensor,
    pitch: tl.int64,
    rows: tl.int32,
    width: tl.int32,
    transform: tl.tuple,
    headroom: tl.float32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.load(targets + numbers, numbers < rows, IGNORED)
    sources = numbers if positions is None else tl.load(positions + numbers, numbers < rows, 0)
    lower_bounds = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, width, COLS):
        inner = start + tl.arange(0, COLS)[None, :]
        x = tl.load(
            hidden + sources.to(tl.int64)[:, None] * width + inner, (columns != IGNORED)[:, None] & (inner < width), 0.0
        )
        if copy is not None:
            tl.store(
                copy + numbers.to(tl.int64)[:, None] * width + inner,
                x,
                (numbers < copied_rows)[:, None] & (inner < width),
            )
        products = x.to(tl.float32) * _weight_rows(weight, strides, columns, inner, width)
        lower_bounds += products - _DOT_SLACK * tl.abs(products)
    if low_rank is not None:
        for start in range(0, low_rank.width, COLS):
            inner = start + tl.arange(0, COLS)[None, :]
            products = _weight_rows(
                low_rank.hidden, (low_rank.width, 1), tl.where(columns >= 0, numbers, -1), inner, low_rank.width
            )
            products *= _weight_rows(low_rank.weight, (low_rank.width, 1), columns, inner, low_rank.width)
            lower_bounds += products - _DOT_SLACK * tl.abs(products)
    raw = tl.sum(lower_bounds, 1)
    if bias is not None:
        raw += tl.load(bias + columns, columns >= 0, 0.0)
    if transform.inverse_temperature is not None:
        headroom = headroom / tl.load(transform.inverse_temperature + numbers, numbers < rows, 1.0)
    offset = tl.minimum(tl.maximum(to_unscaled_logits(raw, transform.tanh_scale) + headroom, LOWEST), -LOWEST)
    tl.store(token_stats + EXP_OFFSET * pitch + numbers, tl.where(columns >= 0, offset, -LOWEST), numbers < rows)


def choose_exp_offset(block: Block, token_stats: Tensor, gather: Gather | None = None) -> None:
    rows, width = block.hidden.shape
    launch(
        exp_offset_kernel,
        math.ceil(rows / _ROWS),
        *((block.hidden, None, None, 0) if gather is None else (*gather, gather.out.shape[0])),
        *(block.weight, block.weight.stride(), low_rank_of(block), block.bias, block.targets),
        *(
            token_stats,
            token_stats.stride(0),
            rows,
            width,
            block.transform,
            stats.HEADROOM_NATS / block.transform.logit_factor,
        ),
        ROWS=_ROWS,
        COLS=_COLS,
    )


@triton.jit(do_not_specialize=["scale", "gather", "scatter", "plus_count", "rows", "out_rows"])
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
    out_rows: tl.int32,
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
            slots = numbers.to(tl.int64) * plus_count + k
            entries = tl.load(plus.entries + slots, exists, 0.0)
            columns = tl.load(plus.columns + slots, exists, -1)
            columns = tl.where((entries == 0) | (columns == NO_COLUMN), -1, columns)
            values = tl.fma(entries[:, None], _weight_rows(plus.weight, plus_strides, columns, inner, width), values)
    factors = tl.load(scale + numbers, exists, 0.0)[:, None]
    values = narrow(tl.where(factors == 0, 0.0, values * factors), out.dtype.element_ty)
    # The rows past `rows` have a factor of 0, and so get zeros.
    places = numbers if scatter is None else tl.load(scatter + numbers, numbers < out_rows, 0)
    tl.store(
        out + places.to(tl.int64)[:, None] * width + inner, values, (numbers < out_rows)[:, None] & (inner < width)
    )


def scale_rows(
    source: Tensor,
    scale: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    plus: WeightRows | None = None,
) -> None:
    rows, width = scale.shape[0], source.shape[1]
    out_rows = rows if scatter is None else scatter.shape[0]
    launch(
        scale_rows_kernel,
        math.ceil(out_rows / _ROWS) * math.ceil(width / _COLS),
        *(source, scale, out, gather, scatter, plus),
        *((None, 0) if plus is None else (plus.weight.stride(), plus.entries.shape[1])),
        *(rows, out_rows, width),
        ROWS=_ROWS,
        COLS=_COLS,
    )


def widen(values: Tensor) -> Tensor:
    wide = values.new_empty(values.shape, dtype=torch.float32)
    scale_rows(values.contiguous(), wide.new_ones(wide.shape[0]), wide)
    return wide
