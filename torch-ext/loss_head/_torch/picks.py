"""The picks' levels, scores and entries of dZ."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._primitives import Logits, Picks, Scored, Upstream
from .._table import IGNORED, INVALID, LABEL_SLOT, LOWEST, NO_COLUMN, SUPPORT_SLOT, Row
from .._terms import whole_terms
from .gradients import gradient_of
from .scores import normaliser
from .slabs import row_index, row_spans, times_slope, to_levels


def take_picks(picks: Picks, levels: Tensor, first: int) -> None:
    """Copies the levels of the picks in a slab whose first column is `first`."""
    local = picks.columns - first
    inside = local.clamp(0, levels.shape[1] - 1)
    torch.where(inside == local, levels.gather(1, inside.long()), picks.levels, out=picks.levels)


def read_picks(logits: Logits, picks: Picks) -> None:
    values = torch.atleast_2d(logits.values)
    for rows in row_spans(*picks.columns.shape):
        places = (place[:, None] for place in row_index(values, rows))
        inside = picks.columns[rows].clamp(0, logits.columns - 1)
        levels = to_levels(values[(*places, inside)].float(), logits.transform)
        picks.levels[rows] = torch.where(inside == picks.columns[rows], levels, 0)


def _run_starts(columns: Tensor) -> Tensor:
    return (columns != torch.nn.functional.pad(columns[:, :-1], (1, 0), value=-1)) & (columns != NO_COLUMN)


def _own_run_start(picks: Picks) -> Tensor:
    columns = picks.columns.contiguous()
    return torch.searchsorted(columns, columns)


def _members(scored: Scored, picks: Picks) -> Tensor:
    """The starts of the runs that have a probability."""
    starts = _run_starts(picks.columns)
    return starts & (picks.slots == SUPPORT_SLOT) & (picks.levels != -math.inf) if scored.supported else starts


def _pieces(scored: Scored, picks: Picks) -> list[tuple[slice, Scored, Picks]]:
    return [
        (rows, scored._replace(table=scored.table[:, rows], targets=scored.targets[rows]), picks.of(rows))
        for rows in row_spans(len(picks.columns), 2 * picks.columns.shape[1])
    ]


def score_picks(scored: Scored, picks: Picks, id_logprobs: Tensor) -> None:
    for rows, (table, targets, transform, supported), piece in _pieces(scored, picks):
        members, mass = _members(scored, piece), table[Row.MASS]
        if supported:
            levels = torch.where(members, piece.levels, -math.inf)
            peak = levels.amax(1).clamp_min(LOWEST)
            gaps = (levels - peak[:, None]) * transform.gain
            plain = rest = torch.where(gaps < 0, gaps.exp(), 0).sum(1) + ((gaps == 0).sum(1) - 1).clamp_min(0)
        else:
            # The label's score comes from `plain`, as in `finish`. Only a pick at the peak needs more digits.
            peak, plain = normaliser(table, mass - 1, table[Row.TARGET], transform.gain)
            beside_top = torch.where(mass < 1.5, table[Row.TAIL], mass - 1)
            rest = normaliser(table, beside_top, table[Row.TARGET], transform.gain)[1]
        peak = peak.masked_fill(targets == INVALID, math.nan)
        table[Row.PICKS_PEAK], table[Row.PICKS_REST] = peak, rest

        gaps = (torch.where(members, piece.levels, -math.inf) - peak[:, None]) * transform.gain
        scores = gaps - torch.where(gaps == 0, rest.log1p()[:, None], plain.log1p()[:, None])
        scores = scores.gather(1, _own_run_start(piece)).masked_fill_(piece.columns == NO_COLUMN, 0)
        # The two slots that are no id's go to two spare columns in front.
        by_slot = scores.new_zeros(len(scores), id_logprobs.shape[1] - LABEL_SLOT)
        by_slot.scatter_(1, piece.slots.long() - LABEL_SLOT, scores)
        id_logprobs[rows] = by_slot[:, -LABEL_SLOT:]
        if supported:
            table[Row.LOGPROBS] = by_slot[:, 0]


def _run_sums(picks: Picks, grad_logprobs: Tensor, grad_ids: Tensor | None) -> Tensor:
    """The upstream gradients of each run, summed at its start."""
    grads = torch.where(picks.slots == LABEL_SLOT, grad_logprobs[:, None], 0)
    if grad_ids is not None:
        grads = torch.where(picks.slots >= 0, grad_ids.gather(1, picks.slots.clamp_min(0).long()), grads)
    return torch.zeros_like(grads).scatter_add_(1, _own_run_start(picks), grads)


def picks_gradient(
    scored: Scored, picks: Picks, upstream: Upstream, grad_ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    entries, total = torch.empty_like(picks.levels), torch.empty_like(scored.table[0])
    whole = whole_terms(scored.table, upstream._replace(logprobs=torch.zeros_like(total)), 1, scored.transform)
    for rows, (table, targets, transform, _), piece in _pieces(scored, picks):
        members, rest = _members(scored, piece), table[Row.PICKS_REST, :, None]
        grads = _run_sums(piece, upstream.logprobs[rows], None if grad_ids is None else grad_ids[rows])
        grads.masked_fill_(~members, 0)
        gaps = (torch.where(members, piece.levels, -math.inf) - table[Row.PICKS_PEAK, :, None]) * transform.gain
        # Where one pick has most of the mass, its 1 - p is the others' mass and not a subtraction.
        leads = (gaps == 0) & (rest < 1)
        total[rows], trailing = grads.sum(1), grads.masked_fill(leads, 0).sum(1, keepdim=True)
        own = torch.where(
            leads, (grads * rest - trailing) / (1 + rest), grads - gaps.exp() / (1 + rest) * total[rows, None]
        )
        own = times_slope(own.mul_(transform.chain), piece.levels, transform)
        own += gradient_of(piece.levels, piece.columns, targets, whole.of(rows), transform)
        entries[rows] = torch.where(_run_starts(piece.columns), own, 0)
    return (
        entries,
        torch.linalg.vector_norm(entries, torch.inf, dim=1),
        total.masked_fill_(scored.targets == IGNORED, 0),
    )


def put_picks(out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
    out = torch.atleast_2d(out)
    for rows in row_spans(*columns.shape):
        local, places = columns[rows] - first, [place[:, None] for place in row_index(out, rows)]
        writes = _run_starts(columns[rows]) & (local >= 0) & (local < out.shape[-1])
        values = torch.zeros_like(local, dtype=out.dtype) if entries is None else entries[rows].to(out.dtype)
        # Selecting the writes would be a sync. The others go to column 0, with the value that it is to have.
        at_zero = writes & (local == 0)
        zeroth = torch.where(at_zero, values, 0).sum(1, keepdim=True)
        zeroth = torch.where(at_zero.any(1, keepdim=True), zeroth, out[..., 0][tuple(places)])
        out[(*places, torch.where(writes, local, 0))] = torch.where(writes, values, zeroth)
