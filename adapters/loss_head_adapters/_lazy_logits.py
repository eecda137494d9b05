"""A stand-in for logits. It records what a model does to them, and turns cross entropy into a call of the kernels.

Any operation that it cannot record makes the real logits and replays the rest. It is no `Tensor` to `isinstance`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._errors import LoadError
from ._head_module import HeadModule
from ._logit_form import Form
from ._operands import Modes

_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class Projection:
    """One call of the head that has been put off, and every stand-in that stems from it."""

    def __init__(self, head: HeadModule, hidden: Tensor) -> None:
        self._head, self._hidden, self._modes = head, hidden, Modes.now(hidden.device)
        shape = torch.Size([*hidden.shape[:-1], head.vocab_size])
        self.logits = LazyLogits(self, Form(shape, self._modes.autocast or hidden.dtype, hidden.device))
        self._recorded: list[tuple[LazyLogits, Callable[..., Any], Any, Any]] = []
        self.scored = self._closed = False
        self.why_real: str | None = None

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._closed and self.why_real is None:
            raise LoadError(
                "these logits were never computed. Call the model inside `with patch.logits():` to get them"
            )
        if self._modes.grad and _in_autograd_function():
            raise LoadError(
                "this model passes its logits to an autograd Function, where their gradient would be lost. "
                "Leave out patch_transformers, or the other fused loss"
            )
        # The single underscore of an in-place operation stays, so that `mul_` is not recorded as `mul`.
        name = getattr(function, "__name__", repr(function)).removeprefix("__").removesuffix("__")
        logits = args[0] if args else None
        is_ours = isinstance(logits, LazyLogits) and logits._projection is self
        if is_ours and self.why_real is None and torch.is_grad_enabled() == self._modes.grad:
            assert logits is not None
            if name == "cross_entropy":
                if (loss := self._cross_entropy(logits._form, args, kwargs)) is not None:
                    return loss
            elif (form := logits._form.after(name, args[1:], kwargs)) is not None:
                self._recorded.append((LazyLogits(self, form), function, args, kwargs))
                return self._recorded[-1][0]
        self.make_real(f"the model applies {name} to its logits")
        return function(*_real(args), **_real(kwargs))

    def make_real(self, why: str, logits: Tensor | None = None) -> None:
        """All stand-ins at once, so that what is then done in place reaches views and nothing else."""
        if self.why_real is not None:
            return
        self.why_real = why
        with self._modes.restored():
            self.logits._real = self._head.module(self._hidden) if logits is None else logits
            for result, function, args, kwargs in self._recorded:
                result._real = function(*_real(args), **_real(kwargs))
        self._recorded.clear()

    def close(self) -> None:
        """The stand-ins and this object refer to each other, and would hold the graph until a collection."""
        self._closed = True
        self._recorded.clear()
        del self.logits, self._hidden

    def _cross_entropy(self, form: Form, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        bound = _CROSS_ENTROPY.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        target, ignored = given["target"], given["ignore_index"]
        indices = isinstance(target, Tensor) and target.dtype == torch.int64 and target.shape == form.shape[:-1]
        unusual = any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        if len(form.shape) != 2 or not indices or unusual:
            return None
        options = {name: given[name] for name in ("reduction", "label_smoothing")}
        options["ignore_index"] = -100 if ignored is None else ignored
        with self._modes.restored():
            result, fault = self._head.cross_entropy(self._hidden, form, target, options)
        if fault is not None:
            self.make_real(fault, result)
            return functional.cross_entropy(_real(args[0]), target.to(_real(args[0]).device), **options)
        self.scored = True
        return result


def _in_autograd_function() -> bool:
    """`no_grad` turns off backward mode alone."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def map_stand_ins(function: Callable[[LazyLogits], Any], value: Any) -> Any:
    """Through tuples, lists and dictionaries, which include a model's outputs. One that holds none is kept."""
    if isinstance(value, LazyLogits):
        return function(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_stand_ins(function, entry) for entry in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, dict):
        return type(value)(**dict(zip(value, new)))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def _real(value: Any) -> Any:
    def real(logits: LazyLogits) -> Tensor | None:
        if logits._real is None:
            logits._projection.make_real("the model combines the logits of two calls")
        return logits._real

    return map_stand_ins(real, value)


class LazyLogits:
    def __init__(self, projection: Projection, form: Form) -> None:
        self._projection, self._form = projection, form
        self._real: Tensor | None = None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found: list[LazyLogits] = []
        map_stand_ins(lambda logits: found.append(logits) or logits, [args, kwargs])  # type: ignore[func-returns-value]
        return found[0]._projection.apply(function, args, kwargs or {})

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        if self._real is None and name == "device":
            return self._form.device
        if self._real is None and name in ("shape", "dtype", "ndim", "size", "dim", "numel", "is_floating_point"):
            return getattr(self._form._blank(), name)
        if callable(getattr(Tensor, name)):
            return _method(name).__get__(self)

        def attribute(logits: Tensor) -> Any:
            return getattr(logits, name)

        attribute.__name__ = name
        return self._projection.apply(attribute, (self,), {})


def _method(name: str) -> Any:
    def on_tensor(logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(logits, name)(*args, **kwargs)

    def method(logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return logits._projection.apply(on_tensor, (logits, *args), kwargs)

    on_tensor.__name__ = name
    return torch.compiler.disable(method)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("getitem", "setitem", "len", "iter", "neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(LazyLogits, f"__{_name}__", _method(f"__{_name}__"))
