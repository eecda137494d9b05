"""Serves `kl_div` between the softmaxes of two heads' `Logits`, of which at most one learns."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .deferred import Buffer, Deferred, Step, compute_all, recorded
from .direct import linear_function
from .form import LOGPROBS, PROBS
from .graph import is_checkpointed
from .tensor import HANDLERS, Logits


def _is_softmax(value: Any, kind: str) -> bool:
    if not isinstance(value, Logits) or (rows := value._rows()) is None or not value.numel():
        return False
    is_plain = rows.kind == kind and rows.dim == value.ndim - 1 and rows.transform.temperature is None
    return is_plain and not is_checkpointed(value._call.forward.saved_tensor_hooks)


def _learns(value: Tensor) -> bool:
    return value.requires_grad and torch.is_grad_enabled()


def _can_serve(first: Any, target: Any, log_target: bool) -> bool:
    if not (_is_softmax(first, LOGPROBS) and _is_softmax(target, LOGPROBS if log_target else PROBS)):
        return False
    is_pair = (first.shape, first.device) == (target.shape, target.device) and first._call is not target._call
    return is_pair and not (_learns(first) and _learns(target)) and first._is_servable() and target._is_servable()


def _result_dtype(first: Tensor, target: Tensor) -> torch.dtype:
    """Returns the dtype of torch's own `kl_div`, which autocast runs in FP32."""
    return torch.float32 if torch.is_autocast_enabled(first.device.type) else torch.result_type(first, target)


def _divergence(first: Any, target: Any, reduction: str) -> Tensor | None:
    """Returns KL(target‖first), or None if either head is also read in another way, which would take more GEMMs."""
    if not (first._call.passes.add_divergence() and target._call.passes.add_divergence()):
        return None
    student, teacher, beta = (target, first, 1.0) if _learns(target) else (first, target, 0.0)
    loss = linear_function("linear_jsd", student, teacher=teacher, beta=beta, reduction=reduction).loss
    return loss.to(_result_dtype(first, target))


def _kl_div(function: Any, /, input: Any, target: Any, *args: Any, **options: Any) -> Tensor:
    reduction, log_target = options.get("reduction", "mean"), options.get("log_target", False)
    is_known = function is functional.kl_div and options.get("size_average") is None and options.get("reduce") is None
    if is_known and reduction in ("none", "sum", "batchmean") and _can_serve(input, target, log_target):
        if reduction == "none":
            terms = _TermsNode.apply(input, target, log_target)
            terms._pair = input, target, log_target
            return terms
        if (total := _divergence(input, target, "sum")) is not None:
            return total / len(input) if reduction == "batchmean" else total
    return function(input, target, *args, **options)


HANDLERS["kl_div"] = _kl_div


class _Terms(Deferred):
    """What `reduction="none"` returns. Its sum over the vocabulary is served, and any other use computes it."""

    _pair: tuple[Any, Any, bool] | None = None  # A view of the terms has none.

    @classmethod
    def _record(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        return None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in (torch.sum, Tensor.sum) and args and set(kwargs) <= {"dim", "keepdim"} and len(args) < 4:
                if (sums := args[0]._sum(*args[1:], **kwargs)) is not None:
                    return sums
            elif function in (Tensor.register_hook, Tensor.retain_grad):
                args[0]._values_for(function.__name__)
            return function(*args, **kwargs)

    def _sum(self, dim: Any = None, keepdim: bool = False) -> Tensor | None:
        if self._pair is None or self._buffer.step is None or not _can_serve(*self._pair):
            return None
        (first, target, _), is_all = self._pair, dim is None and not keepdim
        if (
            self.stride() != self._buffer.layout.stride()
            or self.shape != first.shape
            or _learns(self) != (_learns(first) or _learns(target))
        ):
            return None
        if not (is_all or dim in (-1, self.ndim - 1)):
            return None
        sums = _divergence(first, target, "sum" if is_all else "none")
        return sums[..., None] if keepdim and sums is not None else sums


class _Owner:
    def __init__(self, *sides: Logits) -> None:
        self._sides, self.buffers = sides, weakref.WeakSet[Buffer]()

    def compute(self, why: str) -> None:
        for side in self._sides:
            side.made_real(why)
        compute_all(self.buffers)


class _TermsNode(torch.autograd.Function):
    """Backward reaches this node only if the terms have been computed, and then gives the stock gradients."""

    @staticmethod
    def forward(ctx: Any, first: Logits, target: Logits, log_target: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        dtype = _result_dtype(first, target)
        # Autograd would hand these to an offloader, which would compute them.
        ctx.sides, ctx.terms = (first, target), functools.partial(_terms, dtype, log_target)
        layout = torch.empty(first.shape, dtype=dtype, device="meta")
        step = Step(ctx.terms, recorded([first, target]), {}, layout)
        return _Terms(Buffer(_Owner(first, target), step, first.device), layout)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return None, None, None
        sides = [side._values_for("the gradient of kl_div's terms").detach().requires_grad_() for side in ctx.sides]
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.terms(*sides), sides, upstream), None


def _terms(dtype: torch.dtype, log_target: bool, first: Tensor, target: Tensor) -> Tensor:
    return functional.kl_div(first.to(dtype), target.to(dtype), reduction="none", log_target=log_target)
