"""dZ for logprobs and cross entropy: from the stored E where that will do, and otherwise from a second projection."""

from __future__ import annotations

import math
from typing import cast

import torch
from torch import Tensor

from .._common.backend import Skipping
from .._common.blocks import Block, Gather, Kept, LossUpstream, Selected, Terms, Upstream, WeightRows
from .._common.options import Options
from .._common.records import Outputs
from .._common.terms import fp16_unit
from .._common.tiling import MIB, rows_in
from .._common.token_stats import Stat, Wanted
from .call import Call, block_in, columns_of
from .gradients import GradientSums
from .plan import Strategy
from .products import GradientBlock, ScaledStates
from .sampling import is_sampled, sample_of, sampling_rates
from .selected import SelectedGradient, put_in_block, split_gradient, unpack
from .tokens import mark_overwritten

# Copies of the hidden states up to this size serve all blocks of columns. Larger ones are made anew for each.
_REUSED_BYTES = 64 * MIB
_NO_ROWS = slice(0, 0)
# A bias that is this far below the highest one masks its column.
_MASKED_NATS = 30.0


def is_plain_sum(options: Options) -> bool:
    """Whether the loss is the sum or the mean of the negative logprobs and nothing else."""
    return options.summed and not (options.weighted or options.label_smoothing or options.z_loss)


