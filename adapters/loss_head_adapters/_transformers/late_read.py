"""Calls a model's head after the model's forward has ended, as if the forward had called it."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import distributed as ddp
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._common.errors import LoadError
from .._patch import Patch
from .fsdp_outputs import fsdp_modules
from .head_operands import Operands

_ADAPTER_STATE = "_active_adapter", "_disable_adapters", "merged_adapters"


class _OptimizerSteps:
    """Counts the steps of all of torch's optimizers. A fused one changes its parameters, but not their versions."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add)

    @torch.compiler.disable
    def _add(self, *_: Any) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


class LateRead:
    """Is made during the forward, and computes the head's output if it is called afterwards.

    The forward gave `hidden` to `head`. `reached` holds the operands of that call, or else the layer that it reached
    and that layer's input.
    """

    def __init__(self, patch: Patch, head: nn.Module, hidden: Tensor, reached: Operands | tuple[Any, Tensor]) -> None:
        self._patch, self._head, self._hidden, self._reached = patch, head, hidden, reached
        self._operands = [tensor for tensor in (hidden, *head.parameters()) if not tensor.is_inference()]
        self._head_learns = any(parameter.requires_grad for parameter in head.parameters())
        self._state = self._current_state()
        self._ddp: Any = ddp.DistributedDataParallel._get_active_ddp_module()

    def _current_state(self) -> list[Any]:
        """Returns what the logits depend on: which of PEFT's adapters are on, and the operands' versions."""
        adapters = [str(vars(self._head).get(name)) for name in _ADAPTER_STATE]
        steps = _optimizer_steps().count if self._head_learns else None
        return [*adapters, steps, *(tensor._version for tensor in self._operands)]

    def __call__(self) -> Tensor:
        if self._current_state() != self._state:
            raise LoadError(
                "the head or its input has changed since the model's call, so its logits can no longer be computed. "
                "Read `outputs.logits` before the optimizer's step, or call the model inside `with patch.logits():`. "
                "If `loss-head run` has patched the model, run the program without it"
            )
        self._patch._count_declined("the caller reads the logits")
        if isinstance(self._reached, Operands):
            sharded, logits = _fsdp_modules_holding(self._head), self._reached.logits()
        else:
            sharded = _fsdp_modules_holding(self._reached[0])
            logits = _under_fsdp(sharded[0], *self._reached) if sharded else self._head(self._hidden)
        # DDP and FSDP2 start their work in backward from hooks on the model's outputs. The caller may backpropagate
        # from the logits alone, and without these hooks the ranks' gradients would never be averaged.
        for state in (module._get_fsdp_state() for module in sharded):
            logits = state._register_pre_backward_hook(logits.to(state._mp_policy.output_dtype or logits.dtype))
        if self._ddp is not None and self._ddp.static_graph and not self._ddp._static_graph_delay_allreduce_enqueued:
            [logits] = ddp._DDPSink.apply(weakref.ref(self._ddp), logits)
        return logits


def _under_fsdp(sharded: Any, linear: nn.Linear, hidden: Tensor) -> Tensor:
    """Gathers the weight without FSDP2's hooks, which would take a call of the head for the start of a forward."""
    if not hasattr(linear.weight, "full_tensor"):
        return linear.forward(hidden)
    sharded.unshard()
    try:
        return linear.forward(hidden)
    finally:
        sharded.reshard()  # Otherwise the next forward would use this copy, and miss the optimizer's step.


def _fsdp_modules_holding(linear: nn.Module) -> list[Any]:
    """Returns the modules that FSDP2 manages and that are or hold `linear`, the nearest first."""
    managed = {module: set(module.modules()) for module in fsdp_modules()}
    return sorted((module for module in managed if linear in managed[module]), key=lambda module: len(managed[module]))
