"""Makes, merges, loads and stores the totals of `token_stats` inside a kernel, as a tuple in the order of `Stat`.

Exponentials have base 2 here, hence `log2_factor`. A total that `WANTED` leaves out holds zeros, and costs nothing.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .intrinsics import saturate, store_in_layout
from .layout import DEPTH, MASS, MOMENT, SHARE, SQUARES, TAIL, TOP, WANT_ENTROPY, WANT_MEAN, WANT_SQUARES, WANT_TAIL
from .numerics import LN2, LOWEST, NEG_INF, UNDERFLOW, row_sums


@triton.jit
def summarise(
    unscaled_logits: tl.tensor,
    top: tl.tensor,
    count: tl.tensor,
    log2_factor: tl.tensor,
    per_column: tl.tensor,
    WANTED: tl.constexpr,
) -> tl.tuple:
    """Returns the totals of each row, and its exponentials about `top`, which is at least the row's maximum.

    `count` says how many of a row's entries are real columns other than the target's. The rest must be -inf.
    """
    gaps = unscaled_logits - tl.maximum(top, LOWEST)[:, None]
    moment = tl.zeros_like(top)
    tail, squares, depth, share = moment, moment, moment, moment
    if WANT_MEAN & WANTED:
        # This comes before the exponentials, which can then take the logits' registers.
        present = unscaled_logits != NEG_INF
        depth = row_sums(tl.where(present, gaps * per_column, 0.0))
        # If one of the `count` real columns is -inf, the mean is -inf too. A `tl.sum` here would take the layout of
        # `depth`, in which each thread holds whole rows, and so would copy the tile into more registers than there are.
        depth = tl.where(row_sums(present.to(tl.int32)) < count, NEG_INF, depth)
        share = count * per_column
    exponents = gaps * log2_factor
    exps = tl.exp2(exponents)
    if WANT_ENTROPY & WANTED:
        # -d 2^d never exceeds 0.54, so saturating changes only the NaN of a masked entry.
        # A product with -1 folds into the next instruction; Triton's minus is a subtraction from 0, which does not.
        moment = row_sums(saturate(exps * (exponents * -1.0))) * LN2
    if WANT_TAIL & WANTED:
        # `saturate(gaps * LOWEST)` is 1 below the top and 0 at it.
        tail = row_sums(saturate(gaps * LOWEST) * exps)
    if WANT_SQUARES & WANTED:
        squares = row_sums(exps * exps)
    return (top, row_sums(exps), moment, tail, squares, depth, share), exps


@triton.jit
def rebase(totals: tl.tuple, new_top: tl.tensor, log2_factor: tl.tensor, WANTED: tl.constexpr) -> tl.tuple:
    """Returns the same totals, expressed about the higher maximum `new_top`."""
    top, mass, moment, tail, squares, depth, share = totals
    drop = tl.maximum(top, LOWEST) - tl.maximum(new_top, LOWEST)
    shift = tl.maximum(drop * log2_factor, -UNDERFLOW)
    decay = tl.exp2(shift)
    if WANT_ENTROPY & WANTED:
        moment = tl.fma(shift * -LN2, mass, moment) * decay
    if WANT_TAIL & WANTED:
        tail = tl.where(drop < 0, mass * decay, tail)
    if WANT_SQUARES & WANTED:
        squares *= decay * decay
    if WANT_MEAN & WANTED:
        depth += tl.where(share > 0, share * drop, 0.0)
    return new_top, mass * decay, moment, tail, squares, depth, share


@triton.jit
def empty(top: tl.tensor) -> tl.tuple:
    zeros = tl.zeros_like(top)
    return top, zeros, zeros, zeros, zeros, zeros, zeros


@triton.jit
def add(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """Returns the totals of two sets of columns together. Both must be about the same top."""
    return a[0], a[1] + b[1], a[2] + b[2], a[3] + b[3], a[4] + b[4], a[5] + b[5], a[6] + b[6]


@triton.jit
def merge(left: tl.tuple, right: tl.tuple, log2_factor: tl.tensor, WANTED: tl.constexpr) -> tl.tuple:
    top = tl.maximum(left[0], right[0])
    return add(rebase(left, top, log2_factor, WANTED), rebase(right, top, log2_factor, WANTED))


@triton.jit
def beside_top(mass: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """Returns `mass - 1`. Under 1.5 only one column is at the top, and `tail` has that difference in full."""
    return tl.where(mass < 1.5, tail, mass - 1.0)


@triton.jit
def load_totals(source: tl.tensor, pitch: tl.tensor, mask: tl.tensor, WANTED: tl.constexpr) -> tl.tuple:
    top, mass = tl.load(source + TOP * pitch, mask, NEG_INF), tl.load(source + MASS * pitch, mask, 0.0)
    moment = tl.zeros_like(top)
    tail, squares, depth, share = moment, moment, moment, moment
    if WANT_ENTROPY & WANTED:
        moment = tl.load(source + MOMENT * pitch, mask, 0.0)
    if WANT_TAIL & WANTED:
        tail = tl.load(source + TAIL * pitch, mask, 0.0)
    if WANT_SQUARES & WANTED:
        squares = tl.load(source + SQUARES * pitch, mask, 0.0)
    if WANT_MEAN & WANTED:
        depth, share = tl.load(source + DEPTH * pitch, mask, 0.0), tl.load(source + SHARE * pitch, mask, 0.0)
    return top, mass, moment, tail, squares, depth, share


@triton.jit
def _store(addresses: tl.tensor, values: tl.tensor, mask: tl.tensor, IN_LAYOUT: tl.constexpr) -> None:
    if IN_LAYOUT:
        store_in_layout(addresses, values, mask)
    else:
        tl.store(addresses, values, mask)


@triton.jit
def store_totals(
    out: tl.tensor,
    pitch: tl.tensor,
    mask: tl.tensor,
    totals: tl.tuple,
    WANTED: tl.constexpr,
    IN_LAYOUT: tl.constexpr = False,
) -> None:
    top, mass, moment, tail, squares, depth, share = totals
    _store(out + TOP * pitch, top, mask, IN_LAYOUT)
    _store(out + MASS * pitch, mass, mask, IN_LAYOUT)
    if WANT_ENTROPY & WANTED:
        _store(out + MOMENT * pitch, moment, mask, IN_LAYOUT)
    if WANT_TAIL & WANTED:
        _store(out + TAIL * pitch, tail, mask, IN_LAYOUT)
    if WANT_SQUARES & WANTED:
        _store(out + SQUARES * pitch, squares, mask, IN_LAYOUT)
    if WANT_MEAN & WANTED:
        _store(out + DEPTH * pitch, depth, mask, IN_LAYOUT)
        _store(out + SHARE * pitch, share, mask, IN_LAYOUT)
