"""`Call`: one forward's or backward's options, tensors, plan and backend, and the blocks that are cut from them."""

from __future__ import annotations

import copy
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Block, LowRank, Scored
from .._common.options import Options, Transform
from .._common.records import Gradients, Inputs, Saved
from .._common.terms import FP16_CEILING, fp16_unit
from .._common.tiling import col_pitch, rows_in
from .._common.token_stats import IGNORED
from .plan import Plan, Strategy, early_gradient_sizes
from .selected import unpack
from .shard import Shard
from .signature import new_signature
from .temperature import with_temperature
from .tokens import Tokens


class Head(NamedTuple):
    """One model's operands."""

    hidden: Tensor  # [all tokens, H], contiguous
    weight: Tensor  # [V, H]: this rank's rows, without padding
    bias: Tensor | None  # [V], FP32
    transform: Transform  # of all tokens, in the engine's order
    low_rank: LowRank | None = None  # Its `hidden` and `weight` have the rows of those above.


class Call:
    def __init__(
        self, options: Options, inputs: Inputs, saved: Saved, tokens: Tokens, plan: Plan, backend: Backend, shard: Shard
    ) -> None:
        assert saved.saved_buffer is not None
        self.options, self.inputs, self.saved, self.tokens = options, inputs, saved, tokens
        self.plan, self.backend, self.shard = plan, backend, shard
        self.token_stats, self.saved_buffer = saved.token_stats, saved.saved_buffer
        self.head = self.head_of(inputs.hidden, inputs.weight, inputs.bias, options.transform)
        self._swaps: list[tuple[slice, Tensor]] = []  # Forward has permuted these rows in this way.
        self.low_units: Tensor | None = None
        if inputs.low_hidden is not None and inputs.low_weight is not None:
            factors = inputs.low_hidden, inputs.low_weight[: shard.columns]
            if inputs.hidden.dtype == torch.float16 and inputs.low_weight.dtype == torch.float32 and shard.columns:
                self.low_units = _column_units(factors[1])
                factors = factors[0] * self.low_units, factors[1] / self.low_units
            low_rank = LowRank(*(factor.to(inputs.hidden.dtype).contiguous() for factor in factors))
            self.head = self.head._replace(low_rank=low_rank)
        self.col_spans = plan.col_spans(shard.columns)
        # These two count columns from this rank's first.
        self.own_targets = shard.own_targets(tokens.targets)
        self.own_selected = None if saved.selected is None else shard.own_selected(unpack(saved.selected, tokens.total))
        # Once the rows with a gradient have moved to the front, this has their count in each span of rows.
        self.live_counts: Tensor | None = None
        self._first_live_span = 0

    def head_of(self, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None, transform: Transform) -> Head:
        assert hidden is not None
        assert weight is not None
        cols = slice(0, self.shard.columns)
        bias = None if bias is None else rows_in(bias, cols).float().contiguous()
        return Head(hidden.contiguous(), rows_in(weight, cols), bias, self.tempered(transform))

    def tempered(self, transform: Transform) -> Transform:
        return with_temperature(transform, self.inputs.temperature, self.tokens.targets, IGNORED, self.tokens.order)

    def reorder(self, rows: slice, order: Tensor, live_counts: Tensor) -> None:
        """Permutes these rows, after which `live_counts` says how many come first in each of their spans.

        Forward moves their `token_stats` too. Backward has no more use for those, and must leave them as they are.
        """
        self.tokens.reorder(rows, order)
        if self.plan.early_gradients:
            self.token_stats[:, rows] = self.token_stats[:, rows].index_select(1, order)
            self._swaps.append((rows, order))
        self.live_counts, self._first_live_span = live_counts, rows.start // self.plan.rows
        self.own_targets = self.shard.own_targets(self.tokens.targets)
        self.head = self.head._replace(transform=self.tempered(self.options.transform))

    def as_listed(self) -> Call:
        """Returns this call with its tokens in their first order, so that moving them changes no sum's bits."""
        if not self._swaps:
            return self
        order = torch.arange(self.tokens.total, device=self.token_stats.device)
        for rows, swaps in self._swaps:
            torch.add(swaps, rows.start, out=order[rows])
        listed, rows = copy.copy(self), slice(0, self.tokens.total)
        listed.tokens, listed.token_stats = copy.copy(self.tokens), self.token_stats.clone()
        listed.tokens.reorder(rows, order)  # The order only swaps pairs, so it is its own inverse.
        listed.token_stats[:, rows] = self.token_stats.index_select(1, order)
        return listed

    def signature(self, follows_plan: bool) -> Tensor:
        """`follows_plan` says that the ranks send a message for each chunk, and so must cut their tokens alike."""
        plan = self.plan
        cuts = (plan.rows, plan.projected_rows, plan.strategy is Strategy.RECOMPUTE) if follows_plan else ()
        return new_signature(self.options, self.inputs, self.tokens.targets, self.tokens.order, cuts)

    @property
    def walked_rows(self) -> slice:
        """The rows that a loop with collectives walks. They include ignored ones, so the data changes no collective."""
        return slice(0, self.tokens.active if self.shard.is_whole else self.tokens.total)

    def stats(self, rows: slice) -> Tensor:
        token_stats = self.token_stats
        return token_stats if rows.start == 0 and rows.stop == token_stats.shape[1] else token_stats[:, rows]

    def scored(self, rows: slice) -> Scored:
        targets = rows_in(self.tokens.targets, rows)
        return Scored(self.stats(rows), targets, self.head.transform.of(rows), self.options.supported)

    def take(self, values: Tensor | None, rows: slice) -> Tensor | None:
        return None if values is None else self.tokens.take(values, rows)

    def live_count(self, rows: slice) -> Tensor | None:
        span = rows.start // self.plan.rows - self._first_live_span
        return None if self.live_counts is None else self.live_counts[span, None]

    def row_block(self, head: Head, rows: slice, hidden: Tensor | None = None) -> Block:
        """Returns the block of these tokens and all columns. It gathers their hidden states unless those are given."""
        live, low_rank = self.live_count(rows), head.low_rank
        return Block(
            hidden=self._hidden_rows(head, rows) if hidden is None else hidden,
            weight=head.weight,
            bias=head.bias,
            targets=rows_in(self.own_targets, rows),
            first=0,
            first_row=rows.start if live is None else 0,
            device_count=self.tokens.counts if live is None else live,
            vocab=self.shard.vocab,
            transform=head.transform.of(rows),
            workspace=self.plan.workspace,
            low_rank=None if low_rank is None else low_rank._replace(hidden=self.tokens.take(low_rank.hidden, rows)),
        )

    def _hidden_rows(self, head: Head, rows: slice) -> Tensor:
        if not self.tokens.holds_ignored:
            return self.tokens.take(head.hidden, rows)
        # This gives what `take` would, in half the time of its broadcast `torch.where`.
        scored = (rows_in(self.tokens.targets, rows) != IGNORED).float()
        out = head.hidden.new_empty(rows.stop - rows.start, head.hidden.shape[1])
        self.backend.scale_rows(head.hidden, scored, out, gather=rows_in(self.tokens.order, rows))
        return out

    def new_scratch(self) -> Tensor:
        """Returns the bytes for one block. A plan that keeps a block uses the saved buffer for all of them."""
        if self.plan.strategy is Strategy.KEEP:
            return self.saved_buffer
        return self.saved_buffer.new_empty(self.plan.rows * col_pitch(self.plan.cols) * self.options.itemsize)

    def early_gradients(self) -> Gradients:
        """Views the saved buffer as FP32 gradients. dX, or a frozen head's E @ W, still lacks its row scale."""
        options, values = self.options, self.saved_buffer.view(torch.float32)
        tokens, columns, widths = self.tokens.total, self.shard.columns, (options.width, options.low_width)
        shapes = (tokens, widths[0]), (columns, widths[0]), (columns,), (tokens, widths[1]), (columns, widths[1])
        sizes = early_gradient_sizes(options, tokens)
        starts = sum(sizes[1:]), *itertools.accumulate(sizes[1:-1], initial=0)
        return Gradients._make(
            values.narrow(0, start, math.prod(shape)).view(shape) if is_wanted else None
            for start, shape, is_wanted in zip(starts, shapes, options.grads)
        )

    def reduced(self, losses: Tensor) -> Tensor:
        """Applies the reduction to the active tokens' losses."""
        return self.divided(losses.sum()) if self.options.summed else self.tokens.spread(losses)

    def divided(self, value: Tensor) -> Tensor:
        """Divides a mean's sum, or its gradient, by the number of scored tokens. Other reductions divide by nothing."""
        return value / self.tokens.scored_count.clamp_min(1) if self.options.reduction == "mean" else value


