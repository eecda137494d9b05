"""The forward loop of each plan. It fills the table and the stash.

The first projection is launched for all of its rows, before the count of scored tokens has arrived.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ._head import Head, columns_of
from ._matmul import matmul
from ._objective import Objective
from ._plan import Strategy
from ._primitives import Block, Terms
from ._table import Row
from ._terms import FP16_CEILING, lift_to_top, top_level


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
    for span in head.row_spans:
        rows = span if span.start == 0 else head.tokens.settled(span)
        if rows.start < rows.stop:
            yield rows, head.strip(rows), head.table[:, rows]


def _finish(head: Head, strip: Block, table: Tensor) -> None:
    head.backend.finish(table, strip.targets, head.job.vocab, head.transform, head.wanted)


def _score(head: Head) -> None:
    """Scores every block. The first rows' last block is the one that KEEP keeps."""
    for rows, strip, table in _strips(head):
        for cols in head.col_spans:
            exps = None
            if head.plan.strategy is Strategy.KEEP and rows.start == 0 and cols.stop == head.job.vocab:
                head.backend.choose_ref(strip, table)
                exps = head.exps_in(head.stash, rows, cols)
            head.backend.score_block(columns_of(strip, cols), table, head.wanted, exps)
        _finish(head, strip, table)


def _score_and_sum(head: Head) -> None:
    """Sums E @ W over the others' columns, so that backward has only rows to scale."""
    scratch, summed = head.new_scratch(), head.summed_rows()
    for rows, strip, table in _strips(head):
        head.backend.choose_ref(strip, table)
        for cols in head.col_spans:
            block = columns_of(strip, cols)
            head.backend.score_block(block, table, head.wanted, head.exps_in(scratch, rows, cols), summed[rows])
            active = head.tokens.settled(rows)
            if active.stop == 0:
                return
            exps, factor = head.exps_in(scratch, active, cols), None
            if head.picks is not None:  # Like the target, they are added in backward.
                head.backend.put_picks(exps, head.picks.columns[active], None, cols.start)
            if block.weight.dtype == torch.float16:
                exps, factor = _exps_as_fp16(head, exps, active, cols)
            matmul(summed[active], exps, block.weight, add=cols.start > 0, factor=factor)
        _finish(head, strip, table)


def _exps_as_fp16(head: Head, exps: Tensor, rows: slice, cols: slice) -> tuple[Tensor, Tensor]:
    """E in fp16, with the highest that it can hold so far at the ceiling, and the column that scales it back."""
    table, reach = head.table[:, rows], head.unpicked_reach(rows, cols.stop)
    top = top_level(table)
    linear = torch.full_like(top, FP16_CEILING) if reach is None else FP16_CEILING / reach
    scaled = head.gradient_from_exps(exps, rows, cols, Terms(top, linear))
    return scaled, (lift_to_top(table, head.transform).reciprocal_() / linear)[:, None]


def _score_and_form(head: Head, objective: Objective, token_weights: Tensor | None) -> None:
    """Forms the gradients for an upstream gradient of 1. They stay FP32 until the real one is known."""
    scratch, (formed_hidden, formed) = head.new_scratch(), head.formed_gradients()
    (cols,) = head.col_spans
    weights = head.tokens.take(head.table.new_ones(head.tokens.total) if token_weights is None else token_weights)
    for span, strip, span_table in _strips(head):
        head.backend.choose_ref(strip, span_table)
        head.backend.score_block(strip, span_table, head.wanted, head.exps_in(scratch, span, cols))
        _finish(head, strip, span_table)
        rows = head.tokens.settled(span)
        if rows.stop == 0:
            return
        table = head.table[:, rows]
        terms, scale = head.terms(table, objective.upstream(table, weights[rows]))
        gradient = head.gradient_from_exps(head.exps_in(scratch, rows, cols), rows, cols, terms)
        if formed_hidden is not None:
            matmul(formed_hidden[rows], gradient, head.weight)
            table[Row.FORMED_SCALE] = scale
        head.add_head_gradients(formed, gradient, scale, rows)
