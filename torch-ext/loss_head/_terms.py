"""From the upstream gradients of a token's scores to the coefficients of its logits' gradient.

With p the softmax, t the target and H the entropy, column j of dZ is

    logprobs * ([j = t] - p_j) + logsumexp * p_j - entropy * p_j * (log p_j + H) + mean_logprob * (1 / V - p_j)
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._primitives import Kept, Terms, Transform, Upstream
from ._table import LOWEST, Row

# Rows are scaled to this size, under fp16's 65504, so that their small entries get all of its range.
FP16_CEILING = 2.0**14
# Smaller rows are scaled as if they had this size, so that their scale is a normal FP32 number.
LEAST_SIZE = 2.0**-110
# Exponentials that would need more of a lift are 0 already.
MOST_LIFT_NATS = 87.0


def _softmax_factor(upstream: Upstream) -> tuple[Tensor, Tensor | None]:
    """What multiplies p_j in the others' columns, and the part of that which is not the logprob's."""
    shared = upstream.logsumexp
    if upstream.mean_logprob is not None:
        shared = -upstream.mean_logprob if shared is None else shared - upstream.mean_logprob
    return (-upstream.logprobs if shared is None else shared - upstream.logprobs), shared


def _target_entry(table: Tensor, upstream: Upstream, shared: Tensor | None, vocab: int, transform: Transform) -> Tensor:
    entry = upstream.logprobs * table[Row.OTHERS_PROB]
    if shared is not None:
        entry += shared * table[Row.TARGET_PROB]
    if upstream.entropy is not None:
        entry -= upstream.entropy * table[Row.TARGET_PROB] * table[Row.TARGET_EXCESS]
    if upstream.mean_logprob is not None:
        entry += upstream.mean_logprob / vocab
    return entry if transform.softcap is None else entry * table[Row.TARGET_SLOPE]


def _chained(upstream: Upstream, transform: Transform) -> Upstream:
    if transform.chain == 1.0:
        return upstream
    return Upstream(
        upstream.logprobs * transform.chain, *(g if g is None else g * transform.chain for g in upstream[1:])
    )


def fp16_unit(sizes: Tensor) -> Tensor:
    """The powers of two by which to divide `sizes` so that they lie in [1, 2) * FP16_CEILING."""
    exponents_alone = sizes.clamp_min(LEAST_SIZE).view(torch.int32) & 0x7F800000
    return exponents_alone.view(torch.float32) / FP16_CEILING


def top_level(table: Tensor) -> Tensor:
    return table[Row.TOP].clamp_min(LOWEST)


def lift_to_top(table: Tensor, transform: Transform) -> Tensor:
    """Turns exponentials about REF into exponentials about TOP."""
    return ((table[Row.REF] - top_level(table)) * transform.gain).clamp_max_(MOST_LIFT_NATS).exp_()


def whole_terms(table: Tensor, upstream: Upstream, vocab: int, transform: Transform) -> Terms:
    """The gradient itself."""
    upstream = _chained(upstream, transform)
    factor, shared = _softmax_factor(upstream)
    slope = None
    if upstream.entropy is not None:
        factor = factor - upstream.entropy * table[Row.TOP_EXCESS]
        slope = -upstream.entropy * table[Row.TOP_PROB]
    constant = None if upstream.mean_logprob is None else upstream.mean_logprob / vocab
    target = _target_entry(table, upstream, shared, vocab, transform)
    return Terms(top_level(table), factor * table[Row.TOP_PROB], slope, constant, target)


def normalised_terms(
    table: Tensor,
    upstream: Upstream,
    vocab: int,
    transform: Transform,
    largest: Tensor | None = None,
    reach: Tensor | None = None,
) -> tuple[Terms, Tensor]:
    ref, *terms = whole_terms(table, upstream, vocab, transform)
    # e^d and -d e^d are at most 1, so the coefficients bound the entries.
    bound = torch.stack([term for term in terms[:-1] if term is not None]).abs_().sum(0)
    assert terms[-1] is not None
    bound = (bound if reach is None else bound * reach) + (terms[-1].abs() if largest is None else largest)
    scale = fp16_unit(bound)
    scaled = (None if term is None else term / scale for term in terms)
    return Terms(ref, *scaled), scale.masked_fill(bound == 0, 0)


def row_scale_terms(
    table: Tensor, upstream: Upstream, transform: Transform, largest: Tensor | None = None, kept: Kept | None = None
) -> tuple[Terms, Tensor]:
    upstream = _chained(upstream, transform)
    factor, shared = _softmax_factor(upstream)
    target = _target_entry(table, upstream, shared, 1, transform) if largest is None else largest
    if shared is not None:
        # The factor can cancel to 0 while the target's entry does not. One under FP32's rounding of it can carry it.
        least = target * 2.0**-24
        factor = torch.where(factor.abs() < least.abs(), least, factor)
    scale = factor * table[Row.REF_PROB]
    entries = (target / scale).masked_fill_(scale == 0, 0)
    if kept is not None:
        exps, (rows, cols) = kept.exps, kept.exps.shape
        local = kept.targets[:rows, None].long() - kept.first
        inside = local.clamp(0, cols - 1)
        exps.scatter_(
            1, inside, torch.where(inside == local, entries[:rows, None].to(exps.dtype), exps.gather(1, inside))
        )
    return Terms(table[Row.REF], target=entries), scale
