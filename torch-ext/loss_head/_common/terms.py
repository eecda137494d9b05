"""Turns the upstream gradients of a token's scores into the coefficients of dZ, its logits' gradient.

With p the softmax, t the target and H the entropy, column j of dZ is

    logprobs * ([j = t] - p_j) + logsumexp * p_j - entropy * p_j * (log p_j + H) + mean_logprob * (1 / V - p_j)
"""

from __future__ import annotations

import torch
from torch import Tensor

from .blocks import Kept, LossUpstream, Scored, Terms, Upstream
from .options import Transform
from .targets import targets_in
from .token_stats import IGNORED, LOWEST, Count, Stat

# Rows are scaled to this size, under fp16's 65504, so that their small entries get all of its range.
FP16_CEILING = 2.0**14
# Smaller rows are scaled as if they had this size, so that their scale is a normal FP32 number.
LEAST_SIZE = 2.0**-110
# `lift_to_top` stops at e^87, which FP32 can hold. Exponentials that would need more have underflowed to 0 already.
MOST_LIFT_NATS = 87.0
# Where a student's and a teacher's highest logits are this close, a divergence subtracts their logits directly.
ALIGNED_NATS = 1.0
# This bounds the rounding error in the difference of two models' log-normalisers.
SHIFT_ROUNDING = 2.0**-20


def is_one(factor: float | Tensor) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


def per_token(upstream: Upstream | LossUpstream, targets: Tensor) -> Upstream:
    if isinstance(upstream, Upstream):
        return upstream
    value = upstream.value / upstream.counts[Count.SCORED].clamp_min(1) if upstream.is_mean else upstream.value
    return Upstream(torch.where(targets == IGNORED, 0, -value))


def _softmax_factor(upstream: Upstream) -> tuple[Tensor, Tensor | None]:
    """Returns the coefficient of p_j off the target, without the entropy's term.

    It also returns the part of that coefficient which comes from `logsumexp` and `mean_logprob`.
    """
    shared = upstream.logsumexp
    if upstream.mean_logprob is not None:
        shared = -upstream.mean_logprob if shared is None else shared - upstream.mean_logprob
    return (-upstream.logprobs if shared is None else shared - upstream.logprobs), shared


def _target_entry(
    token_stats: Tensor, upstream: Upstream, shared: Tensor | None, vocab: int, transform: Transform
) -> Tensor:
    entry = upstream.logprobs * token_stats[Stat.OTHERS_PROB]
    if shared is not None:
        entry += shared * token_stats[Stat.TARGET_PROB]
    if upstream.entropy is not None:
        entry -= upstream.entropy * token_stats[Stat.TARGET_PROB] * token_stats[Stat.TARGET_EXCESS]
    if upstream.mean_logprob is not None:
        entry += upstream.mean_logprob / vocab
    return entry if transform.tanh_scale is None else entry * token_stats[Stat.TARGET_SLOPE]


def _times_grad_factor(upstream: Upstream, transform: Transform) -> Upstream:
    factor = transform.tempered(transform.grad_factor)
    if is_one(factor):
        return upstream
    return Upstream(upstream.logprobs * factor, *(g if g is None else g * factor for g in upstream[1:]))


def row_sizes(scored: Scored, upstream: Upstream, vocab: int) -> tuple[Tensor, Tensor]:
    """Returns the size of each row's entry of dZ at the target, and a bound on the sum of all others' sizes.

    For logprobs alone the two are equal, and the row's norm lies between that size and √2 times it.
    """
    token_stats, upstream = scored.token_stats, _times_grad_factor(upstream, scored.transform)
    factor, shared = _softmax_factor(upstream)
    target = _target_entry(token_stats, upstream, shared, vocab, scored.transform).abs_()
    others = factor.abs() * token_stats[Stat.OTHERS_PROB]
    if upstream.entropy is not None:  # Off the target, the sum of p |log p + H| is at most H + (1 - p) H.
        others += upstream.entropy.abs() * token_stats[Stat.ENTROPY] * (1 + token_stats[Stat.OTHERS_PROB])
    if upstream.mean_logprob is not None:
        others += upstream.mean_logprob.abs()
    return target, others


