"""Has the idle check look at the first step of a torchtitan Trainer.

Later steps are not checked, because they may replay a CUDA graph, which runs none of our Python.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any

from .._patching.idle import begin_step, check_step
from .._patching.patch import Patch, SharedReplacements
from .._patching.seams import Seam

_checked: weakref.WeakSet[Any] = weakref.WeakSet()
_steps = SharedReplacements()


def watch(patch: Patch) -> None:
    """Checks the next step of every Trainer, and the first of each later one, until `patch` is undone."""
    from torchtitan.trainer import Trainer

    _checked.clear()
    _steps.join(patch, [(Trainer, "train_step", functools.partial(train_step, patch.stack))])


def train_step(stack: Collection[Patch], theirs: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Replaces `Trainer.train_step`."""
    if trainer in _checked:
        return theirs(trainer, *args, **kwargs)
    begin_step(patches := list(stack))
    result = theirs(trainer, *args, **kwargs)
    _checked.add(trainer)
    engine = getattr(trainer, "engine", trainer)  # In 0.3 the Trainer itself holds the model and the loss.
    # An earlier pipeline stage has no head, and nor has a diffusion model.
    if any(getattr(part, "lm_head", None) is not None for part in engine.model_parts):
        check_step(patches, f"the loss in the first step of {type(trainer).__name__}", lambda _: _cause(engine.loss_fn))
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
