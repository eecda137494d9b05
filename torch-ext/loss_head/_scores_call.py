"""The part of a call that the two logprob functions share: what is to be scored, and the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import _checks as check
from ._results import TokenScores
from ._schema import OUTPUTS


class Request(NamedTuple):
    """Checked, with the leading dimensions flattened."""

    labels: Tensor
    support: Tensor | None
    ids: Tensor | None
    ignore_index: int
    outputs: str
    labelled: bool


def score_request(
    name: str, rows: Tensor, vocab: int, labels: Any, support: Any, ids: Any, ignore_index: Any, outputs: Any
) -> Request:
    """`rows` is the argument called `name`, whose last dimension is not the tokens'."""
    names, ignore_index = check.outputs(outputs, ids is not None), check.integer("ignore_index", ignore_index)
    support = None if support is None else check.token_ids("support", support, name, rows)
    ids = None if ids is None else check.token_ids("ids", ids, name, rows)
    if labels is not None or ids is None:
        return Request(check.labels(labels, name, rows), support, ids, ignore_index, names, True)

    if "is_top1" in names.split(","):
        raise ValueError("outputs may name 'is_top1' only where there are labels, got labels=None")
    # Every token needs a target for its reference level. The first id is usually a likely one.
    return Request(ids[:, :1].sum(1).clamp(0, vocab - 1), support, ids, -1, names, False)


def shaped(scores: Tensor, shape: Sequence[int]) -> Tensor:
    return scores if len(shape) == 1 else scores.view(shape)


def token_scores(scores: Sequence[Tensor], request: Request, shape: Sequence[int]) -> TokenScores:
    """From the seven flat scores that an op returns."""
    asked = {
        name: shaped(score, shape) for name, score in zip(OUTPUTS, scores[1:]) if name in request.outputs.split(",")
    }
    if request.ids is not None:
        asked["id_logprobs"] = scores[6].view(*shape, request.ids.shape[1])
    return TokenScores(logprobs=shaped(scores[0], shape) if request.labelled else None, **asked)
