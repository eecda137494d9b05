"""`ids`, `support` and `top_k`: the few selected columns of each token that are scored one by one.

Their logits come out of the projection's own tiles. In backward their entries of dZ are worked out in FP32 and written
over the dense ones, so that a difference of nearly equal probabilities is rounded once, after the subtraction.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Scored, Selected, Upstream
from .._common.options import Options
from .._common.records import Inputs
from .._common.terms import whole_terms
from .._common.tiling import round_up
from .._common.token_stats import IGNORED, LABEL_SLOT, NO_COLUMN, SUPPORT_SLOT, Stat
from .._common.window import places_in


def token_ids(inputs: Inputs) -> dict[str, Tensor]:
    """Returns those of `support` and `ids` that were given, in that order."""
    return {name: ids for name, ids in (("support", inputs.support), ("ids", inputs.ids)) if ids is not None}


def id_count(inputs: Inputs) -> int:
    return 0 if inputs.ids is None else inputs.ids.shape[1]


def new_packed(options: Options, inputs: Inputs, tokens: int) -> Tensor | None:
    """Allocates the three fields of `Selected` as one tensor, which an op can save. The label takes one more entry."""
    if not options.selects:
        return None
    width = sum(ids.shape[1] for ids in token_ids(inputs).values()) + options.top_k + 1
    # The padding starts each field on a multiple of 16 bytes, or Triton would compile again for some token counts.
    return inputs.hidden.new_zeros(3, tokens, round_up(width, 4), dtype=torch.int32)


def unpack(packed: Tensor, tokens: int) -> Selected:
    columns, slots, unscaled_logits = packed[:, :tokens]
    return Selected(columns, slots, unscaled_logits.view(torch.float32))


def list_selected(options: Options, inputs: Inputs, targets: Tensor, order: Tensor | None = None) -> Tensor | None:
    """Returns the packed, sorted columns of the tokens in `order`, whose targets are `targets`.

    The top k are not known yet. Their room is padding, at the end of each row.
    """
    if (packed := new_packed(options, inputs, targets.shape[0])) is None:
        return None
    selected = unpack(packed, len(targets))
    # An id outside the vocabulary has made its token's target INVALID, so any column will do for it.
    named = [ids.clamp(-2, options.sharding.vocab - 1).int() for ids in token_ids(inputs).values()]
    named = named if order is None else [ids[order] for ids in named]
    padding = targets.new_full((len(targets), packed.shape[2] - sum(ids.shape[1] for ids in named) - 1), -1)
    columns = torch.cat((padding, *named, targets[:, None]), 1)
    del named
    columns.masked_fill_((columns == -1) | (targets[:, None] == IGNORED), NO_COLUMN).clamp_min_(0)
    places = torch.empty_like(columns, dtype=torch.int64)
    torch.sort(columns, stable=True, dim=1, out=(selected.columns, places))

    count = id_count(inputs)
    selected.slots.copy_(places).sub_(columns.shape[1] - 1 - count).clamp_min_(SUPPORT_SLOT)
    selected.slots.masked_fill_(selected.slots == count, LABEL_SLOT)
    if options.top_k:
        selected.slots.add_(selected.slots >= 0, alpha=options.top_k)
    return packed


def _over_support(top_k: int, scores: Tensor, use_support: Tensor | None) -> Tensor:
    """Marks which of `scores`, one for each slot, are normalised over the support. The top k never are."""
    of_ids = torch.arange(scores.shape[1], device=scores.device) >= top_k
    return of_ids if use_support is None else of_ids & use_support[:, None]


def score_selected(
    backend: Backend, options: Options, scored: Scored, selected: Selected, ids: int, use_support: Tensor | None
) -> dict[str, Tensor]:
    """Returns `top_logprobs` and `id_logprobs`, as far as they are wanted. Under a support it rewrites LOGPROBS."""

    if options.excludes_ids:
        return {"id_logprobs": _excluded_logits(scored, selected, ids)}

    def scores(supported: bool) -> Tensor:
        out = scored.token_stats.new_zeros(len(scored.targets), options.top_k + ids)
        if len(out):
            backend.score_selected(scored._replace(supported=supported), selected, out)
        return out

    logprobs = scored.token_stats[Stat.LOGPROBS]
    whole_logprobs = None if use_support is None else logprobs.clone()
    by_slot = scores(options.supported)
    if options.supported and options.selects_from_vocab:
        by_slot = torch.where(_over_support(options.top_k, by_slot, use_support), by_slot, scores(False))
    if use_support is not None and whole_logprobs is not None:
        torch.where(use_support, logprobs, whole_logprobs, out=logprobs)
    if not (options.top_k and "id_logprobs" in options.outputs):
        return {name: by_slot for name in ("top_logprobs", "id_logprobs") if name in options.outputs}
    parts = (part.clone(memory_format=torch.contiguous_format) for part in by_slot.tensor_split([options.top_k], 1))
    return dict(zip(("top_logprobs", "id_logprobs"), parts))


def _excluded_logits(scored: Scored, selected: Selected, ids: int) -> Tensor:
    """Returns the logits of the ids. A row with no other column gets a `logsumexp` of -inf, and no other gradient."""
    token_stats, is_id = scored.token_stats, (selected.slots >= 0) & (selected.columns != NO_COLUMN)
    # The target is one of the ids only if those cover the vocabulary.
    has_no_target = token_stats[Stat.TARGET].isneginf() | (is_id & (selected.columns == scored.targets[:, None])).any(1)
    is_empty = (token_stats[Stat.MASS] == 0) & has_no_target & (scored.targets >= 0)
    token_stats[Stat.LOGPROBS : Stat.DRAW].masked_fill_(is_empty, 0)
    token_stats[Stat.LOGSUMEXP].masked_fill_(is_empty, -torch.inf)
    token_stats[Stat.OFFSET_PROB].masked_fill_(is_empty, 1)  # The row's scale must not vanish beside its ids' entries.
    logits, factor = selected.unscaled_logits, scored.transform.logit_factors
    logits = logits * (factor[:, None] if isinstance(factor, Tensor) else factor)
    by_slot = logits.new_zeros(len(logits), ids + 1).scatter_(1, torch.where(is_id, selected.slots, ids).long(), logits)
    return by_slot[:, :ids].contiguous()


class SelectedGradient(NamedTuple):
    """The selected columns' entries of dZ."""

    columns: Tensor
    entries: Tensor
    largest: Tensor  # This bounds the size of each token's entries.
    alone: bool  # All other columns have a gradient of 0.

    def of(self, order: Tensor) -> SelectedGradient:
        return SelectedGradient(self.columns[order], self.entries[order], self.largest[order], self.alone)

    def divide_(self, scale: Tensor) -> SelectedGradient:
        """Divides the entries by their rows' scales, in place."""
        self.entries.div_(scale[:, None]).masked_fill_(scale[:, None] == 0, 0)
        return self


