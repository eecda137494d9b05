"""Decides which rows the GEMMs see."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from ._picks import TokenIds
from ._primitives import Backend
from ._table import IGNORED


def _outside(ids: Tensor, vocab: int) -> Tensor:
    return (ids < -1) | (ids >= vocab)


def spoil_labels(labels: Tensor, token_ids: TokenIds, vocab: int, ignore_index: int) -> Tensor:
    """A token with an id outside the vocabulary gets a label outside it, and so an error or NaN."""
    for ids in token_ids.given.values():
        spoiled = _outside(ids, vocab).any(1) & (labels.long() != ignore_index)
        labels = labels.masked_fill(spoiled, -3 if ignore_index == -2 else -2)
    return labels


def reject_invalid(labels: Tensor, token_ids: TokenIds, vocab: int, ignore_index: int) -> None:
    """Reads them on the host."""
    labels = labels.long()
    scored = labels != ignore_index
    checks = [(name, ids, _outside(ids, vocab) & scored[:, None], "-1") for name, ids in token_ids.given.items()]
    checks.append(("labels", labels, ((labels < 0) | (labels >= vocab)) & scored, f"ignore_index ({ignore_index})"))
    for name, values, wrong, padding in checks:
        if len(invalid := values[wrong]):
            raise ValueError(
                f"{name} must be in [0, {vocab}) or equal {padding}, "
                f"but {len(invalid)} of {values.numel()} are not, the first being {invalid[0].item()}"
            )


@dataclasses.dataclass
class Tokens:
    """The rows of a call, those that go through the GEMMs first.

    Their count may still be on its way to the host. A kernel that reads it on the device can start meanwhile, and
    then the GPU is not idle while the host catches up.
    """

    listing: Tensor  # int32 [2, pitch]: the rows' positions in the call, and their targets
    total: int
    active: int  # how many go through the GEMMs; `total` until the count has arrived
    holds_ignored: bool  # ignored rows may be among those
    device_count: Tensor | None = None  # the final `active`
    receive_count: Callable[[], int] | None = None
    reordered: bool = False  # even if all rows are active

    def settle(self) -> None:
        """Waits for the count. This is a call's one host sync."""
        if self.receive_count is not None:
            self.active, self.receive_count = self.receive_count(), None

    def settled(self, rows: slice) -> slice:
        """The active part of `rows`."""
        self.settle()
        return slice(rows.start, max(min(rows.stop, self.active), rows.start))

    def startable(self, rows: slice) -> slice:
        """The same, but the first rows do not wait for the count."""
        return slice(0, min(rows.stop, self.active)) if rows.start == 0 else self.settled(rows)

    @property
    def positions(self) -> Tensor:
        return self.listing[0, : self.active]

    @property
    def targets(self) -> Tensor:
        return self.listing[1, : self.active]

    def in_order(self, order: Tensor) -> Tokens:
        return dataclasses.replace(self, listing=self.listing.index_select(1, order), reordered=True)

    def take(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        """The active rows of `values`. With `holds_ignored`, ignored rows are 0, by selection: they may hold NaN."""
        if self.active < self.total or self.receive_count is not None or self.reordered:
            values = values.index_select(0, self.positions[rows])
        elif rows != slice(None):
            values = values[rows]
        if not self.holds_ignored:
            return values
        scored = self.targets[rows] != IGNORED
        return torch.where(scored[:, None] if values.ndim == 2 else scored, values, 0)

    def spread(self, values: Tensor) -> Tensor:
        """From the active rows' values, a new tensor with one for each row of the call: 0 for the others."""
        if self.active == self.total:
            return values.clone()
        return values.new_zeros(self.total, *values.shape[1:]).index_put_((self.positions,), values)


def _start_reading(values: Tensor) -> Callable[[], list[int]]:
    """The returned function waits for `values` alone, not for the work queued after them."""
    if not values.is_cuda:
        return values.tolist
    on_host, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
    arrived.record()

    def read() -> list[int]:
        arrived.synchronize()
        return on_host.tolist()

    return read


def select_tokens(
    labels: Tensor, token_ids: TokenIds, vocab: int, ignore_index: int, skip_ignored: bool, backend: Backend
) -> tuple[Tokens, Tensor]:
    """The tokens, and a table for them that has seen no column."""
    total = len(labels)
    skip_ignored = skip_ignored and not (labels.is_cuda and torch.cuda.is_current_stream_capturing())
    spoiled = spoil_labels(labels, token_ids, vocab, ignore_index)
    table, listing, counts = backend.list_tokens(spoiled, vocab, ignore_index, scored_first=skip_ignored)
    if not skip_ignored:
        if labels.is_cpu:
            reject_invalid(labels, token_ids, vocab, ignore_index)
        return Tokens(listing, total, total, holds_ignored=True, device_count=counts[:1]), table

    read_counts = _start_reading(counts)

    def receive_count() -> int:
        scored, invalid = read_counts()
        if invalid:
            reject_invalid(labels, token_ids, vocab, ignore_index)
        return scored

    return Tokens(listing, total, total, False, device_count=counts[:1], receive_count=receive_count), table


def select_masked(mask: Tensor | None, rows: Tensor, skip_ignored: bool, backend: Backend) -> tuple[Tokens, Tensor]:
    """`select_tokens` without labels. Without a mask there is nothing to wait for."""
    labels = rows.new_ones(len(rows), dtype=torch.int32) if mask is None else mask.int()
    tokens, table = select_tokens(labels, TokenIds(), 2, 0, skip_ignored and mask is not None, backend)
    tokens.holds_ignored &= mask is not None
    return tokens, table
