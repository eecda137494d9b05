"""Checks that the kernels accept a model's tensors and options, and records grad mode and autocast."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .arguments import as_float

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Hooks from these modules only gather and release parameters, or pause offloading. They do not read a layer's output.
_HARMLESS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.",
    "trl.models.activation_offloading",
)


def operand_fault(*tensors: Tensor | None) -> str | None:
    """Returns why the kernels cannot take these tensors, or None.

    The check of class and dtype catches quantised and sharded weights.
    """
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in (Tensor, nn.Parameter) or tensor.dtype not in DTYPES):
            return f"it computes with a {type(tensor).__name__} of {tensor.dtype}"
    return None


def transform_fault(*factors: Any) -> str | None:
    """Returns why the kernels cannot take these scales, softcaps or temperatures, or None."""
    for factor in factors:
        if factor is not None and not (isinstance(factor, numbers.Real) and 1e-12 <= as_float(factor) <= 1e12):
            return f"its logits are scaled or capped by {factor!r}, which is no number from 1e-12 to 1e12"
    return None


class Modes(NamedTuple):
    """Records grad mode and autocast, so that deferred work runs under the modes in which it was requested."""

    device: torch.device
    grad: bool
    autocast: torch.dtype | None

    @classmethod
    def now(cls, device: torch.device) -> Modes:
        kind = device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(device, torch.is_grad_enabled(), autocast)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if self == Modes.now(self.device):  # Entering autocast takes far longer than this check.
            yield
            return
        autocast = torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.grad), autocast:
            yield


def hooks_on_outputs(*modules: nn.Module) -> Iterator[Any]:
    """Yields the hooks that would receive these modules' outputs or the gradients of those, global hooks too."""
    for kind in ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks"):
        yield from getattr(nn.modules.module, f"_global{kind}").values()
        for module in modules:
            yield from getattr(module, kind).values()


def hook_fault(hooks: Iterable[Any]) -> str | None:
    for hook in hooks:
        if not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS):
            return f"the hook {getattr(hook, '__qualname__', type(hook).__name__)} may need its logits"
    return None
