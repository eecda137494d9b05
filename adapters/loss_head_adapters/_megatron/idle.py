"""Notes the forwards of Megatron's models, so that the idle check can say why an optimizer step was not served.

Megatron-Core has no training loop of its own, but each of its optimizers steps one of torch's.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._patching.compiling import needs_whole_graph
from .._patching.idle import begin_step, check_step
from .._patching.patch import Patch
from .rules import is_deferred, language_module

NO_LABELS, OWN_PROCESSOR = "the call has no labels", "the call has an output_processor of its own"
_ADVICE = {
    NO_LABELS: "it is called without labels, so it returns logits. Pass labels, and it returns each token's loss",
    OWN_PROCESSOR: "it is given an output_processor that is not loss-head's. Pass none, or megatron_output_processor()",
}
_NO_LOSS = "it never calls the patched compute_language_model_loss. Pass labels, and do not replace that method"
_BYPASSED = "it never reaches the patched {0}, which other code overrides or has replaced. Patch after that code"
_NO_FUSED_HEAD = "only GPTModel and HybridModel have the fused head. patch_megatron(cross_entropy=True) serves others"

# The patch of any `OutputProcessor` may serve a step, so the check looks at all of them.
processors: weakref.WeakSet[Patch] = weakref.WeakSet()


class Forwards:
    """The forwards of one step, as one patch sees them.

    `fused` maps each class that gets the fused head to the name of its patched method.
    """

    def __init__(self, patch: Patch, fused: dict[type, str], cross_entropy: bool) -> None:
        self._patch, self._fused, self._cross_entropy = patch, fused, cross_entropy
        self._forget()

    def watch(self) -> None:
        self._patch.on_undo(register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)).remove)
        # A subclass or another library may bypass every other method that we replace, but not this one. A wrapper of
        # `__call__` would skip that of a model's second base class, which runs Megatron's CUDA graphs.
        self._patch.replace(language_module(), "_call_impl", self._call)

    def _forget(self) -> None:
        self._trained: type | None = None
        self._reached = False
        self._why_stock: str | None = None

    def _call(self, theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_training() and _has_head(model) and not is_deferred(model):  # `patch_verl` serves a deferred head.
            self._trained = type(model)
        return theirs(model, *args, **kwargs)

    def reached(self, model: Any, why_stock: str | None, *, warn: bool = False) -> None:
        """Notes a forward that got to the fused head's method. If the head is not used, counts that as declined."""
        if _is_training() and _has_head(model):
            self._trained, self._reached, self._why_stock = type(model), True, why_stock
        if why_stock is not None:
            self._patch.decline(why_stock, warn=warn)

    def run_stock(self, why: str, theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Declines a call with a warning, which also explains the step, and runs Megatron's own code."""
        self.reached(model, why, warn=True)
        return theirs(model, *args, **kwargs)

    def bypassed_method(self) -> str | None:
        """Names the patched method that should have given this step's model the fused head, but has not run."""
        trained = None if self._reached or needs_whole_graph() else self._trained
        return next((name for owner, name in self._fused.items() if trained and issubclass(trained, owner)), None)

    def _after_step(self, *_: Any) -> None:
        model, cause = self._trained, self._cause()
        self._forget()
        if not self._patch.is_latest:
            return
        what = f"the head of {getattr(model, '__name__', None)} in an optimizer step"
        try:
            check_step(list(processors), what, lambda patch: cause if patch is self._patch else None)
        finally:
            begin_step(processors)

    def _cause(self) -> str | None:
        if (method := self.bypassed_method()) is not None:
            return _BYPASSED.format(method)
        # A processor that was made for one call is gone by now, so we trust that a call was handed to one.
        if self._trained is None or (self._reached and self._why_stock is None):
            return None
        if self._why_stock is not None:
            return _ADVICE.get(self._why_stock, self._why_stock)
        return _NO_LOSS if self._cross_entropy else _NO_FUSED_HEAD


def _is_training() -> bool:
    """A whole graph takes no notes, because one that holds a checkpoint may not change Python's objects."""
    return torch.is_grad_enabled() and not needs_whole_graph()


def _has_head(model: Any) -> bool:
    """An earlier pipeline stage has no head. Nor has a critic, whose output layer gives one number for each token."""
    layer = getattr(model, "output_layer", None) or getattr(model, "lm_head", None)
    return layer is not None and getattr(model, "post_process", True) and getattr(layer, "out_features", None) != 1
