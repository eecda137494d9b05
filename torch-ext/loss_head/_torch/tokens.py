"""Labels into the listing and an empty table."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._table import IGNORED, INVALID, Row, token_pitch


def to_targets(labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    labels = labels.long()
    inside = labels.clamp(0, vocab - 1)
    return inside.int().masked_fill_(inside != labels, INVALID).masked_fill_(labels == ignore_index, IGNORED)


def new_table(tokens: int, device: torch.device) -> Tensor:
    """A table that has seen no column."""
    table = torch.zeros(len(Row), token_pitch(tokens), dtype=torch.float32, device=device)
    table[Row.TOP].fill_(-math.inf)
    table[Row.EARLIER : Row.REF + 1].fill_(-math.inf)
    return table


def list_tokens(labels: Tensor, vocab: int, ignore_index: int, scored_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    total, targets = len(labels), to_targets(labels, vocab, ignore_index)
    active = targets != IGNORED if scored_first else torch.ones_like(targets, dtype=torch.bool)
    order = active.view(torch.uint8).argsort(descending=True, stable=True)
    listing = targets.new_zeros(2, token_pitch(total))
    listing[0, :total], listing[1, :total] = order, targets[order]
    counts = torch.stack((active, targets == INVALID)).sum(1, dtype=torch.int32)
    return new_table(total, labels.device), listing, counts
