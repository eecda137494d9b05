"""The tensors from which a head would compute its logits, in the form that the kernels take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .anchors import tied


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

    def logits(self) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        logits = functional.linear(self.hidden, self.weight, bias)
        if self.low_hidden is None or self.low_weight is None:
            return logits
        return (logits + functional.linear(self.low_hidden, self.low_weight)).to(logits.dtype)

    def plus_bias(self, bias: Tensor | None) -> Operands:
        """Adds a bias to the first columns. Two biases are summed in FP32, so that neither is rounded."""
        if bias is None:
            return self
        if missing := len(self.weight) - len(bias):
            bias = functional.pad(bias, (0, missing))
        bias = bias.to(self.weight.device)
        return self._replace(bias=bias if self.bias is None else self.bias.float() + bias.float())

    def plus_low_rank(self, low_hidden: Tensor, low_weight: Tensor) -> Operands:
        """A sum of low-rank terms is one term, with their factors side by side."""
        if self.low_hidden is not None and self.low_weight is not None:
            low_hidden = torch.cat([self.low_hidden, low_hidden], -1)
            low_weight = torch.cat([self.low_weight, low_weight], -1)
        return self._replace(low_hidden=low_hidden, low_weight=low_weight)

    def without_low_rank(self) -> Operands:
        """Returns the same logits as one wider projection, which copies the head. A teacher takes no `low_rank`."""
        if self.low_hidden is None or self.low_weight is None:
            return self
        hidden = torch.cat([self.hidden, self.low_hidden.to(self.hidden.dtype)], -1)
        return Operands(hidden, torch.cat([self.weight, self.low_weight.to(self.weight.dtype)], -1), self.bias)

    def tied_to(self, anchor: Tensor) -> Operands:
        """Makes the backward of any kernel that is given these operands run the hooks on `anchor`."""
        for name, tensor in zip(self._fields, self):
            if tensor is not None and tensor.requires_grad and anchor.requires_grad:
                fields: dict[str, Any] = {name: tied(tensor, anchor)}
                return self._replace(**fields)
        return self


def kept_gathered(parameter: Any) -> Any:
    """ZeRO-3 empties a Parameter when its gather ends, and a view keeps the gathered memory."""
    return parameter.view_as(parameter) if hasattr(parameter, "ds_id") else parameter


def lasting_operands(linear: nn.Module, hidden: Tensor) -> Operands:
    """Returns the operands of a linear layer that is being called, in a form that outlives the call."""

    def lasting(parameter: Any) -> Any:
        is_freed = parameter is not None and "_is_fsdp_managed_module" in vars(linear)  # FSDP frees the memory itself.
        return parameter.clone() if is_freed else kept_gathered(parameter)

    return Operands(hidden, lasting(linear.weight), lasting(linear.bias))
