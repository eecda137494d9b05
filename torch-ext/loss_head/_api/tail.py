"""`tail_logprob`: the log-probability of all the tokens outside a row's ids.

One minus the ids' probabilities would lose every digit of a small tail. So the op leaves the ids out of its softmax,
and returns their logits beside the `logsumexp` of the other columns. Those few numbers give all the scores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._common.options import Options
from .._common.records import Inputs, Outputs
from .results import TokenScores

Run = Callable[[Options, Inputs], Outputs]
_IN_ONE_PASS = ("logprobs", "entropy", "logsumexp", "id_logprobs", "tail_logprob")


def run_scores(run: Run, options: Options, inputs: Inputs) -> TokenScores:
    """Returns the flat scores that `options.outputs` names."""
    if "tail_logprob" not in options.outputs:
        outputs = run(options, inputs)
        return TokenScores(**{"logprobs": None, **{name: getattr(outputs, name) for name in options.outputs}})
    if not options.supported and not [name for name in options.outputs if name not in _IN_ONE_PASS]:
        return _with_tail(run, options, inputs)
    return _in_two_passes(run, options, inputs)


def _in_two_passes(run: Run, options: Options, inputs: Inputs) -> TokenScores:
    """The top k, a support and the metrics need the whole softmax, so they take a pass before the tail's.

    Near a teacher the gradients of the ids and of the tail nearly cancel. The second pass therefore gives every score
    that it can, so that they cancel before anything is rounded or sampled.
    """
    later = [name for name in options.outputs if name in (("tail_logprob",) if options.supported else _IN_ONE_PASS)]
    earlier, is_of_top = tuple([name for name in options.outputs if name not in later]), inputs.ids is None
    first = options._replace(outputs=earlier, inplace_backward=False, donates=False)
    first = first._replace(entropy_grad=options.entropy_grad and "entropy" in earlier)
    given = inputs if "id_logprobs" in earlier else inputs._replace(ids=None)
    if options.supported or (options.top_k and not is_of_top):
        # Both passes have a gradient. Neither may overwrite what the other needs, or judge a row by its own part.
        scores = run_scores(run, first._replace(grad_tolerance=0.0), given)
        options = options._replace(inplace_backward=False, donates=False, grad_tolerance=0.0)
    else:
        with torch.no_grad():
            scores = run_scores(run, first.without_gradients(), given._replace(grad_buffer=None))
    options = options._replace(outputs=(*later, "id_logprobs") if is_of_top else tuple(later), top_k=0)
    options = options._replace(
        supported=False, mixes_support=False, entropy_grad=options.entropy_grad and "entropy" in later
    )
    inputs = inputs._replace(ids=scores.top_ids if is_of_top else inputs.ids, support=None, use_support=None)
    second = _with_tail(run, options, inputs)
    top = {"top_logprobs": second.id_logprobs} if is_of_top else {}
    return dataclasses.replace(scores, **{name: getattr(second, name) for name in later}, **top)


def _with_tail(run: Run, options: Options, inputs: Inputs) -> TokenScores:
    ids, labels, names = inputs.ids, inputs.labels, options.outputs
    assert ids is not None and labels is not None  # noqa: PT018
    scored, count = labels.long() != options.ignore_index, ids.shape[1]
    # The label is one more column to leave out. As an id, -1 would be padding, so that bad label becomes another.
    label = torch.where(labels == -1, -2, labels) if "logprobs" in names else torch.full_like(labels, -1)
    named = torch.cat((ids.long(), label.long()[:, None]), 1)
    columns, places = named.sort(dim=1, stable=True)
    is_first = (columns != torch.nn.functional.pad(columns[:, :-1], (1, 0), value=-1)) & (columns != -1)
    distinct = torch.where(is_first, columns, -1)

    own = (*(["entropy"] if "entropy" in names else []), "logsumexp", "id_logprobs")
    targets = torch.where(scored, _first_absent(distinct, options.sharding.vocab), -1)
    options = options._replace(outputs=own, excludes_ids=True, ignore_index=-1)
    others = run(options, inputs._replace(labels=targets, ids=distinct))
    assert others.id_logprobs is not None and others.logsumexp is not None  # noqa: PT018

    # Each distinct column is one part of the vocabulary, and all the other columns together are the last part.
    logits = torch.where(is_first & scored[:, None], others.id_logprobs, -torch.inf)
    parts, logsumexp = _log_softmax(torch.cat((logits, others.logsumexp[:, None]), 1))
    by_name = torch.where(named == -1, 0, parts.gather(1, torch.searchsorted(columns, named)))
    is_label_alone = (is_first & (places == count)).any(1)
    scores = {"logprobs": by_name[:, count].clone(), "id_logprobs": by_name[:, :count].clone(), "logsumexp": logsumexp}
    scores["tail_logprob"] = _log_add_exp(parts[:, -1], torch.where(is_label_alone, by_name[:, count], -torch.inf))
    if others.entropy is not None:
        probs = parts.exp()
        scores["entropy"] = probs[:, -1] * others.entropy - (probs * parts.masked_fill(parts.isneginf(), 0)).sum(1)
    scores = {
        name: torch.where(scored if name != "id_logprobs" else scored[:, None], scores[name], 0) for name in names
    }
    return TokenScores(**{"logprobs": None, **scores})


def _first_absent(columns: Tensor, vocab: int) -> Tensor:
    """Returns the first id that is not among each row's `columns`, because the op needs such a target.

    If the columns cover the whole vocabulary, it returns the last id.
    """
    bins = columns.shape[1] + 1
    present = columns.new_zeros(columns.shape[0], bins + 2).scatter(1, columns.clamp(-1, bins) + 1, 1)
    return present[:, 1:-1].argmin(1).clamp_max(vocab - 1)


def _log_softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Also returns the `logsumexp`. The highest entry's 1 is kept apart, so a confident token keeps its digits."""
    place = logits.argmax(1, keepdim=True)
    top, is_top = logits.gather(1, place), torch.arange(logits.shape[1], device=logits.device) == place
    gaps = torch.where(is_top, 0, logits - top)
    log_norm = torch.where(is_top, 0, gaps.exp()).sum(1, keepdim=True).log1p()
    return gaps - log_norm + 0 * top.detach(), (top + log_norm)[:, 0]  # The product gives the top any NaN of its own.


def _log_add_exp(first: Tensor, second: Tensor) -> Tensor:
    """This is `torch.logaddexp`, without that function's gradient of NaN where both arguments are -inf."""
    is_absent = second.isneginf()
    return torch.where(is_absent, first, torch.logaddexp(first, second.masked_fill(is_absent, 0)))
