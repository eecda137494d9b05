"""Labels into the listing and an empty table."""

from __future__ import annotations

import torch
from torch import Tensor

from .._table import IGNORED, INVALID, new_table, token_pitch


def to_targets(labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    labels = labels.long()
    inside = labels.clamp(0, vocab - 1)
    return inside.int().masked_fill_(inside != labels, INVALID).masked_fill_(labels == ignore_index, IGNORED)


def list_tokens(labels: Tensor, vocab: int, ignore_index: int, scored_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    total, targets = len(labels), to_targets(labels, vocab, ignore_index)
    active = targets != IGNORED if scored_first else torch.ones_like(targets, dtype=torch.bool)
    order = active.view(torch.uint8).argsort(descending=True, stable=True)
    listing = targets.new_zeros(2, token_pitch(total))
    listing[0, :total], listing[1, :total] = order, targets[order]
    counts = torch.stack((active, targets == INVALID)).sum(1, dtype=torch.int32)
    return new_table(total, labels.device), listing, counts
