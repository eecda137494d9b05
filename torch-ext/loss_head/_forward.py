"""The forward loop of each plan. It fills the table and the stash.

The first projection is launched for all of its rows, before the count of scored tokens has arrived.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ._head import Head, columns_of
from ._objective import Objective
from ._plan import Strategy
from ._primitives import Block, Kept, Terms
from ._table import ELSEWHERE, Row
from ._terms import FP16_CEILING, lift_to_top, top_level

_SAMPLED_COLUMNS = 256


def run_forward(head: Head, objective: Objective, token_weights: Tensor | None) -> None:
    """`objective` and `token_weights` matter only where gradients are formed here."""
    if head.plan.strategy is Strategy.FROZEN:
        _score_and_sum(head)
    elif head.plan.strategy is Strategy.CHUNKS:
        _score_and_form(head, objective, token_weights)
    else:
        _score(head)
    head.tokens.settle()


def _strips(head: Head) -> Iterator[tuple[slice, Block, Tensor]]:
    """Each span of tokens, with its block of all columns and its part of the table."""
    for span in head.row_spans if head.shard.columns else ():
        rows = head.tokens.startable(span)
        if rows.start < rows.stop:
            yield rows, head.strip(rows), head.table[:, rows]


def _choose_ref(head: Head, strip: Block, table: Tensor) -> None:
    """Where another rank has the target, the highest of a few columns stands in for it."""
    if not head.shard.is_whole:
        sample = strip.hidden @ strip.weight[:_SAMPLED_COLUMNS].T
        highest = (sample if strip.bias is None else sample + strip.bias[:_SAMPLED_COLUMNS]).argmax(1).int()
        strip = strip._replace(targets=torch.where(strip.targets == ELSEWHERE, highest, strip.targets))
    head.backend.choose_ref(strip, table)


def _finish(head: Head, span: slice, stored: Tensor | None = None) -> None:
    """`stored` is the first rows' E, or E @ W. Another rank's levels may outgrow its REF."""
    rows, gain = span if head.shard.is_whole else head.tokens.settled(span), head.transform.gain
    table, targets = head.table[:, rows], head.tokens.targets[rows]
    if not head.shard.is_whole:
        head.shard.join(head.backend, table, targets, span.stop - span.start, gain, head.wanted)
        if stored is not None and len(stored := stored[: len(targets)]):
            head.backend.raise_ref(table[:, : len(stored)], stored, gain)
    if len(targets):
        head.backend.finish(table[:, : len(targets)], targets, head.shard.vocab, head.transform, head.wanted)


def _score(head: Head) -> None:
    """Scores every block. The first rows' last block is the one that KEEP keeps."""
    kept = None
    for rows, strip, table in _strips(head):
        for cols in head.col_spans:
            exps = None
            if head.plan.strategy is Strategy.KEEP and rows.start == 0 and cols.stop == head.shard.columns:
                _choose_ref(head, strip, table)
                exps = kept = head.exps_in(head.stash, rows, cols)
            head.backend.score_block(columns_of(strip, cols), table, head.wanted, exps)
    _finish(head, head.walked, kept)


def _score_and_sum(head: Head) -> None:
    """Sums E @ W over the others' columns, so that backward has only rows to scale."""
    scratch, summed = head.new_scratch(), head.summed_rows()
    for rows, strip, table in _strips(head):
        _choose_ref(head, strip, table)
        for cols in head.col_spans:
            block = columns_of(strip, cols)
            head.backend.score_block(block, table, head.wanted, head.exps_in(scratch, rows, cols), summed[rows])
            active = head.tokens.settled(rows)
            if active.stop == 0:
                break
            exps, factor = head.exps_in(scratch, active, cols), None
            if head.picks is not None:  # Like the target, they are added in backward.
                head.backend.put_picks(exps, head.picks.columns[active], None, cols.start)
            if block.weight.dtype == torch.float16:
                exps, factor = _exps_as_fp16(head, exps, active, cols)
            head.backend.multiply(summed[active], exps, block.weight, add=cols.start > 0, factor=factor)
    _finish(head, head.walked, summed if head.shard.columns else None)


def _exps_as_fp16(head: Head, exps: Tensor, rows: slice, cols: slice) -> tuple[Tensor, Tensor]:
    """E in fp16, with the highest that it can hold so far at the ceiling, and the factors that scale it back."""
    table, reach = head.table[:, rows], head.unpicked_reach(rows, head.picks, head.targets, cols.stop)
    top = top_level(table)
    linear = torch.full_like(top, FP16_CEILING) if reach is None else FP16_CEILING / reach
    scaled = head.gradient_from_exps(exps, rows, cols, Terms(top, linear))
    return scaled, lift_to_top(table, head.transform).reciprocal_() / linear


def _score_and_form(head: Head, objective: Objective, token_weights: Tensor | None) -> None:
    """Forms the gradients for an upstream gradient of 1. They stay FP32 until the real one is known."""
    scratch, (formed_hidden, formed) = head.new_scratch(), head.formed_gradients()
    cols = slice(0, head.shard.columns)
    weights = head.tokens.take(head.table.new_ones(head.tokens.total) if token_weights is None else token_weights)
    for span in head.plan.row_spans(head.walked.stop):
        rows, exps = head.tokens.startable(span), None
        if rows.start < rows.stop and cols.stop:
            strip, exps = head.strip(rows), head.exps_in(scratch, rows, cols)
            _choose_ref(head, strip, head.table[:, rows])
            head.backend.score_block(strip, head.table[:, rows], head.wanted, exps)
        _finish(head, span, exps)
        rows = head.tokens.settled(span)
        if exps is None or rows.stop == 0:
            continue
        table, exps = head.table[:, rows], exps[: rows.stop - rows.start]
        terms, scale = head.terms(table, objective.upstream(table, weights[rows]), Kept(exps, head.targets[rows], 0))
        gradient = head.gradient_from_exps(exps, rows, cols, terms)
        if formed_hidden is not None:
            head.backend.multiply(formed_hidden[rows], gradient, head.weight)
            table[Row.FORMED_SCALE] = scale
        head.add_head_gradients(formed, gradient, scale, rows)
