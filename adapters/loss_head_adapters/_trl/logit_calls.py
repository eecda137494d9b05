"""Replaces the helpers of TRL's that would hand `Logits` to a kernel of their own, or take them in many pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._logits import is_deferred, linear_function
from .._patching.seams import with_real_logits

_Stock = Callable[..., Any]
IGNORED = -100


def selective_log_softmax(_: Any, theirs: _Stock, logits: Any, index: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not is_deferred(logits) or index.shape != logits.shape[:-1]:
        return theirs(logits, index, *args, **kwargs)
    return logits.float().log_softmax(-1).gather(-1, index.to(logits.device)[..., None]).squeeze(-1)


def entropy_from_logits(_: Any, theirs: _Stock, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_deferred(logits):
        return theirs(logits, *args, **kwargs)
    logprobs = logits.float().log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def generalized_jsd_loss(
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
