"""The forward loop of each plan. It fills the table and the stash."""

from __future__ import annotations

import torch
from torch import Tensor

from ._head import Head, columns_of
from ._matmul import matmul
from ._objective import Objective
from ._plan import Strategy
from ._primitives import Terms
from ._table import Row
from ._terms import FP16_CEILING, lift_to_top, top_level


def run_forward(head: Head, objective: Objective, token_weights: Tensor | None) -> None:
    """`objective` and the listed tokens' `token_weights` matter only where gradients are formed here."""
    if head.tokens.active == 0:
        return
    if head.plan.strategy is Strategy.FROZEN:
        _score_and_sum(head)
    elif head.plan.strategy is Strategy.CHUNKS:
        _score_and_form(head, objective, token_weights)
    else:
        _score(head)


def _finish(head: Head, rows: slice) -> None:
    head.backend.finish(head.table[:, rows], head.tokens.targets[rows], head.job.vocab, head.transform, head.wanted)


def _score(head: Head) -> None:
    """Scores every block. The first rows' last block is the one that KEEP keeps."""
    for rows in head.row_spans:
        strip, table = head.strip(rows), head.table[:, rows]
        for cols in head.col_spans:
            exps = None
            if head.plan.strategy is Strategy.KEEP and rows.start == 0 and cols.stop == head.job.vocab:
                head.backend.choose_ref(strip, table)
                exps = head.exps_in(head.stash, rows, cols)
            head.backend.score_block(columns_of(strip, cols), table, head.wanted, exps)
        _finish(head, rows)


def _score_and_sum(head: Head) -> None:
    """Sums E @ W over the others' columns, so that backward has only rows to scale."""
    scratch = head.new_scratch()
    for rows in head.row_spans:
        strip, table, summed = head.strip(rows), head.table[:, rows], head.summed_rows()[rows]
        head.backend.choose_ref(strip, table)
        for cols in head.col_spans:
            block, exps = columns_of(strip, cols), head.exps_in(scratch, rows, cols)
            head.backend.score_block(block, table, head.wanted, exps, summed)
            factor = None
            if block.weight.dtype == torch.float16:
                exps, factor = _exps_as_fp16(head, exps, rows, cols)
            matmul(summed, exps, block.weight, add=cols.start > 0, factor=factor)
        _finish(head, rows)


def _exps_as_fp16(head: Head, exps: Tensor, rows: slice, cols: slice) -> tuple[Tensor, Tensor]:
    """E in fp16, with the highest other so far at the ceiling, and the column that scales it back."""
    table = head.table[:, rows]
    top = top_level(table)
    scaled = head.gradient_from_exps(exps, rows, cols, Terms(top, linear=torch.full_like(top, FP16_CEILING)))
    return scaled, (lift_to_top(table, head.transform).reciprocal_() / FP16_CEILING)[:, None]


def _score_and_form(head: Head, objective: Objective, token_weights: Tensor | None) -> None:
    """Forms the gradients for an upstream gradient of 1. They stay FP32 until the real one is known."""
    scratch, (formed_hidden, formed) = head.new_scratch(), head.formed_gradients()
    (cols,) = head.col_spans
    if token_weights is None:
        token_weights = head.tokens.take(head.table.new_ones(head.tokens.total))
    for rows in head.row_spans:
        strip, table, exps = head.strip(rows), head.table[:, rows], head.exps_in(scratch, rows, cols)
        head.backend.choose_ref(strip, table)
        head.backend.score_block(strip, table, head.wanted, exps)
        _finish(head, rows)
        terms, scale = head.terms(table, objective.upstream(table, token_weights[rows]))
        gradient = head.gradient_from_exps(exps, rows, cols, terms)
        if formed_hidden is not None:
            matmul(formed_hidden[rows], gradient, head.weight)
            table[Row.FORMED_SCALE] = scale
        head.add_head_gradients(formed, gradient, scale, rows)
