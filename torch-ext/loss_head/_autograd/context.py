"""What autograd's `ctx` carries from forward to backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.options import Options
from .._common.records import Gradients, Inputs, Outputs, Saved
from .._engine.groups import wrapper_named
from .eager import is_plain

_INPUTS, _FIELDS = len(Inputs._fields), (*Inputs._fields, *Saved._fields)
_HEADS = "weight", "teacher_weight", "teacher_logits"
# Backward has its own copy of the token ids, so the caller may edit those. `save` moves the other fields elsewhere.
_NOT_SAVED: tuple[str, ...] = (
    "labels",
    "mask",
    "support",
    "ids",
    "grad_buffer",
    "all_hidden",
    "all_teacher_hidden",
    "all_low_hidden",
    "host_state",
)


def save(ctx: Any, options: Options, inputs: Inputs, saved: Saved, unsaved: tuple[str, ...]) -> None:
    # A score that nobody differentiates must arrive as None, not as zeros: that is what makes logged entropy free.
    ctx.set_materialize_grads(False)
    # These stay on `ctx` because saved-tensor hooks may copy tensors. A copy would lose the overwritten flag, and dW
    # would miss the caller's buffer.
    ctx.host_state, ctx.grad_buffer = saved.host_state, inputs.grad_buffer
    ctx.options, ctx.wrote_logits, ctx.donated, ctx.checksums = options, False, False, ()
    if options.sharding.group:  # The options hold only the group's name, which does not keep a wrapper alive.
        ctx.wrapper = wrapper_named(options.sharding.group)
    fields = dict(zip(_FIELDS, (*inputs, *saved)))
    if saved.all_hidden is not None:
        fields.update(hidden=saved.all_hidden, teacher_hidden=saved.all_teacher_hidden, low_hidden=saved.all_low_hidden)
    fields.update(dict.fromkeys((*_NOT_SAVED, *unsaved)))
    for name in Inputs._fields:
        if (value := fields[name]) is not None and value.is_inference():
            # Autograd refuses to save a tensor from inference mode, because it could not tell if that were overwritten,
            # as a teacher's reused output buffer is. So it gets a copy. A head is too large, and gets a checksum.
            if name in _HEADS:
                fields[name] = head = _sharing_memory(value)
                ctx.checksums += ((name, _checksum(head)),)
            else:
                fields[name] = value.clone()
    ctx.save_for_backward(*fields.values())


def _sharing_memory(value: Tensor) -> Tensor:
    """Returns an ordinary tensor in the memory of one from inference mode."""
    return value.new_empty(0).set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())  # type: ignore[call-overload]


def _checksum(head: Tensor) -> Tensor:
    """Returns the bits of the sums of the head's rows and columns, which take no copy of it."""
    # Naming the dtype keeps autocast from widening the head.
    return torch.cat(
        [head.sum(dim, dtype=head.dtype).flatten().view(torch.uint8) for dim in (max(head.ndim - 2, 0), -1)]
    )


def unless_changed(ctx: Any, inputs: Inputs, upstream: Outputs) -> Outputs:
    """Returns the upstream gradients, if each head from inference mode is as forward saw it.

    Otherwise it raises on the CPU. Elsewhere that would take a sync, so the gradients become NaN.
    """
    for name, checksum in ctx.checksums:
        has_changed = (_checksum(getattr(inputs, name)) != checksum).any()
        if has_changed.is_cpu and is_plain([has_changed]) and has_changed:
            raise RuntimeError(f"{name} has been modified by an inplace operation between forward and backward")
        upstream = Outputs._make(
            None if grad is None else grad.masked_fill(has_changed, torch.nan) for grad in upstream
        )
    return upstream


def restore(ctx: Any) -> tuple[Inputs, Saved]:
    """Logits that backward may overwrite move to `grad_buffer`, the one input that an op declares as written."""
    fields = dict(zip(_FIELDS, ctx.saved_tensors), grad_buffer=ctx.grad_buffer, host_state=ctx.host_state)
    if ctx.options.inplace_backward and not torch.is_grad_enabled():
        ctx.wrote_logits = True
        fields.update(hidden=None, grad_buffer=fields["hidden"].detach())
    values = list(fields.values())
    return Inputs._make(values[:_INPUTS]), Saved._make(values[_INPUTS:])


def donates(ctx: Any) -> bool:
    """Whether this backward may overwrite what forward saved, because autograd will free that when it returns."""
    ctx.donated = ctx.options.donates and not torch._C._autograd._get_current_graph_task_keep_graph()
    return ctx.donated


def check_backward(ctx: Any) -> None:
    """Raises if the saved tensors are gone, or if autograd wants a gradient that forward did not plan for."""
    if ctx.donated:  # Autograd would raise too, unless the first backward failed on its way.
        raise RuntimeError(
            "Trying to backward through the graph a second time, but loss_head's first backward has used up its saved "
            "tensors. Pass retain_graph=True to the first"
        )
    if ctx.wrote_logits:
        raise RuntimeError("token_logprobs cannot run a second backward: inplace_backward=True overwrote the logits")
    for name, is_needed, is_planned in zip(Gradients._fields, ctx.needs_input_grad, ctx.options.grads):
        if is_needed and not is_planned:
            raise RuntimeError(
                f"{name} needs a gradient, but did not show requires_grad when loss_head was called, "
                "as happens under vmap or in a graph exported without it"
            )
