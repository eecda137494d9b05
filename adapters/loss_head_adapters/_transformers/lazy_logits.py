"""`LazyLogits` stand in for logits. They record the model's operations, and send cross entropy to the kernels.

An operation that cannot be recorded computes the real logits and replays the recorded operations on them.
`isinstance(logits, Tensor)` is False for them.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._common.errors import LoadError
from .._common.operands import Modes
from .fsdp_outputs import keep_fp32_outputs
from .head_module import Declined, HeadModule
from .head_operands import Operands
from .late_read import LateRead
from .logit_form import Form

_Operation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]  # A function, with its arguments and keywords.
# Further operations on stand-ins, by name. Each gets the call's arguments, and may return `NotImplemented`.
Operations = Mapping[str, Callable[..., Any]]


class Projection:
    """One deferred call of the head, with all the `LazyLogits` that were derived from its output.

    They refer to it, and it refers to them only weakly. A cycle would keep the autograd graph until garbage collection,
    also after an error.
    """

    def __init__(self, head: HeadModule, hidden: Tensor) -> None:
        self._head, self.hidden, self._modes = head, hidden, Modes.now(head.device_for(hidden))
        self._stand_ins: list[weakref.ref[LazyLogits]] = []
        self._late_read: Callable[[], Tensor] | None = None
        self.scored = self._closed = self._is_handed_over = False
        self.why_real: str | None = None
        self.reached: Any = None  # Once scored, the layer that the head's call reached, and its input after any hooks.
        self._operations: Operations = {}
        self.operands: Operands | None = None
        self.last_loss: tuple[Tensor, Any] | None = None  # With `operands`, the labels and the kernels' result.

    def take_operands(self) -> None:
        """Calls the head now. Every later use of these logits starts from that call's operands, and its dropout."""
        taken = self._head.operands(self.hidden)
        if isinstance(taken, Declined):
            self.make_real(*taken)
            return
        self.operands = taken
        for stand_in in (reference() for reference in self._stand_ins):
            if stand_in is not None:  # A hook of the program's own may have moved the head's input.
                stand_in._form = stand_in._form._replace(device=taken.weight.device)

    def hand_over(self, anchor: Tensor, operations: Operations) -> None:
        """Gives these logits to the model's caller. `anchor` has been through the model's wrappers in their place."""
        assert self.operands is not None
        with self._modes.restored():
            self.operands = self.operands.tied_to(anchor)
        self._is_handed_over, self._operations = True, operations

    def logits(self) -> LazyLogits:
        """Returns the stand-in for the head's own output."""
        hidden = self.hidden
        shape = torch.Size([*hidden.shape[:-1], self._head.vocab_size])
        return self._stand_in(Form(shape, self._modes.autocast or hidden.dtype, self._modes.device), None)

    def _stand_in(self, form: Form, operation: _Operation | None) -> LazyLogits:
        logits = LazyLogits(self, form, operation)
        self._stand_ins.append(weakref.ref(logits))
        return logits

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._check_open()
        has_same_mode = torch.is_grad_enabled() == self._modes.grad
        if not has_same_mode and _in_autograd_function():
            raise LoadError(
                "this model passes its logits to an autograd Function, where their gradient would be lost. "
                "Leave out patch_transformers, or the other fused loss"
            )
        # Only double underscores are stripped, so that the in-place `mul_` is not mistaken for `mul`.
        name = getattr(function, "__name__", repr(function)).removeprefix("__").removesuffix("__")
        logits = args[0] if args else None
        is_ours = isinstance(logits, LazyLogits) and logits._projection is self
        if is_ours and self.why_real is None and (has_same_mode or self._is_handed_over):
            assert logits is not None
            if name in self._operations and (result := self._operations[name](*args, **kwargs)) is not NotImplemented:
                return result
            if name == "cross_entropy" and len(args) == 2 and self._late_read is None:
                if (loss := self._cross_entropy(*args, **kwargs)) is not None:
                    return loss
            elif name == "detach" and self._is_handed_over:
                return self._stand_in(logits._form._replace(is_detached=True), (function, args, kwargs))
            elif (form := logits._form.after(name, args[1:], kwargs)) is not None:
                form = form if has_same_mode else form._replace(is_detached=True)
                return self._stand_in(form, (function, args, kwargs))
        self.make_real(f"the {'caller' if self._is_handed_over else 'model'} applies {name} to its logits")
        return function(*real(args), **real(kwargs))

    def make_real(self, why: str, logits: Tensor | None = None) -> None:
        """Computes the logits and replays every recorded operation.

        All are replayed at once, so that a later in-place operation changes views but not earlier copies.
        """
        if self.why_real is not None:
            return
        self._check_open()
        if self._is_handed_over and self._late_read is None:
            self._head.patch._decline(why)
        # The first read may come in inference mode, and a later one may need the gradient.
        leaves_inference = self._modes.grad and torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if leaves_inference else contextlib.nullcontext(), self._modes.restored():
            if logits is None and self._late_read is not None:
                logits = self._late_read()
            elif logits is None:
                logits = self._head(self.hidden) if self.operands is None else self.operands.logits()
            for stand_in in (reference() for reference in self._stand_ins):
                if stand_in is not None:
                    stand_in._replay(logits)
        self.why_real = why

    def keep_open(self) -> None:
        """Lets the caller read the logits after the model's forward has ended, until the head changes."""
        self._late_read = LateRead(self._head.patch, self._head.module, self.hidden, self.operands or self.reached)

    def close(self) -> None:
        """Frees the hidden states, which a model that stores its logits would otherwise keep."""
        self._closed = True
        self.operands = self.last_loss = None
        del self.hidden, self.reached

    def _check_open(self) -> None:
        if self._closed and self.why_real is None:
            raise LoadError(
                "these logits were never computed. Call the model inside `with patch.logits():` to get them"
            )

    def _cross_entropy(
        self,
        logits: LazyLogits,
        target: Any,
        *,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **others: Any,
    ) -> Tensor | None:
        """Takes the arguments that `functional.cross_entropy` passes on. Returns None if the kernels cannot."""
        form = logits._form
        indices = isinstance(target, Tensor) and target.dtype == torch.int64 and target.shape == form.shape[:-1]
        if len(form.shape) != 2 or not indices or any(value is not None for value in others.values()):
            return None
        options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing}
        options["ignore_index"] = -100 if ignore_index is None else ignore_index

        def compute(operands: Operands) -> Any:
            labels = target.to(operands.hidden.device)
            return self.run("linear_cross_entropy", operands, form, (labels,), options)

        if self.operands is not None:
            self.scored, self.last_loss = True, (target, compute(self.operands))
            return self.last_loss[1].loss.to(form.device)
        if (loss := self.as_head(lambda operands: compute(operands).loss)) is None:
            return functional.cross_entropy(real(logits), target.to(real(logits).device), **options)
        return loss if form.device == self._modes.device else loss.to(form.device)  # The model has moved its logits.

    def as_head(self, compute: Callable[[Operands], Tensor]) -> Tensor | None:
        """Runs `compute` as the head's forward. Returns None if that call has had to make the real logits instead."""
        with self._modes.restored():
            call = self._head.loss(self.hidden, compute)
        if isinstance(call, Declined):
            self.make_real(*call)
            return None
        self.scored, self.reached = True, (call.linear, call.hidden)
        return call.loss

    def run(self, function: str, operands: Operands, form: Form, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Calls one of the kernels' linear functions on the logits that `form` describes. `args` follow the weight."""
        if self.operands is None:  # This is inside the head's call, which has the modes already.
            return self._launch(function, operands, form, args, options)
        learns = self._modes.grad and torch.is_grad_enabled() and not form.is_detached
        with self._modes._replace(grad=learns).restored():
            return self._launch(function, operands, form, args, options)

    def _launch(
        self, function: str, operands: Operands, form: Form, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        patch, operands = self._head.patch, form.applied_to(operands)
        defaults = {"vocab_size": form.shape[-1], "memory_budget": patch._memory_budget}
        if function != "linear_jsd":
            defaults["grad_samples"] = patch._grad_samples
        result = getattr(patch.loaded.kernels, function)(
            *(operands.hidden, operands.weight, *args),
            logit_scale=form.logit_scale,
            softcap=form.softcap,
            **operands.keywords(),
            **defaults | options,
        )
        patch._count_served()
        keep_fp32_outputs()
        if not patch._served_gradient:
            patch._await_gradient(*(value for value in vars(result).values() if isinstance(value, Tensor)))
        return result


def _in_autograd_function() -> bool:
    """An autograd Function's forward disables both backward and forward mode. `no_grad` disables only the first."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def map_stand_ins(function: Callable[[Any], Any], value: Any, kind: type | None = None) -> Any:
    """Applies `function` to each `LazyLogits` in nested tuples, lists and dictionaries, such as a model's outputs.

    A container that holds none is returned as it is. `kind` names another class to look for.
    """
    if isinstance(value, kind or LazyLogits):
        return function(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [map_stand_ins(function, entry, kind) for entry in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, dict):
        return type(value)(**dict(zip(value, new)))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)


def real(value: Any, why: str = "the model combines the logits of two calls") -> Any:
    """Returns `value` with real logits in the place of each stand-in."""

    def computed(logits: LazyLogits) -> Tensor | None:
        if logits._real is None:
            logits._projection.make_real(why)
        return logits._real

    return map_stand_ins(computed, value)


class LazyLogits:
    """`operation` makes these logits from earlier ones. It is None for the head's own output."""

    def __init__(self, projection: Projection, form: Form, operation: _Operation | None) -> None:
        self._projection, self._form, self._operation = projection, form, operation
        self._real: Tensor | None = None

    def _replay(self, head_output: Tensor) -> None:
        if self._real is not None:  # An earlier replay got this far before it failed.
            return
        if self._operation is None:
            self._real = head_output
        else:
            function, args, kwargs = self._operation
            logits = function(*real(args), **real(kwargs))
            self._real, self._operation = logits.detach() if self._form.is_detached else logits, None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = [logits for logits in args[:1] if isinstance(logits, LazyLogits)]
        if not found:
            map_stand_ins(lambda logits: found.append(logits) or logits, [args, kwargs])  # type: ignore[func-returns-value]
        return found[0]._projection.apply(function, args, kwargs or {})

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"logits have no attribute {name!r}")
        if self._real is None and name in ("device", "shape", "dtype"):
            return getattr(self._form, name)
        if self._real is None and name in ("ndim", "size", "dim", "numel", "is_floating_point"):
            return getattr(self._form._blank(), name)
        if callable(getattr(Tensor, name)):
            return _method(name).__get__(self)

        def attribute(logits: Tensor) -> Any:
            return getattr(logits, name)

        attribute.__name__ = name
        return self._projection.apply(attribute, (self,), {})


@functools.cache  # Wrapping a function in `torch.compiler.disable` is slow.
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
