"""What the custom ops on a head share: its operands, their gradients, and the ledger."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._head import HeadGradients
from ._op import Op
from ._schema import schema
from ._shard import Shard, sharding_of
from ._tokens import Tokens

# The ledger is a host tensor, which the compiler's own CUDA graphs cannot hold. torch.cuda.graph is not affected.
TAGS = (torch.Tag.cudagraph_unsafe,)


class Operands(NamedTuple):
    hidden: Tensor  # of all tokens
    weight: Tensor
    bias: Tensor | None

    def prepared(self, columns: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """As `Head` holds them."""
        bias = None if self.bias is None else self.bias[:columns].float().contiguous()
        return self.hidden.contiguous(), self.weight if columns == self.weight.shape[0] else self.weight[:columns], bias


def gathered_output(hidden: Tensor, settings: Any) -> Tensor:
    """All ranks' tokens, for backward. Without sequence parallelism they are an input, which an op may not return."""
    return hidden if settings.sequence_parallel else hidden.new_empty(0)


def fake_all_tokens(hidden: Tensor, settings: Any) -> Tensor:
    return hidden.new_empty(hidden.shape[0] * sharding_of(settings).token_slices, hidden.shape[1])


class GradientBuffers:
    """dW and dbias of a padded head, of which the engine writes the vocabulary's part, `out`."""

    def __init__(
        self,
        operands: Operands,
        wanted: Sequence[bool],
        shard: Shard,
        accumulator: Tensor | None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """`dtype` is the one in which dW is written, if not the weight's. An `accumulator` takes dW instead."""
        self._operands, self._shard, self._hidden_grad, weight = operands, shard, wanted[0], operands.weight
        self._weight = weight.new_empty(weight.shape, dtype=dtype) if wanted[1] and accumulator is None else None
        self._bias = weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None
        if self._weight is not None and shard.columns < len(weight):
            self._weight[shard.columns :] = 0
        whole = self._weight if accumulator is None else accumulator, self._bias
        weight_out, bias_out = (None if grad is None else grad[: shard.columns] for grad in whole)
        self.out = HeadGradients(weight_out, bias_out, accumulates=accumulator is not None)

    def results(self, grad_hidden: Tensor | None) -> tuple[Tensor, ...]:
        """A gradient that is not returned has no elements: an op cannot return None."""
        pairs, hidden = zip((grad_hidden, self._weight, self._bias), self._operands), self._operands.hidden
        return tuple(
            hidden.new_empty(0) if grad is None or like is None else grad.to(like.dtype) for grad, like in pairs
        )

    def idle_results(self) -> tuple[Tensor, ...]:
        """For a rank with no token or no column. It still receives the others' dX."""
        if self._weight is not None:
            self._weight.zero_()
        hidden, shard = self._operands.hidden, self._shard
        if not self._hidden_grad:
            return self.results(None)
        return self.results(shard.start_sum(hidden.new_zeros(hidden.shape, dtype=torch.float32))())


class BackwardOp:
    """Registers `compute(accumulator, hidden, weight, bias, *tensors, *settings)`, which returns dX, dW and dbias.

    It becomes two ops, so that a call with no accumulator is a pure one to the compiler.
    """

    def __init__(self, name: str, tensors: str, settings: Any, compute: Callable[..., tuple[Tensor, ...]]) -> None:
        def fake(accumulator: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
            (hidden, weight, bias), given = inputs[:3], settings(*inputs[-len(settings._fields) :])
            own_rows = hidden.shape[0] // sharding_of(given).token_slices
            return (
                hidden.new_empty((own_rows, hidden.shape[1]) if given.hidden_grad else 0),
                weight.new_empty(weight.shape if given.weight_grad and accumulator is None else 0),
                bias.new_empty(bias.shape) if given.bias_grad else hidden.new_empty(0),
            )

        self._returning = Op(
            name,
            functools.partial(compute, None),
            functools.partial(fake, None),
            schema(tensors, settings, results=3),
            tags=TAGS,
        )
        adding = schema(f"Tensor(a!) accumulator, {tensors}", settings, results=3)
        self._adding = Op(f"{name}_into", compute, fake, adding, mutated="accumulator", tags=TAGS)

    def __call__(self, ctx: Any, *tensors: Tensor | None) -> list[Tensor | None]:
        hidden_grad, weight_grad, bias_grad = ctx.settings.gradients
        if weight_grad and ctx.accumulator is not None:
            grads, weight_grad = self._adding(ctx.accumulator, *tensors, *ctx.settings), False
        else:
            grads = self._returning(*tensors, *ctx.settings)
        return [grad if wanted else None for grad, wanted in zip(grads, (hidden_grad, weight_grad, bias_grad))]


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
