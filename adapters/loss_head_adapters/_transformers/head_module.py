"""Checks whether the kernels can replace a model's head module, and gets their operands from a call of it.

FSDP, ZeRO-3 and offloading gather a weight only during its module's call, and attach their backward hooks to that
call's output. So the head is always called, with the forward of its linear layers replaced.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._common.operands import hooks_on_outputs, operand_fault
from .._patch import Patch, shadowed
from .anchors import anchor_of
from .head_operands import Operands, lasting_operands, linear_in_fp32
from .peft_heads import Layers, forward_slot, with_lora, with_tokens, within_most_rank, without_fsdp

# Hooks from these modules only gather and release parameters, or pause offloading. They do not read the head's output.
_HARMLESS = (
    "torch.distributed.fsdp",
    "torch.distributed._composable",
    "deepspeed.",
    "trl.models.activation_offloading",
)
_Forward = Callable[[Tensor], Tensor]


def hook_fault(hooks: Iterable[Any]) -> str | None:
    for hook in hooks:
        if not (getattr(hook, "__module__", None) or "").startswith(_HARMLESS):
            return f"the hook {getattr(hook, '__qualname__', type(hook).__name__)} may need its logits"
    return None


def _only_runs_forward(head: nn.Module) -> bool:
    """Returns whether calling `head` would run `nn.Linear.forward` and nothing else."""
    return (
        type(head) is nn.Linear
        and nn.Linear.__call__ is nn.Module._wrapped_call_impl
        and head._compiled_call_impl is None
        and "forward" not in vars(head)
        and not (head._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)
        and next(hooks_on_outputs(head), None) is None
    )


def _has_linear_forward(layer: nn.Module) -> bool:
    return getattr(getattr(layer, forward_slot(layer)), "__func__", None) is nn.Linear.forward


def _vocab_size(linear: Any) -> int:
    """Returns the weight's row count without gathering the weight.

    `out_features` is the last resort, because PEFT swaps it with `in_features` when it ties weights.
    """
    weight = linear._parameters.get("weight")
    shape: Any = getattr(weight, "ds_shape", getattr(weight, "shape", ()))
    return shape[0] if len(shape) == 2 else linear.out_features


class Declined(NamedTuple):
    """A call of the head that the kernels cannot serve, and that has computed the logits instead."""

    why: str
    logits: Tensor


class HeadLoss(NamedTuple):
    """A loss from the kernels, with the layer that the head's call reached and the input that it got there."""

    loss: Tensor
    linear: nn.Module
    hidden: Tensor


