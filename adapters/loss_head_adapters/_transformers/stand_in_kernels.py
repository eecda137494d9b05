"""The kernels' linear functions, taking the stand-ins of `stand_in_logits` in the place of hidden states and a head.

Each applies what the model and the caller have done to the logits, and counts the call on the patch. In a model that is
split over devices, the arguments move to the head's device, and the results to where the logits would be.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .lazy_logits import LazyLogits


def is_stand_in(logits: Any) -> bool:
    """Returns whether these functions can take `logits`. If not, `real(logits)` is a tensor, and was declined."""
    return isinstance(logits, LazyLogits) and logits._real is None and logits._projection.operands is not None


def logprobs(logits: LazyLogits, labels: Tensor | None = None, **options: Any) -> Any:
    """Returns the `TokenScores` of `linear_logprobs`."""
    return _run("linear_logprobs", logits, labels, **options)


def cross_entropy(logits: LazyLogits, labels: Tensor, **options: Any) -> Any:
    """Returns the `CrossEntropy` of `linear_cross_entropy`."""
    return _run("linear_cross_entropy", logits, labels, **options)


@torch.compiler.disable
def jsd(student: LazyLogits, teacher: LazyLogits, **options: Any) -> Any:
    """Returns the `Divergence` of `linear_jsd`."""
    if student.shape != teacher.shape:
        raise ValueError(f"the student's logits are {list(student.shape)}, but the teacher's are {list(teacher.shape)}")
    form, operands = teacher._form, teacher._projection.operands
    assert operands is not None
    with torch.no_grad():
        hidden, weight, bias, *_ = form.applied_to(operands).without_low_rank()
    own = {"teacher_bias": bias, "teacher_logit_scale": form.logit_scale, "teacher_softcap": form.softcap}
    return _run("linear_jsd", student, hidden, weight, **own, **options)


def own_loss(logits: LazyLogits) -> tuple[Tensor, Any] | None:
    """Returns the flat labels and the `CrossEntropy` of the last cross entropy that the kernels took of these logits.

    Its `per_token` has the entropy and the accuracy of the model's own loss, with no second projection.
    """
    return logits._projection.last_loss


@torch.compiler.disable
def _run(function: str, logits: LazyLogits, /, *args: Any, **options: Any) -> Any:
    projection = logits._projection
    assert projection.operands is not None
    device = projection.operands.weight.device
    args, options = moved(args, device), moved_options(options, device)
    return moved(projection.run(function, projection.operands, logits._form, args, options), logits.device)


def moved(value: Any, device: torch.device) -> Any:
    """Moves each tensor in a tuple, a dictionary or a result of the kernels."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def moved_options(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The kernels add to `weight_grad` in place, so a copy of it would lose the gradient."""
    return {name: value if name == "weight_grad" else moved(value, device) for name, value in options.items()}
