"""What the custom ops on a head share: its operands, their gradients, and the ledger."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._head import HeadGradients
from ._tokens import Tokens

# The ledger is a host tensor, which the compiler's own CUDA graphs cannot hold. torch.cuda.graph is not affected.
TAGS = (torch.Tag.cudagraph_unsafe,)


class Operands(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def prepared(self, vocab: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """As `Head` holds them."""
        bias = None if self.bias is None else self.bias[:vocab].float().contiguous()
        return self.hidden.contiguous(), self.weight[:vocab], bias

    def empty_gradients(self, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
        """A gradient that is not wanted has no elements: an op cannot return None."""
        pairs = zip(self, wanted)
        return tuple(
            like.new_empty(like.shape) if like is not None and w else self.hidden.new_empty(0) for like, w in pairs
        )


class GradientBuffers:
    """dW and dbias of a padded head, of which the engine writes the vocabulary's part, `out`."""

    def __init__(
        self, operands: Operands, wanted: Sequence[bool], vocab: int, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is the one in which dW is written, if not the weight's."""
        self._operands, weight = operands, operands.weight
        self._weight = weight.new_empty(weight.shape, dtype=dtype) if wanted[1] else None
        self._bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
        if self._weight is not None and vocab < len(weight):
            self._weight[vocab:] = 0
        self.out = HeadGradients(*(None if whole is None else whole[:vocab] for whole in (self._weight, self._bias)))

    def results(self, grad_hidden: Tensor | None) -> tuple[Tensor, ...]:
        pairs, hidden = zip((grad_hidden, self._weight, self._bias), self._operands), self._operands.hidden
        return tuple(
            hidden.new_empty(0) if grad is None or like is None else grad.to(like.dtype) for grad, like in pairs
        )


def new_ledger(tokens: Tokens) -> Tensor:
    """On the host, so that backward reads it without a sync: `active`, `holds_ignored`, and "the stash is spent"."""
    return torch.tensor([tokens.active, tokens.holds_ignored, False], dtype=torch.int64, device="cpu")


def fake_ledger() -> Tensor:
    return torch.empty(3, dtype=torch.int64, device="cpu")


def listed_tokens(listing: Tensor, total: int, ledger: Tensor) -> Tokens:
    active, holds_ignored, _ = ledger.tolist()
    return Tokens(listing, total, active, bool(holds_ignored))


def require_prepared(ctx: Any) -> None:
    """Raises if autograd wants a gradient that forward did not plan for."""
    for name, needed, prepared in zip(Operands._fields, ctx.needs_input_grad, ctx.settings.gradients):
        if needed and not prepared:
            raise RuntimeError(
                f"{name} needs a gradient, but did not show requires_grad when loss_head was called, "
                "as happens under vmap or in a graph exported without it"
            )
