"""Elementwise formulas and reductions that the kernels share."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from .._common import terms
from .._common import token_stats as stats
from .intrinsics import reciprocal

LOG2E = tl.constexpr(math.log2(math.e))
LN2 = tl.constexpr(math.log(2.0))
LOWEST = tl.constexpr(stats.LOWEST)
NEG_INF = tl.constexpr(-math.inf)
SAFE_BITS = tl.constexpr(stats.SAFE_NATS * LOG2E.value)
UNDERFLOW = tl.constexpr(stats.UNDERFLOW)
LEAST_SIZE = tl.constexpr(terms.LEAST_SIZE)
_FP16_CEILING = tl.constexpr(terms.FP16_CEILING)


@triton.jit
def to_unscaled_logits(raw: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """Returns `tanh(tanh_scale * raw)`, or `raw` without a softcap. It avoids the hardware's tanh, good to 11 bits."""
    if tanh_scale is not None:
        x = raw * tanh_scale
        decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2E))
        far = (1.0 - decay) * reciprocal(1.0 + decay)
        # Near 0, `1 - decay` cancels and a large cap would magnify the error, so a series takes over.
        xx = x * x
        series = tl.fma(tl.fma(tl.fma(xx, 62.0 / 2835.0, -17.0 / 315.0), xx, 2.0 / 15.0), xx, -1.0 / 3.0)
        raw = tl.where(xx < 0.0625, tl.fma(series * xx, x, x), tl.where(x < 0, -far, far))
    return raw


@triton.jit
def tempered(factor: tl.tensor, transform: tl.tuple, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Returns one of a `Transform`'s factors for these tokens. It stays a scalar unless their temperatures differ."""
    if transform.inverse_temperature is not None:
        if exists is None:
            factor = tl.load(transform.inverse_temperature + rows) * factor
        else:
            factor = tl.load(transform.inverse_temperature + rows, exists, 1.0) * factor
    return factor


@triton.jit
def as_column(factor: tl.tensor, transform: tl.tuple) -> tl.tensor:
    """Lets a `tempered` factor multiply the rows of a tile."""
    if transform.inverse_temperature is not None:
        factor = factor[:, None]
    return factor


@triton.jit
def times_slope(values: tl.tensor, unscaled_logits: tl.tensor, tanh_scale: tl.tensor) -> tl.tensor:
    """Multiplies by the softcap's derivative, 1 - tanh²."""
    if tanh_scale is not None:
        values = values * tl.fma(-unscaled_logits, unscaled_logits, 1.0)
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
    """Does what `_common.terms.fp16_unit` does, for sizes that are at least LEAST_SIZE already."""
    exponents_alone = sizes.to(tl.int32, bitcast=True) & 0x7F800000
    return exponents_alone.to(tl.float32, bitcast=True) * (1.0 / _FP16_CEILING)


@triton.jit
def split_columns(COLS: tl.constexpr) -> tl.tuple:
    """Returns a tile's column numbers in two parts, `coarse` and `fine`, which add up to them.

    In the tensor cores' layout `coarse` is a constant in each register and `fine` has two values in each thread, so
    `coarse == x - fine` needs no register for the column numbers. `columns == x` would tie up 64 registers.
    """
    columns = tl.arange(0, COLS)[None, :]
    return columns & ~7, columns & 7
