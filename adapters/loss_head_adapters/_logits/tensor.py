"""`Logits`: what a patched head returns in place of its output.

Below autograd, it records the operations of `form.py`, after which it is still logits or their softmax. Above
autograd, it sends the reductions of `reads.py` to the kernels. Any other use computes the dense logits, and the head's
node in the graph then gives them the stock gradient.
"""

from __future__ import annotations

import functools
import numbers
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .call import Call, Head, HeadNode
from .deferred import Buffer, Deferred, Step, View, aten, recorded, viewed_as
from .form import LOGITS, RULES, Form, Result, Rows, Transform, with_temperature
from .graph import is_checkpointed, is_sharders_hook, reaches_head_unchanged, without_saved_tensor_hooks
from .pending import scores_of
from .reads import READS

_IN_PLACE = {aten.div_.Tensor: aten.div.Tensor, aten.mul_.Tensor: aten.mul.Tensor}


class Logits(Deferred):
    """A head's output, or a tensor that has been made from it and that the kernels can still score."""

    @property
    def _call(self) -> Call:
        """This is None once the values have been computed."""
        return self._buffer.owner

    def _need_gradient(self, use: str) -> None:
        """Makes the gradient pass through the logits, where the program is going to look at it or to change it."""
        self._buffer.gradients.refuse(use)
        self._values_for(use)

    def _rows(self) -> Rows | None:
        return None if self._buffer.step is None else self._buffer.form.rows_of(self._layout)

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
        return Logits(Buffer(logits._call, step, Form(result.rows, layout), logits._buffer.gradients), layout)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            logits = args[0] if args else kwargs.get("input")
            if function is torch.autograd.grad:
                for wanted in (value for value in tree_leaves(args[1:2]) if isinstance(value, Logits)):
                    wanted._need_gradient("torch.autograd.grad")
            if name == "__get__" or not isinstance(logits, Logits):
                return function(*args, **kwargs)
            if name == "retain_grad" or (name == "register_hook" and not is_sharders_hook(*args[1:], **kwargs)):
                logits._need_gradient(name)
            elif logits._buffer.step is not None and is_checkpointed():
                logits._call.compute("a checkpoint")  # Backward will repeat this code, and must find the same tensors.
            elif logits._buffer.step is not None:
                return without_saved_tensor_hooks(_read_or_call, logits, function, args, kwargs)
            return function(*args, **kwargs)


def _read_or_call(logits: Logits, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (plan := READS.get(function)) is not None and (rows := logits._rows()) is not None and rows.tokens.numel():
        try:
            reads = plan(rows, logits.dtype, *args[1:], **{key: kwargs[key] for key in kwargs if key != "input"})
        except TypeError:  # The call has arguments that the plan does not know.
            reads = None
        if reads is not None:
            learns = logits.requires_grad and torch.is_grad_enabled() and reads[0].dtype.is_floating_point
            if learns and not reaches_head_unchanged(logits, logits._call.name):
                logits._call.compute("an autograd Function or a gradient of its own")
            elif (scores := scores_of(logits, logits._call, reads, learns)) is not None:
                return scores[0] if len(scores) == 1 else getattr(torch.return_types, function.__name__)(scores)
    return function(*args, **kwargs)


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


def deferred_logits(head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
    """Returns what `functional.linear` would, and computes nothing."""
    call = Call(head, hidden, weight, bias)
    layout = torch.empty((*hidden.shape[:-1], len(weight)), dtype=call.dtype, device="meta")
    total = hidden.shape[:-1].numel()
    tokens = torch.arange(total, device=hidden.device).view(hidden.shape[:-1])
    form = Form(Rows(LOGITS, Transform(len(weight)), tokens, total, hidden.ndim - 1, True, 0), layout)
    step = Step(_project, [call.dtype, *call.operands.tensors], {}, layout)
    return HeadNode.apply(hidden, weight, bias, call, lambda: Logits(Buffer(call, step, form, call.gradients), layout))


def _project(dtype: torch.dtype, *operands: Tensor | None) -> Tensor:
    return nn.functional.linear(*(None if operand is None else operand.to(dtype) for operand in operands))  # type: ignore[arg-type]
