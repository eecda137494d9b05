"""A rank's slice of the vocabulary, and every collective that the package makes.

Their number and sizes follow from shapes and options alone, so no rank waits for another that had nothing to score.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ._primitives import Backend, Picks
from ._table import ELSEWHERE, IGNORED, NO_COLUMN, Row, Wanted, token_pitch


class Sharding(NamedTuple):
    """The same on every rank. An op's settings start with these fields."""

    vocab: int  # of the whole head, without padding
    widest: int  # the first rank's columns, without padding
    group: str  # an op takes a process group by name; "" for one rank
    ranks: int
    sequence_parallel: bool

    @property
    def token_slices(self) -> int:
        return self.ranks if self.sequence_parallel else 1


def sharding_of(settings: Any) -> Sharding:
    return Sharding(*settings[: len(Sharding._fields)])


def _collective(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)


class Shard:
    """What indexes the head counts columns from this rank's first. What makes scores takes the whole head's."""

    def __init__(self, sharding: Sharding) -> None:
        self.vocab, self.widest, name, self.ranks, self.sequence_parallel = sharding
        self._group = dist.distributed_c10d._resolve_process_group(name) if name else None  # type: ignore[arg-type]
        self._first = 0 if self._group is None else self._group.rank() * self.widest
        # 0 on a rank that holds only padding.
        self.columns = max(min(self.vocab - self._first, self.widest), 0)

    @property
    def is_whole(self) -> bool:
        return self.ranks == 1

    def own_targets(self, targets: Tensor) -> Tensor:
        if self.is_whole:
            return targets
        own = targets - self._first
        own.masked_fill_((own < 0) | (own >= self.columns), ELSEWHERE)
        return own.masked_fill_(targets == IGNORED, IGNORED)

    def own_picks(self, picks: Picks) -> Picks:
        """Earlier ranks' columns become -1 and later ones NO_COLUMN, which keeps them sorted. Levels are shared."""
        if self.is_whole:
            return picks
        own = (picks.columns - self._first).clamp_min_(-1)
        return picks._replace(columns=own.masked_fill_(own >= self.columns, NO_COLUMN))

    def stack(self, values: Tensor) -> Tensor:
        """Every rank's `values`, in rank order, along a new first dimension."""
        stacked = values.new_empty(self.ranks, *values.shape)
        if values.numel():
            gather = _collective("all_gather_single", "all_gather_into_tensor")
            gather(stacked.view(-1), values.contiguous().view(-1), group=self._group)
        return stacked

    def join(self, backend: Backend, table: Tensor, targets: Tensor, room: int, gain: float, wanted: Wanted) -> None:
        """Turns this rank's totals into the whole head's. The message has `room` for tokens, active or not."""
        own = table.new_zeros(Row.REF.value, token_pitch(room))
        own[:, : len(targets)] = table[: Row.REF]
        parts = self.stack(own)
        if len(targets):
            backend.join(parts, table, gain, wanted, targets // self.widest)

    def add_up(self, values: Tensor) -> None:
        """In place."""
        if not self.is_whole and values.numel():
            dist.all_reduce(values, group=self._group)

    def all_tokens(self, hidden: Tensor) -> Tensor:
        return self.stack(hidden).flatten(0, 1) if self.sequence_parallel else hidden

    def start_sum(self, partial: Tensor) -> Callable[[], Tensor]:
        """Sums `[tokens, H]` over the ranks, in the background. The returned function waits for this rank's tokens."""
        total = partial.new_empty(len(partial) // self.ranks, partial.shape[1]) if self.sequence_parallel else partial
        if self.is_whole or partial.numel() == 0:
            return lambda: total
        if self.sequence_parallel:
            scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
            work = scatter(total, partial, group=self._group, async_op=True)
        else:
            work = dist.all_reduce(partial, group=self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return total

        return wait
