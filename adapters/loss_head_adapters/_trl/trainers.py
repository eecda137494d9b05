"""Serves the trainers that compute their loss from logits. Their own code runs, on the `Logits` of their models."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from transformers import Trainer

from .._logits import IGNORED, Head, History, is_deferred, linear_function, replace_helpers
from .._patching.patch import Patch
from .._patching.seams import Seam, first_difference, with_real_logits
from .._transformers.forward import deferring
from .._transformers.idle import trl_bases
from .._transformers.models import language_model
from .._transformers.trainer import ASKED, wanting_logits

_Stock = Callable[..., Any]
# TRL's trainers call their models inside these methods, and so do the subclasses of other frameworks.
_METHODS = (
    "compute_loss",
    "get_batch_loss_metrics",
    "compute_ref_log_probs",
    "compute_reference_log_probs",
    "_get_per_token_logps_and_entropies",
    "_forward",
)
_MODELS = "model", "ref_model", "teacher_model"
# These say what a trainer is going to read, which spares its first step the passes that would find that out.
_PREFERENCE = History(outputs=frozenset({"mean_logits"}), learns=True, has_pieces=True, has_two_labels=True)
_EXPECTED = {
    "SFTTrainer": History(outputs=frozenset({"entropy"}), top_k=1),
    "DPOTrainer": History(has_labels=True),
    "KTOTrainer": History(has_labels=True),
    "ORPOTrainer": _PREFERENCE,
    "CPOTrainer": _PREFERENCE,
}


class LogitReaders:
    """Wraps the methods of those trainers for one patch. The classes in `fused` have a head of TRL's own instead."""

    def __init__(self, patch: Patch, fused: tuple[str, ...]) -> None:
        self._patch, self._fused = patch, fused
        self._heads: weakref.WeakKeyDictionary[nn.Module, Head] = weakref.WeakKeyDictionary()
        self._wrapped: weakref.WeakSet[type] = weakref.WeakSet()

    def wrap_imported(self) -> None:
        """Wraps the classes that exist now. We import none, because TRL warns of its experimental trainers."""
        bases = {base for cls in _subclasses(Trainer) if trl_bases(cls) for base in cls.__mro__}
        for base in bases.difference(Trainer.__mro__, self._wrapped):
            self._wrapped.add(base)
            if base.__name__ in self._fused and base.__module__.startswith("trl."):
                continue
            for name in _METHODS:
                if name in vars(base):
                    self._patch.replace(base, name, self._run)
            if "generalized_jsd_loss" in vars(base) and base.__name__ == "GKDTrainer":
                seam = _JSD._replace(module=base.__module__)
                if first_difference([seam]) is None:  # Otherwise its loss needs dense logits, and is declined.
                    seam.install(self._patch, None, with_real_logits)
        replace_helpers(self._patch)

    def _run(self, theirs: _Stock, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._patch.is_latest or _has_own_loss(trainer):
            return theirs(trainer, *args, **kwargs)
        if wanting_logits:
            self._patch.decline(ASKED, warn=False)
            return theirs(trainer, *args, **kwargs)
        # The model that the method is given may be a wrapper of the trainer's, such as DataParallel.
        models = *args[:1], *(getattr(trainer, name, None) for name in _MODELS)
        with contextlib.ExitStack() as stack:
            for inner, model in {language_model(model): model for model in reversed(models)}.items():
                if inner is not None:
                    stack.enter_context(deferring(model, self._head_of(inner, type(trainer))))
            return theirs(trainer, *args, **kwargs)

    def _head_of(self, model: nn.Module, trainer_class: type) -> Head:
        if model not in self._heads:
            known = (_EXPECTED[name] for name in trl_bases(trainer_class) if name in _EXPECTED)
            has_top_k = self._patch.loaded.kernels.takes("top_k")
            expected = next((reads for reads in known if has_top_k or not reads.top_k), None)
            self._heads[model] = Head(self._patch, expected=expected)
        return self._heads[model]


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _has_own_loss(trainer: Any) -> bool:
    """Returns whether the model's forward has been replaced by one that takes the loss without calling the head."""
    args, bases = getattr(trainer, "args", None), trl_bases(type(trainer))
    if "GKDTrainer" in bases:
        return getattr(trainer, "use_liger_gkd_loss", False)
    return "SFTTrainer" in bases and (
        getattr(args, "loss_type", None) == "chunked_nll" or trainer.args.use_liger_kernel
    )


def _generalized_jsd_loss(
    _: Any,
    theirs: _Stock,
    student_logits: Any,
    teacher_logits: Any,
    labels: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    reduction: str = "batchmean",
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """TRL 1.7 added `num_items_in_batch`, which the kernels take under the same name."""
    is_known = labels is not None and reduction == "batchmean" and not args and set(kwargs) <= {"num_items_in_batch"}
    if is_known and is_deferred(student_logits) and is_deferred(teacher_logits):
        options = {"mask": labels != IGNORED, "beta": beta, "temperature": temperature, **kwargs}
        return linear_function("linear_jsd", student_logits, teacher=teacher_logits, **options).loss
    why = "the other model of GKD has dense logits, or its loss has an option that the kernels lack"
    return with_real_logits(
        why, theirs, student_logits, teacher_logits, labels, beta, temperature, reduction, *args, **kwargs
    )


_JSD = Seam("", "GKDTrainer.generalized_jsd_loss", _generalized_jsd_loss, further=("num_items_in_batch",))