def _column_units(low_weight: Tensor) -> Tensor:
    """Returns the powers of two that bring the largest entry of each column into [8, 16).

    FP32 factors may lie far outside fp16's range while their product does not. So `low_weight` is divided by these and
    `low_hidden` is multiplied by them. What then underflows in fp16 is under 5e-7 of a logit, and only a term of over
    5e5 overflows. They do not depend on the tokens, so a token's scores stay the same in any batch.
    """
    return fp16_unit(torch.linalg.vector_norm(low_weight, math.inf, dim=0)) * (FP16_CEILING / 8)


def block_in(scratch: Tensor, dtype: torch.dtype, rows: slice, cols: slice) -> Tensor:
    """Views the start of `scratch` as a block of E or dZ."""
    height, width = rows.stop - rows.start, cols.stop - cols.start
    return scratch.view(dtype).as_strided((height, width), (col_pitch(width), 1))


def columns_of(row_block: Block, cols: slice) -> Block:
    if cols.stop - cols.start == row_block.weight.shape[0]:
        return row_block
    bias = None if row_block.bias is None else row_block.bias[cols]
    low_rank = row_block.low_rank and row_block.low_rank._replace(weight=row_block.low_rank.weight[cols])
    return row_block._replace(weight=row_block.weight[cols], bias=bias, low_rank=low_rank, first=cols.start)
