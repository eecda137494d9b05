"""What the two logprob functions share: the checks of what is to be scored, and their result."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.options import Sharding
from . import checks as check
from .results import TokenScores


def score_request(
    name: str,
    rows: Tensor,
    sharding: Sharding,
    labels: Any,
    *,
    outputs: Any,
    ids: Any,
    support: Any,
    use_support: Any,
    top_k: Any,
    ignore_index: Any,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns fields of `Inputs` and of `Options`. `rows` is the argument called `name`, with a row for each token."""
    top_k, ignore_index = check.top_k(top_k, sharding.vocab), check.integer("ignore_index", ignore_index)
    names = check.outputs(outputs, ids is not None, top_k > 0)
    support = None if support is None else check.token_ids("support", support, name, rows)
    ids = None if ids is None else check.token_ids("ids", ids, name, rows)
    if use_support is not None:
        if support is None:
            raise ValueError("use_support needs a support, got support=None")
        use_support = check.mask("use_support", use_support, name, rows)
        padding: Any = -1
        if use_support.dtype.is_signed:  # A row with a negative entry is filled with -2, which is a bad id.
            use_support, padding = use_support > 0, use_support[:, None] - 1
        use_support = use_support.bool()
        support = torch.where(use_support[:, None], support, padding)
    if labels is not None:
        labels, names = check.labels(labels, name, rows), ("logprobs", *names)
    else:
        _check_without_labels(outputs, names, support is not None)
        # Every token needs a target, which sets the offset of its exponentials. Any column gives the same scores, but
        # an unlikely one may trip the guard. So it is the first id where there is one.
        first = rows.new_zeros(rows.shape[:-1], dtype=torch.int64).reshape(-1) if ids is None else ids[:, :1].sum(1)
        labels, ignore_index = first.clamp(0, sharding.vocab - 1), -1
    fields = {"sharding": sharding, "ignore_index": ignore_index, "outputs": names, "top_k": top_k}
    fields.update(supported=support is not None, mixes_support=use_support is not None)
    return {"labels": labels, "support": support, "use_support": use_support, "ids": ids}, fields


def _check_without_labels(given: Any, names: Sequence[str], supported: bool) -> None:
    if not names or ("logprobs" in given and "id_logprobs" not in names):
        raise TypeError("labels must be a tensor unless outputs, ids or top_k ask only for other scores, got None")
    if "is_top1" in names:
        raise ValueError("outputs may name 'is_top1' only where there are labels, got labels=None")
    if supported and "id_logprobs" not in names:
        raise ValueError("support applies only to labels and ids, got labels=None and ids=None")


def shaped(scores: Any, shape: Sequence[int]) -> Any:
    """Gives per-token values, if there are any, the leading dimensions of the caller's tokens."""
    return scores if scores is None or len(shape) == 1 else scores.view((*shape, *scores.shape[1:]))


def shaped_scores(scores: TokenScores, shape: Sequence[int]) -> TokenScores:
    if len(shape) == 1:
        return scores
    return TokenScores(
        **{field.name: shaped(getattr(scores, field.name), shape) for field in dataclasses.fields(scores)}
    )
