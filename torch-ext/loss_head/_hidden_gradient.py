"""dX: from its FP32 sum to the caller's rows, by way of the other ranks."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._head import Head
from ._primitives import WeightRows


class HiddenGradient:
    """`scale * (summed + plus)`. Ranks add their parts in FP32: an offset that the head's rows share cancels there."""

    def __init__(self, head: Head, scale: Tensor, summed: Tensor | None = None, plus: WeightRows | None = None) -> None:
        """A given `summed` is left as it is, for a second backward."""
        self._head, self._scale, self._plus, self._is_own = head, scale, plus, summed is None
        self._summed = summed
        self._scaled: Tensor | None = None
        self._receive: Callable[[], Tensor] | None = None

    def sum_to_fill(self) -> Tensor | None:
        """None where dX is not wanted."""
        head = self._head
        if self._summed is None and head.job.hidden_grad:
            self._summed = head.table.new_empty(head.tokens.active, head.job.width)
        return self._summed

    def _new_rows(self) -> Tensor:
        tokens, hidden = self._head.tokens, self._head.hidden
        dtype = hidden.dtype if self._head.shard.is_whole else torch.float32
        return (torch.empty_like if tokens.active == tokens.total else torch.zeros_like)(hidden, dtype=dtype)

    def add_block(self, gradient: Tensor, rows: slice, cols: slice) -> None:
        """Blocks come from the last columns to the first. One that has all columns is scaled and placed by its GEMM."""
        head = self._head
        if not head.job.hidden_grad:
            return
        count, is_first = head.live_count(rows), cols.stop == head.shard.columns
        if is_first and cols.start == 0:
            self._scaled = self._new_rows() if self._scaled is None else self._scaled
            factor, scatter = self._scale[rows], head.tokens.listing[0, rows]
            head.backend.multiply(self._scaled, gradient, head.weight, factor=factor, scatter=scatter, count=count)
        elif (summed := self.sum_to_fill()) is not None:
            head.backend.multiply(summed[rows], gradient, head.weight[cols], add=not is_first, count=count)
        if cols.start == 0 and rows.stop == head.tokens.active:
            self.send()

    def send(self) -> None:
        """Call it once the sum is complete. The sum over ranks then runs beside dW."""
        head, summed = self._head, self._summed
        if summed is not None:
            in_order = head.tokens.active == head.tokens.total and not head.tokens.reordered
            self._scaled = summed if self._is_own and in_order and not head.shard.is_whole else self._new_rows()
            head.backend.scale_rows(summed, self._scale, self._scaled, scatter=head.tokens.positions, plus=self._plus)
        if self._scaled is not None:
            self._receive = head.shard.start_sum(self._scaled)
        self._summed = self._scaled = None

    def result(self) -> Tensor | None:
        self.send()
        return None if self._receive is None else self._receive()