class HeadModule:
    """A model's head as it is now, for the length of one forward. If `fault` is not None, it cannot be served.

    Attributes:
        is_adapted: Whether PEFT adds LoRA or trainable tokens to it. Only `operands` includes those.
    """

    def __init__(self, module: nn.Module, patch: Patch, parent: Any = None, name: str = "") -> None:
        self.module, self.patch, self._parent, self._name = module, patch, parent, name
        self._replacement: Any = None
        self._is_plain = _only_runs_forward(module)
        self._layers = Layers([module], [], [], []) if self._is_plain else Layers.of(module)
        self.is_adapted = bool(self._layers.loras or self._layers.tokens)
        self.fault = None if self._is_plain else self._layer_fault()
        self.vocab_size = 0 if self.fault else _vocab_size(self._layers.linears[-1])

    def _layer_fault(self) -> str | None:
        projections, wrappers = self._layers.projections(), self._layers.wrappers
        if fault := self._layers.lora_fault():
            return fault
        for linear in projections:
            if not _has_linear_forward(linear):
                return f"it is a {type(linear).__module__}.{type(linear).__name__} with a forward of its own"
        # A pre-hook with keywords counts too. PEFT uses one to split a batch among adapters and join their logits.
        modules = *wrappers, *projections
        pre_hooks = (
            module._forward_pre_hooks[key] for module in modules for key in module._forward_pre_hooks_with_kwargs
        )
        return hook_fault(hooks_on_outputs(*modules)) or hook_fault(pre_hooks)

    def device_for(self, hidden: Tensor) -> torch.device:
        """Returns where the head would compute the logits of `hidden`. Under a `device_map` a hook moves its input."""
        if self._is_plain:
            return hidden.device
        linear = self._layers.linears[-1]
        outermost = getattr(linear, "_hf_hook", None)
        for hook in getattr(outermost, "hooks", [outermost]):
            if (device := getattr(hook, "execution_device", None)) is not None:
                return torch.empty(0, device=device).device  # Accelerate may give a bare index, or "cuda" with none.
        return hidden.device

    def replace_with(self, replacement: Any) -> None:
        """Puts `replacement` in the head's place, which is `name` in `parent`. None puts the head back.

        It goes in `_modules`, because a graph compiled before the patch looks for the head there and would miss a
        plain attribute.
        """
        self._replacement = replacement
        self._parent._modules[self._name] = self.module if replacement is None else replacement

    def __call__(self, hidden: Tensor) -> Tensor:
        """Calls the head from its own place in the model, because a hook may ask `module is model.lm_head`."""
        if (replacement := self._replacement) is None:
            return self.module(hidden)
        self.replace_with(None)
        try:
            return self.module(hidden)
        finally:
            self.replace_with(replacement)

    def operands(self, hidden: Tensor) -> Operands | Declined:
        """Calls the head once, and returns operands that any kernel may be given until the weights change.

        PEFT's own forward runs, so dropout draws what it would have drawn. Under FSDP the operands hold a copy of the
        gathered weight.
        """
        if self._is_plain:
            if fault := self._operand_fault(self.module, hidden):
                return Declined(fault, self.module(hidden))
            return lasting_operands(self.module, hidden)
        found: list[Operands] = []
        faults: list[str] = []

        def note(operands: Operands, *earlier: Tensor) -> Tensor:
            found.append(operands)
            return anchor_of(*operands, *earlier)

        def linear(layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            if fault := self._operand_fault(layer, hidden):
                faults.append(fault)
                return stock(hidden)
            return note(lasting_operands(layer, hidden))

        def lora_a(layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            is_served = not faults and layer.bias is None and operand_fault(hidden, layer.weight) is None
            return linear_in_fp32(hidden, layer.weight) if is_served else stock(hidden)

        def lora_b(scaling: float, layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            return stock(hidden) if faults else note(with_lora(found[-1], lasting_operands(layer, hidden), scaling))

        def tokens(names: list[str], layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            base = layer.base_layer(hidden)
            if faults:
                return stock(hidden)
            return note(with_tokens(found[-1], layer, names, self._layers.spare_rank(self.patch.loaded)), base)

        forwards: dict[nn.Module, Callable[..., Tensor]] = dict.fromkeys(self._layers.linears, linear)
        for layer, name in self._layers.loras:
            if _has_linear_forward(first := without_fsdp(layer.lora_A[name])):
                forwards[first] = lora_a
            forwards[without_fsdp(layer.lora_B[name])] = functools.partial(lora_b, layer.scaling[name])
        for layer, names in self._layers.tokens:
            forwards[layer] = functools.partial(tokens, names)
        output = self._call_with(forwards, hidden)
        if faults:
            return Declined(faults[0], output)
        operands = within_most_rank(found[-1]).tied_to(output)
        return Declined(fault, operands.logits()) if (fault := operand_fault(*operands)) else operands

    def loss(self, hidden: Tensor, compute: Callable[[Operands], Tensor]) -> HeadLoss | Declined:
        """Runs `compute` as the forward of a head that is not adapted. Unlike `operands`, it copies no weight."""
        if self._is_plain:
            return self._loss_or_logits(self.module, self.module, hidden, compute)
        calls: list[HeadLoss | Declined] = []

        def linear(layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            calls.append(call := self._loss_or_logits(layer, stock, hidden, compute))
            return call.logits if isinstance(call, Declined) else anchor_of(call.loss)

        output, call = self._call_with(dict.fromkeys(self._layers.linears, linear), hidden), calls[0]
        if isinstance(call, Declined):
            return call._replace(logits=output)
        return call._replace(loss=call.loss + output.sum().to(call.loss.device))

    def _loss_or_logits(
        self, linear: Any, stock: _Forward, hidden: Tensor, compute: Callable[[Operands], Tensor]
    ) -> HeadLoss | Declined:
        if fault := self._operand_fault(linear, hidden):
            return Declined(fault, stock(hidden))
        return HeadLoss(compute(Operands(hidden, linear.weight, linear.bias)), linear, hidden)

    def _operand_fault(self, linear: Any, hidden: Tensor) -> str | None:
        weight = linear.weight
        fault = operand_fault(hidden, weight, linear.bias)
        if fault is None and weight.shape[0] != self.vocab_size:
            return f"its weight has {len(weight)} rows, where {self.vocab_size} were expected"
        return fault

    def _call_with(self, forwards: dict[Any, Callable[..., Tensor]], hidden: Tensor) -> Tensor:
        """Calls the head. In this thread each of these layers runs `forward(layer, its own forward, its input)`."""
        thread = threading.get_ident()

        def choose(layer: Any, stock: _Forward, hidden: Tensor) -> Tensor:
            return forwards[layer](layer, stock, hidden) if threading.get_ident() == thread else stock(hidden)

        with contextlib.ExitStack() as stack:
            for layer in forwards:
                slot = forward_slot(layer)
                stack.enter_context(shadowed(layer, slot, functools.partial(choose, layer, getattr(layer, slot))))
            return self(hidden)
