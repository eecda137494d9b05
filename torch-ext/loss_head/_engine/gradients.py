"""Multiplies blocks of dZ out into dX, dW and dbias, and sums dX over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.blocks import Gather, WeightRows
from .._common.records import Gradients
from .._common.terms import fp16_unit
from .._common.tiling import rows_in
from .._common.token_stats import Stat
from .call import Call


class ScaledStates(NamedTuple):
    """The right operand of dW, `scale * X`, as `factor * values`. Only fp16 needs a factor, to stay in range."""

    values: Tensor
    factor: Tensor | None = None


class GradientBlock(NamedTuple):
    """A block of dZ, as `scale[:, None] * values`."""

    rows: slice
    cols: slice
    values: Tensor
    scale: Tensor
    states: ScaledStates | None = None  # A scorer that has these already passes them along.


class GradientSums:
    """Takes blocks from the last columns to the first, and within those from the first rows to the last.

    Buffers are allocated when they are first written, so dW never stands beside the temporaries of dX.
    """

    def __init__(self, call: Call, early: bool = False, donated: bool = False) -> None:
        """Early sums go into the saved buffer, where dX stays unscaled and in the engine's order of tokens."""
        self._call, self._early, self._donated = call, early, donated
        self._adds_to_buffer = not early and call.inputs.grad_buffer is not None
        start = call.early_gradients() if early else Gradients(weight=call.inputs.grad_buffer)
        self._hidden_sum, self._weight, self._bias = start
        self._scales: list[Tensor] = []  # These are the row scales that `_hidden_sum` lacks.
        self._hidden: Tensor | None = None  # This is dX, scaled and in the caller's order.
        self._receive_hidden: Callable[[], Tensor] | None = None
        self._column_sum: tuple[slice, Tensor] | None = None  # A 16-bit dW sums these columns over several blocks.

    def add(self, block: GradientBlock, is_last: bool) -> None:
        options, rows = self._call.options, block.rows
        if options.hidden_grad and self._receive_hidden is None:
            self._add_hidden(block)
            if is_last and not self._early:
                self._send_hidden()  # The sum over ranks then runs beside dW.
        multiply = self._call.backend.multiply
        if options.bias_grad:  # dbias is dW for hidden states of 1.
            factor = fp16_unit(block.scale.abs().max()) if block.values.dtype == torch.float16 else None
            column = (block.scale if factor is None else block.scale / factor).to(block.values.dtype)
            out = self._bias_out()[block.cols, None]
            multiply(out, block.values.T, column[:, None], add=rows.start > 0, factor=factor)
        if options.weight_grad:
            states, factor = block.states or self.scaled_states(block.scale, rows)
            out, add = self._weight_sum(block), rows.start > 0 or self._adds_to_buffer
            count, shares = self._call.live_count(rows), not (self._receive_hidden is None or self._call.shard.is_whole)
            multiply(out, block.values.T, states, add=add, factor=factor, count=count, shares_device=shares)

    def rescale(self, grad_loss: Tensor) -> None:
        """Scales the early gradients by the real upstream one. Unless donated, they stay for a second backward."""
        call, cols = self._call, slice(0, self._call.shard.columns)
        early, upstream, rows = call.early_gradients(), call.divided(grad_loss), slice(0, call.tokens.active)
        # With no scored token the sums are 0. They must stay 0 even if the caller has divided the loss by that count.
        upstream = torch.where(call.tokens.scored_count > 0, upstream, 0) if call.tokens.holds_ignored else upstream
        if early.hidden is not None:
            self.place_hidden(early.hidden, call.token_stats[Stat.ROW_SCALE, rows] * call.tokens.take(upstream, rows))
        if early.weight is not None and self._adds_to_buffer:
            self._weight_out()[cols].addcmul_(early.weight, upstream)
        elif early.weight is not None:
            call.backend.scale_rows(early.weight, upstream.repeat(cols.stop), self._weight_out()[cols])
        if early.bias is not None:
            torch.mul(early.bias, upstream, out=self._bias_out()[cols])

    def place_hidden(self, summed: Tensor, scale: Tensor, plus: WeightRows | None = None, reuse: bool = False) -> None:
        """Makes dX as `scale * (summed + plus)`, and starts its sum over the ranks. `reuse` may overwrite `summed`."""
        call = self._call
        in_place = reuse and call.tokens.in_callers_order and not call.shard.is_whole
        out = summed if in_place else self._new_hidden()
        call.backend.scale_rows(summed, scale, out, scatter=call.tokens.order, plus=plus)
        self._receive_hidden = call.shard.start_sum(out)

    def results(self) -> Gradients:
        """A rank that had no token or no column gets zeros, and still receives the other ranks' dX."""
        options, inputs = self._call.options, self._call.inputs
        hidden = weight = bias = None
        if options.hidden_grad:
            self._send_hidden()
        if options.weight_grad and not self._adds_to_buffer:
            self._store_column_sum()
            weight = self._weight_out().zero_() if self._weight is None else self._weight
        if options.bias_grad and inputs.bias is not None:
            bias = self._bias_out().to(inputs.bias.dtype)
        if self._receive_hidden is not None:
            hidden = self._receive_hidden()
            hidden = hidden if self._call.shard.is_whole else hidden.to(inputs.hidden.dtype)
        return Gradients(hidden, weight, bias)

    def scaled_states(self, scale: Tensor, rows: slice) -> ScaledStates:
        call, hidden = self._call, self._call.head.hidden
        states = Gather(hidden, rows_in(call.tokens.order, rows), hidden.new_empty(scale.shape[0], hidden.shape[1]))
        if hidden.dtype == torch.float16:
            return ScaledStates(states.out, call.backend.scale_into_fp16(states, scale))
        call.backend.scale_rows(hidden, scale, states.out, gather=states.positions)
        return ScaledStates(states.out)

    def _new_hidden(self) -> Tensor:
        """Ranks add their parts in FP32, because an offset that all of the head's rows share cancels in that sum."""
        hidden = self._call.head.hidden
        return hidden.new_empty(hidden.shape, dtype=hidden.dtype if self._call.shard.is_whole else torch.float32)

    def _add_hidden(self, block: GradientBlock) -> None:
        call, (rows, cols, values, scale, _) = self._call, block
        tokens, weight, count = call.tokens, rows_in(call.head.weight, cols), call.live_count(rows)
        if len(call.col_spans) == 1 and not self._early:
            # One GEMM gives these rows' whole dX, so it also scales and places them. The last one zeroes ignored rows.
            self._hidden = self._new_hidden() if self._hidden is None else self._hidden
            places = rows_in(tokens.order, slice(rows.start, tokens.total) if rows.stop == tokens.active else rows)
            call.backend.multiply(self._hidden, values, weight, factor=scale, scatter=places, count=count)
            return
        if self._hidden_sum is None:
            self._hidden_sum = call.token_stats.new_empty(tokens.active, call.options.width)
        out = rows_in(self._hidden_sum, rows)
        call.backend.multiply(out, values, weight, add=cols.stop < call.shard.columns, count=count)
        if cols.start == 0 and not self._early:
            self._scales.append(scale)

    def _send_hidden(self) -> None:
        if self._hidden_sum is not None:
            scale = self._scales[0] if len(self._scales) == 1 else torch.cat(self._scales)
            self.place_hidden(self._hidden_sum, scale, reuse=True)
        elif self._receive_hidden is None:
            hidden = self._new_hidden().zero_() if self._hidden is None else self._hidden
            self._receive_hidden = self._call.shard.start_sum(hidden)
        self._hidden_sum = self._hidden = None

    def _weight_out(self) -> Tensor:
        if self._weight is None:
            weight, columns = self._call.inputs.weight, self._call.shard.columns
            assert weight is not None
            self._weight = self._weight_memory(weight)
            if columns < weight.shape[0]:
                self._weight[columns:].zero_()
        return self._weight

    def _weight_memory(self, weight: Tensor) -> Tensor:
        """Returns a tensor for dW, in donated memory if there is any.

        A 16-bit copy of the head can take it, because a block's dW is written after the last read of its rows of W.
        Otherwise dW is FP32, and an early one is scaled where it lies.
        """
        call = self._call
        if self._donated and call.options.narrows_head:
            return weight.data if weight.is_contiguous() else weight.new_empty(weight.shape)
        if self._donated and call.plan.early_gradients:
            return call.saved_buffer.view(torch.float32)[: weight.numel()].view(weight.shape)
        return weight.new_empty(weight.shape)

    def _bias_out(self) -> Tensor:
        if self._bias is None:
            assert self._call.inputs.bias is not None
            self._bias = self._call.token_stats.new_zeros(self._call.inputs.bias.shape)
        return self._bias

    def _weight_sum(self, block: GradientBlock) -> Tensor:
        """Returns where this block's dW goes. A sum over several blocks of rows has to be in FP32."""
        call, cols = self._call, block.cols
        is_fp32 = self._early or self._adds_to_buffer or call.options.itemsize == 4
        if is_fp32 or call.tokens.active <= call.plan.rows:
            return rows_in(self._weight_out(), cols)
        if self._column_sum is None or self._column_sum[0] != cols:
            self._store_column_sum()
            self._column_sum = cols, call.token_stats.new_empty(cols.stop - cols.start, call.options.width)
        return self._column_sum[1]

    def _store_column_sum(self) -> None:
        if self._column_sum is not None:
            self._weight_out()[self._column_sum[0]] = self._column_sum[1]
            self._column_sum = None