class LogprobGradient:
    """`prepare` sets the attributes below, and `gradient` reads them for each block."""

    _scale: Tensor
    _terms: Terms | None = None  # Without terms, dZ is 0 outside the selected columns.
    _selected: SelectedGradient | None = None
    _kept: Tensor | None = None  # The kept block has become this dZ. It is the first that `gradient` is asked for.
    _rates: Tensor | None = None  # Without these, dX is exact.
    _states: ScaledStates | None = None
    _row_block: Block | None = None
    _scratch: Tensor | None = None

    def __init__(self, call: Call) -> None:
        self.call = call

    def exps(self, rows: slice, cols: slice) -> Tensor:
        """Views the scratch as a block of E, which is bf16 for fp16 operands: fp16 lacks an exponential's range."""
        return self._block(torch.float32 if self.call.options.itemsize == 4 else torch.bfloat16, rows, cols)

    def _block(self, dtype: torch.dtype, rows: slice, cols: slice) -> Tensor:
        if self._scratch is None:
            self._scratch = self.call.new_scratch()
        return block_in(self._scratch, dtype, rows, cols)

    def prepare(self, chunk: slice, grads: Outputs | None, sums: GradientSums) -> slice:
        call, rows = self.call, self.call.tokens.active_part(chunk)
        if rows.start == rows.stop or not call.shard.columns:
            return _NO_ROWS
        upstream, selected = self._upstream(rows, grads), None
        if call.saved.selected is not None and call.own_selected is not None:
            assert grads is not None
            assert isinstance(upstream, Upstream)
            selected = unpack(call.saved.selected, rows.stop)
            given = (call.take(each, rows) for each in (grads.top_logprobs, grads.id_logprobs, call.inputs.use_support))
            scored, top_k = call.scored(rows), call.options.top_k
            upstream, entries = split_gradient(call.backend, top_k, scored, selected, upstream, *given)
            self._selected = entries._replace(columns=call.own_selected.columns[rows])
            if entries.alone:
                return self._prepare_selected_alone(rows, sums)
        if call.plan.strategy is Strategy.FROZEN and upstream.is_row_scale:
            self._scale_frozen_product(rows, upstream, sums)
            return _NO_ROWS
        self._prepare_blocks(rows, upstream, selected, sums)
        if grads is None and (call.options.hidden_grad or call.options.low_hidden_grad):
            call.token_stats[Stat.ROW_SCALE, rows] = self._scale
        return rows

    def gradient(self, rows: slice, cols: slice) -> GradientBlock:
        call, values, self._kept = self.call, self._kept, None
        if values is None:
            values = self._block(call.head.hidden.dtype, rows, cols)
            if self._terms is None:
                values.zero_()
            else:
                row_block = self._row_block or call.row_block(call.head, rows)
                self._row_block = row_block if len(call.col_spans) > 1 and self._reuses_states(rows) else None
                call.backend.project_gradient(columns_of(row_block, cols), self._terms.of(rows), values)
        if self._selected is not None:
            put_in_block(call.backend, values, cols, self._selected.columns[rows], self._selected.entries[rows])
        # A chunk of early gradients is one block, and `_scale` and `_rates` then have only its rows.
        own = slice(0, rows.stop - rows.start) if call.plan.early_gradients else rows
        sample = None if self._rates is None else sample_of(call, rows, cols, self._rates[own])
        return GradientBlock(rows, cols, values, rows_in(self._scale, own), self._states, sample)

    def _upstream(self, rows: slice, grads: Outputs | None) -> Upstream | LossUpstream:
        """Returns the gradients of these rows' scores, which for a cross entropy follow from that of its loss."""
        call, options, take = self.call, self.call.options, self.call.tokens.take
        if grads is not None and grads.loss is None:
            given = (call.take(grad, rows) for grad in (grads.logprobs, grads.entropy, grads.logsumexp))
            logprobs, entropy, logsumexp = given
            return Upstream(call.token_stats.new_zeros(rows.stop) if logprobs is None else logprobs, entropy, logsumexp)
        grad = call.token_stats.new_ones(()) if grads is None or grads.loss is None else grads.loss
        if is_plain_sum(options):
            return LossUpstream(grad, call.tokens.counts, grads is not None and options.reduction == "mean")
        grad = take(grad if grads is None else call.divided(grad), rows)
        if call.inputs.token_weights is not None:
            grad = grad * take(call.inputs.token_weights, rows)
        return Upstream(
            logprobs=grad * (options.label_smoothing - 1.0),
            logsumexp=grad * call.token_stats[Stat.LOGSUMEXP, rows] * (2.0 * options.z_loss)
            if options.z_loss
            else None,
            mean_logprob=grad * -options.label_smoothing if options.label_smoothing else None,
        )

    def _scale_frozen_product(self, rows: slice, upstream: Upstream | LossUpstream, sums: GradientSums) -> None:
        """dX is the E @ W of forward, plus the rows of W for the target or the selected columns, times the scale."""
        call, selected, summed = self.call, self._selected, self.call.early_gradients().hidden
        largest = None if selected is None else selected.largest
        terms, scale = call.backend.row_scale_terms(call.scored(rows), upstream, largest)
        assert terms.target is not None
        assert summed is not None
        if selected is None:
            plus = WeightRows(terms.target[:, None], call.head.weight, call.own_targets[rows, None])
        else:
            plus = WeightRows(selected.divide_(scale).entries, call.head.weight, selected.columns)
        sums.head.place_hidden(summed, scale, plus)

    def _prepare_blocks(
        self, rows: slice, upstream: Upstream | LossUpstream, selected: Selected | None, sums: GradientSums
    ) -> None:
        """Works out the terms of dZ, and turns the kept block of E into dZ where it lies."""
        call, options, early = self.call, self.call.options, self.call.plan.early_gradients
        kept_rows, cols = slice(rows.start, min(rows.start + call.plan.rows, rows.stop)), call.col_spans[-1]
        # A capped E includes the tanh's derivative, so its logarithm does not give the entropy's gradient.
        is_usable = options.transform.tanh_scale is None or upstream.is_row_scale
        kept = None
        if early or (call.plan.strategy is Strategy.KEEP and is_usable and not call.tokens.overwritten):
            kept = Kept(self.exps(kept_rows, cols), rows_in(call.own_targets, rows), cols.start)
        skips, reuses = not early and self._skips_rows(), options.weight_grad and self._reuses_states(rows)

        scored, largest = call.scored(rows), None if self._selected is None else self._selected.largest
        if upstream.is_row_scale and call.head.hidden.dtype != torch.float16:
            states = None
            if options.weight_grad:  # The same kernel makes dW's operand, unless the rows are about to move.
                out = call.head.hidden.new_empty(rows.stop - rows.start if reuses and not skips else 0, options.width)
                states = Gather(call.head.hidden, rows_in(call.tokens.order, rows), out)
                self._states = ScaledStates(out) if reuses and not skips else None
            terms, scale = call.backend.row_scale_terms(scored, upstream, largest, kept, states)
        else:
            bound = self.unselected_bound(rows, selected, call.tokens.targets, call.shard.vocab)
            terms, scale = call.backend.normalised_terms(scored, upstream, call.shard.vocab, largest, bound)

        is_all_kept = kept is not None and kept_rows == rows and cols.start == 0
        if not early and (not is_all_kept or terms.linear is not None or skips):
            mark_overwritten(call.saved)
        if kept is not None:
            self._kept = self._kept_gradient(
                kept.exps, kept_rows, cols, terms if kept_rows == rows else terms.of(kept_rows)
            )
        rates = sampling_rates(call, rows, terms, scale) if is_sampled(call) else None
        if skips:
            order = self._move_live_rows_first(scale)
            terms, scale = terms if is_all_kept else terms.of(order), scale[order]
            rates = None if rates is None else rates[order]
        self._terms, self._scale, self._rates = terms, scale, rates
        if self._selected is not None:
            self._selected.divide_(scale)
        if reuses and self._states is None and len(call.col_spans) > 1:
            self._states = sums.head.scaled_states(scale, rows)

    def _prepare_selected_alone(self, rows: slice, sums: GradientSums) -> slice:
        """Under a support, dZ is 0 outside it. Nothing is projected, and with few columns dX needs no GEMM either."""
        call, options = self.call, self.call.options
        mark_overwritten(call.saved)
        assert self._selected is not None
        scale = fp16_unit(self._selected.largest).masked_fill_(self._selected.largest == 0, 0)
        multiplies = options.many_selected or options.head_grad
        if multiplies and self._skips_rows():
            scale = scale[self._move_live_rows_first(scale)]
        self._scale, selected = scale, self._selected.divide_(scale)
        if options.hidden_grad and not options.many_selected:
            plus = WeightRows(selected.entries, call.head.weight, selected.columns)
            sums.head.place_hidden(scale.new_zeros(rows.stop, options.width), scale, plus, reuse=True)
        if options.weight_grad and len(call.col_spans) > 1 and self._reuses_states(rows):
            self._states = sums.head.scaled_states(scale, rows)
        return rows if multiplies else _NO_ROWS

    def _reuses_states(self, rows: slice) -> bool:
        """Whether to copy these rows' hidden states once, before the first block, rather than for each block."""
        call, count = self.call, rows.stop - rows.start
        if call.plan.early_gradients:
            return True
        if call.tokens.active > call.plan.rows:
            return False
        if len(call.col_spans) > 1:
            return count * call.options.width * call.options.itemsize <= _REUSED_BYTES
        # The copy then stands beside dX's temporaries. That raises no peak if a larger dW is yet to be allocated.
        return call.inputs.grad_buffer is None and count <= call.shard.columns

    def _skips_rows(self) -> bool:
        """Whether to look for rows whose gradient is 0. A plain sum has none, and thin products read all."""
        call, options = self.call, self.call.options
        has_thin_product = options.bias_grad or options.low_hidden_grad or options.low_weight_grad
        if has_thin_product or (options.summed and not options.weighted and options.skip_ignored):
            return False
        weight, buffer, active = call.head.weight, call.inputs.grad_buffer, call.tokens.active
        out = buffer if buffer is not None else weight if options.weight_grad else None
        add = buffer is not None or call.plan.rows < active
        return call.backend.skips_rows(weight, out, min(call.plan.rows, active), call.plan.cols, add)

    def _move_live_rows_first(self, scale: Tensor) -> Tensor:
        """Reorders each span's tokens, and returns the order. `token_stats` keeps the old one."""
        call, backend = self.call, cast(Skipping, self.call.backend)
        order, call.live_counts = backend.list_live(scale, call.plan.rows)
        if self._kept is not None:
            backend.move_rows(self._kept, order)
        call.reorder(order)
        self._selected = None if self._selected is None else self._selected.of(order)
        return order

    def _kept_gradient(self, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
        call, values = self.call, self.gradient_from_exps(exps, rows, cols, terms)
        if terms.slope is not None:
            # Where a token's logits spread by under 0.5, the logarithm of a bf16 E is too coarse for the entropy's
            # gradient, so those tokens are projected again.
            flat = call.token_stats[Stat.ENTROPY, rows] > self._least_flat_entropy()
            call.backend.project_gradient(columns_of(call.row_block(call.head, rows), cols), terms, values, flat)
        return values

    def _least_flat_entropy(self) -> float | Tensor:
        """Returns the entropy of logits that spread by 0.5 over the columns that the bias does not mask.

        With a bias, a rank counts only its own columns. That gives a lower entropy, and so misses no flat token.
        """
        bias, transform, deficit = self.call.head.bias, self.call.options.transform, 0.5**2 / 2
        if bias is None:
            return max(math.log(self.call.shard.vocab) - deficit, 0)
        unmasked = (bias >= bias.max() - _MASKED_NATS / transform.grad_factor).sum(dtype=torch.float32)
        return unmasked.log_().sub_(deficit).clamp_min_(0)

    def gradient_from_exps(self, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
        """Turns E into dZ, up to its row scale, in place. Without a `linear` term it is that already."""
        if terms.linear is None:
            return exps
        call = self.call
        kept, out = Kept(exps, rows_in(call.own_targets, rows), cols.start), exps.view(call.head.hidden.dtype)
        transform = call.head.transform.of(rows)
        call.backend.exps_to_gradient(kept, call.stats(rows), transform, terms, out, call.plan.workspace)
        return out

    def unselected_bound(self, rows: slice, selected: Selected | None, targets: Tensor, seen: int) -> Tensor | None:
        """Bounds e^d and -d e^d outside the selected columns, among the first `seen`. None stands for a bound of 1.

        Where a confident selected column is at TOP, scaling for it would leave all the others below fp16's range.
        """
        call = self.call
        if selected is None or call.head.hidden.dtype != torch.float16 or not call.options.wanted & Wanted.TAIL:
            return None
        (columns, _, unscaled_logits), token_stats = selected.of(rows), call.stats(rows)
        others = (columns >= 0) & (columns < seen) & (columns != targets[rows, None])
        leads = (others & (unscaled_logits == token_stats[Stat.TOP, :, None])).any(1) & (token_stats[Stat.MASS] < 1.5)
        # -d is under 100 wherever e^d is not 0.
        return torch.where(leads, (100 * token_stats[Stat.TAIL]).clamp_(2.0**-80, 1), 1)
