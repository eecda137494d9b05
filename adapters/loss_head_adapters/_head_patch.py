"""`patch_head`: makes the head of any model return `Logits`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ._patching.compiling import WHOLE_GRAPH, needs_whole_graph
from ._patching.wrapping import wrap_forward
from ._transformers.patch import ModelPatch, allows_dense
from ._transformers.trainer import ASKED, wanting_logits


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
        linear: The head, such as `model.lm_head`. It may have PEFT's adapters.
        memory_budget: Bytes of scratch for each call of the head, as in `linear_logprobs`.
        grad_samples: Samples the gradient of the hidden states, as in `linear_logprobs`.
        logits: With "never", an operation that needs the dense logits raises `LoadError` instead of computing them.
        load_options: `load`'s keywords. It also gets `repo_id`.
    """
    from ._logits import head_fault  # We import this late because it imports torch's compiler, which takes seconds.

    may_be_dense = allows_dense(logits)
    if (fault := head_fault(linear)) is not None:
        cause = f": {fault}" if isinstance(linear, nn.Module) else ""
        raise TypeError(f"linear must be the model's head, a torch.nn.Linear, got {type(linear).__name__}{cause}")
    patch = ModelPatch(repo_id, memory_budget, load_options, grad_samples)
    wrap_forward(linear, patch, _Forward(patch, linear, may_be_dense))
    return patch


class _Forward:
    """Runs a call of the head, or of a copy of it, given its previous forward."""

    def __init__(self, patch: ModelPatch, linear: nn.Module, may_be_dense: bool) -> None:
        from ._logits import Forward, Head

        self._patch, self._linear = patch, weakref.ref(linear)
        self._head, self._forward = Head(patch, may_be_dense), Forward()  # No call of the model is known to us.
        before_step = weakref.WeakMethod(self._before_step)
        hook = register_optimizer_step_pre_hook(
            torch.compiler.disable(lambda *args: (before_step() or _nothing)(*args))
        )
        patch.on_undo(weakref.finalize(self, hook.remove))

    def __call__(self, linear: Any, own: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._patch.is_active or len(args) != 1 or kwargs:
            return own(*args, **kwargs)
        if wanting_logits or needs_whole_graph():
            self._patch.decline(ASKED if wanting_logits else WHOLE_GRAPH, warn=not wanting_logits)
            return own(*args)
        return self._head.call(linear, None, own, args[0], self._forward)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._forward.calls or self._patch.stats.declined or (linear := self._linear()) is None:
            return
        trained = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if any(id(parameter) in trained for parameter in linear.parameters()):
            self._patch.report(
                "loss-head has served nothing, because the model trains this head without calling it. "
                "Call the head, or pass its weight to loss_head.linear_cross_entropy"
            )


def _nothing(*_: Any) -> None:
    return None
