"""`patch_transformers`: decides, for each call of one model, whether its head returns `Logits`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from .._patching.compiling import needs_whole_graph
from .._patching.integration import Integration
from .._patching.patch import Patch
from .._patching.seams import Seam
from .._patching.wrapping import wrap_forward
from . import idle, trainer
from .models import checked_language_model


def _seams() -> list[Seam]:
    importlib.import_module("transformers.trainer")
    return []


TRANSFORMERS = Integration("transformers", "transformers", "transformers", "patch_transformers", None, _seams)


class ModelPatch(Patch):
    """The handle that `patch_transformers` and `patch_head` return. It also controls deep copies of the model."""

    @staticmethod
    @contextlib.contextmanager
    def logits() -> Iterator[None]:
        """Inside this block every patched model runs its original code, and so computes its logits."""
        with trainer.inside(trainer.wanting_logits):
            yield


def allows_dense(logits: Any) -> bool:
    """Reads the keyword `logits`."""
    if logits is not None and not (isinstance(logits, str) and logits in ("on_demand", "never")):
        error = ValueError if isinstance(logits, str) else TypeError
        raise error(f"logits must be 'on_demand' or 'never', got {logits!r}")
    return logits != "never"


def patch_transformers(
    model: nn.Module,
    repo_id: str | None = None,
    *,
    logits: Literal["on_demand", "never"] | None = "on_demand",
    **options: Any,
) -> ModelPatch:
    """Makes `model` return logits that are not computed until something needs all of them.

    The model's own loss runs on the kernels, and so do a caller's loss, logprobs, entropy or argmax of those logits.

    Args:
        model: A transformers language model, or a wrapper of one such as PEFT's or DDP.
        logits: With "never", an operation that needs the dense logits raises `LoadError` instead of computing them.
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.
    """
    may_be_dense, target = allows_dense(logits), checked_language_model(model)
    TRANSFORMERS.add(patch := ModelPatch(repo_id, options))
    wrap_forward(target, patch, model_forward(target, patch, may_be_dense))
    idle.watch(patch, functools.partial(trainer.idle_cause, type(target)))
    trainer.wrap_steps(patch)
    return patch


def model_forward(model: Any, patch: ModelPatch, may_be_dense: bool) -> Callable[..., Any]:
    """Returns the function that runs a call of `model`, or of a copy of it, given the previous forward as `own`."""
    # We import these late because they import torch's compiler, which takes seconds.
    from .._logits import Forward, Head
    from .forward import call_model

    parameters = inspect.signature(model.forward).parameters
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    place = positional.index("labels") if "labels" in positional else None
    head = Head(patch, may_be_dense)

    @torch.compiler.disable
    def hand_over(forward: Forward) -> None:
        forward.may_raise = False  # `strict` is about the model's own loss. For its caller there is `logits="never"`.
        if patch.stats.served:
            idle.release(patch)

    def call(model: Any, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_labels = (args[place] if place is not None and place < len(args) else kwargs.get("labels")) is not None
        generates = trainer.generating and not (has_labels or torch.is_grad_enabled())
        # With `fused_lm_head`, TRL's own forward already avoids the logits.
        if generates or kwargs.get("fused_lm_head") or not patch.is_active:
            return own(*args, **kwargs)
        if trainer.wanting_logits:
            patch.decline(trainer.ASKED, warn=False)
            return own(*args, **kwargs)
        outputs = call_model(head, model, own, args, kwargs, forward := Forward(has_labels, may_raise=has_labels))
        if not needs_whole_graph():
            hand_over(forward)
        return outputs

    return call
