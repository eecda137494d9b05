"""The scorer of distillation. Its blocks are whole rows, since dZ needs both models' finished softmax."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Block, UnscaledLogits
from .._common.options import Options
from .._common.records import Outputs
from .._common.tiling import col_pitch, rows_in, spans, token_pitch
from .._common.token_stats import INVALID, Stat, Wanted
from .call import Call, block_in
from .gradients import GradientSums
from .jsd_plan import choose_plan
from .plan import Plan, Strategy
from .products import GradientBlock
from .tokens import Tokens

_WANTED = Wanted.ENTROPY | Wanted.TAIL, Wanted.TAIL  # These are the student's statistics, and the teacher's.


class JsdScorer:
    _upstream: Tensor | None = None  # This has the gradient of each active token's loss.
    _scores_again = False

    def __init__(self, call: Call) -> None:
        self.call, inputs, plan = call, call.inputs, call.plan
        self._heads = [call.head]
        if inputs.teacher_hidden is not None:  # Backward has a teacher only where it may project again.
            teacher = inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias, call.options.teacher_transform
            self._heads.append(call.head_of(*teacher))
        self._scratch = call.new_scratch() if plan.early_gradients or plan.strategy is Strategy.KEEP else None

    @staticmethod
    def plan(options: Options, tokens: Tokens, backend: Backend) -> Plan:
        return choose_plan(options, tokens.total)

    def _gradient_rows(self, rows: slice) -> Tensor | None:
        """Returns where the dZ of these rows lies, within their span's block."""
        call, first = self.call, rows.start % self.call.plan.rows
        if self._scratch is None or not call.shard.columns:
            return None
        block = block_in(self._scratch, call.head.hidden.dtype, slice(rows.start - first, rows.stop), call.col_spans[0])
        return block[first:]

    def score(self, rows: slice) -> None:
        call, beta = self.call, self.call.options.beta
        assert beta is not None
        if not call.shard.is_whole:
            self._score_with_ranks(call.tokens.active_part(rows), rows.stop - rows.start, beta)
        elif (rows := call.tokens.launchable_part(rows)).start < rows.stop:
            blocks = [call.row_block(head, rows) for head in self._heads]
            student, teacher = map(call.backend.project_logits, blocks, _WANTED)
            call.backend.score_divergence(
                blocks[0], student, teacher, beta, call.stats(rows), self._gradient_rows(rows)
            )
        if call.options.signed_mask and call.tokens.holds_ignored:  # Any other call reads its counts, and so raises.
            self._mark_invalid(call.tokens.active_part(rows))

    def _mark_invalid(self, rows: slice) -> None:
        """Makes the scores and the gradient NaN in the rows whose mask is negative."""
        is_invalid = self.call.tokens.targets[rows] == INVALID
        for stat in Stat.DIVERGENCE, Stat.ENTROPY, Stat.ROW_SCALE:
            self.call.token_stats[stat, rows].masked_fill_(is_invalid, math.nan)

    def _score_with_ranks(self, rows: slice, room: int, beta: float) -> None:
        """Sends two messages with space for `room` tokens: both softmaxes' totals, then the sums that dZ needs."""
        call, count = self.call, rows.stop - rows.start
        totals = call.token_stats.new_zeros(2, Wanted.TAIL.totals, token_pitch(room))
        totals[:, Stat.TOP].fill_(-math.inf)
        sums = call.token_stats.new_zeros(3, token_pitch(room))
        if count:
            blocks = [call.row_block(head, rows) for head in self._heads]
            models = list(map(self._own_logits, blocks, _WANTED, totals[:, :, :count]))
        parts = call.shard.stack_totals(totals, call.signature)
        if count:
            student, teacher = (model._replace(parts=parts[:, index]) for index, model in enumerate(models))
            call.backend.sum_divergence(blocks[0], student, teacher, beta, sums)
        sums = call.shard.stack(sums).sum(0)
        if count:
            out = self._gradient_rows(rows)
            call.backend.score_divergence(blocks[0], student, teacher, beta, call.stats(rows), out, sums)

    def _own_logits(self, block: Block, wanted: Wanted, totals: Tensor) -> UnscaledLogits:
        """Projects this rank's columns and writes their totals. A rank of padding alone acts as if all were masked."""
        if not self.call.shard.columns:
            masked = totals.new_full((len(block.hidden), col_pitch(1)), -math.inf)
            return UnscaledLogits(masked, totals, wanted, block.transform)
        logits = self.call.backend.project_logits(block, wanted)
        self.call.backend.join(logits.parts, totals, block.transform, wanted)
        return logits

    def finish(self, chunk: slice) -> None:
        """`score` has merged the ranks already, because dZ depends on them."""

    def outputs(self) -> Outputs:
        call, tokens = self.call, self.call.tokens
        rows, count = tokens.active_part(slice(0, tokens.total)), tokens.scored_count.to(torch.int64)
        loss = call.reduced(call.token_stats[Stat.DIVERGENCE, rows])
        entropy = tokens.spread(call.token_stats[Stat.ENTROPY, rows])
        return Outputs(loss, entropy=entropy, mean_entropy=entropy.sum() / count.clamp_min(1), num_tokens=count)

    def prepare(self, chunk: slice, grads: Outputs | None, sums: GradientSums) -> slice:
        call, rows = self.call, self.call.tokens.active_part(chunk)
        if grads is not None and grads.loss is not None:
            self._upstream = call.tokens.take(call.divided(grads.loss), rows)
        if call.plan.strategy is not Strategy.RECOMPUTE:
            return rows
        # Scoring writes `token_stats`, which as an input of the op must stay as it is.
        self._scores_again, self._scratch, call.token_stats = True, call.new_scratch(), call.token_stats.clone()
        return chunk  # A rank joins the others' messages even for rows that it has no need to score.

    def gradient(self, rows: slice, cols: slice) -> GradientBlock | None:
        call = self.call
        for part in spans(rows.stop, call.plan.projected_rows, rows.start) if self._scores_again else ():
            self.score(part)
        rows = call.tokens.active_part(rows)
        if rows.start == rows.stop or (values := self._gradient_rows(rows)) is None:
            return None
        scale = call.token_stats[Stat.ROW_SCALE, rows]
        return GradientBlock(
            rows, cols, values, scale if self._upstream is None else scale * rows_in(self._upstream, rows)
        )
