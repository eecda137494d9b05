"""The tensors from which a head would compute its logits, in the form that the kernels take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._common.operands import Modes


class Operands(NamedTuple):
    """The logits are `hidden @ weight.T + low_hidden @ low_weight.T + bias`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    low_hidden: Tensor | None = None
    low_weight: Tensor | None = None

    def keywords(self) -> dict[str, Any]:
        """Returns `bias`, and `low_rank` if there is such a term, for any of the linear functions."""
        if self.low_hidden is None:
            return {"bias": self.bias}
        return {"bias": self.bias, "low_rank": (self.low_hidden, self.low_weight)}

    def logits(self, autocast: torch.dtype | None) -> Tensor:
        """Computes what the head's own forward would, under autocast to this dtype or with None under none."""
        hidden, weight, bias, low_hidden, low_weight = (
            each if each is None or autocast is None else each.to(autocast) for each in self
        )
        assert hidden is not None and weight is not None  # noqa: PT018
        logits = functional.linear(hidden, weight, None if bias is None else bias.to(weight.dtype))
        if low_hidden is None or low_weight is None:
            return logits
        return (logits + functional.linear(low_hidden, low_weight)).to(logits.dtype)

    def of_tokens(self, choose: Callable[[Tensor], Tensor]) -> Operands:
        """Applies `choose` to each operand that has a row for each token, as a matrix."""
        hidden, low_hidden = (
            each if each is None else choose(each.reshape(-1, each.shape[-1]))
            for each in (self.hidden, self.low_hidden)
        )
        assert hidden is not None
        return self._replace(hidden=hidden, low_hidden=low_hidden)

    def plus_bias(self, bias: Tensor | None) -> Operands:
        """Adds a bias to the first columns. Two biases are summed in FP32, so that neither is rounded."""
        if bias is None:
            return self
        if missing := len(self.weight) - len(bias):
            bias = functional.pad(bias, (0, missing))
        bias = bias.to(self.weight.device)
        return self._replace(bias=bias if self.bias is None else self.bias.float() + bias.float())

    def plus_low_rank(self, low_hiddens: list[Tensor], low_weight: Tensor) -> Operands:
        """Adds the term `sum(low_hiddens) @ low_weight.T`, whose first factor comes in the parts that `split` gives.

        A sum of low-rank terms is one term, with their factors side by side.
        """
        lefts, rights = list(low_hiddens), [low_weight, *[low_weight.detach()] * (len(low_hiddens) - 1)]
        if self.low_hidden is not None and self.low_weight is not None:
            lefts, rights = [self.low_hidden, *lefts], [self.low_weight, *rights]
        return self._replace(low_hidden=_side_by_side(lefts), low_weight=_side_by_side(rights))

    def without_low_rank(self) -> Operands:
        """Returns the same logits as one wider projection, which copies the head. A teacher takes no `low_rank`."""
        left, right = self.low_hidden, self.low_weight
        if left is None or right is None:
            return self
        if self.weight.dtype == torch.float16 != right.dtype:
            # A column of tiny weights would vanish in fp16, so a power of two moves from one factor to the other.
            scale = torch.exp2(torch.frexp(right.detach().float().abs().amax(0)).exponent.float() - 1)
            left, right = left * scale, right / scale
        left, *left_rests = split(left, self.hidden.dtype, 2)
        right, *right_rests = split(right, self.weight.dtype, 2)
        pairs = [(left, right), *((rest, right.detach()) for rest in left_rests)]
        lefts, rights = zip(*pairs, *((left.detach(), rest) for rest in right_rests))
        return Operands(torch.cat([self.hidden, *lefts], -1), torch.cat([self.weight, *rights], -1), self.bias)


def _side_by_side(factors: list[Tensor]) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, -1)


def split(value: Tensor, dtype: torch.dtype, count: int) -> list[Tensor]:
    """Returns `value` rounded to `dtype`, and then what each rounding has lost, in at most `count` parts.

    The first part has the whole gradient.
    """
    parts, rest = [value.to(dtype)], value.detach()
    for _ in range(0 if dtype in (value.dtype, torch.float32) else count - 1):
        rest = rest - parts[-1].detach()
        parts.append(rest.to(dtype))
    return parts


def gemm_dtype(*tensors: Tensor) -> torch.dtype:
    """Returns the dtype in which these tensors would be multiplied now."""
    widest = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return Modes.now(tensors[0].device).autocast or widest


def linear_in_fp32(hidden: Tensor, weight: Tensor) -> Tensor:
    """Is `functional.linear`, but does not round its sums to 16 bits. Backward is that of the 16-bit product."""
    dtype = gemm_dtype(hidden, weight)
    hidden, weight = hidden.to(dtype), weight.to(dtype)
    rounded = functional.linear(hidden, weight).float()
    if dtype == torch.float32:
        return rounded
    with Modes(hidden.device, grad=False, autocast=None).restored():
        lost = functional.linear(hidden.float(), weight.float()) - rounded
    return rounded + lost


def kept_gathered(parameter: Any) -> Any:
    """ZeRO-3 empties a Parameter when its gather ends, and a view keeps the gathered memory."""
    return parameter.view_as(parameter) if hasattr(parameter, "ds_id") else parameter


def lasting_operands(linear: nn.Module, hidden: Tensor) -> Operands:
    """Returns the operands of a linear layer that is being called, in a form that outlives the call."""

    def lasting(parameter: Any) -> Any:
        is_freed = parameter is not None and "_is_fsdp_managed_module" in vars(linear)  # FSDP frees the memory itself.
        return parameter.clone() if is_freed else kept_gathered(parameter)

    return Operands(hidden, lasting(linear.weight), lasting(linear.bias))
