"""What the kernels can take from a model, and the modes under which it was computed."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def operand_fault(*tensors: Tensor | None) -> str | None:
    """A quantised or sharded weight is a tensor of another class, or of another dtype."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in DTYPES):
            return f"it computes with a {type(tensor).__name__} of {tensor.dtype}"
    return None


def transform_fault(*factors: Any) -> str | None:
    """For scales, softcaps and temperatures."""
    for factor in factors:
        if factor is not None and not (isinstance(factor, numbers.Real) and 1e-12 <= float(factor) <= 1e12):
            return f"its logits are scaled or capped by {factor!r}, which is no number from 1e-12 to 1e12"
    return None


class Modes(NamedTuple):
    """Grad mode and autocast, for work that is done later than it was asked for."""

    device_type: str
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> Modes:
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        return cls(device.type, torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.grad), autocast:
            yield


def hooks_on_outputs(*modules: nn.Module) -> Iterator[Any]:
    """The hooks that would get these modules' logits, or the gradient of those."""
    for kind in ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks"):
        yield from getattr(nn.modules.module, f"_global{kind}").values()
        for module in modules:
            yield from getattr(module, kind).values()
