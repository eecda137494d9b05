"""Has the idle check look at the first step of each run of a transformers Trainer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .._patching.idle import begin_step, check_step
from .._patching.patch import Patch, SharedReplacements

# Says why a patch has not served a trainer, and what to do. It returns None if the trainer is not the patch's concern.
Explain = Callable[[Any, Any], "str | None"]

_watched: weakref.WeakKeyDictionary[Patch, Explain] = weakref.WeakKeyDictionary()
# A program may drop both a handle and its model, as `model_init` does. We hold a patch until it has served or been
# checked, so that this case is reported too.
_held: set[Patch] = set()
_events = SharedReplacements()


class _Run:
    """What we know of the trainer that a callback handler belongs to."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = weakref.ref(trainer)
        self.checked: Any = None  # The state of the last run that was checked. Each run has one of its own.
        self.patches: list[weakref.ref[Patch]] | None = None  # During a first step, those that it is checked for.


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


class _HandlerAttribute:
    """Is the Trainer's attribute `callback_handler`, and notes whose handler that is.

    A handler is not told its trainer, and a subclass may override any method that we could wrap. But every trainer
    reads this attribute to send an event.
    """

    users = 0

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None or (handler := vars(trainer).get("callback_handler")) is None:
            raise AttributeError("callback_handler")
        if handler not in _runs or _runs[handler].trainer() is not trainer:
            _runs[handler] = _Run(trainer)
        return handler

    def __set__(self, trainer: Any, handler: Any) -> None:
        vars(trainer)["callback_handler"] = handler


def follow_trainers(trainer_class: Any) -> Callable[[], None]:
    """Makes `trainer_of` know every Trainer that sends an event, until the function that it returns is called."""

    def stop() -> None:
        attribute.users -= 1
        if not attribute.users:
            del trainer_class.callback_handler

    attribute = trainer_class.callback_handler = vars(trainer_class).get("callback_handler") or _HandlerAttribute()
    attribute.users += 1
    return stop


def trainer_of(handler: Any) -> Any:
    return _runs[handler].trainer() if handler in _runs else None


def watch(patch: Patch, explain: Explain) -> None:
    """Checks the next step of every transformers Trainer, and the first of each later run, until `patch` is undone.

    `explain` is called with the patch and the trainer.
    """
    from transformers import Trainer
    from transformers.trainer_callback import CallbackHandler

    def leave() -> None:
        _watched.pop(patch, None)
        release(patch)

    _watched[patch] = explain
    _held.add(patch)
    for run in _runs.values():
        run.checked = run.patches = None
    patch.on_undo(leave)
    patch.on_undo(weakref.finalize(patch, follow_trainers(Trainer)))
    events = {"on_step_begin": _on_step_begin, "on_step_end": _on_step_end}
    _events.join(patch, [(CallbackHandler, event, ours) for event, ours in events.items()])


def release(patch: Patch) -> None:
    """Lets a patch be collected once nothing else refers to it."""
    _held.discard(patch)


def _on_step_begin(theirs: Any, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if (run := _runs.get(handler)) is not None and run.checked is not state:
        run.patches = _watched.keyrefs()
        begin_step(_watched)
    return theirs(handler, args, state, control, **kwargs)


def _on_step_end(theirs: Any, handler: Any, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
    if (run := _runs.get(handler)) is not None and run.patches is not None:
        patches = [patch for reference in run.patches if (patch := reference()) is not None and patch.is_active]
        run.checked, run.patches, trainer = state, None, run.trainer()

        def cause_of(patch: Patch) -> str | None:
            if (cause := _watched[patch](patch, trainer)) is not None:
                release(patch)
            return cause

        if language_models(trainer):  # A classifier or a reward model has no logits to save.
            check_step(patches, f"the loss in the first step of {type(trainer).__name__}", cause_of)
    return theirs(handler, args, state, control, **kwargs)


def language_models(trainer: Any) -> list[Any]:
    """Returns the transformers models with a language-model head that the trainer's model is or holds."""
    from transformers import PreTrainedModel

    models = (module for module in trainer.model.modules() if isinstance(module, PreTrainedModel))
    return [model for model in models if model.get_output_embeddings() is not None]


def trl_bases(trainer_class: type) -> set[str]:
    """Returns the names of TRL's classes that this one is or derives from."""
    return {base.__name__ for base in trainer_class.__mro__ if base.__module__.startswith("trl.")}


def is_from_trl(trainer: Any) -> bool:
    return bool(trl_bases(type(trainer)))
