"""Gets the operands of a head's call from its layers, of which PEFT and FSDP1 make several.

FSDP, ZeRO-3 and offloading gather a weight only during its layer's call, and attach their backward hooks to that call's
output. So every layer is called, and an inner one returns an empty tensor for those hooks in the place of its logits.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._common.operands import Modes, hook_fault, hooks_on_outputs, operand_fault
from .._loading.loaded import Loaded
from .._patching.replacing import shadowed
from .._patching.wrapping import forward_function, forward_slot
from .operands import Operands, lasting_operands, linear_in_fp32
from .peft_heads import Layers, with_lora, with_tokens, within_most_rank, without_fsdp

_Forward = Callable[[Tensor], Tensor]


class Dense(NamedTuple):
    """A call of the head that has computed its logits. `why` is None if there was nothing for the kernels to save."""

    logits: Tensor
    why: str | None


class Projection(NamedTuple):
    """The operands of a call. Backward must pass `hooked`, the output of any inner layers, before it reaches them."""

    operands: Operands
    hooked: Tensor | None = None


def head_fault(head: Any) -> str | None:
    """Returns why the kernels cannot take the place of this module, or None."""
    if not isinstance(head, nn.Module):
        return "get_output_embeddings() returns no module"
    if isinstance(head, nn.ModuleList):
        return "the model has several heads, and the kernels take one"
    if _has_linear_forward(head):
        return None
    layers = Layers.of(head)
    if fault := layers.lora_fault():
        return fault
    for linear in layers.projections():
        if not _has_linear_forward(linear):
            how = "with a forward of its own" if isinstance(linear, nn.Linear) else "and no nn.Linear"
            return f"it is a {type(linear).__module__}.{type(linear).__name__} {how}"
    # A pre-hook with keywords counts too. PEFT uses one to split a batch among adapters and join their logits.
    modules = *layers.wrappers, *layers.projections()
    pre_hooks = (module._forward_pre_hooks[key] for module in modules for key in module._forward_pre_hooks_with_kwargs)
    return hook_fault(hooks_on_outputs(*modules[1:])) or hook_fault(pre_hooks)


def _has_linear_forward(layer: nn.Module) -> bool:
    return forward_function(layer) is nn.Linear.forward


def operands_of_linear(linear: nn.Module, hidden: Tensor) -> Projection | Dense:
    hidden, weight, bias, *_ = operands = lasting_operands(linear, hidden)
    fault = operand_fault(hidden, weight, bias)
    if fault is None and _fit(hidden, weight, bias):
        return Projection(operands)
    return Dense(functional.linear(hidden, weight, bias), fault)  # For operands that do not fit, torch has the error.


def _fit(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    is_cast = Modes.now(hidden.device).autocast is not None
    others = (each for each in (weight, bias) if each is not None)
    are_alike = all(each.device == hidden.device and (is_cast or each.dtype == hidden.dtype) for each in others)
    return are_alike and hidden.shape[-1] == weight.shape[1] and len(weight) > 1


def operands_of_layers(
    head: Any, layers: Layers, forward: _Forward, hidden: Tensor, loaded: Loaded
) -> Projection | Dense:
    """Runs the `forward` of a head that wraps other layers. That is PEFT's own, so dropout draws what it would have."""
    found: list[Operands] = []
    dense: list[Dense] = []

    def note(operands: Operands, *earlier: Tensor) -> Tensor:
        found.append(operands)
        return _Empty.apply(*operands, *earlier)

    def linear(layer: Any, own: _Forward, hidden: Tensor) -> Tensor:
        if isinstance(call := operands_of_linear(layer, hidden), Projection):
            return note(call.operands)
        dense.append(call)
        return call.logits

    def lora_a(layer: Any, own: _Forward, hidden: Tensor) -> Tensor:
        is_served = not dense and layer.bias is None and operand_fault(hidden, layer.weight) is None
        return linear_in_fp32(hidden, layer.weight) if is_served else own(hidden)

    def lora_b(scaling: float, layer: Any, own: _Forward, hidden: Tensor) -> Tensor:
        return own(hidden) if dense else note(with_lora(found[-1], lasting_operands(layer, hidden), scaling))

    def tokens(names: list[str], layer: Any, own: _Forward, hidden: Tensor) -> Tensor:
        base = layer.base_layer(hidden)
        return own(hidden) if dense else note(with_tokens(found[-1], layer, names, layers.spare_rank(loaded)), base)

    forwards: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(layers.linears, linear)
    for layer, name in layers.loras:
        if _has_linear_forward(first := without_fsdp(layer.lora_A[name])):
            forwards[first] = lora_a
        forwards[without_fsdp(layer.lora_B[name])] = functools.partial(lora_b, layer.scaling[name])
    for layer, names in layers.tokens:
        forwards[layer] = functools.partial(tokens, names)
    outermost, thread = forwards.pop(head, None), threading.get_ident()

    def choose(layer: Any, own: _Forward, hidden: Tensor) -> Tensor:
        return forwards[layer](layer, own, hidden) if threading.get_ident() == thread else own(hidden)

    with contextlib.ExitStack() as stack:
        for layer in forwards:
            slot = forward_slot(layer)
            stack.enter_context(shadowed(layer, slot, functools.partial(choose, layer, getattr(layer, slot))))
        output = forward(hidden) if outermost is None else outermost(head, forward, hidden)
    if dense:
        return Dense(output, dense[0].why)
    operands = within_most_rank(found[-1])
    if fault := operand_fault(*operands):
        return Dense(operands.logits(None) + output.sum(), fault)
    return Projection(operands, output)


def operands_of_call(head: nn.Module, hidden: Tensor, loaded: Loaded) -> Operands | str:
    """Calls a head that has adapters, for code that wants no logits. Returns the reason if it has no such operands."""
    layers, slot, calls = Layers.of(head), forward_slot(head), []

    def forward(own: _Forward, hidden: Tensor) -> Tensor:
        calls.append(call := operands_of_layers(head, layers, own, hidden, loaded))
        return call.logits if isinstance(call, Dense) else _Empty.apply(call.hooked, *call.operands)

    with shadowed(head, slot, functools.partial(forward, getattr(head, slot))):
        hooked = head(hidden)
    if isinstance(calls[0], Dense):
        return calls[0].why or "its input does not fit it"
    return Operands._make(
        each if each is None or not each.requires_grad else _Tied.apply(each, hooked) for each in calls[0].operands
    )


class _Tied(torch.autograd.Function):
    """Returns a view of a tensor, whose backward also runs the hooks on `hooked`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, hooked: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Empty(torch.autograd.Function):
    """Returns an empty tensor that backward passes before it reaches any of the inputs. It adds no gradient."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, *others: Tensor | None) -> Tensor:
        return first.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)