def fp16_unit(sizes: Tensor) -> Tensor:
    """Returns the powers of two by which to divide `sizes` so that they lie in [1, 2) * FP16_CEILING."""
    exponents_alone = sizes.clamp_min(LEAST_SIZE).view(torch.int32) & 0x7F800000
    return exponents_alone.view(torch.float32) / FP16_CEILING


def student_share(beta: float) -> float:
    """Returns the weight of the student's KL in a divergence, which its gradient carries."""
    return 1.0 if beta == 1 else 1 - beta


def top_tolerance(dtype: torch.dtype) -> float:
    """Returns how close to 0 the d of a stored e^d must be for its column to count as TOP, with d = 0 exactly.

    Where one column has nearly all the mass, its logprob plus the entropy is smaller than E's rounding error.
    """
    return max(torch.finfo(dtype).eps * 0.51, 2.0**-18)


def top_logit(token_stats: Tensor) -> Tensor:
    return token_stats[Stat.TOP].clamp_min(LOWEST)


def lift_to_top(token_stats: Tensor, transform: Transform) -> Tensor:
    """Returns each token's factor that turns exponentials about EXP_OFFSET into exponentials about TOP."""
    return (
        ((token_stats[Stat.EXP_OFFSET] - top_logit(token_stats)) * transform.logit_factors)
        .clamp_max_(MOST_LIFT_NATS)
        .exp_()
    )


def whole_terms(token_stats: Tensor, upstream: Upstream, vocab: int, transform: Transform) -> Terms:
    """Returns the terms of dZ itself, with no row scale taken out. Their exponentials are about TOP."""
    upstream = _times_grad_factor(upstream, transform)
    factor, shared = _softmax_factor(upstream)
    slope = None
    if upstream.entropy is not None:
        factor = factor - upstream.entropy * token_stats[Stat.TOP_EXCESS]
        slope = -upstream.entropy * token_stats[Stat.TOP_PROB]
    constant = None if upstream.mean_logprob is None else upstream.mean_logprob / vocab
    target = _target_entry(token_stats, upstream, shared, vocab, transform)
    return Terms(top_logit(token_stats), factor * token_stats[Stat.TOP_PROB], slope, constant, target)


def normalised_terms(
    scored: Scored,
    upstream: Upstream | LossUpstream,
    vocab: int,
    largest: Tensor | None = None,
    unselected_bound: Tensor | None = None,
) -> tuple[Terms, Tensor]:
    exp_offset, *terms = whole_terms(scored.token_stats, per_token(upstream, scored.targets), vocab, scored.transform)
    # e^d and -d e^d are at most 1, so the coefficients bound the entries.
    bound = torch.stack([term for term in terms[:-1] if term is not None]).abs_().sum(0)
    assert terms[-1] is not None
    bound = (bound if unselected_bound is None else bound * unselected_bound) + (
        terms[-1].abs() if largest is None else largest
    )
    scale = fp16_unit(bound)
    scaled = (None if term is None else term / scale for term in terms)
    return Terms(exp_offset, *scaled), scale.masked_fill(bound == 0, 0)


def row_scale_terms(
    scored: Scored, upstream: Upstream | LossUpstream, largest: Tensor | None, kept: Kept | None
) -> tuple[Terms, Tensor]:
    token_stats, transform = scored.token_stats, scored.transform
    upstream = _times_grad_factor(per_token(upstream, scored.targets), transform)
    factor, shared = _softmax_factor(upstream)
    target = _target_entry(token_stats, upstream, shared, 1, transform) if largest is None else largest
    if shared is not None:
        # `factor` can cancel to 0 while the target's entry, which is divided by it, does not. So it is kept at 2^-24 of
        # that entry or more. The error that this adds to the row is within the entry's FP32 rounding.
        least = target * 2.0**-24
        factor = torch.where(factor.abs() < least.abs(), least, factor)
    scale = factor * token_stats[Stat.OFFSET_PROB]
    entries = (target / scale).masked_fill_(scale == 0, 0)
    if kept is not None:
        exps, (rows, cols) = kept.exps, kept.exps.shape
        targets_in(kept.targets[:rows], kept.first, cols).swap(exps, entries[:rows, None].to(exps.dtype))
    return Terms(token_stats[Stat.EXP_OFFSET], target=entries), scale
