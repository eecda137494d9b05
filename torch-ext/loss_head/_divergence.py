"""The loops of a divergence. They fill the student's table and stash, and finish its gradients."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from ._backward import hidden_gradient
from ._head import Head, HeadGradients
from ._matmul import matmul
from ._plan import Strategy
from ._table import Row, spans


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two heads over the same tokens. Only the student's table, stash and plan are used."""

    student: Head
    teacher: Head
    beta: float
    level_rows: int

    def score(self, span: slice, scratch: Tensor | None) -> slice:
        """Scores `span`, with its dZ into `scratch`, and returns its active part.

        The first rows are launched before the count of scored tokens has arrived.
        """
        head = self.student
        gradient = None if scratch is None else gradient_in(head, scratch, span)
        for part in spans(span.stop - span.start, self.level_rows):
            rows = slice(span.start + part.start, span.start + part.stop)
            rows = rows if rows.start == 0 else head.tokens.settled(rows)
            if rows.start < rows.stop:
                out = None if gradient is None else gradient[part.start : rows.stop - span.start]
                blocks = head.strip(rows), self.teacher.strip(rows)
                head.backend.score_divergence(*blocks, self.beta, head.table[:, rows], out)
        return head.tokens.settled(span)

    def form(self, summed: Tensor | None, sums: HeadGradients, upstream: Tensor | None = None) -> None:
        """Scores block by block, and multiplies each dZ out: into `summed`, dX before its row scale, and `sums`."""
        head, scratch = self.student, self.student.new_scratch()
        for span in head.row_spans:
            rows = self.score(span, scratch)
            if rows.start < rows.stop:
                multiply(head, gradient_in(head, scratch, rows), rows, summed, sums, upstream)


def gradient_in(head: Head, scratch: Tensor, rows: slice) -> Tensor:
    return head.exps_in(scratch, rows, slice(0, head.job.vocab)).view(head.hidden.dtype)


def multiply(
    head: Head, gradient: Tensor, rows: slice, summed: Tensor | None, sums: HeadGradients, upstream: Tensor | None
) -> None:
    if summed is not None:
        matmul(summed[rows], gradient, head.weight)
    scale = head.table[Row.FORMED_SCALE, rows]
    head.add_head_gradients(sums, gradient, scale if upstream is None else scale * upstream[rows], rows)


def run_forward(pair: Pair) -> None:
    head, strategy = pair.student, pair.student.plan.strategy
    if strategy is Strategy.FROZEN:
        pair.form(head.summed_rows(), HeadGradients(None, None))
    elif strategy is Strategy.CHUNKS:
        # Where dX starts in the stash does not depend on the token count, which may still be on its way.
        pair.form(*head.formed_gradients())
    else:
        pair.score(slice(0, head.tokens.active), head.stash if strategy is Strategy.KEEP else None)
    head.tokens.settle()


def run_backward(head: Head, pair: Pair | None, upstream: Tensor, out: HeadGradients) -> Tensor | None:
    """Writes dW and dbias to `out` and returns dX. With a `pair`, dZ is made again, and `out` must be FP32."""
    rows, summed = slice(0, head.tokens.active), None
    if head.plan.strategy is Strategy.FROZEN:
        summed = head.summed_rows()
    else:
        if head.job.hidden_grad:
            summed = torch.empty(rows.stop, head.job.width, dtype=torch.float32, device=upstream.device)
        if pair is None:
            multiply(head, gradient_in(head, head.stash, rows), rows, summed, out, upstream)
        else:
            pair.form(summed, out, upstream)
    return hidden_gradient(head, summed, head.table[Row.FORMED_SCALE] * upstream)
