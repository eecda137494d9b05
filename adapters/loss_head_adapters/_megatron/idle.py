"""Reports an optimizer step in which a model with a head trained, and took no gradient from the kernels.

Megatron-Core has no training loop of its own, but each of its optimizers steps one of torch's. So we note the models
that run, and look at the patches after every such step.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._common.errors import LoadError, warn_of_fallback
from .._compiling import CallCounter, needs_whole_graph
from .._patch import Patch, replace
from .rules import is_deferred, language_module

NO_LABELS, OWN_PROCESSOR = "the call has no labels", "the call has an output_processor of its own"
_ADVICE = {
    NO_LABELS: "it is called without labels, so it returns logits. Pass labels, and it returns each token's loss",
    OWN_PROCESSOR: "it is given an output_processor that is not loss-head's. Pass none, or megatron_output_processor()",
}
_NO_LOSS = "it never calls the patched compute_language_model_loss. Pass labels, and do not replace that method"
_BYPASSED = "it never reaches the patched {0}, which other code overrides or has replaced. Patch after that code"
_NO_FUSED_HEAD = "only GPTModel and HybridModel have the fused head. patch_megatron(cross_entropy=True) serves others"

# Any patch or processor may serve a step, so each check looks at all of them.
patches: weakref.WeakSet[Patch] = weakref.WeakSet()
_checks: list[IdleCheck] = []


class IdleCheck:
    """Watches one patch until it is undone.

    `fused` maps each class that gets the fused head to the name of its patched method.
    """

    def __init__(self, patch: Patch, count: CallCounter, fused: dict[type, str], cross_entropy: bool) -> None:
        self._patch, self._count, self._fused, self._cross_entropy = patch, count, fused, cross_entropy
        self._has_warned = False
        self._begin_step()

    def start(self) -> None:
        patch = self._patch
        _checks.append(self)
        patch._cleanups += [
            lambda: _checks.remove(self),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)).remove,
            # A subclass or another library may bypass every other method that we replace, but not this one. A wrapper
            # of `__call__` would skip that of a model's second base class, which runs Megatron's CUDA graphs.
            replace(language_module(), "_call_impl", self._call, lambda: patch._active),
        ]

    def _begin_step(self) -> None:
        self._trained: type | None = None
        self._reached = self._is_explained = False
        self._why_stock: str | None = None

    def _call(self, theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_training() and _has_head(model) and not is_deferred(model):  # `patch_verl` serves a deferred head.
            self._trained = type(model)
        return theirs(model, *args, **kwargs)

    def reached(self, model: Any, why_stock: str | None, *, warn: bool = False) -> None:
        """Notes a forward that got to the fused head's method. If the head is not used, counts that as declined."""
        if _is_training() and _has_head(model):
            self._trained, self._reached, self._why_stock = type(model), True, why_stock
            if warn:
                self._is_explained = True
        if why_stock is not None:
            self._count.declined(why_stock, warn=warn)

    def run_stock(self, why: str, theirs: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Declines a call with a warning, which also explains the step, and runs Megatron's own code."""
        self.reached(model, why, warn=True)
        return theirs(model, *args, **kwargs)

    def _after_step(self, *_: Any) -> None:
        if self is not _checks[-1]:  # The latest patch is the one in effect.
            self._begin_step()
            return
        model, cause = self._trained, self._cause()
        self._begin_step()
        for patch in patches:
            patch._served_gradient = False
        if model is None or cause is None:
            return
        message = f"loss-head did not serve the head of {model.__name__} in an optimizer step: {cause}"
        if self._patch._strict:
            raise LoadError(f"{message}. strict=True does not allow the stock path")
        if not self._has_warned:
            self._has_warned = True
            self._patch._warned.add(message)
            warn_of_fallback(message)

    def _cause(self) -> str | None:
        """Returns why the step that has ended was not served, or None if there is nothing to report."""
        if self._trained is None or self._is_explained:
            return None
        method = next((name for owner, name in self._fused.items() if issubclass(self._trained, owner)), None)
        if method is not None and not self._reached:  # The loss from logits may have been served, which hides this.
            return _BYPASSED.format(method)
        # A processor that was made for one call is gone by now, so we also trust that a call was handed to one.
        if (self._reached and self._why_stock is None) or any(patch._served_gradient for patch in patches):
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