def _slot_gradients(top_k: int, selected: Selected, grad_top: Tensor | None, grad_ids: Tensor | None) -> Tensor | None:
    """Returns the upstream gradient of each slot. There are fewer slots than selected columns."""
    grad_ids = grad_ids if grad_ids is not None and grad_ids.numel() else None
    if not top_k or (grad_top is None and grad_ids is None):
        return grad_ids
    by_slot = torch.zeros_like(selected.unscaled_logits)
    for first, grad in ((0, grad_top), (top_k, grad_ids)):
        if grad is not None:
            by_slot[:, first : first + grad.shape[1]] = grad
    return by_slot


def _parts(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    return torch.where(mask, values, 0), torch.where(mask, 0, values)


def _excluded_gradient(
    scored: Scored, selected: Selected, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Upstream, SelectedGradient]:
    """An excluded column's entry is its own upstream gradient, and the target's is the softmax's."""
    transform, is_id = scored.transform, (selected.slots >= 0) & (selected.columns != NO_COLUMN)
    # This gradient is a column of a wider one. Its copy is aligned, or Triton would compile again for a single token.
    logsumexp = torch.zeros_like(upstream.logprobs) if upstream.logsumexp is None else upstream.logsumexp.clone()
    upstream = upstream._replace(logsumexp=logsumexp)
    target = whole_terms(scored.token_stats, upstream, 1, transform).target
    assert target is not None
    own = torch.zeros_like(selected.unscaled_logits)
    if grad_ids is not None:
        factor = transform.tempered(transform.grad_factor)
        own = grad_ids.gather(1, selected.slots.clamp_min(0).long())
        own = own * (factor[:, None] if isinstance(factor, Tensor) else factor)
        own = own if transform.tanh_scale is None else own * (1 - selected.unscaled_logits.square())
    entries = torch.where(is_id, own, torch.where(selected.slots == LABEL_SLOT, target[:, None], 0))
    return upstream, SelectedGradient(selected.columns, entries, entries.abs().amax(1), alone=False)


def split_gradient(
    backend: Backend,
    options: Options,
    scored: Scored,
    selected: Selected,
    upstream: Upstream,
    grad_top: Tensor | None,
    grad_ids: Tensor | None,
    use_support: Tensor | None,
) -> tuple[Upstream, SelectedGradient]:
    """Returns the upstream gradient as the other columns see it, and the selected columns' entries."""
    if options.excludes_ids:
        return _excluded_gradient(scored, selected, upstream, grad_ids)
    top_k = options.top_k
    grads, logsumexp = _slot_gradients(top_k, selected, grad_top, grad_ids), upstream.logsumexp
    is_mixed = scored.supported and (use_support is not None or grad_top is not None)
    if not is_mixed:
        entries, largest, total = backend.selected_gradient(scored, selected, upstream, grads)
    else:
        # Entries are linear in the upstream gradient, so each of the two normalisers takes its own part of that.
        uses = torch.ones_like(scored.targets, dtype=torch.bool) if use_support is None else use_support
        label = _parts(upstream.logprobs, uses)
        slots = (None, None) if grads is None else _parts(grads, _over_support(top_k, grads, uses))
        entries, largest, _ = backend.selected_gradient(
            scored, selected, upstream._replace(logprobs=label[0]), slots[0]
        )
        whole = scored._replace(supported=False)
        more, more_largest, total = backend.selected_gradient(whole, selected, Upstream(label[1]), slots[1])
        entries, largest = entries.add_(more), largest + more_largest
    if is_mixed or not scored.supported:
        # Each score over the whole vocabulary is its logit less the logsumexp.
        logsumexp = -total if logsumexp is None else logsumexp - total
    alone = logsumexp is None and upstream.entropy is None
    others = Upstream(torch.zeros_like(total), upstream.entropy, logsumexp)
    return others, SelectedGradient(selected.columns, entries, largest, alone)


def put_in_block(backend: Backend, block: Tensor, cols: slice, columns: Tensor, entries: Tensor | None = None) -> None:
    """Writes the entries, or zeros, at those of the selected `columns` that lie in `cols`."""
    if (places := places_in(columns, cols)) is not None:
        columns, entries = columns.gather(1, places), None if entries is None else entries.gather(1, places)
    backend.put_selected(block, columns, entries, cols.start)
