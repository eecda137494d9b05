"""The scorer of logprobs and cross entropy. This file has its forward, and `logprob_gradient.py` its dZ."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.blocks import Block, Gather, Terms
from .._common.options import Options
from .._common.records import Outputs, empty_outputs
from .._common.terms import FP16_CEILING, lift_to_top, top_logit
from .._common.tiling import rows_in
from .._common.token_stats import ELSEWHERE, Stat
from . import plan
from .call import Call, columns_of
from .exps import Scratch, gradient_from_exps, unselected_bound
from .gradients import GradientSums
from .logprob_gradient import LogprobBlocks, is_plain_sum, logprob_blocks
from .plan import Plan, Planner, Strategy
from .sampling import is_sampled, sample_of, sampling_rates
from .selected import id_count, put_in_block, score_selected, token_ids, unpack
from .tokens import Tokens
from .top_k import new_top_keys, select_top

_SAMPLED_COLUMNS = 256


class LogprobScorer:
    MEANS: tuple[str, ...] = "mean_nll", "mean_entropy", "accuracy"
    planner: Planner = plan

    def __init__(self, call: Call) -> None:
        self.call, self._scratch = call, Scratch(call)
        # The E or E @ W that forward has stored for the current chunk. It has to follow any later change of the offset.
        self._stored: Tensor | None = None

    @staticmethod
    def unsaved(options: Options) -> tuple[str, ...]:
        return ()

    @functools.cached_property
    def _top_keys(self) -> Tensor | None:
        return new_top_keys(self.call.options.top_k, self.call.tokens.targets)

    @functools.cached_property
    def _signature(self) -> Tensor:
        return self.call.signature(follows_plan=self.call.plan.early_gradients)

    @staticmethod
    def choose_plan(options: Options, tokens: Tokens, backend: Backend) -> Plan:
        parallel_tiles = backend.parallel_tiles(tokens.order.device, options.itemsize)
        chosen = plan.choose_plan(options, tokens.total, tokens.total, parallel_tiles)
        if not chosen.needs_count:
            return chosen
        tokens.wait()
        return plan.choose_plan(options, tokens.total, tokens.active, parallel_tiles)

    def score(self, rows: slice) -> None:
        call = self.call
        rows, strategy = call.tokens.launchable_part(rows), call.plan.strategy
        if rows.start == rows.stop or not call.shard.columns:
            return
        stores = strategy in (Strategy.FROZEN, Strategy.CHUNKS) or (strategy is Strategy.KEEP and rows.start == 0)
        token_stats, wanted, summed = call.stats(rows), call.options.wanted, None
        row_block = self._with_exp_offset(rows, token_stats) if stores else call.row_block(call.head, rows)
        if call.own_selected is not None:
            row_block = row_block._replace(
                selected=call.own_selected.of(rows) if token_ids(call.inputs) else None,
                excludes_selected=call.options.excludes_ids,
                top_keys=None if self._top_keys is None else self._top_keys[rows],
            )
        if strategy is Strategy.FROZEN:
            self._stored = call.early_gradients().hidden
            assert self._stored is not None
            summed = rows_in(self._stored, rows)
        for cols in call.col_spans:
            block, is_last = columns_of(row_block, cols), cols.stop == call.shard.columns
            exps = self._scratch.exps(rows, cols) if stores and (is_last or summed is not None) else None
            call.backend.score_block(block, token_stats, wanted, exps, summed, is_last and call.shard.is_whole)
            if exps is not None and summed is not None:
                self._add_product(block, exps, summed, rows, cols)
            elif exps is not None:
                self._stored = exps

    def _with_exp_offset(self, rows: slice, token_stats: Tensor) -> Block:
        """Returns the block of these rows, after choosing the offset of their exponentials."""
        call, head = self.call, self.call.head
        if call.shard.is_whole:
            # The kernel that reads each token's hidden state also gathers it, unless the caller's rows will do.
            as_given = call.tokens.in_callers_order and not call.tokens.holds_ignored
            copy = head.hidden.new_empty(0 if as_given else rows.stop - rows.start, call.options.width)
            block = call.row_block(head, rows, None if as_given else copy)
            call.backend.choose_exp_offset(
                block, token_stats, Gather(head.hidden, rows_in(call.tokens.order, rows), copy)
            )
            return block
        # Where another rank has the target, the highest of a few columns here stands in for it.
        block = call.row_block(head, rows)
        sample = block.hidden @ block.weight[:_SAMPLED_COLUMNS].T
        highest = (sample if block.bias is None else sample + block.bias[:_SAMPLED_COLUMNS]).argmax(1).int()
        targets = torch.where(block.targets == ELSEWHERE, highest, block.targets)
        call.backend.choose_exp_offset(block._replace(targets=targets), token_stats)
        return block

    def _add_product(self, block: Block, exps: Tensor, summed: Tensor, rows: slice, cols: slice) -> None:
        """Adds a block's E @ W to `summed`, so that a frozen head's backward has only rows to scale."""
        call, rows, factor = self.call, self.call.tokens.active_part(rows), None
        if rows.start == rows.stop:
            return
        active = slice(0, rows.stop - rows.start)
        exps, terms = rows_in(exps, active), None
        if call.own_selected is not None:  # Backward adds these columns, as it does the target's.
            put_in_block(call.backend, exps, cols, call.own_selected.columns[rows])
        if block.weight.dtype == torch.float16:
            # E is scaled so that its highest entry so far reaches fp16's ceiling, and `factor` scales the product back.
            token_stats = call.stats(rows)
            bound, top = (
                unselected_bound(call, rows, call.own_selected, call.own_targets, cols.stop),
                top_logit(token_stats),
            )
            linear = torch.full_like(top, FP16_CEILING) if bound is None else FP16_CEILING / bound
            terms = Terms(top, linear)
            exps = gradient_from_exps(call, exps, rows, cols, terms)
            factor = lift_to_top(token_stats, block.transform.of(active)).reciprocal_() / linear
        out, add = rows_in(summed, active), cols.start > 0
        if is_sampled(call):
            sample = sample_of(call, rows, cols, sampling_rates(call, rows, terms))
            call.backend.multiply_sampled(out, exps, block.weight, sample, add, factor)
        else:
            call.backend.multiply(out, exps, block.weight, add=add, factor=factor)

    def finish(self, chunk: slice) -> None:
        """On one rank, `score_block` has finished the rows already."""
        call = self.call
        if call.shard.is_whole:
            return
        token_stats, targets, transform, _ = scored = call.scored(call.tokens.active_part(chunk))
        call.shard.join(call.backend, scored, chunk.stop - chunk.start, call.options.wanted, self._signature)
        if not len(targets):
            return
        if self._stored is not None:
            # Another rank's logits may be far above our offset. If so, we raise it and rescale what we have stored, or
            # the gradient would underflow.
            stored = self._stored[: len(targets)]
            call.backend.raise_exp_offset(token_stats[:, : len(stored)], stored, transform.of(slice(0, len(stored))))
        call.backend.finish(token_stats, targets, call.shard.vocab, transform, call.options.wanted)

    def prepare(self, chunk: slice, upstream: Outputs | None, sums: GradientSums) -> LogprobBlocks | None:
        return logprob_blocks(self.call, self._scratch, chunk, upstream, sums)

    def outputs(self) -> Outputs:
        call, options, tokens = self.call, self.call.options, self.call.tokens
        selected = None if call.saved.selected is None else self._score_selected(call.saved.selected)
        outputs = empty_outputs(options, call.token_stats, tokens.total, self.MEANS)
        call.backend.write_outputs(call.token_stats, tokens.order, tokens.targets, outputs, options.reduction == "mean")
        if options.reduction is None or is_plain_sum(options):
            return outputs if selected is None else outputs._replace(**selected)
        rows = tokens.active_part(slice(0, tokens.total))
        losses = call.token_stats[Stat.LOGPROBS, rows] * (options.label_smoothing - 1.0)
        if options.label_smoothing:
            losses -= options.label_smoothing * call.token_stats[Stat.MEAN_LOGPROB, rows]
        if options.z_loss:
            losses += options.z_loss * call.token_stats[Stat.LOGSUMEXP, rows].square()
        if call.inputs.token_weights is not None:
            losses *= tokens.take(call.inputs.token_weights, rows)
        return outputs._replace(loss=call.reduced(losses))

    def _score_selected(self, packed: Tensor) -> dict[str, Tensor]:
        """Returns the outputs of the ids and of the top k. Under a support it also rewrites the label's logprob."""
        call, inputs, tokens = self.call, self.call.inputs, self.call.tokens
        rows = tokens.active_part(slice(0, tokens.total))
        scored, selected, top_ids = call.scored(rows), unpack(packed, rows.stop), None
        if token_ids(inputs):  # Each logit is 0 but on the rank that has its column.
            call.shard.add_up(unpack(packed, tokens.total).unscaled_logits)
        if self._top_keys is not None:
            top_ids = select_top(inputs, scored, selected, call.shard.highest(self._top_keys)[rows])
        use_support = call.take(inputs.use_support, rows)
        scores = score_selected(call.backend, call.options, scored, selected, id_count(inputs), use_support)
        if tokens.active < tokens.total:
            scores = {name: tokens.spread(values) for name, values in scores.items()}
        return scores if top_ids is None else {**scores, "top_ids": tokens.spread(top_ids, -1)}
