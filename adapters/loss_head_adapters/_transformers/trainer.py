"""What a patch must know of transformers: when it needs dense logits, and why its Trainer may pass the patch by."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._patching.patch import Patch, SharedReplacements
from .._patching.replacing import module_of, stock
from .._patching.wrapping import is_patched
from .idle import is_from_trl, language_models

ASKED = "the caller asks for logits"
# These have an entry for each open block of `patch.logits()`, and for each running `generate`. They are not
# thread-local, because DataParallel's threads must see them.
wanting_logits: list[None] = []
generating: list[None] = []
_replacements = SharedReplacements()


@contextlib.contextmanager
def inside(blocks: list[None]) -> Iterator[None]:
    blocks.append(None)
    try:
        yield
    finally:
        blocks.pop()


def wrap_steps(patch: Patch) -> None:
    """Leaves `generate`, `predict` and `compute_metrics` their stock logits, and smooths labels on the kernels."""
    from transformers import GenerationMixin

    from .._logits import replace_helpers

    replace_helpers(patch)
    _replacements.join(patch, [(GenerationMixin, "generate", _generate)])
    if (module := sys.modules.get("transformers.trainer")) is not None:  # Importing it takes seconds.
        from transformers.trainer_pt_utils import LabelSmoother

        steps = (
            (module.Trainer, "evaluation_loop", _evaluation_loop),
            (module.Trainer, "prediction_step", _prediction_step),
        )
        _replacements.join(patch, [*steps, (LabelSmoother, "__call__", _smoothed_loss)])


def _evaluation_loop(
    theirs: Any,
    trainer: Any,
    dataloader: Any,
    description: str,
    prediction_loss_only: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A subclass may override either this or `prediction_step`."""
    is_loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    with contextlib.nullcontext() if is_loss_only else inside(wanting_logits):
        return theirs(trainer, dataloader, description, prediction_loss_only, *args, **kwargs)


def _prediction_step(
    theirs: Any, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.nullcontext() if prediction_loss_only else inside(wanting_logits):
        return theirs(trainer, model, inputs, prediction_loss_only, *args, **kwargs)


def _generate(theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
    with inside(generating):
        return theirs(*args, **kwargs)


def _smoothed_loss(
    theirs: Any, smoother: Any, model_output: Any, labels: Tensor, shift_labels: bool = False, **count: Any
) -> Tensor:
    """Takes the arguments of `LabelSmoother`. Only later releases pass `num_items_in_batch`."""
    from .._logits import is_deferred, linear_function

    logits = model_output["logits"] if isinstance(model_output, dict) else model_output[0]
    if not is_deferred(logits) or count.keys() - {"num_items_in_batch"}:  # The smoother's own reads then decline.
        return theirs(smoother, model_output, labels, shift_labels, **count)
    if labels.ndim == logits.ndim:
        labels = labels.squeeze(-1)
    if shift_labels:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    options = {"label_smoothing": smoother.epsilon, "ignore_index": smoother.ignore_index, **count}
    return linear_function("linear_cross_entropy", logits, labels, **options).loss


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
    if patch.step.declined is not None:
        return patch.step.declined
    if is_from_trl(trainer):
        return "it takes its loss from a head of TRL's own, which only patch_trl can serve"
    steps = (getattr(trainer, name) for name in ("compute_loss", "training_step"))
    is_stock = all(module_of(stock(getattr(step, "__func__", step))).startswith("transformers.") for step in steps)
    cause = "no call reached the patch" if is_stock else "its own code takes no gradient from the model's logits"
    return f"{cause}. If other code has replaced the model's forward, call patch_transformers again after it"
