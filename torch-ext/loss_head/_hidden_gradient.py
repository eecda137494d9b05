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
        """Without `summed`, which a second backward may need again, the GEMMs get a new tensor to write."""
        self._head, self._scale, self._plus, self._is_own = head, scale, plus, summed is None
        if summed is None and head.job.hidden_grad:
            summed = head.table.new_empty(head.tokens.active, head.job.width)
        self.summed = summed
        self._receive: Callable[[], Tensor] | None = None

    def _scale_into(self, out: Tensor, summed: Tensor) -> Tensor:
        self._head.backend.scale_rows(summed, self._scale, out, scatter=self._head.tokens.positions, plus=self._plus)
        return out

    def _new_rows(self, dtype: torch.dtype) -> Tensor:
        tokens, hidden = self._head.tokens, self._head.hidden
        return (torch.empty_like if tokens.active == tokens.total else torch.zeros_like)(hidden, dtype=dtype)

    def send(self) -> None:
        """Call it once `summed` is complete. The sum over ranks then runs beside dW."""
        if self.summed is not None and not self._head.shard.is_whole:
            in_place = self._is_own and len(self.summed) == self._head.tokens.total
            partial = self._scale_into(self.summed if in_place else self._new_rows(torch.float32), self.summed)
            self._receive, self.summed = self._head.shard.start_sum(partial), None

    def result(self) -> Tensor | None:
        self.send()
        if self._receive is not None:
            return self._receive()
        return None if self.summed is None else self._scale_into(self._new_rows(self._head.hidden.dtype), self.summed)
