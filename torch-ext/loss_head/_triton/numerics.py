"""Elementwise formulas and reductions that the kernels share."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from .. import _table, _terms
from .intrinsics import reciprocal

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2.0))
LOWEST = tl.constexpr(_table.LOWEST)
NEG_INF = tl.constexpr(-math.inf)
SAFE_BITS = tl.constexpr(_table.SAFE_NATS * LOG2E.value)
UNDERFLOW = tl.constexpr(_table.UNDERFLOW)
LEAST_SIZE = tl.constexpr(_terms.LEAST_SIZE)
_FP16_CEILING = tl.constexpr(_terms.FP16_CEILING)


@triton.jit
def to_levels(raw: tl.tensor, squash: tl.tensor) -> tl.tensor:
    """`tanh(squash * raw)`, or `raw` without a softcap. Written out: the hardware's tanh is good to 11 bits."""
    if squash is not None:
        x = raw * squash
        decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2E))
        far = (1.0 - decay) * reciprocal(1.0 + decay)
        # Near 0 that quotient cancels, and a large cap would magnify the error.
        xx = x * x
        series = tl.fma(tl.fma(tl.fma(xx, 62.0 / 2835.0, -17.0 / 315.0), xx, 2.0 / 15.0), xx, -1.0 / 3.0)
        raw = tl.where(xx < 0.0625, tl.fma(series * xx, x, x), tl.where(x < 0, -far, far))
    return raw


@triton.jit
def times_slope(values: tl.tensor, levels: tl.tensor, squash: tl.tensor) -> tl.tensor:
    """Multiplies by the softcap's derivative, 1 - tanh²."""
    if squash is not None:
        values = values * tl.fma(-levels, levels, 1.0)
    return values


@triton.jit
def row_sums(values: tl.tensor) -> tl.tensor:
    """Sums axis 1 by folding it in half. Unlike `tl.sum`'s, the order does not depend on the compiler's layout."""
    for _ in tl.static_range(16):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    return tl.reshape(values, (values.shape[0],))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The rounding of 1 + x cancels between the logarithm and the divisor.
    total = 1.0 + x
    return tl.where(total == 1.0, x, tl.log(total) * (x / (total - 1.0)))


@triton.jit
def fp16_unit(sizes: tl.tensor) -> tl.tensor:
    """As `_terms.fp16_unit`, for sizes from LEAST_SIZE up."""
    exponents_alone = sizes.to(tl.int32, bitcast=True) & 0x7F800000
    return exponents_alone.to(tl.float32, bitcast=True) * (1.0 / _FP16_CEILING)


@triton.jit
def split_columns(COLS: tl.constexpr) -> tl.tuple:
    """A tile's column numbers as `coarse + fine`.

    In the tensor cores' layout `coarse` is a constant in each register and `fine` has two values in each thread, so
    `coarse == x - fine` needs no register for the column numbers. `columns == x` pins 64 of them.
    """
    columns = tl.arange(0, COLS)[None, :]
    return columns & ~7, columns & 7
