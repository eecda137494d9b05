"""The loops of a divergence. They fill the student's table and stash, and finish its gradients."""

from __future__ import annotations

import dataclasses
import math

import torch
from torch import Tensor

from ._head import Head, HeadGradients
from ._hidden_gradient import HiddenGradient
from ._plan import Strategy, col_pitch
from ._primitives import Block, Levels
from ._table import Row, Wanted, spans, token_pitch

_WANTED = Wanted.ENTROPY | Wanted.TAIL, Wanted.TAIL  # of the student and of the teacher


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two heads over the same tokens. Only the student's table, stash and plan are used."""

    student: Head
    teacher: Head
    beta: float
    level_rows: int

    def score(self, span: slice, scratch: Tensor | None) -> slice:
        """Scores `span`, with its dZ into `scratch`, and returns its active part.

        On one rank, the first rows are launched before the count of scored tokens has arrived.
        """
        head = self.student
        gradient = None if scratch is None or not head.shard.columns else head.gradient_in(scratch, span)
        for part in spans(span.stop - span.start, self.level_rows):
            rows = slice(span.start + part.start, span.start + part.stop)
            rows = head.tokens.startable(rows) if head.shard.is_whole else head.tokens.settled(rows)
            out = None if gradient is None else gradient[part.start : rows.stop - span.start]
            if not head.shard.is_whole:
                self._score_with_ranks(rows, part.stop - part.start, out)
            elif rows.start < rows.stop:
                block = head.strip(rows)
                student, teacher = map(head.backend.project_levels, (block, self.teacher.strip(rows)), _WANTED)
                head.backend.score_divergence(block, student, teacher, self.beta, head.table[:, rows], out)
                del student, teacher
        return head.tokens.settled(span)

    def _score_with_ranks(self, rows: slice, room: int, out: Tensor | None) -> None:
        """Two messages, with `room` for tokens: both softmaxes' totals, then the sums that the gradient needs."""
        head, count = self.student, rows.stop - rows.start
        totals = head.table.new_zeros(2, Wanted.TAIL.totals, token_pitch(room))
        totals[:, Row.TOP].fill_(-math.inf)
        sums = head.table.new_zeros(3, token_pitch(room))
        if count:
            blocks = head.strip(rows), self.teacher.strip(rows)
            models = [_own_levels(head, blocks[i], _WANTED[i], totals[i, :, :count]) for i in range(2)]
        parts = head.shard.stack(totals)
        if count:
            student, teacher = (model._replace(parts=parts[:, index]) for index, model in enumerate(models))
            head.backend.sum_divergence(blocks[0], student, teacher, self.beta, sums)
        sums = head.shard.stack(sums).sum(0)
        if count:
            head.backend.score_divergence(blocks[0], student, teacher, self.beta, head.table[:, rows], out, sums)

    def form(self, summed: Tensor | None, sums: HeadGradients, upstream: Tensor | None = None) -> None:
        """Scores block by block, and multiplies each dZ out: into `summed`, dX before its row scale, and `sums`."""
        head, scratch = self.student, self.student.new_scratch()
        for span in head.plan.row_spans(head.walked.stop):
            rows = self.score(span, scratch)
            if rows.start < rows.stop and head.shard.columns:
                gradient, scale = head.gradient_in(scratch, rows), head.table[Row.FORMED_SCALE, rows]
                if summed is not None:
                    head.backend.multiply(summed[rows], gradient, head.weight)
                head.add_head_gradients(sums, gradient, scale if upstream is None else scale * upstream[rows], rows)


def _own_levels(head: Head, block: Block, wanted: Wanted, totals: Tensor) -> Levels:
    """Also writes their totals. A rank of padding alone scores the tokens as if its columns were masked."""
    if not head.shard.columns:
        return Levels(totals.new_full((len(block.hidden), col_pitch(1)), -math.inf), totals, wanted, block.transform)
    levels = head.backend.project_levels(block, wanted)
    head.backend.join(levels.parts, totals, block.transform.gain, wanted)
    return levels


def run_forward(pair: Pair) -> None:
    head, strategy = pair.student, pair.student.plan.strategy
    if strategy is Strategy.FROZEN:
        pair.form(head.summed_rows(), HeadGradients(None, None))
    elif strategy is Strategy.CHUNKS:
        # Where dX starts in the stash does not depend on the token count, which may still be on its way.
        pair.form(*head.formed_gradients())
    else:
        pair.score(head.walked, head.stash if strategy is Strategy.KEEP else None)
    head.tokens.settle()


def run_backward(head: Head, pair: Pair | None, upstream: Tensor, out: HeadGradients) -> Tensor | None:
    """Writes dW and dbias to `out` and returns dX. With a `pair`, dZ is made again, and `out` must be FP32."""
    rows, scale = slice(0, head.tokens.active), head.table[Row.FORMED_SCALE] * upstream
    if head.plan.strategy is Strategy.FROZEN:
        return HiddenGradient(head, scale, head.summed_rows()).result()
    grad_hidden = HiddenGradient(head, scale)
    if pair is not None:
        pair.form(grad_hidden.sum_to_fill(), out, upstream)
        torch.mul(head.table[Row.FORMED_SCALE], upstream, out=scale)  # Forward made no dZ, and so no fp16 scale.
        return grad_hidden.result()
    gradient = head.gradient_in(head.stash, rows)
    grad_hidden.add_block(gradient, rows, slice(0, head.shard.columns))
    head.add_head_gradients(out, gradient, scale, rows)
    return grad_hidden.result()
