"""One column's part in a divergence and in its gradient. `Backend.score_divergence` has the algebra."""

from __future__ import annotations

import triton
import triton.language as tl

from .._common import terms
from .intrinsics import fast_log2
from .numerics import LN2, LOG2E

FORWARD_KL, REVERSE_KL, MIXTURE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
ALIGNED_NATS, _SHIFT_ROUNDING = tl.constexpr(terms.ALIGNED_NATS), tl.constexpr(terms.SHIFT_ROUNDING)


@triton.jit
def _exp_excess(d: tl.tensor) -> tl.tuple:
    """Returns `e^d - 1 - d` and `e^-d - 1 + d`, from series that hold for |d| under 0.5."""
    dd = d * d
    even = tl.fma(tl.fma(dd, 1.0 / 720.0, 1.0 / 24.0), dd, 0.5)
    odd = tl.fma(tl.fma(dd, 1.0 / 5040.0, 1.0 / 120.0), dd, 1.0 / 6.0)
    return tl.fma(odd, d, even) * dd, tl.fma(odd, d * -1.0, even) * dd


@triton.jit
def _kl_terms(own: tl.tensor, other: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Returns three values: a term of KL(own‖other), `own * d` and `other - own`. Here `d = log(other / own)`."""
    near, weighted = tl.abs(d) < 0.5, tl.where(own == 0, 0.0, own * d)
    excess = own * _exp_excess(d)[0]
    gap = other - own
    return tl.where(near, excess, gap - weighted), weighted, tl.where(near, excess + weighted, gap)


@triton.jit
def _mixture_terms(
    own: tl.tensor, other: tl.tensor, d: tl.tensor, excess: tl.tensor, own_share: tl.tensor, other_share: tl.tensor
) -> tl.tuple:
    """Returns a term of KL(own‖mixture), and `own * log(own / mixture)`. Here `d = log(other / own)`."""
    ratio = tl.exp2(d * LOG2E)
    x = other_share * tl.where(tl.abs(d) < 0.5, d + excess, ratio - 1.0)  # mixture / own - 1
    series = tl.fma(tl.fma(tl.fma(tl.fma(tl.fma(x, -1.0 / 7.0, 1.0 / 6.0), x, -0.2), x, 0.25), x, -1.0 / 3.0), x, 0.5)
    log_excess, near = series * x * x, tl.abs(x) < 0.125  # x - log1p(x)
    weighted = own * tl.where(near, log_excess - x, fast_log2(tl.fma(other_share, ratio, own_share)) * -LN2)
    return tl.where(near, own * log_excess, tl.fma(other_share, other - own, weighted)), weighted


@triton.jit
def divergence_terms(p: tl.tensor, q: tl.tensor, d: tl.tensor, shares: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """Returns the column's term of the loss, and its w. Here `d = log(p / q)` and `shares` is `(1 - beta, beta)`."""
    if KIND == FORWARD_KL:
        loss, _, w = _kl_terms(q, p, d)
    elif KIND == REVERSE_KL:
        loss, w, _ = _kl_terms(p, q, d * -1.0)
        w *= -1.0
    else:
        # Beyond a ratio of e^60, the smaller probability is lost in the larger one's rounding.
        d = tl.minimum(tl.maximum(d, -60.0, tl.PropagateNan.ALL), 60.0, tl.PropagateNan.ALL)
        up, down = _exp_excess(d)
        student, w = _mixture_terms(p, q, d * -1.0, down, shares[0], shares[1])
        teacher, _ = _mixture_terms(q, p, d, up, shares[1], shares[0])
        loss = tl.fma(shares[0], student, shares[1] * teacher)
    return loss, w


@triton.jit
def probability_gap(p: tl.tensor, q: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Returns `p - q`, with all its digits where the two are close."""
    return _kl_terms(q, p, d)[2]


@triton.jit
def shift_error(total: tl.tensor, shares: tl.tuple, KIND: tl.constexpr) -> tl.tensor:
    """Returns what a row's loss has gained from an error that all its d share. `total` is the row's Σw."""
    error, curvature = total, 1.0
    if KIND == MIXTURE:
        error, curvature = total / shares[1], shares[0] * shares[1]
    return tl.where(tl.abs(error) < _SHIFT_ROUNDING, 0.5 * curvature * error * error, 0.0)
