"""Multiplies blocks of dZ out into the two gradients of a product `X @ W.T`, and sums dX over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.blocks import Gather, Sample, WeightRows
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
    sample: Sample | None = None  # With this, the head's dX is sampled.


class ProductSums:
    """dX and dW of the head, or of its low-rank term.

    Buffers are allocated when they are first written, so dW never stands beside the temporaries of dX.
    """

    def __init__(
        self,
        call: Call,
        operands: tuple[Tensor, Tensor],
        wanted: tuple[bool, bool],
        dtype: torch.dtype,
        new_weight: Callable[[], Tensor],
        early: tuple[Tensor | None, Tensor | None] | None = None,
        buffer: Tensor | None = None,
        units: Tensor | None = None,
    ) -> None:
        """`operands`, `wanted` and `early` are pairs, for X and for W. Both gradients have `dtype`.

        `new_weight` allocates dW, with any padding. Sums that go into `early` leave dX unscaled and in the engine's
        order of tokens. dW is added to any `buffer`. With `units`, W's columns have been divided by them.
        """
        self._call, self._new_weight, self._early, self._dtype = call, new_weight, early is not None, dtype
        (self._states, self._rows_of_head), (self._hidden_grad, self._weight_grad) = operands, wanted
        self._adds_to_buffer, self._units = early is None and buffer is not None, units
        self._hidden_sum, self._weight = early or (None, buffer)
        self._scales: list[Tensor] = []  # These are the row scales that `_hidden_sum` lacks.
        self._hidden: Tensor | None = None  # This is dX, scaled and in the caller's order.
        self._receive_hidden: Callable[[], Tensor] | None = None
        self._column_sum: tuple[slice, Tensor] | None = None  # A 16-bit dW sums these columns over several blocks.

    def add_hidden(self, block: GradientBlock, is_last: bool) -> None:
        if self._hidden_grad and self._receive_hidden is None:
            self._multiply_hidden(block)
            if is_last and not self._early:
                self._send_hidden()  # The sum over ranks then runs beside dW.

    def add_weight(self, block: GradientBlock, states: ScaledStates | None = None) -> None:
        if self._weight_grad:
            call, rows = self._call, block.rows
            values, factor = states or self.scaled_states(block.scale, rows)
            out, add = self._weight_sum(block), rows.start > 0 or self._adds_to_buffer
            count, shares = call.live_count(rows), self._receive_hidden is not None and call.shard.sums_hidden
            call.backend.multiply(
                out, block.values.T, values, add=add, factor=factor, count=count, shares_device=shares
            )

    def rescale(self, early_hidden: Tensor | None, early_weight: Tensor | None, upstream: Tensor) -> None:
        call, cols, rows = self._call, slice(0, self._call.shard.columns), slice(0, self._call.tokens.active)
        if early_hidden is not None:
            self.place_hidden(early_hidden, call.token_stats[Stat.ROW_SCALE, rows] * call.tokens.take(upstream, rows))
        if early_weight is not None and self._adds_to_buffer:
            self._weight_out()[cols].addcmul_(early_weight, upstream)
        elif early_weight is not None:
            call.backend.scale_rows(early_weight, upstream.repeat(cols.stop), self._weight_out()[cols])

    def place_hidden(self, summed: Tensor, scale: Tensor, plus: WeightRows | None = None, reuse: bool = False) -> None:
        """Makes dX as `scale * (summed + plus)`, and starts its sum over the ranks. `reuse` may overwrite `summed`."""
        call = self._call
        in_place = reuse and call.tokens.in_callers_order and call.shard.sums_hidden
        out = summed if in_place else self._new_hidden()
        call.backend.scale_rows(summed, scale, out, scatter=call.tokens.order, plus=plus)
        self._start_sum(out)

    def results(self) -> tuple[Tensor | None, Tensor | None]:
        """A rank that had no token or no column gets zeros, and still receives the other ranks' dX."""
        hidden = weight = None
        if self._hidden_grad:
            self._send_hidden()
        if self._weight_grad and not self._adds_to_buffer:
            self._store_column_sum()
            weight = self._weight_out().zero_() if self._weight is None else self._weight
        if self._receive_hidden is not None:
            hidden = self._receive_hidden()
            hidden = hidden.to(self._dtype) if self._call.shard.sums_hidden else hidden
        return hidden, weight

    def scaled_states(self, scale: Tensor, rows: slice) -> ScaledStates:
        call, hidden, weight = self._call, self._states, self._rows_of_head
        states = Gather(hidden, rows_in(call.tokens.order, rows), weight.new_empty(scale.shape[0], hidden.shape[1]))
        if weight.dtype == torch.float16:
            return ScaledStates(states.out, call.backend.scale_into_fp16(states, scale))
        call.backend.scale_rows(hidden, scale, states.out, gather=states.positions)
        return ScaledStates(states.out)

    def _new_hidden(self) -> Tensor:
        """Ranks add their parts in FP32, because an offset that all of the head's rows share cancels in that sum."""
        hidden = self._states
        return hidden.new_empty(hidden.shape, dtype=torch.float32 if self._call.shard.sums_hidden else self._dtype)

    def _multiply_hidden(self, block: GradientBlock) -> None:
        call, (rows, cols, values, scale, _, sample) = self._call, block
        tokens, weight = call.tokens, rows_in(self._rows_of_head, cols)
        skipping: dict[str, Any] = {"count": call.live_count(rows), "is_sparse": call.options.grad_tolerance > 0}
        if len(call.col_spans) == 1 and not self._early and sample is None:
            # One GEMM gives these rows' whole dX, so it also scales and places them. The last one zeroes ignored rows.
            self._hidden = self._new_hidden() if self._hidden is None else self._hidden
            places = rows_in(tokens.order, slice(rows.start, tokens.total) if rows.stop == tokens.active else rows)
            call.backend.multiply(self._hidden, values, weight, factor=scale, scatter=places, **skipping)
            return
        if self._hidden_sum is None:
            self._hidden_sum = call.token_stats.new_empty(tokens.active, weight.shape[1])
        out, add = rows_in(self._hidden_sum, rows), cols.stop < call.shard.columns
        if sample is None:
            call.backend.multiply(out, values, weight, add=add, **skipping)
        else:
            call.backend.multiply_sampled(out, values, weight, sample, add)
        if cols.start == 0 and not self._early:
            self._scales.append(scale)

    def _send_hidden(self) -> None:
        if self._hidden_sum is not None:
            scale = self._scales[0] if len(self._scales) == 1 else torch.cat(self._scales)
            self.place_hidden(self._hidden_sum, scale, reuse=True)
        elif self._receive_hidden is None:
            self._start_sum(self._new_hidden().zero_() if self._hidden is None else self._hidden)
        self._hidden_sum = self._hidden = None

    def _start_sum(self, hidden: Tensor) -> None:
        """Each rank has units of its own, so it applies them before the sum."""
        self._receive_hidden = self._call.shard.start_sum(hidden if self._units is None else hidden.mul_(self._units))

    def _weight_out(self) -> Tensor:
        if self._weight is None:
            self._weight, columns = self._new_weight(), self._call.shard.columns
            if columns < self._weight.shape[0]:
                self._weight[columns:].zero_()
        return self._weight

    def _weight_sum(self, block: GradientBlock) -> Tensor:
        """Returns where this block's dW goes. A sum over several blocks of rows has to be in FP32."""
        call, cols = self._call, block.cols
        is_fp32 = self._early or self._adds_to_buffer or self._dtype == torch.float32
        if is_fp32 or call.tokens.active <= call.plan.rows:
            return rows_in(self._weight_out(), cols)
        if self._column_sum is None or self._column_sum[0] != cols:
            self._store_column_sum()
            self._column_sum = cols, call.token_stats.new_empty(cols.stop - cols.start, self._states.shape[1])
        return self._column_sum[1]

    def _store_column_sum(self) -> None:
        if self._column_sum is not None:
            self._weight_out()[self._column_sum[0]] = self._column_sum[1]
            self._column_sum = None
