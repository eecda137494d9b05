"""When `loss-head run` patches a transformers Trainer, and with which adapter."""

from __future__ import annotations

import functools
from typing import Any

from .._patching.replacing import replace
from .._patching.wrapping import is_patched
from .._transformers import TRANSFORMERS, idle, patch_transformers
from .._transformers.models import language_model
from .._trl import TRL, patch_trl, serves
from .models import models_of
from .patcher import Patcher


def hook_construction(module: Any, patcher: Patcher) -> None:
    """Patches TRL before a trainer's `__init__`, which may already score tokens or refuse a head that we serve."""
    base = module.Trainer

    @functools.wraps(base.__init__)  # `inspect.signature(Trainer)` looks at `__new__` first.
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:  # A worker that unpickles a trainer passes neither, and needs no kernels.
            _patch_trl(patcher, cls)
        return super(base, cls).__new__(cls)  # type: ignore[arg-type, misc]

    base.__new__ = staticmethod(new)


def hook_runs(module: Any, patcher: Patcher) -> None:
    """Patches a model when its trainer starts, because only then is it final, as under `model_init`."""

    def on_train_begin(theirs: Any, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (trainer := idle.trainer_of(handler)) is not None:
            _patch_trainer(patcher, trainer)
        return theirs(handler, *args, **kwargs)

    def evaluate(theirs: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        _patch_trainer(patcher, trainer)
        return theirs(trainer, *args, **kwargs)

    idle.follow_trainers(module.Trainer)
    models_of(patcher).meet_trainers()
    # A subclass may override the whole training loop, but it still sends the event.
    replace(module.CallbackHandler, "on_train_begin", on_train_begin, lambda: True)
    replace(module.Trainer, "evaluate", evaluate, lambda: True)


def _patch_trl(patcher: Patcher, trainer_class: type) -> bool:
    """Returns whether `patch_trl` serves this class, and if so makes sure that it is on."""
    if not idle.trl_bases(trainer_class) or patcher.fault_of(TRL) is not None or not serves(trainer_class):
        return False
    patcher.ensure(patch_trl, TRL.patches)
    return True


def _patch_trainer(patcher: Patcher, trainer: Any) -> None:
    if _patch_trl(patcher, type(trainer)):
        return
    if (model := language_model(trainer.model)) is None:
        return  # A classifier or a reward model has no logits to save.
    if idle.is_from_trl(trainer) and (fault := patcher.fault_of(TRL)) is not None:
        patcher.refused(fault, has_substitute=True)
    present = [patch for patch in TRANSFORMERS.patches if is_patched(model, patch)]
    patcher.ensure(patch_transformers, present, model)
