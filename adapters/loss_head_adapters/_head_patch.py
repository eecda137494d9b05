"""`patch_head`: makes the head of any model return `Logits`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._common.operands import Modes, operand_fault
from ._compiling import CallCounter, needs_whole_graph
from ._transformers.head_operands import lasting_operands
from ._transformers.patch import ModelPatch, _wanting_logits
from ._transformers.peft_heads import forward_slot
from ._transformers.trainer import ASKED
from ._transformers.wrapping import _wrapper_of, wrap_forward


def patch_head(
    linear: nn.Module,
    repo_id: str | None = None,
    *,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    logits: Literal["on_demand", "never"] = "on_demand",
    **load_options: Any,
) -> ModelPatch:
    """Makes a model's head return a tensor that computes no logits until something needs all of them.

    A loss, logprobs, an entropy or an argmax of that tensor runs on the kernels, however plain torch spells it.

    Args:
        linear: The head, such as `model.lm_head`.
        memory_budget: Bytes of scratch for each call of the head, as in `linear_logprobs`.
        grad_samples: Samples the gradient of the hidden states, as in `linear_logprobs`.
        logits: With "never", an operation that needs the dense logits raises `LoadError` instead of computing them.
        load_options: `load`'s keywords. It also gets `repo_id`.
    """
    if not (isinstance(logits, str) and logits in ("on_demand", "never")):
        error = ValueError if isinstance(logits, str) else TypeError
        raise error(f"logits must be 'on_demand' or 'never', got {logits!r}")
    if not isinstance(linear, nn.Linear):
        raise TypeError(f"linear must be the model's head, a torch.nn.Linear, got {type(linear).__name__}")
    forward = getattr(linear, forward_slot(linear))
    if getattr(forward, "__func__", None) is not nn.Linear.forward and _wrapper_of(forward) is None:
        raise TypeError(
            f"linear must compute as torch.nn.Linear does, got a {type(linear).__name__} with its own forward"
        )
    patch = ModelPatch(repo_id, memory_budget, load_options, grad_samples)
    wrap_forward(linear, patch, _Forward(patch, linear, allows_dense=logits == "on_demand"))
    return patch


class _Forward:
    """Runs a call of the head, or of a copy of it, given its previous forward."""

    def __init__(self, patch: ModelPatch, linear: nn.Linear, allows_dense: bool) -> None:
        from . import _logits  # We import this late because it imports torch's compiler, which takes seconds.

        self._patch, self._count, self._linear = patch, CallCounter(patch), weakref.ref(linear)
        self._head, self._is_called = _logits.Head(patch, allows_dense), False
        self._eagerly = torch.compiler.disable(_Forward._deferred)
        before_step = weakref.WeakMethod(self._before_step)
        hook = register_optimizer_step_pre_hook(
            torch.compiler.disable(lambda *args: (before_step() or _nothing)(*args))
        )
        patch._cleanups.append(weakref.finalize(self, hook.remove))

    def __call__(self, linear: Any, stock: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._patch._active or len(args) != 1 or kwargs:
            return stock(*args, **kwargs)
        if needs_whole_graph():
            self._count.declined(
                "deferring it breaks the graph, which fullgraph=True and torch.export forbid", warn=True
            )
            return stock(*args)
        return self._eagerly(self, linear, stock, args[0])

    def _deferred(self, linear: Any, stock: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        from ._logits import deferred_logits, is_checkpointed

        self._is_called, is_training = True, torch.is_grad_enabled()
        if not isinstance(hidden, Tensor) or hidden.ndim < 2 or (not is_training and hidden.shape[-2] == 1):
            return stock(hidden)  # Generation asks for one token's logits.
        if _wanting_logits:
            self._patch._count_declined(ASKED)
            return stock(hidden)
        self._head.finish_reads(learning=False)  # An evaluation has no step that would, and they keep its operands.
        _, weight, bias, *_ = lasting_operands(linear, hidden)
        learns = is_training and any(each is not None and each.requires_grad for each in (hidden, weight, bias))
        why = (
            self._head.histories[learns].given_up or operand_fault(hidden, weight, bias) or _mode_fault(is_checkpointed)
        )
        if why is not None:
            self._patch._decline(why)
        if why is not None or not _fit(hidden, weight, bias):  # For operands that do not fit, torch has the error.
            return nn.functional.linear(hidden, weight, bias)
        return deferred_logits(self._head, hidden, weight, bias)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._head.finish_reads()
        if self._is_called or self._patch.stats.declined or (linear := self._linear()) is None:
            return
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in trained for parameter in linear.parameters()):
            self._patch._report_idle(
                "loss-head has served nothing, because the model trains this head without calling it. "
                "Call the head, or pass its weight to loss_head.linear_cross_entropy"
            )


def _nothing(*_: Any) -> None:
    return None


def _mode_fault(is_checkpointed: Callable[[], bool]) -> str | None:
    if is_checkpointed():
        return "the model calls it inside a checkpoint"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is called under torch.func or forward-mode differentiation"
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return "it is called in the capture of a CUDA graph"
    return None


def _fit(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    operands = [each for each in (hidden, weight, bias) if each is not None]
    is_cast = Modes.now(hidden.device).autocast is not None
    are_alike = all(each.device == hidden.device and (is_cast or each.dtype == hidden.dtype) for each in operands)
    return are_alike and hidden.shape[-1] == weight.shape[1] and hidden.numel() > 0 and len(weight) > 1
