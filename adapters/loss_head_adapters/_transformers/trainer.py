"""What `patch_transformers` must know of the Trainer: when it needs logits, and why it may pass the patch by."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Sized
from typing import Any

from .._common.callers import calling_trainer
from .._idle import is_from_trl, language_models, option_cause
from .._patch import Patch, SharedReplacements, module_of, stock
from .models import language_model
from .wrapping import is_patched, patches_of

# These methods of a Trainer call the model, and so receive its outputs.
_STEPS = ("compute_loss", "prediction_step", "training_step")
_steps_of = operator.attrgetter(*_STEPS)
_CALLERS = frozenset({*_STEPS, "evaluation_loop"})
ASKED = "the caller asks for logits"
_USE_PATCH_TRL = "Use patch_trl, whose page lists the trainers that it serves in each release of TRL"
_replacements = SharedReplacements()


def wrap_steps(
    patch: Patch, with_logits: Callable[[], contextlib.AbstractContextManager[None]], wanting_logits: Sized
) -> None:
    """Makes the Trainer request logits for `compute_metrics` and `predict`, and smooth its labels on the kernels.

    It tells the model of neither. `wanting_logits` has an entry for each open block of `with_logits`.
    """
    from transformers import Seq2SeqTrainer, Trainer
    from transformers.trainer_pt_utils import LabelSmoother

    def compute_loss(theirs: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if type(getattr(trainer, "label_smoother", None)) is not LabelSmoother:
            return theirs(trainer, *args, **kwargs)
        call = functools.partial(theirs, trainer, *args, **kwargs)
        given = dict(zip(("model", "inputs"), args)) | kwargs
        inner = language_model(given.get("model"))
        patches = [] if inner is None else patches_of(inner)
        if not patches or "labels" not in given["inputs"] or getattr(trainer, "compute_loss_func", None) is not None:
            return call()
        if wanting_logits:
            patches[0]._count_declined(ASKED)
            return call()
        from .smoothing import with_smoothing_served

        return with_smoothing_served(call, trainer, given["model"], patches[0])

    def prediction_step(
        theirs: Any, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with contextlib.nullcontext() if prediction_loss_only else with_logits():
            return theirs(trainer, model, inputs, prediction_loss_only, *args, **kwargs)

    predictions = [(cls, "prediction_step", prediction_step) for cls in (Trainer, Seq2SeqTrainer)]
    _replacements.join(patch, [*predictions, (Trainer, "compute_loss", compute_loss)])


def trainer_may_read_logits(model: Any) -> bool:
    """Returns whether a Trainer is calling the model, with steps that are not transformers' own."""
    trainer = calling_trainer(inspect.currentframe(), _CALLERS)
    if trainer is None and getattr(model, "_is_replica", False):  # DataParallel runs it in a thread of its own.
        trainer = calling_trainer(sys._current_frames().get(threading.main_thread().ident or 0), _CALLERS)
    return trainer is not None and not all(map(_is_stock, _steps_of(trainer)))


def _is_stock(method: Any) -> bool:
    module = module_of(stock(getattr(method, "__func__", method)))
    return module in ("transformers.trainer", "transformers.trainer_seq2seq")


def idle_cause(model_class: type, patch: Patch, trainer: Any) -> str | None:
    """Says why `patch`, which was made for a model of `model_class`, has not served the trainer's loss."""
    models = language_models(trainer)
    if not any(is_patched(model, patch) for model in models):
        # A patch that has served its own model has nothing to say about one that another patch or program trains.
        is_similar = any(isinstance(model, model_class) for model in models)
        if any(map(is_patched, models)) or (patch.stats.served and not is_similar):
            return None
        if trainer.model_init is not None:
            return "model_init builds a new model for each run. Call patch_transformers inside model_init"
        return "its model is not the one that was patched. Call patch_transformers on the model that it trains"
    if getattr(trainer.args, "loss_type", None) in ("chunked_nll", "dft") and type(trainer).__name__ == "SFTTrainer":
        return f"loss_type={trainer.args.loss_type!r} does not use the model's own loss. {_USE_PATCH_TRL}"
    return option_cause(trainer) or _bypass_cause(patch, trainer)


def _bypass_cause(patch: Patch, trainer: Any) -> str:
    """Says how a trainer may have trained the patched model without the loss that the patch serves."""
    replaced = "If other code has replaced the model's forward, call patch_transformers again after it"
    if is_from_trl(trainer):
        return f"it does not train on the model's own loss, which alone patch_transformers serves. {_USE_PATCH_TRL}"
    if not all(_is_stock(getattr(trainer, name)) for name in ("compute_loss", "training_step")):
        return (
            "its own code takes the loss from full logits. "
            f"patch_transformers serves `outputs.loss`, in a call with labels outside `patch.logits()`. {replaced}"
        )
    if ASKED in patch.stats.declined:
        return f"patch_transformers serves nothing inside `patch.logits()`. {replaced}"
    return f"no call with labels reached the patch. {replaced}"
