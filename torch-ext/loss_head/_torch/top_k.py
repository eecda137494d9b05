"""Merges logits into each token's top k."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.blocks import Logits
from .._common.top_keys import to_keys
from .slabs import logits_slabs


def merge_top(top_keys: Tensor, unscaled_logits: Tensor, first: int) -> None:
    """Merges in a slab that starts at column `first`."""
    k = top_keys.shape[1]
    highest = to_keys(unscaled_logits, first).topk(min(k, unscaled_logits.shape[1]), sorted=False).values
    top_keys.copy_(torch.cat((top_keys, highest), 1).topk(k).values)


def find_top(logits: Logits, top_keys: Tensor) -> None:
    for rows, cols, _, unscaled_logits in logits_slabs(logits):
        merge_top(top_keys[rows], unscaled_logits, cols.start)
