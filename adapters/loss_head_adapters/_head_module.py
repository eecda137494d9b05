"""A model's head as a module: whether the kernels can stand for it, and running them inside its own call."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from ._logit_form import Form
from ._operands import hooks_on_outputs, operand_fault
from ._patch import Patch, shadowed

# Their hooks gather and release parameters, and do not read the module's output.
_SHARDERS = ("torch.distributed.fsdp", "torch.distributed._composable", "deepspeed.")


def _linears(head: nn.Module) -> list[Any]:
    """PEFT's `modules_to_save` wraps copies of the head, and returns the output of one of them."""
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.get_submodule("original_module"), *head.get_submodule("modules_to_save").children()]
    return [head]


def _forward_slot(linear: nn.Module) -> str:
    """Accelerate wraps a forward, to move inputs and to load offloaded weights, and keeps the original here."""
    return "_old_forward" if "_old_forward" in vars(linear) else "forward"


def head_fault(head: nn.Module) -> str | None:
    for linear in _linears(head):
        if getattr(getattr(linear, _forward_slot(linear)), "__func__", None) is not nn.Linear.forward:
            return f"it is a {type(linear).__module__}.{type(linear).__name__} with a forward of its own"
    for hook in _hooks_on_logits(head):
        if not (getattr(hook, "__module__", None) or "").startswith(_SHARDERS):
            return f"the hook {getattr(hook, '__qualname__', type(hook).__name__)} may need its logits"
    return None


def _hooks_on_logits(head: nn.Module) -> Iterator[Any]:
    yield from hooks_on_outputs(head, *_linears(head))
    # With keywords from such a hook, PEFT splits a batch among the copies of the head and joins their logits.
    yield from (head._forward_pre_hooks[key] for key in head._forward_pre_hooks_with_kwargs)


def _vocab_size(linear: Any) -> int:
    """Without gathering the weight. `out_features` is the last resort, since PEFT swaps it when it ties weights."""
    weight = linear._parameters.get("weight")
    shape: Any = getattr(weight, "ds_shape", getattr(weight, "shape", ()))
    return shape[0] if len(shape) == 2 else linear.out_features


class HeadModule:
    def __init__(self, module: nn.Module, patch: Patch) -> None:
        self.module, self._patch = module, patch
        self.vocab_size = _vocab_size(_linears(module)[-1])

    def cross_entropy(
        self, hidden: Tensor, form: Form, target: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, str | None]:
        """The loss; or the head's logits, and why.

        FSDP, ZeRO-3 and offloading make the weight whole only inside the module's call, and hang their backward on
        its output. So the kernels run as its forward.
        """
        losses, faults, thread = [], [], threading.get_ident()
        options = options | {"logit_scale": form.logit_scale, "softcap": form.softcap, "vocab_size": form.shape[-1]}

        def forward(linear: Any, stock: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            if threading.get_ident() != thread:
                return stock(hidden)
            weight, bias = linear.weight, linear.bias
            fault = operand_fault(hidden, weight, bias)
            if fault is None and len(weight) != self.vocab_size:
                fault = f"its weight has {len(weight)} rows, where {self.vocab_size} were expected"
            if fault is not None:
                faults.append(fault)
                return stock(hidden)
            operands = form.rows_of(hidden), weight, target.to(hidden.device)
            kernels, budget = self._patch.loaded.kernels, self._patch._memory_budget
            losses.append(kernels.linear_cross_entropy(*operands, bias=bias, memory_budget=budget, **options).loss)
            # FSDP may cast the output to 16 bits. An empty one carries the hooks, and has nothing to round.
            return losses[0].reshape(-1)[:0].clone()

        with contextlib.ExitStack() as stack:
            for linear in _linears(self.module):
                slot = _forward_slot(linear)
                stack.enter_context(shadowed(linear, slot, functools.partial(forward, linear, getattr(linear, slot))))
            output = self.module(hidden)
        return (output, faults[0]) if faults else (losses[0] + output.sum().to(losses[0].device), None)
