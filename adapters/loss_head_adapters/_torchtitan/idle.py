"""Reports a torchtitan Trainer whose first step took no gradient from the kernels.

Later steps are not checked, because they may replay a CUDA graph, which runs none of our Python.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._patch import Patch, SharedReplacements
from .._seams import Seam

patches: list[Patch] = []
_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_steps = SharedReplacements()


def watch(patch: Patch) -> None:
    """Checks the next step of every Trainer, and the first of each later one, until `patch` is undone."""
    from torchtitan.trainer import Trainer

    patches.append(patch)
    patch._cleanups.append(lambda: patches.remove(patch))
    _checked.clear()
    _steps.join(patch, [(Trainer, "train_step", functools.partial(train_step, patches))])


def train_step(watched: list[Patch], theirs: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces `Trainer.train_step`."""
    if trainer in _checked:
        return theirs(trainer, *args, **kwargs)
    declined_before = {patch: dict(patch.stats.declined) for patch in watched}
    for patch in watched:
        patch._served_gradient = False
    result = theirs(trainer, *args, **kwargs)
    _checked.add(trainer)
    # A declined call has had its warning. An earlier pipeline stage has no head, and nor has a diffusion model.
    is_quiet = any(patch._served_gradient or patch.stats.declined != declined_before.get(patch) for patch in watched)
    engine = getattr(trainer, "engine", trainer)  # In 0.3 the Trainer itself holds the model and the loss.
    if watched and not is_quiet and any(getattr(part, "lm_head", None) is not None for part in engine.model_parts):
        name, cause = type(trainer).__name__, _cause(engine.loss_fn)
        watched[-1]._report_idle(f"loss-head did not serve the loss in the first step of {name}: {cause}")
    return result


def _cause(loss: Any) -> str:
    from torchtitan.components.loss import ChunkedLossWrapper

    if not isinstance(loss, ChunkedLossWrapper):
        return not_chunked(type(loss).__name__)
    return (
        "the step never reached the patched ChunkedLossWrapper.__call__. Other code overrides that method, the "
        "override is another trainer's, or a CUDA graph was captured before the patch"
    )


def not_chunked(name: str) -> str:
    """Says why a loss that gets the model's logits is not served, and what to do."""
    return f"its loss is {name}, which gets logits. Only a ChunkedLossWrapper around CrossEntropyLoss is served"


SEAMS = (
    Seam("torchtitan.trainer", "Trainer.train_step", train_step),
    Seam("torchtitan.trainer", "Trainer.__init__", None, uses=("model_parts", "loss_fn")),
)
