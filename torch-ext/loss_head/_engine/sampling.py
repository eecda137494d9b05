"""Decides how densely `grad_samples` samples each token's row of dZ. `Backend.multiply_sampled` draws the columns."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.blocks import Sample, Terms
from .._common.terms import FP16_CEILING, lift_to_top
from .._common.token_stats import Stat, Wanted
from .call import Call
from .plan import sample_bytes


def is_sampled(call: Call) -> bool:
    """Gathering rows of a head that is stored by columns would take longer than the exact product."""
    return call.options.grad_samples > 0 and call.options.hidden_grad and call.head.weight.stride(1) == 1


def sampling_rates(call: Call, rows: slice, terms: Terms | None, scale: Tensor | None = None) -> Tensor:
    """Returns `grad_samples` over each row's size. Without `terms` the rows are E. A row whose `scale` is 0 gets 0.

    The size bounds the absolute sum of the row's entries, without the target's. While columns are still to come it
    covers only those so far, which samples more.
    """
    options, token_stats = call.options, call.stats(rows)
    # A selected column at TOP may have nearly all the mass and yet a tiny entry, so it must not count for the others.
    size = token_stats[Stat.TAIL if options.wanted & Wanted.TAIL else Stat.MASS]
    if terms is None or terms.linear is None:
        size = size / lift_to_top(token_stats, call.head.transform.of(rows))
    else:
        size = size * terms.linear.abs()
        if terms.slope is not None:
            size += terms.slope.abs() * token_stats[Stat.MOMENT]
        if terms.constant is not None:
            size += terms.constant.abs() * call.shard.vocab
    # A kept entry grows to at most 1 over its row's rate, and must stay in the range of its dtype.
    least = 1 / FP16_CEILING if call.head.weight.dtype == torch.float16 else 2.0**-120
    rates = size.reciprocal_().mul_(options.grad_samples).clamp_(least, 2.0**120)
    return rates if scale is None else rates.masked_fill_(scale == 0, 0)


def sample_of(call: Call, rows: slice, cols: slice, rates: Tensor) -> Sample:
    """`rates` are those of the block's rows."""
    assert call.inputs.seed is not None
    first_col, scratch = call.shard.first + cols.start, sample_bytes(call.options, call.plan)
    return Sample(rates, call.tokens.targets[rows], call.inputs.seed, rows.start, first_col, scratch)
