"""The backward loop of each plan."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._head import Head, HeadGradients, columns_of
from ._matmul import matmul
from ._picks import Picked
from ._plan import Strategy
from ._primitives import Terms, Upstream, WeightRows
from ._table import Row
from ._terms import fp16_unit, row_scale_terms


def scale_formed(head: Head, grad_sum: Tensor, out: HeadGradients) -> Tensor | None:
    """Finishes the gradients that forward formed, leaving those as they are for a second backward.

    Like `run_backward`, this writes dW and dbias to `out` and returns dX.
    """
    formed_hidden, formed = head.formed_gradients()
    if formed.weight is not None and out.weight is not None:
        head.backend.scale_rows(formed.weight, grad_sum.repeat(head.job.vocab), out.weight)
    if formed.bias is not None and out.bias is not None:
        torch.mul(formed.bias, grad_sum, out=out.bias)
    return hidden_gradient(head, formed_hidden, head.table[Row.FORMED_SCALE] * grad_sum)


def run_backward(
    head: Head, upstream: Upstream, picked: Picked | None, out: HeadGradients, spent: Tensor
) -> Tensor | None:
    """`spent` is a flag on the host, set once the stash no longer holds the E that forward kept."""
    if picked is not None and picked.alone:
        spent.fill_(1)
        return _from_picks_alone(head, picked, out)

    largest = None if picked is None else picked.largest
    if head.plan.strategy is Strategy.FROZEN and upstream.is_row_scale:
        terms, scale = row_scale_terms(head.table, upstream, head.job.vocab, head.transform, largest)
        assert terms.target is not None
        plus = WeightRows(terms.target[:, None], head.weight, head.tokens.targets[:, None])
        if picked is not None:
            plus = WeightRows(picked.over(scale).entries, head.weight, picked.columns)
        return hidden_gradient(head, head.summed_rows(), scale, plus)

    terms, scale = head.terms(head.table, upstream, largest)
    # Under a softcap E is no plain exponential, so its logarithm does not give the entropy's gradient.
    use_kept = (
        head.plan.strategy is Strategy.KEEP and not spent and not (head.job.softcapped and terms.slope is not None)
    )
    if not use_kept or terms.linear is not None or len(head.row_spans) * len(head.col_spans) > 1:
        spent.fill_(1)

    def dense(exps: Tensor, rows: slice, cols: slice) -> Tensor:
        kept = use_kept and rows.start == 0 and cols.stop == head.job.vocab
        return _block_gradient(head, exps, rows, cols, terms.of(rows), kept)

    summed = head.table.new_empty(head.tokens.active, head.job.width) if head.job.hidden_grad else None
    _multiply_blocks(head, dense, None if picked is None else picked.over(scale), scale, summed, out)
    return hidden_gradient(head, summed, scale)


def _from_picks_alone(head: Head, picked: Picked, out: HeadGradients) -> Tensor | None:
    """Under a support, dZ is 0 outside it: nothing is projected, and with few picks dX needs no GEMM either."""
    scale = fp16_unit(picked.largest).masked_fill_(picked.largest == 0, 0)
    picked, gathers = picked.over(scale), not head.job.many_picks
    summed = head.table.new_zeros(head.tokens.active, head.job.width) if head.job.hidden_grad else None
    if not gathers or head.job.weight_grad or head.job.bias_grad:
        sums = None if gathers else summed
        _multiply_blocks(head, lambda exps, *_: exps.view(head.hidden.dtype).zero_(), picked, scale, sums, out)
    plus = WeightRows(picked.entries, head.weight, picked.columns) if gathers else None
    return hidden_gradient(head, summed, scale, plus)


def _multiply_blocks(
    head: Head,
    fill: Callable[[Tensor, slice, slice], Tensor],
    picked: Picked | None,
    scale: Tensor,
    summed: Tensor | None,
    out: HeadGradients,
) -> None:
    """Runs dX, unscaled, into `summed`, and dW. `fill` turns a block's memory into its dense gradient.

    The kept block comes first, and its memory then serves the others.
    """
    scratch = head.stash if head.plan.strategy is Strategy.KEEP else head.new_scratch()
    for cols in reversed(head.col_spans):
        weight_out = weight_sum = None if out.weight is None else out.weight[cols]
        if weight_out is not None and weight_out.dtype != torch.float32 and len(head.row_spans) > 1:
            weight_sum = torch.empty_like(weight_out, dtype=torch.float32)
        sums = HeadGradients(weight_sum, None if out.bias is None else out.bias[cols])
        for rows in head.row_spans:
            gradient = fill(head.exps_in(scratch, rows, cols), rows, cols)
            if picked is not None:
                head.backend.put_picks(gradient, picked.columns[rows], picked.entries[rows], cols.start)
            if summed is not None:
                matmul(summed[rows], gradient, head.weight[cols], add=cols.stop < head.job.vocab)
            head.add_head_gradients(sums, gradient, scale[rows], rows)
        if weight_out is not None and weight_sum is not None and weight_sum is not weight_out:
            weight_out.copy_(weight_sum)


def _block_gradient(head: Head, exps: Tensor, rows: slice, cols: slice, terms: Terms, kept: bool) -> Tensor:
    gradient = head.gradient_from_exps(exps, rows, cols, terms) if kept else exps.view(head.hidden.dtype)
    if not kept or terms.slope is not None:
        only = _nearly_uniform(head, rows) if kept else None
        head.backend.project_gradient(columns_of(head.strip(rows), cols), terms, gradient, only)
    return gradient


def _nearly_uniform(head: Head, rows: slice) -> Tensor:
    """Tokens whose logits spread by under 0.5. The logarithm of a bf16 E is too coarse for their entropy's gradient."""
    return head.table[Row.ENTROPY, rows] > max(math.log(head.job.vocab) - 0.5**2 / 2, 0)


def hidden_gradient(head: Head, summed: Tensor | None, scale: Tensor, plus: WeightRows | None = None) -> Tensor | None:
    if summed is None:
        return None
    all_listed = head.tokens.active == head.tokens.total
    out = torch.empty_like(head.hidden) if all_listed else torch.zeros_like(head.hidden)
    head.backend.scale_rows(summed, scale, out, scatter=head.tokens.positions, plus=plus)
    return out
