"""The selected columns' logits, scores and entries of dZ. A run is a token's entries that name one column."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._common.blocks import Logits, Scored, Selected, Upstream
from .._common.terms import whole_terms
from .._common.tiling import row_index
from .._common.token_stats import IGNORED, LABEL_SLOT, LOWEST, NO_COLUMN, SUPPORT_SLOT, Stat
from .._common.window import places_in
from .gradients import non_target_gradient
from .scores import normaliser
from .slabs import as_column, row_spans, times_slope, to_unscaled_logits


def take_selected(selected: Selected, unscaled_logits: Tensor, first: int) -> None:
    """Copies into `selected` the unscaled logits of its columns that lie in a slab, which starts at column `first`."""
    columns, _, taken = selected
    if (places := places_in(columns, slice(first, first + unscaled_logits.shape[1]))) is not None:
        columns, taken = columns.gather(1, places), taken.gather(1, places)
    local = columns - first
    inside = local.clamp(0, unscaled_logits.shape[1] - 1)
    torch.where(inside == local, unscaled_logits.gather(1, inside.long()), taken, out=taken)
    if places is not None:
        selected.unscaled_logits.scatter_(1, places, taken)


def exclude_selected(columns: Tensor, targets: Tensor, unscaled_logits: Tensor, first: int) -> None:
    """Writes -inf at the selected columns of a slab, but for the targets."""
    columns = torch.where(columns == targets[:, None], NO_COLUMN, columns)
    put_selected(unscaled_logits, columns, torch.full_like(columns, -math.inf, dtype=torch.float32), first)


def read_selected(logits: Logits, selected: Selected) -> None:
    values = torch.atleast_2d(logits.values)
    for rows in row_spans(*selected.columns.shape):
        places = (place[:, None] for place in row_index(values, rows))
        inside = selected.columns[rows].clamp(0, logits.columns - 1)
        unscaled_logits = to_unscaled_logits(values[(*places, inside)].float(), logits.transform)
        selected.unscaled_logits[rows] = torch.where(inside == selected.columns[rows], unscaled_logits, 0)


def _run_starts(columns: Tensor) -> Tensor:
    return (columns != torch.nn.functional.pad(columns[:, :-1], (1, 0), value=-1)) & (columns != NO_COLUMN)


def _own_run_start(selected: Selected) -> Tensor:
    columns = selected.columns.contiguous()
    return torch.searchsorted(columns, columns)


def _members(scored: Scored, selected: Selected) -> Tensor:
    """Marks the first entry of each run that has a probability. Under a support, only its unmasked columns do."""
    starts = _run_starts(selected.columns)
    return (
        starts & (selected.slots == SUPPORT_SLOT) & (selected.unscaled_logits != -math.inf)
        if scored.supported
        else starts
    )


def _normaliser_stats(supported: bool) -> slice:
    """Returns the two rows of `token_stats` that hold the peak and the rest."""
    first = Stat.SUPPORT_PEAK if supported else Stat.SELECTED_PEAK
    return slice(first, first + 2)


def _pieces(scored: Scored, selected: Selected) -> list[tuple[slice, Scored, Selected]]:
    return [
        (rows, scored.of(rows), selected.of(rows))
        for rows in row_spans(len(selected.columns), 2 * selected.columns.shape[1])
    ]


def score_selected(scored: Scored, selected: Selected, id_logprobs: Tensor) -> None:
    for rows, (token_stats, _, transform, supported), piece in _pieces(scored, selected):
        members, mass, factor = _members(scored, piece), token_stats[Stat.MASS], transform.logit_factors
        if supported:
            unscaled_logits = torch.where(members, piece.unscaled_logits, -math.inf)
            peak = unscaled_logits.amax(1).clamp_min(LOWEST)
            gaps = (unscaled_logits - peak[:, None]) * as_column(factor)
            plain = rest = torch.where(gaps < 0, gaps.exp(), 0).sum(1) + ((gaps == 0).sum(1) - 1).clamp_min(0)
        else:
            # `plain` is the remainder that `finish` uses, so an id equal to the label gets the label's score. Only a
            # column at the peak needs the further digits that TAIL gives to `rest`.
            peak, plain = normaliser(token_stats, mass - 1, token_stats[Stat.TARGET], factor)
            beside_top = torch.where(mass < 1.5, token_stats[Stat.TAIL], mass - 1)
            rest = normaliser(token_stats, beside_top, token_stats[Stat.TARGET], factor)[1]
        # A token without a softmax, or with an invalid label or id, gets NaN even where its support alone is finite.
        peak = peak.masked_fill(token_stats[Stat.TARGET_PROB].isnan(), math.nan)
        token_stats[_normaliser_stats(supported)] = torch.stack((peak, rest))

        gaps = (torch.where(members, piece.unscaled_logits, -math.inf) - peak[:, None]) * as_column(factor)
        scores = gaps - torch.where(gaps == 0, rest.log1p()[:, None], plain.log1p()[:, None])
        scores = scores.gather(1, _own_run_start(piece)).masked_fill_(piece.columns == NO_COLUMN, 0)
        # SUPPORT_SLOT and LABEL_SLOT are negative, so their scores go to two spare columns in front of the ids'.
        by_slot = scores.new_zeros(len(scores), id_logprobs.shape[1] - LABEL_SLOT)
        by_slot.scatter_(1, piece.slots.long() - LABEL_SLOT, scores)
        id_logprobs[rows] = by_slot[:, -LABEL_SLOT:]
        if supported:
            token_stats[Stat.LOGPROBS] = by_slot[:, 0]


def _run_sums(selected: Selected, grad_logprobs: Tensor, grad_ids: Tensor | None) -> Tensor:
    """Returns the sum of each run's upstream gradients, at the run's first entry."""
    grads = torch.where(selected.slots == LABEL_SLOT, grad_logprobs[:, None], 0)
    if grad_ids is not None:
        grads = torch.where(selected.slots >= 0, grad_ids.gather(1, selected.slots.clamp_min(0).long()), grads)
    return torch.zeros_like(grads).scatter_add_(1, _own_run_start(selected), grads)


def selected_gradient(
    scored: Scored, selected: Selected, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    entries, total = torch.empty_like(selected.unscaled_logits), torch.empty_like(scored.token_stats[0])
    whole = whole_terms(scored.token_stats, upstream._replace(logprobs=torch.zeros_like(total)), 1, scored.transform)
    for rows, (token_stats, targets, transform, _), piece in _pieces(scored, selected):
        members, (peak, rest) = _members(scored, piece), token_stats[_normaliser_stats(scored.supported), :, None]
        grads = _run_sums(piece, upstream.logprobs[rows], None if grad_ids is None else grad_ids[rows])
        grads.masked_fill_(~members, 0)
        gaps = (torch.where(members, piece.unscaled_logits, -math.inf) - peak) * as_column(transform.logit_factors)
        # Where one column has most of the mass, 1 - p would cancel, so it is taken as `rest / (1 + rest)`.
        leads = (gaps == 0) & (rest < 1)
        total[rows], trailing = grads.sum(1), grads.masked_fill(leads, 0).sum(1, keepdim=True)
        own = torch.where(
            leads, (grads * rest - trailing) / (1 + rest), grads - gaps.exp() / (1 + rest) * total[rows, None]
        )
        own = times_slope(
            own.mul_(as_column(transform.tempered(transform.grad_factor))), piece.unscaled_logits, transform
        )
        terms = whole.of(rows)
        assert terms.target is not None
        shared = non_target_gradient(piece.unscaled_logits, terms, transform)
        own += torch.where(piece.columns == targets[:, None], terms.target[:, None], shared)
        entries[rows] = torch.where(_run_starts(piece.columns), own, 0)
    return (
        entries,
        torch.linalg.vector_norm(entries, torch.inf, dim=1),
        total.masked_fill_(scored.targets == IGNORED, 0),
    )


def put_selected(out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
    out = torch.atleast_2d(out)
    for rows in row_spans(*columns.shape):
        local, places = columns[rows] - first, [place[:, None] for place in row_index(out, rows)]
        writes = _run_starts(columns[rows]) & (local >= 0) & (local < out.shape[-1])
        values = torch.zeros_like(local, dtype=out.dtype) if entries is None else entries[rows].to(out.dtype)
        # Indexing by `writes` would be a sync. So the entries that should write nothing go to column 0 instead, and
        # carry the value that column 0 is to end up with.
        at_zero = writes & (local == 0)
        zeroth = torch.where(at_zero, values, 0).sum(1, keepdim=True)
        zeroth = torch.where(at_zero.any(1, keepdim=True), zeroth, out[..., 0][tuple(places)])
        out[(*places, torch.where(writes, local, 0))] = torch.where(writes, values, zeroth)
