"""Serves the Trainer's `label_smoothing_factor`, under which it keeps the labels from the model and smooths logits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._patch import Patch, shadowed
from .stand_in_kernels import cross_entropy, is_stand_in
from .stand_ins import stand_in_logits, with_readable_outputs


def with_smoothing_served(compute_loss: Callable[[], Any], trainer: Any, model: Any, patch: Patch) -> Any:
    """Runs the Trainer's own `compute_loss`. If that returns the model's outputs too, they have logits on demand."""
    smoother = functools.partial(_smoothed_loss, trainer.label_smoother)
    with stand_in_logits(model, patch), shadowed(trainer, "label_smoother", smoother):
        result = compute_loss()
    return with_readable_outputs(result)


def _smoothed_loss(theirs: Any, outputs: Any, labels: Tensor, shift_labels: bool = False, **count: Any) -> Tensor:
    """Takes the arguments of the `LabelSmoother` that is `theirs`. Only later releases pass `num_items_in_batch`."""
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
    if not is_stand_in(logits) or count.keys() - {"num_items_in_batch"}:  # The smoother's reads then decline the call.
        return theirs(outputs, labels, shift_labels, **count)
    if labels.ndim == logits.ndim:
        labels = labels.squeeze(-1)
    if shift_labels:
        logits, labels = logits[..., :-1, :], labels[..., 1:]
    return cross_entropy(logits, labels, label_smoothing=theirs.epsilon, ignore_index=theirs.ignore_index, **count).loss
