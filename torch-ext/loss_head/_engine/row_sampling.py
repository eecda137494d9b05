"""`grad_tolerance`: leaves rows with a small gradient out of backward at random, and enlarges those that it keeps.

A row of size n is kept with the chance q = min(1, n / t) and divided by q, so its expected gradient is the exact one.
That adds the variance n (t - n) for each row below t, and t is the largest threshold at which the sum of these is
within `grad_tolerance`² of the gradient's squared norm.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from .._common.blocks import LossUpstream, Upstream
from .._common.sampling import LEVELS, SEEDS, mix
from .._common.terms import per_token, row_sizes
from .._common.tiling import rows_in
from .._common.token_stats import Stat
from .call import Call
from .selected import SelectedGradient

# The thresholds that are tried lie this many to a decade, below the largest row.
_PER_DECADE, _DECADES = 16, 8
# A row that is kept by chance grows to the threshold's size. It takes this many of those to use up the tolerance, so
# that the error is near its mean in every step, and not rare and large.
_LEAST_DRAWS = 9


def draws(seed: Tensor, positions: Tensor) -> Tensor:
    """Returns a number in [0, 1) for each token. It depends on the token's place in the batch, and not on the plan."""
    return (mix(mix(positions.long() - 1) ^ mix(seed - 1)) // (SEEDS // LEVELS)).float() / LEVELS


def _chances(least: Tensor, most: Tensor, tolerance: float) -> Tensor:
    """`least` and `most` bound each row's size in each gradient, `[gradients, rows]`.

    A row gets the highest chance that any gradient needs. All rows are kept if any size is not finite.
    """
    unit = most.amax(1, keepdim=True)
    least, most = least / unit, most / unit
    thresholds = torch.logspace(-_DECADES, 0, _DECADES * _PER_DECADE + 1, device=most.device)[:, None]
    variances = torch.linalg.vecdot((thresholds[..., None] - most).clamp_min_(0), most)
    allowed = tolerance**2 * least.square().sum(1)
    threshold = (thresholds * (torch.maximum(variances, _LEAST_DRAWS * thresholds.square()) <= allowed)).amax(0)
    # A chance is rounded up to one of the draws' levels, so that it holds exactly.
    return (most / threshold[:, None]).amax(0).mul_(LEVELS).ceil_().div_(LEVELS).clamp_max_(1).nan_to_num_(1)


def _state_norms(call: Call, rows: slice) -> list[Tensor]:
    """Returns the norms of these rows' states for each weight that learns. A row's part of its dW grows with them."""
    options, order = call.options, rows_in(call.tokens.order, rows)
    learning: Any = (call.head.hidden, options.weight_grad), (call.inputs.low_hidden, options.low_weight_grad)
    is_all = 2 * len(order) > len(call.head.hidden)  # Otherwise it is quicker to copy these rows first.
    norm = functools.partial(torch.linalg.vector_norm, dim=1, dtype=torch.float32)
    return [norm(states)[order] if is_all else norm(states[order]) for states, learns in learning if learns]


def with_sampled_rows(
    call: Call, rows: slice, upstream: Upstream | LossUpstream, selected: SelectedGradient | None
) -> tuple[Upstream, SelectedGradient | None]:
    """Returns the upstream gradients and the selected entries, with zeros in the rows that are left out."""
    scored, options = call.scored(rows), call.options
    upstream = per_token(upstream, scored.targets)
    least, others = row_sizes(scored, upstream, options.sharding.vocab)
    if selected is not None:  # These entries include the target's.
        least = torch.linalg.vector_norm(selected.entries, dim=1)
    most = torch.maximum(least, others)
    norms = torch.stack((torch.ones_like(most), *_state_norms(call, rows))).masked_fill_(most == 0, 0)
    chances = _chances(least * norms, most * norms, options.grad_tolerance)
    factors = torch.where(scored.token_stats[Stat.DRAW] < chances, chances.reciprocal(), 0)
    if selected is not None:
        selected = selected._replace(
            entries=selected.entries.mul_(factors[:, None]), largest=selected.largest * factors
        )
    return Upstream._make(None if grad is None else grad * factors for grad in upstream), selected
