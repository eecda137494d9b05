"""When `loss-head run` patches a transformers Trainer, and with which adapter."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from .. import _idle, _trl
from .._common.callers import calling_trainer
from .._patch import replace
from .._transformers import ModelPatch, patch_transformers
from .._transformers.models import language_model
from .._transformers.wrapping import is_patched
from .patcher import Patcher

_trl_fault = functools.cache(_trl.release_fault)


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

    def on_train_begin(theirs: Any, *args: Any, **kwargs: Any) -> Any:
        if (trainer := calling_trainer(inspect.currentframe())) is not None:
            _patch_trainer(patcher, trainer)
        return theirs(*args, **kwargs)

    def evaluate(theirs: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        _patch_trainer(patcher, trainer)
        return theirs(trainer, *args, **kwargs)

    # A subclass may override the whole training loop, but it still sends the event.
    replace(module.CallbackHandler, "on_train_begin", on_train_begin, lambda: True)
    replace(module.Trainer, "evaluate", evaluate, lambda: True)


def _patch_trl(patcher: Patcher, trainer_class: type) -> bool:
    """Returns whether `patch_trl` serves this class, and if so makes sure that it is on."""
    if not _idle.trl_bases(trainer_class) or _trl_fault() is not None or not _trl.serves(trainer_class):
        return False
    patcher.ensure(_trl.patch_trl, [patch for patch in _idle._watched if not isinstance(patch, ModelPatch)])
    return True


def _patch_trainer(patcher: Patcher, trainer: Any) -> None:
    if _patch_trl(patcher, type(trainer)) and not _may_take_the_models_loss(trainer):
        return
    if (model := language_model(trainer.model)) is None:
        return  # A classifier or a reward model has no logits to save.
    if (fault := _trl_fault() if _idle.is_from_trl(trainer) else None) is not None:
        # TRL's fused head bypasses the model's own loss, and only that can `patch_transformers` serve.
        has_substitute = not _trl.has_fused_head() or _may_take_the_models_loss(trainer)
        patcher.refused(fault, has_substitute=has_substitute)
        if not has_substitute:
            return
    present = [patch for patch in _idle._watched if is_patched(model, patch)]
    # The program was not written for this patch, so any of its callbacks or later calls may read the logits.
    patcher.ensure(patch_transformers, present, model, logits="on_demand")
    for patch, explain in list(_idle._watched.items()) if fault is not None else ():
        if is_patched(model, patch) and patch not in present:
            _idle._watched[patch] = functools.partial(_without_patch_trl, explain)


def _without_patch_trl(explain: _idle.Explain, patch: Any, trainer: Any) -> str | None:
    """Keeps the idle check from advising `patch_trl`, which refuses the installed release."""
    cause = explain(patch, trainer)
    if cause is not None and "patch_trl" in cause:
        return f"it does not train on the model's own loss, and {_trl_fault()}"
    return cause


def _may_take_the_models_loss(trainer: Any) -> bool:
    """A subclass of TRL's trainer may bypass TRL's loss. Under `chunked_nll` the model's own loss is TRL's too."""
    home = getattr(trainer.compute_loss, "__module__", None) or ""
    return not home.startswith(("trl.", "transformers.")) and getattr(trainer.args, "loss_type", None) != "chunked_nll"
