"""Cross entropy in terms of a token's scores."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from ._primitives import Upstream
from ._table import Row


class Objective(NamedTuple):
    """`-(1 - label_smoothing) * logprob - label_smoothing * mean logprob + z_loss * logsumexp²`."""

    label_smoothing: float
    z_loss: float

    def losses(self, table: Tensor) -> Tensor:
        losses = table[Row.LOGPROBS] * (self.label_smoothing - 1.0)
        if self.label_smoothing:
            losses -= self.label_smoothing * table[Row.MEAN_LOGPROB]
        if self.z_loss:
            losses += self.z_loss * table[Row.LOGSUMEXP].square()
        return losses

    def upstream(self, table: Tensor, grad_losses: Tensor) -> Upstream:
        return Upstream(
            logprobs=grad_losses * (self.label_smoothing - 1.0),
            logsumexp=grad_losses * table[Row.LOGSUMEXP] * (2.0 * self.z_loss) if self.z_loss else None,
            mean_logprob=grad_losses * -self.label_smoothing if self.label_smoothing else None,
        )
