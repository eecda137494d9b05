"""One call's operands, and the steps on a block of them that forward and backward share."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ._plan import Job, Plan, col_pitch, formed_sizes
from ._primitives import Backend, Block, Kept, Picks, Terms, Transform, Upstream, exponentials_dtype
from ._shard import Shard
from ._table import IGNORED, Row, Wanted
from ._terms import fp16_unit
from ._tokens import Tokens


class HeadGradients(NamedTuple):
    """None where a gradient is not wanted."""

    weight: Tensor | None
    bias: Tensor | None
    accumulates: bool = False  # dW is added to what `weight` holds


class ScaledStates(NamedTuple):
    """dW's right operand: `scale * X = factor * values`."""

    values: Tensor
    factor: Tensor | None


@dataclasses.dataclass(frozen=True)
class Head:
    hidden: Tensor  # [all tokens, H], contiguous
    weight: Tensor  # [V, H]: this rank's rows, without padding
    bias: Tensor | None  # [V], FP32
    transform: Transform
    wanted: Wanted
    tokens: Tokens
    table: Tensor  # one column for each active token, in the listing's order
    stash: Tensor  # bytes that forward leaves for backward
    job: Job
    plan: Plan
    backend: Backend
    shard: Shard
    targets: Tensor  # of the whole listing, and like the picks' columns counted from this rank's first
    picks: Picks | None = None
    live_counts: Tensor | None = None  # for each row span; see `Skipping`

    @property
    def row_spans(self) -> list[slice]:
        return self.plan.row_spans(self.tokens.active)

    @property
    def walked(self) -> slice:
        """The rows that a loop with collectives walks: ignored ones too, so that their number chooses no collective."""
        return slice(0, self.tokens.active if self.shard.is_whole else self.tokens.total)

    @property
    def col_spans(self) -> list[slice]:
        return self.plan.col_spans(self.shard.columns)

    def live_count(self, rows: slice) -> Tensor | None:
        return None if self.live_counts is None else self.live_counts[rows.start // self.plan.rows, None]

    def _hidden_rows(self, rows: slice) -> Tensor:
        if not self.tokens.holds_ignored:
            return self.tokens.take(self.hidden, rows)
        # As `take` would, in half the time of a broadcast `torch.where`.
        scored = (self.targets[rows] != IGNORED).float()
        out = self.hidden.new_empty(len(scored), self.hidden.shape[1])
        self.backend.scale_rows(self.hidden, scored, out, gather=self.tokens.positions[rows])
        return out

    def strip(self, rows: slice) -> Block:
        """The block of these tokens and all columns."""
        live = self.live_count(rows)
        return Block(
            hidden=self._hidden_rows(rows),
            weight=self.weight,
            bias=self.bias,
            targets=self.targets[rows],
            first=0,
            first_row=rows.start if live is None else 0,
            device_count=self.tokens.device_count if live is None else live,
            vocab=self.shard.vocab,
            transform=self.transform,
            workspace=self.plan.workspace,
            picks=None if self.picks is None else self.picks.of(rows),
        )

    def new_scratch(self) -> Tensor:
        size = self.plan.rows * col_pitch(self.plan.cols) * self.job.itemsize
        return torch.empty(size, dtype=torch.uint8, device=self.hidden.device)

    def exps_in(self, scratch: Tensor, rows: slice, cols: slice) -> Tensor:
        """The start of `scratch`, viewed as a block of exponentials."""
        height, width = rows.stop - rows.start, cols.stop - cols.start
        return scratch.view(exponentials_dtype(self.hidden.dtype)).as_strided((height, width), (col_pitch(width), 1))

    def gradient_in(self, scratch: Tensor, rows: slice, cols: slice | None = None) -> Tensor:
        """The same memory as a block of dZ, by default of all columns."""
        return self.exps_in(scratch, rows, cols or slice(0, self.shard.columns)).view(self.hidden.dtype)

    def summed_rows(self) -> Tensor:
        """The stash as the frozen plan's E @ W."""
        return self.stash.view(torch.float32).view(-1, self.job.width)[: self.tokens.active]

    def formed_gradients(self) -> tuple[Tensor | None, HeadGradients]:
        """The stash as FP32 gradients: dX before its row scale, and the head's."""
        job, sizes, columns = self.job, formed_sizes(self.job, self.tokens.active), self.shard.columns
        weight, bias, hidden = self.stash.view(torch.float32)[: sum(sizes)].split(sizes)
        return hidden.view(-1, job.width) if job.hidden_grad else None, HeadGradients(
            weight[: columns * job.width].view(columns, job.width) if job.weight_grad else None,
            bias[:columns] if job.bias_grad else None,
        )

    def terms(
        self,
        table: Tensor,
        upstream: Upstream,
        kept: Kept | None,
        largest: Tensor | None = None,
        reach: Tensor | None = None,
    ) -> tuple[Terms, Tensor]:
        """Coefficients and row scales of dZ. Where `linear` is None, `kept` has its targets and so is dZ."""
        if upstream.is_row_scale and self.hidden.dtype != torch.float16:
            return self.backend.row_scale_terms(table, upstream, self.transform, largest, kept)
        return self.backend.normalised_terms(table, upstream, self.shard.vocab, self.transform, largest, reach)

    def unpicked_reach(self, rows: slice, picks: Picks | None, targets: Tensor, seen: int) -> Tensor | None:
        """Bounds e^d and -d e^d off the picks, in the `seen` columns that the table holds; None for a bound of 1.

        Where TOP is a confident pick, scaling for it would leave all the other columns below fp16's range.
        """
        if picks is None or self.hidden.dtype != torch.float16 or not self.wanted & Wanted.TAIL:
            return None
        (columns, _, levels), table = picks.of(rows), self.table[:, rows]
        others = (columns >= 0) & (columns < seen) & (columns != targets[rows, None])
        leads = (others & (levels == table[Row.TOP, :, None])).any(1) & (table[Row.MASS] < 1.5)
        # -d is under 100 wherever e^d is not 0.
        return torch.where(leads, (100 * table[Row.TAIL]).clamp_(2.0**-80, 1), 1)

    def gradient_from_exps(self, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
        """Turns the block that `terms` was given into dZ, up to its row scale, in place."""
        if terms.linear is None:
            return exps
        kept, gradient = Kept(exps, self.targets[rows], cols.start), exps.view(self.hidden.dtype)
        self.backend.exps_to_gradient(kept, self.table[:, rows], self.transform, terms, gradient, self.plan.workspace)
        return gradient

    def add_head_gradients(
        self, sums: HeadGradients, gradient: Tensor, scale: Tensor, rows: slice, states: ScaledStates | None = None
    ) -> None:
        """dW = dZᵀ @ (scale * X) for one block; dbias is the same with X = 1. The first row span starts the sums."""
        if sums.bias is not None:
            factor = self._fp16_factor(scale, None)
            column = (scale if factor is None else scale / factor).to(gradient.dtype)
            self.backend.multiply(sums.bias[:, None], gradient.T, column[:, None], add=rows.start > 0, factor=factor)
        if sums.weight is not None:
            (scaled, factor), add = states or self.scaled_states(scale, rows), rows.start > 0 or sums.accumulates
            self.backend.multiply(sums.weight, gradient.T, scaled, add=add, factor=factor, count=self.live_count(rows))

    def scaled_states(self, scale: Tensor, rows: slice) -> ScaledStates:
        factor = self._fp16_factor(scale, rows)
        scaled = self.hidden.new_empty(rows.stop - rows.start, self.job.width)
        scale = scale if factor is None else scale / factor
        self.backend.scale_rows(self.hidden, scale, scaled, gather=self.tokens.listing[0, rows])
        return ScaledStates(scaled, factor)

    @functools.cached_property
    def _hidden_sizes(self) -> Tensor:
        return torch.linalg.vector_norm(self.hidden, torch.inf, dim=1)

    def _fp16_factor(self, scale: Tensor, rows: slice | None) -> Tensor | None:
        """A power of two that brings `scale * hidden[rows]`, or `scale` alone, into fp16's range."""
        if self.hidden.dtype != torch.float16:
            return None
        sizes = scale.abs()
        if rows is not None:
            sizes = sizes * self.tokens.take(self._hidden_sizes, rows)
        return fp16_unit(sizes.max())


def columns_of(strip: Block, cols: slice) -> Block:
    if cols.stop - cols.start == strip.weight.shape[0]:
        return strip
    return strip._replace(
        weight=strip.weight[cols], bias=None if strip.bias is None else strip.bias[cols], first=cols.start
    )
