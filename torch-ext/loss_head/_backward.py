"""The backward loop of each plan."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ._head import Head, HeadGradients, columns_of
from ._hidden_gradient import HiddenGradient
from ._picks import Picked
from ._plan import MIB, Strategy
from ._primitives import Kept, Picks, Skipping, Terms, Upstream, WeightRows
from ._table import Row
from ._terms import fp16_unit

_REUSED_BYTES = 64 * MIB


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

    if head.plan.strategy is Strategy.FROZEN and upstream.is_row_scale:
        largest = None if picked is None else picked.largest
        terms, scale = head.backend.row_scale_terms(head.table, upstream, head.transform, largest)
        assert terms.target is not None
        plus = WeightRows(terms.target[:, None], head.weight, head.targets[: len(scale), None])
        if picked is not None:
            plus = WeightRows(picked.over(scale).entries, head.weight, picked.columns)
        return HiddenGradient(head, scale, head.summed_rows(), plus).result()

    return _from_blocks(head, upstream, picked, all_picks, out, spent)


def _from_blocks(
    head: Head, upstream: Upstream, picked: Picked | None, all_picks: Picks | None, out: HeadGradients, spent: Tensor
) -> Tensor | None:
    """The kept block becomes dZ where it lies, and the others are projected again."""
    rows, cols = slice(0, min(head.plan.rows, head.tokens.active)), head.col_spans[-1]
    kept, largest = None, None if picked is None else picked.largest
    # Under a softcap E is no plain exponential, so its logarithm does not give the entropy's gradient.
    if head.plan.strategy is Strategy.KEEP and not spent and not (head.job.softcapped and upstream.entropy is not None):
        kept = Kept(head.exps_in(head.stash, rows, cols), head.targets, cols.start)
    reach = head.unpicked_reach(slice(0, head.tokens.active), all_picks, head.tokens.targets, head.shard.vocab)
    terms, scale = head.terms(head.table, upstream, kept, largest, reach)
    is_all_kept = kept is not None and rows.stop == head.tokens.active and cols.start == 0
    skips = _skips_rows(head, out)
    if not is_all_kept or terms.linear is not None or skips:
        spent.fill_(1)
    ready = None if kept is None else _kept_gradient(head, kept.exps, rows, cols, terms)
    if skips:
        head, order = _live_first(head, scale, ready)
        scale, picked = scale[order], None if picked is None else picked.of(order)
        terms = terms if is_all_kept else terms.of(order)

    strip = head.strip(rows) if _reuses_states(head) else None

    def dense(scratch: Tensor, block_rows: slice, block_cols: slice) -> Tensor:
        if ready is not None and (block_rows, block_cols) == (rows, cols):
            return ready
        gradient = head.gradient_in(scratch, block_rows, block_cols)
        block = columns_of(strip or head.strip(block_rows), block_cols)
        head.backend.project_gradient(block, terms.of(block_rows), gradient)
        return gradient

    grad_hidden = HiddenGradient(head, scale)
    _multiply_blocks(head, dense, None if picked is None else picked.over(scale), scale, grad_hidden, out)
    return grad_hidden.result()


def _reuses_states(head: Head) -> bool:
    """Whether the copies of the hidden states serve all column blocks. Long ones are made anew, one at a time."""
    is_one_span = head.tokens.active <= head.plan.rows and head.plan.cols < head.shard.columns
    return is_one_span and head.tokens.active * head.job.width * head.job.itemsize <= _REUSED_BYTES


def _skips_rows(head: Head, out: HeadGradients) -> bool:
    """Whether to look for rows without a gradient. dbias would read them all the same."""
    if out.bias is not None or not head.job.uneven_upstream:
        return False
    rows, add = min(head.plan.rows, head.tokens.active), out.accumulates or head.plan.rows < head.tokens.active
    return head.backend.skips_rows(head.weight, out.weight, rows, head.plan.cols, add)


def _live_first(head: Head, scale: Tensor, ready: Tensor | None) -> tuple[Head, Tensor]:
    """The head with each span's tokens in a new order, and that order. Its table and its picks keep the old one."""
    backend = cast(Skipping, head.backend)
    order, counts = backend.list_live(scale, head.plan.rows)
    if ready is not None:
        backend.move_rows(ready, order)
    tokens = head.tokens.in_order(order)
    targets = tokens.targets if head.shard.is_whole else head.targets[order]
    return dataclasses.replace(head, tokens=tokens, targets=targets, live_counts=counts), order


