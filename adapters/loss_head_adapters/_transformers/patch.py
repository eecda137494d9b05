"""`patch_transformers`: decides, for each call of one model, whether its head is deferred."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from .. import _idle
from .._compiling import CallCounter, needs_whole_graph
from .._patch import Patch
from .models import checked_language_model
from .trainer import ASKED, idle_cause, wrap_steps
from .wrapping import wrap_forward

# This has one entry for each open `logits()` block. It is not thread-local, because DataParallel's threads must see it.
_wanting_logits: list[None] = []


class ModelPatch(Patch):
    """The handle that `patch_transformers` returns. It also controls deep copies of the model."""

    # Once the model has needed logits after the kernels ran, this holds the reason, and later calls skip the kernels.
    _gave_up: str | None = None

    @staticmethod
    @contextlib.contextmanager
    def logits() -> Iterator[None]:
        """Inside this block every patched model runs its original code, and so returns logits."""
        _wanting_logits.append(None)
        try:
            yield
        finally:
            _wanting_logits.pop()

    def _count_served(self) -> None:
        super()._count_served()
        _idle.release(self)


def patch_transformers(
    model: nn.Module,
    repo_id: str | None = None,
    *,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    logits: Literal["on_demand"] | None = None,
    **load_options: Any,
) -> ModelPatch:
    """Makes `model`, when it is called with `labels`, compute its loss without logits.

    Args:
        model: A transformers language model, or a wrapper of one such as PEFT's or DDP.
        memory_budget: Bytes of scratch for each call of the head, as in `linear_cross_entropy`.
        grad_samples: Samples the gradient of the hidden states, as in `linear_logprobs`.
        logits: With "on_demand", `outputs.logits` is computed when it is first read. By default it is None, except
            under a Trainer that overrides `compute_loss`, `prediction_step` or `training_step`.
        load_options: `load`'s keywords. It also gets `repo_id`.
    """
    if logits is not None and not (isinstance(logits, str) and logits == "on_demand"):
        error = ValueError if isinstance(logits, str) else TypeError
        raise error(f"logits must be None or 'on_demand', got {logits!r}")
    target = checked_language_model(model)
    patch = ModelPatch(repo_id, memory_budget, load_options, grad_samples)
    wrap_forward(target, patch, _deferring(target, patch, logits is not None))
    wrap_steps(patch, ModelPatch.logits, _wanting_logits)
    _idle.watch(patch, functools.partial(idle_cause, type(target)))
    return patch


def _deferring(model: Any, patch: ModelPatch, on_demand: bool) -> Callable[..., Any]:
    """Returns the function that runs a call of `model`, or of a copy of it, given the previous forward as `inner`."""
    # We import this late because it imports torch's compiler, which takes seconds.
    from .deferral import WHOLE_GRAPH, Deferral, without_zero_count

    parameters = inspect.signature(model.forward).parameters
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    place = positional.index("labels") if "labels" in positional else None
    count = CallCounter(patch)

    def call(model: Any, inner: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels = args[place] if place is not None and place < len(args) else kwargs.get("labels")
        # With `fused_lm_head`, TRL's own forward already avoids the logits.
        if labels is None or kwargs.get("fused_lm_head") or not patch._active:
            return inner(*args, **kwargs)
        if why := ASKED if _wanting_logits else patch._gave_up:
            if not torch.compiler.is_compiling():  # A graph that read the count would be compiled again for each call.
                patch._count_declined(why)
            return inner(*args, **kwargs)
        if needs_whole_graph():
            count.declined(WHOLE_GRAPH, warn=True)
            return inner(*args, **kwargs)
        deferral = Deferral.begin(model, patch, on_demand)
        if deferral is None:
            return inner(*args, **kwargs)
        try:
            outputs = inner(*args, **without_zero_count(kwargs))
        finally:
            deferral.restore_head()
        outputs, patch._gave_up = deferral.finish(outputs)
        return outputs

    return call
