"""`top_k`: the backend finds each token's highest columns, and they then join its selected ones."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.blocks import Scored, Selected
from .._common.records import Inputs
from .._common.token_stats import IGNORED, NO_COLUMN, Stat
from .._common.top_keys import NO_KEY, from_keys
from .selected import token_ids


def new_top_keys(top_k: int, targets: Tensor) -> Tensor | None:
    return targets.new_full((targets.shape[0], top_k), NO_KEY, dtype=torch.int64) if top_k else None


def select_top(inputs: Inputs, scored: Scored, selected: Selected, top_keys: Tensor) -> Tensor:
    """Sorts the top k of the whole head into `selected`, in place of padding. Returns their ids."""
    (columns, unscaled_logits), k = from_keys(top_keys), top_keys.shape[1]
    if not token_ids(inputs):  # The label is the only other entry, and nothing has recorded its logit.
        selected.unscaled_logits[:, 0] = scored.token_stats[Stat.TARGET]
    # A row without a softmax has no order. It gets the first k ids, whose scores will be NaN.
    slots, ignored = torch.arange(k, device=columns.device), scored.targets[:, None] == IGNORED
    columns = torch.where(scored.token_stats[Stat.TARGET_PROB, :, None].isnan(), slots, columns)
    entries = columns.masked_fill(ignored, NO_COLUMN), slots, unscaled_logits.masked_fill_(ignored, 0)
    for field, values in zip(selected, entries):
        field[:, -k:] = values
    places = selected.columns.argsort(stable=True, dim=1)
    for field in selected:
        field.copy_(field.gather(1, places))
    return columns.masked_fill_(ignored, -1)
