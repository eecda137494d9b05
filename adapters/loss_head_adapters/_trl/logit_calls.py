"""Serves the calls that TRL's trainers make on logits, when those are stand-ins.

The functions that take `theirs` replace functions of TRL's. The others replace operations of torch's, and return
`NotImplemented` for a call that they do not know, which the stand-in then handles by itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._patch import Patch
from .._transformers.lazy_logits import LazyLogits, real
from .._transformers.stand_in_kernels import is_stand_in, jsd
from .token_scores import IGNORED, token_scores

_Stock = Callable[..., Any]
# The trainers log these after they have taken their logprobs. The same projection gives them at almost no cost.
_LOGGED = ("entropy", "is_top1", "mean_logits")
_UNKNOWN_CALL = "the trainer asks its logits for something that the kernels do not compute"


def selective_log_softmax(
    patch: Patch, theirs: _Stock, logits: Any, index: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if args or kwargs or not is_stand_in(logits) or index.shape != logits.shape[:-1]:
        return theirs(real(logits, _UNKNOWN_CALL), index, *args, **kwargs)
    return token_scores(logits, "logprobs", index, _LOGGED)


def entropy_from_logits(patch: Patch, theirs: _Stock, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_stand_in(logits) or torch.is_grad_enabled():
        return theirs(real(logits, _UNKNOWN_CALL), *args, **kwargs)
    return token_scores(logits, "entropy")


def generalized_jsd_loss(
    patch: Patch,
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
    if is_known and is_stand_in(student_logits) and is_stand_in(teacher_logits):
        options = {"mask": labels != IGNORED, "beta": beta, "temperature": temperature, **kwargs}
        return jsd(student_logits, teacher_logits, **options).loss
    why = "GKD has the other model's full logits, or options that the kernels lack"
    return theirs(*real((student_logits, teacher_logits), why), labels, beta, temperature, reduction, *args, **kwargs)


def cross_entropy(logits: LazyLogits, target: Tensor, **options: Any) -> Any:
    """Takes the loss from the tokens' logprobs, which a preference trainer goes on to ask for."""
    defaults = {"ignore_index": IGNORED, "reduction": "mean", "label_smoothing": 0.0}
    is_plain = all(value is None or (name in defaults and value == defaults[name]) for name, value in options.items())
    if not is_plain or logits.ndim != 2 or target.shape != logits.shape[:-1]:
        return NotImplemented
    target = target.to(logits.device)
    return -token_scores(logits, "logprobs", target, _LOGGED).sum() / (target != IGNORED).sum().clamp_min(1)


def mean(logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or (torch.is_grad_enabled() and not logits._form.is_detached):
        return NotImplemented
    return token_scores(logits, "mean_logits").mean()


def argmax(logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    return _Predictions(logits) if _is_over_vocabulary(logits, args, kwargs) else NotImplemented


def log_softmax(logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    return _Logprobs(logits) if _is_over_vocabulary(logits, args, kwargs) else NotImplemented


def _is_over_vocabulary(logits: LazyLogits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return set(kwargs) <= {"dim"} and [*args, *kwargs.values()] in ([-1], [logits.ndim - 1])


class _Predictions:
    """Stands for an argmax that is only compared with the labels, as SFT's accuracy is. The loss has done that."""

    def __init__(self, logits: LazyLogits) -> None:
        self._logits = logits

    def __eq__(self, labels: Any) -> Any:
        return token_scores(self._logits, "is_top1", labels)


class _Logprobs:
    """Stands for a log-softmax from which one entry of each token is taken, as in online DPO."""

    def __init__(self, logits: LazyLogits) -> None:
        self._logits = logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, others, kwargs = args[0]._logits, args[1:], kwargs or {}
        takes_one = function is torch.take_along_dim and others[0].shape == (*logits.shape[:-1], 1)
        if takes_one and _is_over_vocabulary(logits, others[1:], kwargs):
            return token_scores(logits, "logprobs", others[0].squeeze(-1)).unsqueeze(-1)
        return function(real(logits, _UNKNOWN_CALL).log_softmax(-1), *others, **kwargs)
