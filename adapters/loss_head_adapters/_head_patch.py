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
    logits: Literal["on_demand", "never"] = "on_demand",
    **options: Any,
) -> ModelPatch:
    """Makes a model's head return a tensor that computes no logits until something needs all of them.

    A loss, logprobs, an entropy or an argmax of that tensor runs on the kernels, however plain torch spells it.

    Args:
        linear: The head, such as `model.lm_head`. It may have PEFT's adapters.
        logits: With "never", an operation that needs the dense logits raises `LoadError` instead of computing them.
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.
    """
    # We import these late because they import torch's compiler, which takes seconds.
    from ._logits import head_fault, replace_helpers

    may_be_dense = allows_dense(logits)
    if (fault := head_fault(linear)) is not None:
        cause = f": {fault}" if isinstance(linear, nn.Module) else ""
        raise TypeError(f"linear must be the model's head, a torch.nn.Linear, got {type(linear).__name__}{cause}")
    patch = ModelPatch(repo_id, options)
    wrap_forward(linear, patch, forward := HeadForward(patch, may_be_dense))
    replace_helpers(patch)
    forward.check_steps(linear)
    return patch


class HeadForward:
    """Runs a call of the head, or of a copy of it, given its previous forward. It sees no call of the model."""

    def __init__(self, patch: ModelPatch, may_be_dense: bool, may_raise: bool = True) -> None:
        from ._logits import Forward, Head

        self._patch = patch
        self._head, self._forward = Head(patch, may_be_dense), Forward(may_raise=may_raise)

    def check_steps(self, linear: nn.Module) -> None:
        """Reports an optimizer that steps the head although the model has never called it."""
        self._linear, before_step = weakref.ref(linear), weakref.WeakMethod(self._before_step)
        hook = register_optimizer_step_pre_hook(
            torch.compiler.disable(lambda *args: (before_step() or _nothing)(*args))
        )
        self._patch.on_undo(weakref.finalize(self, hook.remove))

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
