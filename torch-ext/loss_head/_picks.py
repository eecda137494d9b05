"""`ids` and `support`: the few columns of each token that are scored one by one.

Their levels come out of the projection's own tiles. In backward their entries of dZ are worked out in FP32 and written
over the dense ones, so that a difference of nearly equal probabilities is rounded once, after the subtraction.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._primitives import Backend, Picks, Scored, Upstream
from ._table import IGNORED, LABEL_SLOT, NO_COLUMN, SUPPORT_SLOT, token_pitch


class TokenIds(NamedTuple):
    """`[tokens, K]` as the caller gave them, padded with -1."""

    support: Tensor | None = None
    ids: Tensor | None = None

    @property
    def given(self) -> dict[str, Tensor]:
        return {name: value for name, value in zip(self._fields, self) if value is not None}

    @property
    def id_count(self) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    def new_packed(self, like: Tensor, tokens: int) -> Tensor:
        """Room for the picks, as the one tensor that an op can save. The label is always the last."""
        width = sum(value.shape[1] for value in self.given.values()) + 1 if self.given else 0
        return like.new_zeros(3, token_pitch(tokens), width, dtype=torch.int32)


def levels_of(packed: Tensor) -> Tensor:
    return packed[2].view(torch.float32)


def unpack(packed: Tensor, tokens: int) -> Picks | None:
    if packed.shape[2] == 0:
        return None
    return Picks(packed[0], packed[1], levels_of(packed)).of(slice(0, tokens))


def list_picks(token_ids: TokenIds, targets: Tensor, vocab: int, positions: Tensor | None = None) -> Tensor:
    """The packed picks of the tokens at `positions`, whose targets are `targets`."""
    packed = token_ids.new_packed(targets, len(targets))
    if (picks := unpack(packed, len(targets))) is None:
        return packed
    # An id outside the vocabulary has made its token's target INVALID, and any column will do for it.
    named = torch.cat([value.clamp(-2, vocab - 1).int() for value in token_ids.given.values()], 1)
    columns = torch.cat((named if positions is None else named[positions], targets[:, None]), 1)
    del named
    columns.masked_fill_((columns == -1) | (targets[:, None] == IGNORED), NO_COLUMN).clamp_min_(0)
    order = torch.empty_like(columns, dtype=torch.int64)
    torch.sort(columns, stable=True, dim=1, out=(picks.columns, order))

    count = token_ids.id_count
    picks.slots.copy_(order).sub_(columns.shape[1] - 1 - count).clamp_min_(SUPPORT_SLOT)
    picks.slots.masked_fill_(picks.slots == count, LABEL_SLOT)
    return packed


class Picked(NamedTuple):
    """The picks' part of dZ."""

    columns: Tensor
    entries: Tensor
    largest: Tensor  # the largest size among each token's entries
    alone: bool  # all other columns have zero gradient

    def of(self, order: Tensor) -> Picked:
        return Picked(self.columns[order], self.entries[order], self.largest[order], self.alone)

    def over(self, scale: Tensor) -> Picked:
        """Divides the entries by their rows' scales, in place."""
        self.entries.div_(scale[:, None]).masked_fill_(scale[:, None] == 0, 0)
        return self


def split_gradient(
    backend: Backend, scored: Scored, picks: Picks, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Upstream, Picked]:
    """The upstream gradient as the other columns see it, and the picks' entries."""
    grad_ids = grad_ids if grad_ids is not None and grad_ids.numel() else None
    entries, largest, total = backend.picks_gradient(scored, picks, upstream, grad_ids)
    logsumexp = upstream.logsumexp
    if not scored.supported:
        # Each pick's score is its logit less the logsumexp.
        logsumexp = -total if logsumexp is None else logsumexp - total
    alone = logsumexp is None and upstream.entropy is None
    return Upstream(torch.zeros_like(total), upstream.entropy, logsumexp), Picked(
        picks.columns, entries, largest, alone
    )
