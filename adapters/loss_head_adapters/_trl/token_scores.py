"""Remembers the scores of each token of a forward, because a trainer asks its logits several things in turn.

The first question gets the answers to the later ones from the same projection. A later one then projects only the
tokens that the first has left out.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._transformers.lazy_logits import LazyLogits, Projection
from .._transformers.stand_in_kernels import logprobs, moved, own_loss

IGNORED = -100
# For each score's name: the label with which each token was scored, or `IGNORED` if it was not, and the scores.
_Known = dict[str, tuple[Tensor, Tensor]]
_known: weakref.WeakKeyDictionary[Projection, dict[Any, _Known]] = weakref.WeakKeyDictionary()


def token_scores(logits: LazyLogits, name: str, labels: Tensor | None = None, also: tuple[str, ...] = ()) -> Tensor:
    """Returns the field `name` of the tokens' `TokenScores`. Only "logprobs" has a gradient.

    Without `labels` every token is scored. `also` names the fields that the trainer will ask for later.
    """
    tokens, count = _tokens_of(logits)
    known = _known_of(logits, count)
    learns = name == "logprobs" and torch.is_grad_enabled() and not logits._form.is_detached
    key = "logprobs with a gradient" if learns else name
    if labels is None:
        wanted, is_missing = torch.zeros_like(tokens), _labels_of(known, key, tokens) == IGNORED
    else:
        wanted = labels.to(tokens)
        is_missing = (_labels_of(known, key, tokens) != wanted) & (wanted != IGNORED)
    # A loss always runs the kernels, so that every rank's backward reaches the same parameters.
    if learns or key not in known or is_missing.any():
        outputs = [output for output in dict.fromkeys((name, *also)) if output != "logprobs"]
        with torch.set_grad_enabled(learns):
            scores = logprobs(logits, wanted.masked_fill(~is_missing, IGNORED), outputs=outputs)
        new = {output: getattr(scores, output).detach() for output in outputs} | {key: getattr(scores, name)}
        for output, values in new.items():
            _remember(known, output, count, tokens, wanted, values, is_missing)
    return known[key][1][tokens].masked_fill(wanted == IGNORED, 0)


def _tokens_of(logits: LazyLogits) -> tuple[Tensor, int]:
    """Returns the place of each of these tokens among all that the head was given, and the number of those."""
    operands = logits._projection.operands
    assert operands is not None
    shape = operands.hidden.shape[:-1]
    tokens = torch.arange(shape.numel(), device=logits.device).view(*shape, 1)
    for move in logits._form.moves:
        tokens = move(tokens)
    return tokens.squeeze(-1), shape.numel()


def _known_of(logits: LazyLogits, count: int) -> _Known:
    """Returns what is known of logits with this scale and softcap. The model's own loss has scored most tokens."""
    form, transforms = logits._form, _known.setdefault(logits._projection, {})
    key = form.scale, form.softcap, form.shape[-1], form.bias, form.device
    if not transforms and (loss := own_loss(logits)) is not None and len(loss[0]) == count:
        labels, scores = moved((loss[0], loss[1].per_token), form.device)
        labels = labels.masked_fill(scores.entropy == 0, IGNORED)  # Ignored tokens have 0.
        transforms[key] = {"entropy": (labels, scores.entropy), "is_top1": (labels, scores.is_top1)}
    return transforms.setdefault(key, {})


def _labels_of(known: _Known, name: str, tokens: Tensor) -> Tensor:
    return known[name][0][tokens] if name in known else torch.full_like(tokens, IGNORED)


def _remember(
    known: _Known, name: str, count: int, tokens: Tensor, labels: Tensor, values: Tensor, is_new: Tensor
) -> None:
    before = known.get(name) or (tokens.new_full((count,), IGNORED), values.new_zeros(count))
    all_labels, all_values = (
        old.index_put((tokens,), torch.where(is_new, new, old[tokens])) for old, new in zip(before, (labels, values))
    )
    known[name] = all_labels, all_values
