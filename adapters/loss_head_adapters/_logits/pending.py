"""The result of a read, while it waits for the other reads of the same logits."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._common.operands import DTYPES
from .call import Call
from .deferred import Buffer, Deferred, Step, aten, recorded
from .reads import Read

# Trainers apply these to the results of their pieces, before they use any of them.
_JOINING = {aten.cat, aten.stack, aten.neg, aten.add, aten.sub, aten.sum, aten.mean, aten.clone, aten._to_copy}
_SCALING = {aten.mul, aten.div, aten.rsub}


class Pending(Deferred):
    """Its operations are replayed in FP64, and it is rounded to its own dtype once."""

    @classmethod
    def _record(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        if function.overloadpacket not in (*_JOINING, *_SCALING) or function._schema.is_mutable:
            return None
        tensors = [value for value in tree_leaves(args) if isinstance(value, Tensor)]
        first = next(each for each in tensors if isinstance(each, Pending))
        # A plain tensor may be added or subtracted, such as a `logsumexp` or the result of an earlier piece.
        plain = [each for each in tensors if type(each) is Tensor and each.device == first.device]
        joins_plain = bool(plain) and function in (aten.add.Tensor, aten.sub.Tensor)
        waiting = [each for each in tensors if isinstance(each, Pending) and each._waits_with(first)]
        if len(waiting) + joins_plain != len(tensors) or not all(each.dtype in DTYPES for each in tensors):
            return None
        options = {name: value for name, value in kwargs.items() if name not in ("dtype", "device", "layout")}
        if kwargs.get("device") not in (None, first.device) or kwargs.get("dtype") not in (None, *DTYPES):
            return None
        if options.get("pin_memory") or options.get("rounding_mode"):
            return None
        dtype = {"dtype": kwargs["dtype"]} if kwargs.get("dtype") else {}
        layout = function(*tree_map_only(Tensor, _layout_of, args), **options, **dtype)
        passes = first._buffer.owner
        result = Pending(Buffer(passes, Step(function, recorded(args), options, layout), first.device), layout)
        # If no read waits any more, the program gets a plain tensor.
        return result._values_for("").clone() if joins_plain and not passes.waiting else result

    def _waits_with(self, other: Any) -> bool:
        return self._buffer.step is not None and self._buffer.owner is other._buffer.owner


def _layout_of(tensor: Tensor) -> Tensor:
    return tensor._layout if isinstance(tensor, Pending) else torch.empty_like(tensor, device="cpu")


class _ReadNode(torch.autograd.Function):
    """Leaves a read's gradient with the call, whose node runs the kernels' backward for all its reads at once."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call, read: Read) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.buffers, ctx.read, ctx.call_name = call.gradients, call.buffers, read, None
        return _result(call, read)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        if gradient is not None and ctx.read.linear_gradient is not None:
            return ctx.read.linear_gradient(gradient), None, None
        if gradient is not None:
            if not ctx.gradients.of_reads and _retains_a_gradient(ctx.buffers):
                ctx.gradients.refuse("backward(inputs=...)")
            ctx.gradients.of_reads.append((torch._C._current_graph_task_id(), ctx.read, gradient))
        return None, None, None


def _retains_a_gradient(buffers: Iterable[Buffer]) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return any(tensor.retains_grad for buffer in buffers for tensor in buffer.live_tensors())


def _result(call: Call, read: Read) -> Tensor:
    if read.value is not None and not read.is_logit:
        return read.value.detach().to(read.dtype, memory_format=torch.contiguous_format, copy=True)
    # Torch works out the shapes of results faster from small tensors on the CPU than from meta tensors.
    layout = torch.empty(read.shape, dtype=read.dtype, device="cpu")
    step = Step(functools.partial(_exact_value, read), (), {}, layout)
    return Pending(Buffer(call.passes, step, read.rows.tokens.device), layout)


def _exact_value(read: Read) -> Tensor:
    assert read.value is not None
    return read.value.detach().to(torch.float64 if read.dtype.is_floating_point else read.dtype, copy=True)


def scores_of(logits: Tensor, call: Call, reads: list[Read]) -> list[Tensor] | None:
    """Returns the reads' results, or None if the kernels would now cost more than dense logits."""
    results, learns = [], logits.requires_grad and torch.is_grad_enabled()
    for read in reads:
        has_gradient = learns and read.dtype.is_floating_point
        read.learns = has_gradient and read.linear_gradient is None
        if not call.passes.add(read):
            return None
        call.gradients.is_served |= read.learns
        results.append(_ReadNode.apply(logits, call, read) if has_gradient else _result(call, read))
    return results
