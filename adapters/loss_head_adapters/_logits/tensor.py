"""`Logits`: what a patched head returns in place of its output.

Below autograd, it records the operations of `form.py`, after which it is still logits or their softmax. Above
autograd, it sends the reductions of `reads.py` to the kernels. Any other use computes the dense logits, and the head's
node in the graph then gives them the stock gradient.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from .._common.operands import DTYPES
from .call import Call, HeadNode, OperandsNode
from .deferred import Buffer, Deferred, Step, View, aten, recorded, viewed_as
from .entries import Entries
from .form import LOGITS, RULES, Form, Result, Rows, Transform, with_temperature
from .graph import is_checkpointed, is_sharders_hook, reaches_head_unchanged, without_saved_tensor_hooks
from .operands import Operands
from .pending import scores_of
from .reads import READS

_ADDS, _LOSSES = (torch.add, Tensor.add, Tensor.__add__), (functional.cross_entropy, functional.nll_loss)
_OF_ENTRIES = ("gather", "take_along_dim", "max", "topk")
_IN_PLACE = {aten.div_.Tensor: aten.div.Tensor, aten.mul_.Tensor: aten.mul.Tensor}
# Functions that are not torch's, by name. Each handler takes the function, and then its arguments.
HANDLERS: dict[str, Callable[..., Any]] = {}


class Logits(Deferred):
    """A head's output, or a tensor that has been made from it and that the kernels can still score."""

    @property
    def _call(self) -> Call:
        """This is None once the values have been computed."""
        return self._buffer.owner

    def made_real(self, why: str) -> Logits:
        """Computes the dense logits, because of this use."""
        self._values_for(why)
        return self

    def _need_gradient(self, use: str) -> None:
        """Makes the gradient pass through the logits, where the program is going to look at it or to change it."""
        self._buffer.gradients.refuse(use)
        self._values_for(use)

    def _rows(self) -> Rows | None:
        return None if self._buffer.step is None else self._buffer.form.rows_of(self._layout)

    def _is_servable(self) -> bool:
        """Returns whether a gradient may go past these logits, straight to the head. If not, it computes them."""
        learns = self.requires_grad and torch.is_grad_enabled()
        if learns and not reaches_head_unchanged(self, self._call.name):
            self._call.compute("an autograd Function or a gradient of its own")
        return self._buffer.step is not None

    def _operands(self, rows: Rows) -> Operands:
        """Returns the head's operands for these rows, in the graph that the logits are in. They must be servable."""
        call, operands = self._call, self._call.held.tensors
        call.has_given_operands = True
        if self.requires_grad and torch.is_grad_enabled():
            call.gradients.is_served, operands = True, Operands(*OperandsNode.apply(self, call))
        return operands.of_tokens(rows.of)

    @classmethod
    def _record(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        logits, rule = args[0] if args else None, RULES.get(_IN_PLACE.get(function, function))
        if rule is None or not isinstance(logits, Logits) or (rows := logits._rows()) is None:
            return None
        others = [_as_operand(logits, value) for value in args[1:]]
        if any(value is NotImplemented for value in others):
            return None
        if (result := rule(rows, logits.dtype, *others, **kwargs)) is None:
            return None
        if function in _IN_PLACE:
            return _written(logits, rows, result, function, args[1])
        if (layout := _layout_of(result, logits._layout)) is None:
            return None
        step = Step(function, recorded(args), kwargs, layout)
        device, form = result.rows.tokens.device, Form(result.rows, layout)
        return Logits(Buffer(logits._call, step, device, form, logits._buffer.gradients), layout)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            logits = args[0] if args else kwargs.get("input", kwargs.get("logits"))
            if function is torch.autograd.grad:
                for wanted in (value for value in tree_leaves(args[1:2]) if isinstance(value, Logits)):
                    wanted._need_gradient("torch.autograd.grad")
            if name == "__get__" or not isinstance(logits, Logits):
                return function(*args, **kwargs)
            if (handler := HANDLERS.get(name)) is not None:
                return without_saved_tensor_hooks(functools.partial(handler, function, *args, **kwargs))
            if name == "retain_grad" or (name == "register_hook" and not is_sharders_hook(*args[1:], **kwargs)):
                logits._need_gradient(name)
            elif logits._buffer.step is not None and is_checkpointed(logits._call.forward.saved_tensor_hooks):
                logits._call.compute("a checkpoint")  # Backward will repeat this code, and must find the same tensors.
            elif logits._buffer.step is not None:
                return without_saved_tensor_hooks(_read_or_call, logits, function, args, kwargs)
            return function(*args, **kwargs)


def _read_or_call(logits: Logits, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function is Tensor.__getitem__ and _is_last_position(logits, args[1]):
        logits._call.compute_for_generation()
    plan = READS.get(function) if logits.numel() or function in _LOSSES else None
    if plan is not None and (rows := logits._rows()) is not None:
        try:
            reads = plan(rows, logits.dtype, *args[1:], **{key: kwargs[key] for key in kwargs if key != "input"})
        except TypeError:  # The call has arguments that the plan does not know.
            reads = None
        if reads is not None and (not reads[0].dtype.is_floating_point or logits._is_servable()):
            if logits._call.forward.is_running and function in _LOSSES:
                reads[0].dtype = torch.float32  # The model's own loss is not rounded to 16 bits.
            if (scores := scores_of(logits, logits._call, reads)) is not None:
                if function.__name__ in _OF_ENTRIES and rows.are_distinct:
                    logits._call.entries.append(Entries(logits._buffer, logits._layout, reads))
                return scores[0] if len(scores) == 1 else getattr(torch.return_types, function.__name__)(scores)
    if function in _ADDS and len(args) == 2 and not kwargs and (biased := _plus_learned_bias(*args)) is not None:
        return biased
    return function(*args, **kwargs)


def _is_last_position(logits: Logits, index: Any) -> bool:
    """Returns whether the index takes the last position alone, as `logits[:, -1]` and `logits[0, -1:, :]` do."""
    index = index if isinstance(index, tuple) else (index,)
    if logits.ndim < 2 or len(index) < logits.ndim - 1 or (rows := logits._rows()) is None or rows.kind != LOGITS:
        return False
    position = index[-2:][0] if index[0] is ... else index[logits.ndim - 2]
    return isinstance(position, (int, slice, list)) and position in (-1, slice(-1, None), [-1])


def _plus_learned_bias(logits: Logits, bias: Any) -> Logits | None:
    """Serves a bias that the model adds after the head, as ESM does, as the bias of a further call of that head."""
    rows, call = logits._rows(), logits._call
    if rows is None or not (type(bias) in (Tensor, nn.Parameter) and bias.requires_grad and call.forward.is_running):
        return None
    transform = rows.transform
    is_linear = rows.kind == LOGITS and transform.softcap is None and transform.temperature is None
    fits = 0 < bias.ndim <= logits.ndim == rows.dim + 1 and bias.numel() == bias.shape[-1] == transform.columns
    if not (is_linear and fits and bias.dtype in DTYPES and bias.device == logits.device and logits._is_servable()):
        return None
    # The quotient is a copy, which stays whole if FSDP frees the bias.
    operands = logits._operands(rows).plus_bias(transform.bias).plus_bias(bias.flatten().float() / transform.scale)
    with call.modes._replace(grad=torch.is_grad_enabled()).restored():
        biased: Any = deferred_logits(
            Call(call.patch, call.history, call.forward, call.allows_dense, operands), operands
        )
    return (biased[..., : transform.columns] * transform.scale).to(logits.device, torch.result_type(logits, bias))


def _as_operand(first: Logits, value: Any) -> Any:
    """Returns an argument as the rules take it, or `NotImplemented` for a deferred one that they cannot take."""
    if isinstance(value, Logits):
        # The product of a detached factor and another has a gradient that is not the entropy's.
        is_alike = value._call is first._call and (
            value.requires_grad == first.requires_grad or not torch.is_grad_enabled()
        )
        return Result(rows, value.dtype) if is_alike and (rows := value._rows()) is not None else NotImplemented
    entries = value if isinstance(value, list) else [value]
    return NotImplemented if any(isinstance(entry, Deferred) for entry in entries) else value


def _layout_of(result: Result, source: Tensor) -> Tensor | None:
    """Returns the result's layout, or None if the vocabulary would not be its innermost dimension."""
    rows = result.rows
    shape = [*rows.tokens.shape[: rows.dim], rows.transform.columns, *rows.tokens.shape[rows.dim :]]
    if result.is_contiguous or source.is_contiguous():
        layout = torch.empty(shape, dtype=result.dtype, device="meta")
    else:
        layout = torch.empty_like(source, dtype=result.dtype)
    return layout if layout.stride(rows.dim) == 1 else None


def _written(logits: Logits, rows: Rows, result: Result, function: Any, other: Any) -> Logits | None:
    """Records a scaling in place, which every view of the buffer then sees."""
    buffer, whole = logits._buffer, logits._buffer.form.rows
    # The kernels' gradient includes the scale, so autograd's must too, for every view that may be read later.
    is_in_graph = logits.requires_grad and torch.is_grad_enabled()
    if logits._call.learns and not (is_in_graph and reaches_head_unchanged(logits, logits._call.name)):
        return None
    if result.rows.kind != LOGITS or rows.transform.columns != whole.transform.columns or not rows.are_distinct:
        return None
    transform: Transform | None = result.rows.transform
    if isinstance(other, numbers.Real) and logits.numel() < buffer.layout.numel():
        divisor = float(other) if function is aten.div_.Tensor else 1 / float(other)
        transform = with_temperature(rows, torch.tensor(divisor, dtype=torch.float32, device="cpu"))
    if transform is None:
        return None
    assert buffer.step is not None
    write = functools.partial(_replay_write, function, logits._layout)
    buffer.step = Step(write, [View(buffer.step, buffer.layout), recorded(other)], {}, buffer.layout)
    buffer.form = Form(whole._replace(transform=transform), buffer.layout)
    return logits


def _replay_write(function: Any, layout: Tensor, before: Tensor, other: Any) -> Tensor:
    after = before.clone()
    function(viewed_as(after, layout), other)
    return after


def deferred_logits(call: Call, operands: Operands, hooked: Tensor | None = None) -> Logits:
    """Returns what the head would for this call of it, and computes nothing."""
    (hidden, weight, *_), held, autocast = operands, call.held, call.modes.autocast
    layout = torch.empty((*hidden.shape[:-1], len(weight)), dtype=autocast or hidden.dtype, device="meta")
    total = hidden.shape[:-1].numel()
    tokens = torch.arange(total, device=hidden.device).view(hidden.shape[:-1])
    form = Form(Rows(LOGITS, Transform(len(weight)), tokens, total, hidden.ndim - 1, True, 0), layout)
    step = Step(lambda: held.tensors.logits(autocast), (), {}, layout)

    def new_logits() -> Logits:
        return Logits(Buffer(call, step, hidden.device, form, call.gradients), layout)

    # The call keeps the operands on their device, so an offloader's copy of them would free nothing.
    return without_saved_tensor_hooks(HeadNode.apply, call, new_logits, hooked, *operands)
