"""Reads and writes each row's target in a block by its index, since a mask would take a pass over the block."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class BlockTargets(NamedTuple):
    """Each field is `[rows, 1]`."""

    offsets: Tensor  # the target, counted from the block's first column
    columns: Tensor  # the same, clamped into the block
    present: Tensor

    def swap(self, values: Tensor, entries: Tensor | float) -> Tensor:
        """Writes `entries` at the targets. Returns what was there, which means nothing where no target is present."""
        before = values.gather(1, self.columns)
        values.scatter_(1, self.columns, torch.where(self.present, entries, before))
        return before


def targets_in(targets: Tensor, first: int, width: int) -> BlockTargets:
    offsets = targets[:, None].long() - first
    columns = offsets.clamp(0, width - 1)
    return BlockTargets(offsets, columns, columns == offsets)
