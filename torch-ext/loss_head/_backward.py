"""The backward loop of each plan."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._head import Head, HeadGradients, columns_of
from ._hidden_gradient import HiddenGradient
from ._matmul import matmul
from ._picks import Picked
from ._plan import Strategy
from ._primitives import Picks, Terms, Upstream, WeightRows
from ._table import Row
from ._terms import fp16_unit, row_scale_terms


def scale_formed(head: Head, grad_sum: Tensor, out: HeadGradients) -> Tensor | None:
    """Finishes the gradients that forward formed, leaving those as they are for a second backward.

    Like `run_backward`, this writes dW and dbias to `out` and returns dX.
    """
    formed_hidden, formed = head.formed_gradients()
    grad_hidden = HiddenGradient(head, head.table[Row.FORMED_SCALE] * grad_sum, formed_hidden)
    grad_hidden.send()
    if formed.weight is not None and out.weight is not None:
        if out.accumulates:
            out.weight.addcmul_(formed.weight, grad_sum)
        else:
            head.backend.scale_rows(formed.weight, grad_sum.repeat(head.shard.columns), out.weight)
    if formed.bias is not None and out.bias is not None:
        torch.mul(formed.bias, grad_sum, out=out.bias)
    return grad_hidden.result()


def run_backward(
    head: Head, upstream: Upstream, picked: Picked | None, all_picks: Picks | None, out: HeadGradients, spent: Tensor
) -> Tensor | None:
    """`spent` is a flag on the host, set once the stash no longer holds the E that forward kept."""
    if picked is not None and picked.alone:
        spent.fill_(1)
        return _from_picks_alone(head, picked, out)

    largest = None if picked is None else picked.largest
    if head.plan.strategy is Strategy.FROZEN and upstream.is_row_scale:
        terms, scale = row_scale_terms(head.table, upstream, head.shard.vocab, head.transform, largest)
        assert terms.target is not None
        plus = WeightRows(terms.target[:, None], head.weight, head.targets[: len(scale), None])
        if picked is not None:
            plus = WeightRows(picked.over(scale).entries, head.weight, picked.columns)
        return HiddenGradient(head, scale, head.summed_rows(), plus).result()

    reach = head.unpicked_reach(slice(0, head.tokens.active), all_picks, head.tokens.targets, head.shard.vocab)
    terms, scale = head.terms(head.table, upstream, largest, reach)
    # Under a softcap E is no plain exponential, so its logarithm does not give the entropy's gradient.
    use_kept = (
        head.plan.strategy is Strategy.KEEP and not spent and not (head.job.softcapped and terms.slope is not None)
    )
    if not use_kept or terms.linear is not None or len(head.row_spans) * len(head.col_spans) > 1:
        spent.fill_(1)

    def dense(exps: Tensor, rows: slice, cols: slice) -> Tensor:
        kept = use_kept and rows.start == 0 and cols.stop == head.shard.columns
        return _block_gradient(head, exps, rows, cols, terms.of(rows), kept)

    grad_hidden = HiddenGradient(head, scale)
    _multiply_blocks(head, dense, None if picked is None else picked.over(scale), scale, grad_hidden, out)
    return grad_hidden.result()


def _from_picks_alone(head: Head, picked: Picked, out: HeadGradients) -> Tensor | None:
    """Under a support, dZ is 0 outside it: nothing is projected, and with few picks dX needs no GEMM either."""
    scale = fp16_unit(picked.largest).masked_fill_(picked.largest == 0, 0)
    picked, gathers = picked.over(scale), not head.job.many_picks
    plus = WeightRows(picked.entries, head.weight, picked.columns) if gathers else None
    grad_hidden = HiddenGradient(head, scale, plus=plus)
    if gathers and grad_hidden.summed is not None:
        grad_hidden.summed.zero_()
        grad_hidden.send()
    if not gathers or head.job.weight_grad or head.job.bias_grad:
        by_gemm = None if gathers else grad_hidden
        _multiply_blocks(head, lambda exps, *_: exps.view(head.hidden.dtype).zero_(), picked, scale, by_gemm, out)
    return grad_hidden.result()


def _multiply_blocks(
    head: Head,
    fill: Callable[[Tensor, slice, slice], Tensor],
    picked: Picked | None,
    scale: Tensor,
    grad_hidden: HiddenGradient | None,
    out: HeadGradients,
) -> None:
    """Runs dX and dW. `fill` turns a block's memory into its dense gradient.

    The kept block comes first, and its memory then serves the others.
    """
    scratch = head.stash if head.plan.strategy is Strategy.KEEP else head.new_scratch()
    for cols in reversed(head.col_spans):
        weight_out = weight_sum = None if out.weight is None else out.weight[cols]
        if weight_out is not None and weight_out.dtype != torch.float32 and len(head.row_spans) > 1:
            weight_sum = torch.empty_like(weight_out, dtype=torch.float32)
        sums = HeadGradients(weight_sum, None if out.bias is None else out.bias[cols], out.accumulates)
        for rows in head.row_spans:
            gradient = fill(head.exps_in(scratch, rows, cols), rows, cols)
            if picked is not None:
                head.backend.put_picks(gradient, picked.columns[rows], picked.entries[rows], cols.start)
            if grad_hidden is not None and grad_hidden.summed is not None:
                matmul(grad_hidden.summed[rows], gradient, head.weight[cols], add=cols.stop < head.shard.columns)
                if cols.start == 0 and rows.stop == head.tokens.active:
                    grad_hidden.send()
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
    return head.table[Row.ENTROPY, rows] > max(math.log(head.shard.vocab) - 0.5**2 / 2, 0)
