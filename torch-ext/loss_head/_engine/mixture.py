"""Distillation's further terms and metrics: the cross entropy with labels, the total variation and the agreement.

The backends' kernels for existing logits serve the first and the last, on the logits that distillation has stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._common.blocks import HardLabels, Logits, Mixture, Scored, UnscaledLogits, Upstream
from .._common.options import Transform
from .._common.terms import student_share, whole_terms
from .._common.tiling import row_index, rows_in
from .._common.token_stats import IGNORED, Stat, Wanted
from .._common.top_keys import from_keys
from .call import Call
from .top_k import new_top_keys

_NO_FURTHER_STATISTICS = Wanted(0)


def _weights(call: Call, rows: slice) -> tuple[Tensor, ...]:
    """Returns the weights of the divergence, the total variation and the cross entropy, for each of these rows."""
    options, ones = call.options, call.token_stats.new_ones(rows.stop - rows.start)
    if call.inputs.token_weights is None:
        return tuple(ones * weight for weight in (options.jsd_weight, options.tv_weight, options.ce_weight))
    return tuple(ones * column for column in call.tokens.take(call.inputs.token_weights, rows).unbind(1))


def mixture_losses(call: Call, rows: slice) -> Tensor:
    """A term whose weight is 0 adds nothing, even if it is infinite."""
    weights, terms = torch.stack(_weights(call, rows)), call.token_stats[:, rows]
    terms = torch.stack((terms[Stat.DIVERGENCE], terms[Stat.TOTAL_VARIATION], 0.0 - terms[Stat.LOGPROBS]))
    return torch.where((weights == 0) & terms.isinf(), 0, weights * terms).sum(0)


def mixture_of(
    call: Call, rows: slice, size: int, student: UnscaledLogits | None, signature: Callable[[], Tensor]
) -> Mixture:
    """Also writes LOGPROBS. A message to the other ranks has space for `size` tokens."""
    options, transform = call.options, call.head.transform.of(rows)
    divergence, variation, cross_entropy = _weights(call, rows)
    factor = transform.tempered(transform.grad_factor)
    return Mixture(
        divergence * (factor * student_share(options.beta)),
        variation * factor if "total_variation" in options.outputs else None,
        _hard_labels(call, rows, size, student, cross_entropy, signature) if "logprobs" in options.outputs else None,
    )


def _hard_labels(
    call: Call, rows: slice, size: int, student: UnscaledLogits | None, weights: Tensor, signature: Callable[[], Tensor]
) -> HardLabels:
    options, backend, shard, count = call.options, call.backend, call.shard, rows.stop - rows.start
    # The stored logits have been through any tanh already, and this term has no temperature.
    first, second, third = (factor * options.temperature for factor in options.transform[:3])
    plain = Transform(first, second, third)
    targets = rows_in(call.tokens.targets, rows).clone()
    if student is None:
        token_stats = backend.list_tokens(targets, shard.vocab, IGNORED, False)[0]
    else:
        logits = Logits(student.values, torch.empty_like(targets), shard.columns, shard.vocab, plain)
        token_stats = backend.score_logits(logits, shard.own_targets(targets), IGNORED, _NO_FURTHER_STATISTICS)
    token_stats = token_stats[:, :count]
    if not shard.is_whole:
        shard.join(backend, Scored(token_stats, targets, plain, False), size, _NO_FURTHER_STATISTICS, signature())
        if count:
            backend.finish(token_stats, targets, shard.vocab, plain, _NO_FURTHER_STATISTICS)
    call.token_stats[Stat.LOGPROBS, rows] = token_stats[Stat.LOGPROBS]
    exp_offset, linear, _, _, target = whole_terms(token_stats, Upstream(-weights), shard.vocab, plain)
    assert linear is not None and target is not None  # noqa: PT018
    return HardLabels(exp_offset, linear, target, plain.log2_factor)


def score_agreement(call: Call, rows: slice, size: int, models: tuple[UnscaledLogits, ...]) -> None:
    """Writes AGREEMENT. Ties go to the first id, on whichever rank that is."""
    shard, count, targets = call.shard, rows.stop - rows.start, rows_in(call.tokens.targets, rows)
    top_keys = new_top_keys(1, targets.new_empty(2 * size))
    assert top_keys is not None
    for keys, model in zip(top_keys.split(size), models):
        values, transform = model.values, Transform(log2_factor=math.log2(math.e))
        if model.positions is not None:  # The softcap keeps the order of the caller's logits.
            values = torch.atleast_2d(values)
            values = values[tuple(row_index(values, model.positions))]
        found = keys[:count].clone()
        call.backend.find_top(Logits(values, targets.clone(), shard.columns, shard.vocab, transform), found)
        keys[:count] = found
    student, teacher = from_keys(shard.highest(top_keys))[0].view(2, size)[:, :count]
    call.token_stats[Stat.AGREEMENT, rows] = (student == teacher) & (targets != IGNORED)
