"""A column and its unscaled logit as one int64, so that the highest keys are the top k with ties to the first id.

The high word is the logit's bits, changed so that they sort as an integer. The low word is LAST_COLUMN less the column.
A token's keys are kept in descending order.
"""

from __future__ import annotations

import torch
from torch import Tensor

LAST_COLUMN = 2**31 - 1
# This marks a place that no column has filled. It is below the keys of -inf, and stays so if a column is subtracted.
NO_KEY = -(2**63) + 2**32


def _sortable(bits: Tensor) -> Tensor:
    """Flips all but the sign of a negative number, whose bits otherwise sort backwards. Doing so twice undoes it."""
    return (bits >> 31).bitwise_and_(2**31 - 1).bitwise_xor_(bits)


def to_keys(unscaled_logits: Tensor, first: int) -> Tensor:
    """Returns the keys of a slab that starts at column `first`. Adding 0 turns -0 into 0, with which it ties."""
    start, device = LAST_COLUMN - first, unscaled_logits.device
    low = torch.arange(start, start - unscaled_logits.shape[1], -1, device=device)
    return _sortable((unscaled_logits + 0.0).view(torch.int32)).long().mul_(2**32).add_(low)


def from_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the columns and their unscaled logits."""
    return LAST_COLUMN - (keys & LAST_COLUMN), _sortable((keys >> 32).int()).view(torch.float32)