def _from_picks_alone(head: Head, picked: Picked, out: HeadGradients) -> Tensor | None:
    """Under a support, dZ is 0 outside it: nothing is projected, and with few picks dX needs no GEMM either."""
    scale = fp16_unit(picked.largest).masked_fill_(picked.largest == 0, 0)
    multiplies = head.job.many_picks or head.job.weight_grad or head.job.bias_grad
    if multiplies and _skips_rows(head, out):
        head, order = _live_first(head, scale, None)
        scale, picked = scale[order], picked.of(order)
    picked, gathers = picked.over(scale), not head.job.many_picks
    plus = WeightRows(picked.entries, head.weight, picked.columns) if gathers else None
    grad_hidden = HiddenGradient(head, scale, plus=plus)
    if gathers and (summed := grad_hidden.sum_to_fill()) is not None:
        summed.zero_()
        grad_hidden.send()

    def zeros(scratch: Tensor, rows: slice, cols: slice) -> Tensor:
        return head.gradient_in(scratch, rows, cols).zero_()

    if multiplies:
        _multiply_blocks(head, zeros, picked, scale, None if gathers else grad_hidden, out)
    return grad_hidden.result()


def _multiply_blocks(
    head: Head,
    fill: Callable[[Tensor, slice, slice], Tensor],
    picked: Picked | None,
    scale: Tensor,
    grad_hidden: HiddenGradient | None,
    out: HeadGradients,
) -> None:
    """Runs dX and dW. `fill` returns a block's dense gradient, in the scratch.

    The kept block comes first, and its memory then serves the others.
    """
    scratch = head.stash if head.plan.strategy is Strategy.KEEP else head.new_scratch()
    states = None
    if out.weight is not None and _reuses_states(head):
        states = head.scaled_states(scale, slice(0, head.tokens.active))
    for cols in reversed(head.col_spans):
        weight_out = weight_sum = None if out.weight is None else out.weight[cols]
        if weight_out is not None and weight_out.dtype != torch.float32 and len(head.row_spans) > 1:
            weight_sum = torch.empty_like(weight_out, dtype=torch.float32)
        sums = HeadGradients(weight_sum, None if out.bias is None else out.bias[cols], out.accumulates)
        for rows in head.row_spans:
            gradient = fill(scratch, rows, cols)
            if picked is not None:
                head.backend.put_picks(gradient, picked.columns[rows], picked.entries[rows], cols.start)
            if grad_hidden is not None:
                grad_hidden.add_block(gradient, rows, cols)
            head.add_head_gradients(sums, gradient, scale[rows], rows, states)
        if weight_out is not None and weight_sum is not None and weight_sum is not weight_out:
            weight_out.copy_(weight_sum)


def _kept_gradient(head: Head, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
    terms = terms if terms.linear is None else terms.of(rows)
    gradient = head.gradient_from_exps(exps, rows, cols, terms)
    if terms.slope is not None:
        head.backend.project_gradient(columns_of(head.strip(rows), cols), terms, gradient, _nearly_uniform(head, rows))
    return gradient


def _nearly_uniform(head: Head, rows: slice) -> Tensor:
    """Tokens whose logits spread by under 0.5. The logarithm of a bf16 E is too coarse for their entropy's gradient."""
    return head.table[Row.ENTROPY, rows] > max(math.log(head.shard.vocab) - 0.5**2 / 2, 0)
