"""The idle check, which reports a trainer whose first optimizer step took no gradient from the kernels.

A count of served calls would not do, because a trainer may use the kernels for its metrics and logits for its loss.
So an adapter sets `Patch._served_gradient` when it serves a loss that the model learns from.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from ._common.callers import calling_trainer
from ._common.errors import LoadError, warn_of_fallback
from ._patch import Patch, SharedReplacements

# Says why a patch has not served a trainer, and what to do. It returns None if the trainer is not the patch's concern.
Explain = Callable[[Any, Any], "str | None"]

_watched: weakref.WeakKeyDictionary[Patch, Explain] = weakref.WeakKeyDictionary()
# A program may drop both a handle and its model, as `model_init` does. We hold a patch until it has served or been
# checked, so that this case is reported too.
_held: set[Patch] = set()
# For the callback handler of each trainer: the state of the last run that we checked, and the declined calls of each
# patch when a first step began.
_checked: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_first_steps: weakref.WeakKeyDictionary[Any, dict[Patch, dict[str, int]]] = weakref.WeakKeyDictionary()
_events = SharedReplacements()


def watch(patch: Patch, explain: Explain) -> None:
    """Checks the next step of every transformers Trainer, and the first of each later run, until `patch` is undone.

    `explain` is called with the patch and the trainer.
    """
    from transformers.trainer_callback import CallbackHandler

    def leave() -> None:
        _watched.pop(patch, None)
        release(patch)

    _watched[patch] = explain
    _held.add(patch)
    _checked.clear()
    _first_steps.clear()
    patch._cleanups.append(leave)
    # Every trainer sends its events through this class, whenever it was built and whatever it overrides.
    events = {"on_step_begin": _on_step_begin, "on_step_end": _on_step_end}
    _events.join(patch, [(CallbackHandler, event, ours) for event, ours in events.items()])


def release(patch: Patch) -> None:
    """Lets a patch be collected once nothing else refers to it."""
    _held.discard(patch)


def _on_step_begin(theirs: Any, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if _checked.get(handler) is not state:  # Each run has a state of its own.
        _first_steps[handler] = {patch: dict(patch.stats.declined) for patch in _watched}
        for patch in _watched:
            patch._served_gradient = False
    return theirs(handler, args, state, control, **kwargs)


def _on_step_end(theirs: Any, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if (declined_before := _first_steps.pop(handler, None)) is not None:
        _checked[handler] = state
        patches = [patch for patch in declined_before if patch._active]
        if not any(patch._served_gradient or has_warned(patch, declined_before[patch]) for patch in patches):
            _report(patches, calling_trainer(inspect.currentframe()))
    return theirs(handler, args, state, control, **kwargs)


def has_warned(patch: Patch, declined_before: dict[str, int]) -> bool:
    """Returns whether the patch has declined a call of this step for a reason that it has warned of already."""
    return any(
        count > declined_before.get(why, 0) and why in patch._warned for why, count in patch.stats.declined.items()
    )


def _report(patches: list[Patch], trainer: Any) -> None:
    """Warns once, however many patches are idle. Raises if one of them is strict."""
    if trainer is None or not language_models(trainer):
        return  # A classifier or a reward model has no logits to save.
    causes = {patch: cause for patch in patches if (cause := _watched[patch](patch, trainer)) is not None}
    if not causes:
        return
    _held.difference_update(causes)
    # With several patches the causes may differ, and any one of them could be the one that the user meant to serve.
    cause = ". ".join(dict.fromkeys(causes.values()))
    message = f"loss-head did not serve the loss in the first step of {type(trainer).__name__}: {cause}"
    if any(patch._strict for patch in causes):
        raise LoadError(f"{message}. strict=True does not allow the stock path")
    if not all(message in patch._warned for patch in causes):
        for patch in causes:
            patch._warned.add(message)
        warn_of_fallback(message)


def language_models(trainer: Any) -> list[Any]:
    """Returns the transformers models with a language-model head that the trainer's model is or holds."""
    from transformers import PreTrainedModel

    models = (module for module in trainer.model.modules() if isinstance(module, PreTrainedModel))
    return [model for model in models if model.get_output_embeddings() is not None]


def option_cause(trainer: Any) -> str | None:
    """Names the Trainer's option that makes it compute the loss from full logits, if one is set, and the remedy."""
    if callable(getattr(trainer, "compute_loss_func", None)):  # TRL also stores a string there, as a flag.
        option = "compute_loss_func"
    elif getattr(trainer, "label_smoother", None) is not None:
        option = "label_smoothing_factor"
    else:
        return None
    adapter = "patch_trl" if is_from_trl(trainer) else "patch_transformers"
    return f"{option} makes it compute the loss from full logits. Leave that out, and {adapter} can serve it"


def trl_bases(trainer_class: type) -> set[str]:
    """Returns the names of TRL's classes that this one is or derives from."""
    return {base.__name__ for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}


def is_from_trl(trainer: Any) -> bool:
    return bool(trl_bases(type(trainer)))
