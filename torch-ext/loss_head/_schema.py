"""What the custom ops share: settings that travel as flat arguments, and the scores they return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ._table import Row, Wanted

# The optional scores, in the order in which the ops return them after `logprobs`.
OUTPUTS = ("entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs")
_COSTS = {
    "entropy": Wanted.ENTROPY,
    "is_top1": Wanted.TOP1,
    "mean_logits": Wanted.MEAN,
    "log_sum_sq_probs": Wanted.SQUARES,
}
_SCHEMA_TYPES = {
    "float": "float",
    "float | None": "float?",
    "int": "int",
    "int | None": "int?",
    "bool": "bool",
    "str": "str",
}


def schema(tensors: str, settings: Any, results: int) -> str:
    """An op that takes `tensors`, then the fields of the NamedTuple class `settings`, and returns only tensors."""
    types = {name: getattr(hint, "__forward_arg__", hint) for name, hint in settings.__annotations__.items()}
    fields = ", ".join(f"{_SCHEMA_TYPES[hint]} {name}" for name, hint in types.items())
    returns = ", ".join(["Tensor"] * results)
    return f"({tensors}, {fields}) -> ({returns})"


@functools.cache
def wanted_for(outputs: str, ids: bool) -> Wanted:
    """`outputs` is comma-separated: an op takes no list of strings on every torch that we support.

    `ids` says that some are scored against the whole vocabulary.
    """
    return Wanted(sum(flag for name, flag in _COSTS.items() if name in outputs.split(",")) + Wanted.TAIL * ids)


def without_gradient(outputs: str, scores: Sequence[Tensor]) -> list[Tensor]:
    """Of `collect_scores` and then `id_logprobs`, those that are not differentiable, or are only placeholders."""
    differentiable = {"entropy", "logsumexp"}.intersection(outputs.split(","))
    constant = [score for name, score in zip(OUTPUTS, scores[1:]) if name not in differentiable]
    return constant if "id_logprobs" in outputs.split(",") else [*constant, scores[-1]]


def collect_scores(outputs: str, like: Tensor, read: Callable[[Row], Tensor]) -> list[Tensor]:
    """`logprobs` and then OUTPUTS, each from `read`, or empty if it was not asked for: an op cannot return None."""
    scores = [read(Row.LOGPROBS)]
    for name in OUTPUTS:
        if name not in outputs.split(","):
            scores.append(like.new_empty(0))
        else:
            scores.append(read(Row.IS_TOP1) == 1 if name == "is_top1" else read(Row[name.upper()]))
    return scores
