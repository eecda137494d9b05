"""A rank's slice of the vocabulary, and every collective that the package makes.

Their number and sizes follow from shapes and options alone, so no rank waits for another that had nothing to score.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Scored, Selected
from .._common.options import Sharding
from .._common.tiling import token_pitch
from .._common.token_stats import ELSEWHERE, IGNORED, NO_COLUMN, Stat, Wanted
from .groups import collective, group_named
from .signature import SHARED, leaves_gaps, reject_differences, reject_gaps


def total_rows(rows: int, group: dist.ProcessGroup, device: torch.device) -> int:
    """Returns the sum of the ranks' `rows`. The host waits for it."""
    total = torch.full((1,), rows, dtype=torch.int64, device=device)
    dist.all_reduce(total, group=group)
    return int(total)


class Shard:
    """Steps that index this rank's head take `own_targets`. Steps that make scores take the whole head's targets."""

    def __init__(self, sharding: Sharding) -> None:
        self.vocab, self.widest, name, self.ranks, self.sequence_parallel, reduces_hidden, start, _ = sharding
        self._group = group_named(name) if name else None
        self.is_whole = self._group is None
        self.sums_hidden = reduces_hidden and not self.is_whole
        self.first, stop = (0, self.vocab) if self._group is None else sharding.own_span(self._group.rank())
        self.columns = stop - self.first
        self._has_start = start is not None
        self._stops: Tensor | None = None  # Under `vocab_start`, a message brings the end of each rank's columns.

    def own_targets(self, targets: Tensor) -> Tensor:
        if self.is_whole:
            return targets
        own = targets - self.first
        own.masked_fill_((own < 0) | (own >= self.columns), ELSEWHERE)
        return own.masked_fill_(targets == IGNORED, IGNORED)

    def own_selected(self, selected: Selected) -> Selected:
        """Earlier ranks' columns become -1 and later ones NO_COLUMN, which keeps them sorted. The logits are shared."""
        if self.is_whole:
            return selected
        own = (selected.columns - self.first).clamp_min_(-1)
        return selected._replace(columns=own.masked_fill_(own >= self.columns, NO_COLUMN))

    def stack(self, values: Tensor) -> Tensor:
        """Returns every rank's `values`, in rank order, along a new first dimension."""
        stacked = values.new_empty(self.ranks, *values.shape)
        if values.numel():
            gather = collective(self._group, "all_gather_single", "all_gather_into_tensor")
            gather(stacked.view(-1), values.contiguous().view(-1), group=self._group)
        return stacked

    def stack_totals(self, totals: Tensor, signature: Tensor) -> Tensor:
        """Does what `stack` does, and compares the ranks' signatures, which travel in the same message.

        If they differ, this raises on the CPU. Elsewhere that would take a sync, so all the totals become NaN.
        """
        stacked = self.stack(torch.cat((signature.view(torch.float32), totals.view(-1))))
        signatures, parts = stacked[:, : len(signature)].view(torch.int32), stacked[:, len(signature) :]
        if stacked.is_cpu:
            reject_differences(signatures)
        is_wrong = (signatures[:, :SHARED] != signature[:SHARED]).any()
        if self._has_start:
            starts, self._stops = signatures[:, SHARED], signatures[:, SHARED + 1]
            if stacked.is_cpu:
                reject_gaps(starts, self._stops, self.vocab)
            is_wrong |= leaves_gaps(starts, self._stops, self.vocab)
        return parts.masked_fill_(is_wrong, torch.nan).unflatten(1, totals.shape)

    def join(self, backend: Backend, scored: Scored, room: int, wanted: Wanted, signature: Tensor) -> None:
        """Turns this rank's totals into the whole head's. The message has space for `room` tokens, active or not."""
        token_stats, targets, transform, _ = scored
        own = token_stats.new_zeros(Stat.EXP_OFFSET.value, token_pitch(room))
        own[:, : len(targets)] = token_stats[: Stat.EXP_OFFSET]
        parts = self.stack_totals(own, signature)
        if len(targets):
            backend.join(parts, token_stats, transform, wanted, self._owners(targets))

    def _owners(self, targets: Tensor) -> Tensor:
        if self._stops is None:
            return targets // self.widest
        return (targets[:, None] >= self._stops[:-1]).sum(1, dtype=torch.int32)

    def add_up(self, values: Tensor) -> None:
        """Sums `values` over the ranks, in place."""
        if not self.is_whole and values.numel():
            dist.all_reduce(values, group=self._group)

    def highest(self, top_keys: Tensor) -> Tensor:
        """Returns the highest of all ranks' keys, with the columns of the whole head."""
        if self.is_whole:
            return top_keys
        return torch.cat(self.stack(top_keys - self.first).unbind(), 1).topk(top_keys.shape[1]).values

    def least(self, value: int, device: torch.device) -> int:
        """Returns the lowest of the ranks' values. With other ranks, the host waits for it."""
        if self.is_whole:
            return value
        lowest = torch.full((1,), value, dtype=torch.int64, device=device)
        dist.all_reduce(lowest, op=dist.ReduceOp.MIN, group=self._group)
        return int(lowest)

    def all_tokens(self, hidden: Tensor) -> Tensor:
        return self.stack(hidden).flatten(0, 1) if self.sequence_parallel else hidden

    def own_tokens(self, values: Tensor) -> Tensor:
        """Undoes `all_tokens`."""
        return (
            values.chunk(self.ranks)[self._group.rank()].clone() if self.sequence_parallel and self._group else values
        )

    def start_sum(self, partial: Tensor) -> Callable[[], Tensor]:
        """Sums `[tokens, H]` over the ranks, in the background. The returned function waits for this rank's tokens."""
        total = partial.new_empty(len(partial) // self.ranks, partial.shape[1]) if self.sequence_parallel else partial
        if not self.sums_hidden or partial.numel() == 0:
            return lambda: total
        if self.sequence_parallel:
            scatter = collective(self._group, "reduce_scatter_single", "reduce_scatter_tensor")
            work = scatter(total, partial, group=self._group, async_op=True)
        else:
            work = dist.all_reduce(partial, group=self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return total

        return wait
