"""Turns labels into targets, and decides which rows the GEMMs see."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._table import IGNORED, INVALID, token_pitch


def to_targets(labels: Tensor, vocab: int, ignore_index: int) -> Tensor:
    """int32 columns, IGNORED or INVALID: no label is used as an index before it has passed through here."""
    labels = labels.long()
    inside = labels.clamp(0, vocab - 1)
    return inside.int().masked_fill_(inside != labels, INVALID).masked_fill_(labels == ignore_index, IGNORED)


def count_scored(labels: Tensor, targets: Tensor, vocab: int, ignore_index: int) -> int:
    """Counts the tokens that are not ignored and rejects labels outside the vocabulary, in one host sync."""
    ignored, invalid = torch.stack((targets == IGNORED, targets == INVALID)).sum(1).tolist()
    if invalid:
        example = labels[targets == INVALID][0].item()
        raise ValueError(
            f"labels must be in [0, {vocab}) or equal ignore_index ({ignore_index}), "
            f"but {invalid} of {len(labels)} are not, the first being {example}"
        )
    return len(labels) - ignored


class Tokens(NamedTuple):
    """The rows of a call that go through the GEMMs."""

    listing: Tensor  # int32 [2, pitch]: their positions in the call, and their targets
    total: int  # rows in the call
    active: int  # rows listed
    holds_ignored: bool  # ignored rows may be among them

    @property
    def positions(self) -> Tensor:
        return self.listing[0, : self.active]

    @property
    def targets(self) -> Tensor:
        return self.listing[1, : self.active]

    def take(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        """The listed rows of `values`. Those of ignored tokens are 0, by selection: they may hold NaN."""
        if self.active < self.total:
            return values.index_select(0, self.positions[rows])
        if self.holds_ignored:
            scored = self.targets[rows] != IGNORED
            return torch.where(scored[:, None] if values.ndim == 2 else scored, values[rows], 0)
        return values[rows]

    def spread(self, values: Tensor) -> Tensor:
        """A new tensor with one value for each row of the call, 0 for those not listed."""
        if self.active == self.total:
            return values.clone()
        return values.new_zeros(self.total).index_put_((self.positions,), values)


def select_tokens(labels: Tensor, vocab: int, ignore_index: int, skip_ignored: bool) -> Tokens:
    total, targets = len(labels), to_targets(labels, vocab, ignore_index)
    listing = torch.arange(token_pitch(total), dtype=torch.int32, device=labels.device).repeat(2, 1)
    listing[1, :total] = targets
    may_sync = skip_ignored and not (labels.is_cuda and torch.cuda.is_current_stream_capturing())
    if not may_sync:
        if labels.is_cpu:
            count_scored(labels, targets, vocab, ignore_index)
        return Tokens(listing, total, total, holds_ignored=True)
    scored = count_scored(labels, targets, vocab, ignore_index)
    if scored < total:
        order = torch.argsort((targets == IGNORED).to(torch.uint8), stable=True)
        listing[:, :total] = listing[:, order]
    return Tokens(listing, total, scored, holds_ignored=False)
