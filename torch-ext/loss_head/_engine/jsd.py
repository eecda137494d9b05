"""The scorer of distillation. Its blocks are whole rows, since dZ needs both models' finished softmax."""

from __future__ import annotations

import dataclasses
import functools
import math

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Block, Logits, Mixture, UnscaledLogits
from .._common.options import Options
from .._common.records import Outputs
from .._common.tiling import col_pitch, rows_in, spans, token_pitch
from .._common.token_stats import ELSEWHERE, IGNORED, INVALID, Stat, Wanted
from . import jsd_plan
from .call import Call, block_in
from .gradients import GradientSums
from .mixture import mixture_losses, mixture_of, score_agreement
from .plan import Plan, Planner, Strategy
from .products import GradientBlock
from .temperature import with_temperature
from .tokens import Tokens

_OF_STUDENT, _OF_TEACHER = Wanted.ENTROPY | Wanted.TAIL, Wanted.TAIL
_SCORES = Stat.DIVERGENCE, Stat.ENTROPY, Stat.ROW_SCALE, Stat.TOTAL_VARIATION, Stat.LOGPROBS, Stat.AGREEMENT


class JsdScorer:
    MEANS: tuple[str, ...] = ()
    planner: Planner = jsd_plan

    def __init__(self, call: Call) -> None:
        self.call, inputs, plan = call, call.inputs, call.plan
        self._teacher = None  # Forward saves the teacher only if backward may have to project again.
        if inputs.teacher_hidden is not None:
            teacher = inputs.teacher_hidden, inputs.teacher_weight, inputs.teacher_bias, call.options.teacher_transform
            self._teacher = call.head_of(*teacher)
        self._may_be_invalid = inputs.labels is not None or (inputs.mask is not None and inputs.mask.is_signed())
        self._scratch = call.new_scratch() if plan.early_gradients or plan.strategy is Strategy.KEEP else None

    @staticmethod
    def choose_plan(options: Options, tokens: Tokens, backend: Backend) -> Plan:
        return jsd_plan.choose_plan(options, tokens.total)

    @staticmethod
    def unsaved(options: Options) -> tuple[str, ...]:
        """The teacher, which may be a cast or gathered copy, is held only where backward may project again."""
        may_project = jsd_plan.unkept_strategy(options) is Strategy.RECOMPUTE
        return () if may_project else ("teacher_hidden", "teacher_weight", "teacher_bias", "teacher_logits")

    @functools.cached_property
    def _signature(self) -> Tensor:
        return self.call.signature(follows_plan=True)

    @functools.cached_property
    def _given_logits(self) -> UnscaledLogits:
        """The caller's `teacher_logits` with the totals of their softmax, for all tokens in the engine's order."""
        call, values, tokens = self.call, self.call.inputs.teacher_logits, self.call.tokens
        assert values is not None
        # Scoring goes in the caller's order. No column is a target, so the totals cover them all.
        labels = torch.empty_like(tokens.targets)
        labels[tokens.order] = torch.where(tokens.targets == IGNORED, tokens.targets, ELSEWHERE)
        transform = with_temperature(call.options.teacher_transform, call.inputs.temperature, labels, IGNORED)
        logits = Logits(values, torch.empty_like(labels), call.shard.columns, call.shard.vocab, transform)
        totals = call.backend.score_logits(logits, labels, IGNORED, _OF_TEACHER)[: _OF_TEACHER.totals]
        transform = call.tempered(call.options.teacher_transform)
        return UnscaledLogits(
            values, totals[None][:, :, tokens.order], _OF_TEACHER, transform, tokens.order, logits.columns
        )

    def _teacher_logits(self, rows: slice) -> UnscaledLogits:
        call, count = self.call, rows.stop - rows.start
        if self._teacher is not None:
            return call.backend.project_logits(call.row_block(self._teacher, rows), _OF_TEACHER)
        whole = self._given_logits
        assert whole.positions is not None
        # These copies keep their alignment, or Triton would compile again for some token counts.
        parts = whole.parts.new_empty(1, _OF_TEACHER.totals, token_pitch(count))
        parts[:, :, :count] = whole.parts[:, :, rows]
        return whole._replace(parts=parts, transform=whole.transform.of(rows), positions=whole.positions[rows].clone())

    def gradient_rows(self, rows: slice) -> Tensor | None:
        """Returns where the dZ of these rows lies, within their span's block."""
        call, first = self.call, rows.start % self.call.plan.rows
        if self._scratch is None or not call.shard.columns:
            return None
        block = block_in(self._scratch, call.head.hidden.dtype, slice(rows.start - first, rows.stop), call.col_spans[0])
        return block[first:]

    def score(self, rows: slice) -> None:
        call, options = self.call, self.call.options
        # The further terms' torch ops cannot skip rows by a count on the device, so they wait for it.
        waits = options.is_mixture or "agreement" in options.outputs
        if not call.shard.is_whole:
            self._score_with_ranks(call.tokens.active_part(rows), rows.stop - rows.start)
        elif (rows := (call.tokens.active_part if waits else call.tokens.launchable_part)(rows)).start < rows.stop:
            block = call.row_block(call.head, rows)
            models = call.backend.project_logits(block, _OF_STUDENT), self._teacher_logits(rows)
            mixture = self._further_terms(rows, rows.stop - rows.start, models)
            call.backend.score_divergence(
                block, *models, options.beta, mixture, call.stats(rows), self.gradient_rows(rows)
            )
        if self._may_be_invalid and call.tokens.holds_ignored:  # Any other call has waited for the GPU, and raises.
            self._mark_invalid(call.tokens.active_part(rows))

    def _further_terms(self, rows: slice, size: int, models: tuple[UnscaledLogits, ...]) -> Mixture | None:
        """`models` are empty on a rank that has no rows or no columns. It still joins the messages for `size` rows."""
        if "agreement" in self.call.options.outputs:
            score_agreement(self.call, rows, size, models)
        if not self.call.options.is_mixture:
            return None
        return mixture_of(self.call, rows, size, models[0] if models else None, lambda: self._signature)

    def _mark_invalid(self, rows: slice) -> None:
        """Makes the scores and the gradient NaN in the rows with a negative mask or a label outside the vocabulary."""
        is_invalid = self.call.tokens.targets[rows] == INVALID
        for stat in _SCORES:
            self.call.token_stats[stat, rows].masked_fill_(is_invalid, math.nan)

    def _score_with_ranks(self, rows: slice, size: int) -> None:
        """Sends two messages with space for `size` tokens: both softmaxes' totals, then the sums that dZ needs."""
        call, count, beta = self.call, rows.stop - rows.start, self.call.options.beta
        totals = call.token_stats.new_zeros(2, Wanted.TAIL.totals, token_pitch(size))
        totals[:, Stat.TOP].fill_(-math.inf)
        sums = call.token_stats.new_zeros(6 if "total_variation" in call.options.outputs else 3, token_pitch(size))
        models: tuple[UnscaledLogits, ...] = ()
        if count:
            block = call.row_block(call.head, rows)
            models = self._own_logits(block, rows, totals[:, :, :count])
        parts = call.shard.stack_totals(totals, self._signature)
        mixture = self._further_terms(rows, size, models if call.shard.columns else ())
        if count:
            student, teacher = (model._replace(parts=parts[:, index]) for index, model in enumerate(models))
            call.backend.sum_divergence(block, student, teacher, beta, mixture, sums)
        sums = call.shard.stack(sums).sum(0)
        if count:
            out = self.gradient_rows(rows)
            call.backend.score_divergence(block, student, teacher, beta, mixture, call.stats(rows), out, sums)

    def _own_logits(self, block: Block, rows: slice, totals: Tensor) -> tuple[UnscaledLogits, ...]:
        """Projects this rank's columns and writes their totals. A rank of padding alone acts as if all were masked."""
        call = self.call
        if not call.shard.columns:
            masked = totals.new_full((len(block.hidden), col_pitch(1)), -math.inf)
            transforms = block.transform, call.tempered(call.options.teacher_transform).of(rows)
            return tuple(map(UnscaledLogits, (masked, masked), totals, (_OF_STUDENT, _OF_TEACHER), transforms))
        models = call.backend.project_logits(block, _OF_STUDENT), self._teacher_logits(rows)
        for model, own in zip(models, totals):
            call.backend.join(model.parts, own, model.transform, model.wanted)
        return models

    def finish(self, chunk: slice) -> None:
        """`score` has merged the ranks already, because dZ depends on them."""

    def outputs(self) -> Outputs:
        call, tokens = self.call, self.call.tokens
        rows, count = tokens.active_part(slice(0, tokens.total)), tokens.scored_count.to(torch.int64)
        losses = mixture_losses(call, rows) if call.options.is_mixture else call.token_stats[Stat.DIVERGENCE, rows]
        scores = {name: tokens.spread(call.token_stats[Stat[name.upper()], rows]) for name in call.options.outputs}
        return Outputs(call.reduced(losses), num_tokens=count, **scores)

    def prepare(self, chunk: slice, grads: Outputs | None, sums: GradientSums) -> _JsdBlocks:
        call, rows = self.call, self.call.tokens.active_part(chunk)
        upstream = None if grads is None or grads.loss is None else call.tokens.take(call.divided(grads.loss), rows)
        if call.plan.strategy is not Strategy.RECOMPUTE:
            return _JsdBlocks(self, rows, upstream, scores_again=False)
        # Scoring writes `token_stats`, which as an input of the op must stay as it is.
        self._scratch, call.token_stats = call.new_scratch(), call.token_stats.clone()
        self._may_be_invalid = True  # Backward has the targets, but no longer the mask or the labels.
        # A rank joins the others' messages even for rows that it has no need to score.
        return _JsdBlocks(self, chunk, upstream, scores_again=True)


@dataclasses.dataclass
class _JsdBlocks:
    scorer: JsdScorer
    rows: slice
    upstream: Tensor | None  # This has the gradient of each active token's loss.
    scores_again: bool

    def gradient(self, rows: slice, cols: slice) -> GradientBlock | None:
        call = self.scorer.call
        for part in spans(rows.stop, call.plan.projected_rows, rows.start) if self.scores_again else ():
            self.scorer.score(part)
        rows = call.tokens.active_part(rows)
        if rows.start == rows.stop or (values := self.scorer.gradient_rows(rows)) is None:
            return None
        scale = call.token_stats[Stat.ROW_SCALE, rows]
        return GradientBlock(
            rows, cols, values, scale if self.upstream is None else scale * rows_in(self.upstream, rows)
        )
