"""dZ for logprobs and cross entropy: from the stored E where that will do, and otherwise from a second projection."""

from __future__ import annotations

import dataclasses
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
from .._common.token_stats import Stat
from .call import Call, columns_of
from .exps import Scratch, gradient_from_exps, unselected_bound
from .gradients import GradientSums
from .plan import Strategy
from .products import GradientBlock, ScaledStates
from .row_sampling import with_sampled_rows
from .sampling import is_sampled, sample_of, sampling_rates
from .selected import SelectedGradient, put_in_block, split_gradient, unpack
from .tokens import mark_overwritten

# A copy of the hidden states up to this size is kept for all the blocks of columns. A larger one is made for each.
_REUSED_BYTES = 64 * MIB
# A column counts as masked if its bias is this far below the highest one.
_MASKED_NATS = 30.0


def is_plain_sum(options: Options) -> bool:
    """Whether the loss is the sum or the mean of the negative logprobs and nothing else."""
    return options.summed and not (options.weighted or options.label_smoothing or options.z_loss)


@dataclasses.dataclass
class LogprobBlocks:
    """The per-token part of the dZ of `rows`, from which `gradient` makes each block."""

    call: Call
    scratch: Scratch
    rows: slice
    scale: Tensor
    terms: Terms | None = None  # Without terms, dZ is 0 outside the selected columns.
    selected: SelectedGradient | None = None
    kept: Tensor | None = None  # The kept block has become this dZ. It is the first that `gradient` is asked for.
    rates: Tensor | None = None  # Without these, dX is exact.
    states: ScaledStates | None = None
    row_block: Block | None = None

    def gradient(self, rows: slice, cols: slice) -> GradientBlock:
        call, values, self.kept = self.call, self.kept, None
        own = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        if values is None:
            values = self.scratch.gradient(rows, cols)
            if self.terms is None:
                values.zero_()
            else:
                row_block = self.row_block or call.row_block(call.head, rows)
                self.row_block = row_block if len(call.col_spans) > 1 and _reuses_states(call, rows) else None
                call.backend.project_gradient(columns_of(row_block, cols), self.terms.of(own), values)
        if self.selected is not None:
            put_in_block(call.backend, values, cols, self.selected.columns[own], self.selected.entries[own])
        sample = None if self.rates is None else sample_of(call, rows, cols, self.rates[own])
        return GradientBlock(rows, cols, values, rows_in(self.scale, own), self.states, sample)

    def move_live_rows_first(self, needs_terms: bool) -> None:
        """Reorders the tokens of each span of rows, so that the GEMMs can stop after those that have a gradient."""
        call, backend = self.call, cast(Skipping, self.call.backend)
        order, counts = backend.list_live(self.scale, call.plan.rows)
        if self.kept is not None:
            backend.move_rows(self.kept, order)
        call.reorder(self.rows, order, counts)
        self.scale, self.rates = self.scale[order], None if self.rates is None else self.rates[order]
        self.selected = None if self.selected is None else self.selected.of(order)
        self.terms = self.terms.of(order) if needs_terms and self.terms is not None else None


def logprob_blocks(
    call: Call, scratch: Scratch, chunk: slice, grads: Outputs | None, sums: GradientSums
) -> LogprobBlocks | None:
    """Returns None if there is no block to multiply, which may be because this function has made dX already."""
    rows, options = call.tokens.active_part(chunk), call.options
    if rows.start == rows.stop or not call.shard.columns:
        return None
    upstream, selected, entries = _upstream(call, rows, grads), None, None
    if call.saved.selected is not None and call.own_selected is not None:
        assert grads is not None
        assert isinstance(upstream, Upstream)
        selected = unpack(call.saved.selected, rows.stop)
        given = (call.take(each, rows) for each in (grads.top_logprobs, grads.id_logprobs, call.inputs.use_support))
        upstream, entries = split_gradient(call.backend, options, call.scored(rows), selected, upstream, *given)
        entries = entries._replace(columns=call.own_selected.columns[rows])
        if entries.alone:
            return _selected_alone(call, scratch, rows, entries, sums)
    if call.plan.strategy is Strategy.FROZEN and upstream.is_row_scale:
        _scale_frozen_product(call, rows, upstream, entries, sums)
        return None
    if options.grad_tolerance:
        upstream, entries = with_sampled_rows(call, rows, upstream, entries)
    blocks = _blocks(call, scratch, rows, upstream, selected, entries, sums)
    if grads is None and (options.hidden_grad or options.low_hidden_grad):
        call.token_stats[Stat.ROW_SCALE, rows] = blocks.scale
    return blocks


def _upstream(call: Call, rows: slice, grads: Outputs | None) -> Upstream | LossUpstream:
    """Returns the gradients of these rows' scores, which for a cross entropy follow from that of its loss."""
    options, take = call.options, call.tokens.take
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
        logsumexp=grad * call.token_stats[Stat.LOGSUMEXP, rows] * (2.0 * options.z_loss) if options.z_loss else None,
        mean_logprob=grad * -options.label_smoothing if options.label_smoothing else None,
    )


def _scale_frozen_product(
    call: Call, rows: slice, upstream: Upstream | LossUpstream, selected: SelectedGradient | None, sums: GradientSums
) -> None:
    """dX is the E @ W of forward, plus the rows of W for the target or the selected columns, times the scale."""
    summed, largest = call.early_gradients().hidden, None if selected is None else selected.largest
    terms, scale = call.backend.row_scale_terms(call.scored(rows), upstream, largest)
    assert terms.target is not None
    assert summed is not None
    if selected is None:
        plus = WeightRows(terms.target[:, None], call.head.weight, call.own_targets[rows, None])
    else:
        plus = WeightRows(selected.divide_(scale).entries, call.head.weight, selected.columns)
    sums.head.place_hidden(summed, scale, plus)


def _blocks(
    call: Call,
    scratch: Scratch,
    rows: slice,
    upstream: Upstream | LossUpstream,
    selected: Selected | None,
    entries: SelectedGradient | None,
    sums: GradientSums,
) -> LogprobBlocks:
    """Works out the terms of dZ, and turns the kept block of E into dZ where it lies."""
    options, early = call.options, call.plan.early_gradients
    kept_rows, cols = slice(rows.start, min(rows.start + call.plan.rows, rows.stop)), call.col_spans[-1]
    # A capped E includes the tanh's derivative, so its logarithm does not give the entropy's gradient.
    is_usable = options.transform.tanh_scale is None or upstream.is_row_scale
    kept = None
    if early or (call.plan.strategy is Strategy.KEEP and is_usable and not call.tokens.overwritten):
        kept = Kept(scratch.exps(kept_rows, cols), rows_in(call.own_targets, rows), cols.start)
    skips, reuses = _skips_rows(call), options.weight_grad and _reuses_states(call, rows)

    scored, largest, states = call.scored(rows), None if entries is None else entries.largest, None
    if upstream.is_row_scale and call.head.hidden.dtype != torch.float16:
        gather = None
        if options.weight_grad:  # The same kernel makes dW's operand, unless the rows are about to move.
            out = call.head.hidden.new_empty(rows.stop - rows.start if reuses and not skips else 0, options.width)
            gather = Gather(call.head.hidden, rows_in(call.tokens.order, rows), out)
            states = ScaledStates(out) if reuses and not skips else None
        terms, scale = call.backend.row_scale_terms(scored, upstream, largest, kept, gather)
    else:
        bound = unselected_bound(call, rows, selected, call.tokens.targets, call.shard.vocab)
        terms, scale = call.backend.normalised_terms(scored, upstream, call.shard.vocab, largest, bound)

    is_all_kept = kept is not None and kept_rows == rows and cols.start == 0
    if not early and (not is_all_kept or terms.linear is not None or skips):
        mark_overwritten(call.saved)
    blocks = LogprobBlocks(call, scratch, rows, scale, terms, entries, states=states)
    if kept is not None:
        kept_terms = terms if kept_rows == rows else terms.of(kept_rows)
        blocks.kept = _kept_gradient(call, kept.exps, kept_rows, cols, kept_terms)
    blocks.rates = sampling_rates(call, rows, terms, scale) if is_sampled(call) else None
    if skips:
        blocks.move_live_rows_first(needs_terms=not is_all_kept)
    if blocks.selected is not None:
        blocks.selected.divide_(blocks.scale)
    if reuses and states is None and len(call.col_spans) > 1:
        blocks.states = sums.head.scaled_states(blocks.scale, rows)
    return blocks


def _selected_alone(
    call: Call, scratch: Scratch, rows: slice, entries: SelectedGradient, sums: GradientSums
) -> LogprobBlocks | None:
    """Under a support, dZ is 0 outside it. Nothing is projected, and with few columns dX needs no GEMM either."""
    options, scale = call.options, fp16_unit(entries.largest).masked_fill_(entries.largest == 0, 0)
    mark_overwritten(call.saved)
    blocks = LogprobBlocks(call, scratch, rows, scale, selected=entries.divide_(scale))
    multiplies = options.many_selected or options.head_grad
    if multiplies and _skips_rows(call):
        blocks.move_live_rows_first(needs_terms=False)
    if options.hidden_grad and not options.many_selected:
        assert blocks.selected is not None
        plus = WeightRows(blocks.selected.entries, call.head.weight, blocks.selected.columns)
        sums.head.place_hidden(scale.new_zeros(rows.stop, options.width), blocks.scale, plus, reuse=True)
    if options.weight_grad and len(call.col_spans) > 1 and _reuses_states(call, rows):
        blocks.states = sums.head.scaled_states(blocks.scale, rows)
    return blocks if multiplies else None


def _reuses_states(call: Call, rows: slice) -> bool:
    """Whether to copy these rows' hidden states once, before the first block, rather than for each block."""
    count = rows.stop - rows.start
    if call.plan.early_gradients:
        return True
    if call.tokens.active > call.plan.rows:
        return False
    if len(call.col_spans) > 1:
        return count * call.options.width * call.options.itemsize <= _REUSED_BYTES
    # The copy would be alive beside dX's temporaries. That is harmless if the peak comes later, with a larger dW.
    return call.inputs.grad_buffer is None and count <= call.shard.columns


def _skips_rows(call: Call) -> bool:
    """Whether to look for rows whose gradient is 0. Under `grad_tolerance` most rows may be such.

    Otherwise a plain sum has none, and any other call looks only where that costs it nothing if it finds none.
    """
    options, weight, active = call.options, call.head.weight, call.tokens.active
    if options.grad_tolerance:
        return call.backend.skips_rows(weight)
    has_thin_product = options.bias_grad or options.low_hidden_grad or options.low_weight_grad
    if has_thin_product or (options.summed and not options.weighted and options.skip_ignored):
        return False
    buffer = call.early_gradients().weight if call.plan.early_gradients else call.inputs.grad_buffer
    out = buffer if buffer is not None else weight if options.weight_grad else None
    add = buffer is not None or call.plan.rows < active
    return call.backend.skips_rows(weight, (out, min(call.plan.rows, active), call.plan.cols, add))


def _kept_gradient(call: Call, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
    values = gradient_from_exps(call, exps, rows, cols, terms)
    if terms.slope is not None:
        # Where a token's logits spread by under 0.5, the logarithm of a bf16 E is too coarse for the entropy's
        # gradient, so those tokens are projected again.
        flat = call.token_stats[Stat.ENTROPY, rows] > _least_flat_entropy(call)
        call.backend.project_gradient(columns_of(call.row_block(call.head, rows), cols), terms, values, flat)
    return values


def _least_flat_entropy(call: Call) -> float | Tensor:
    """Returns the entropy of logits that spread by 0.5 over the columns that the bias does not mask.

    With a bias, a rank counts only its own columns. That gives a lower entropy, and so misses no flat token.
    """
    bias, transform, deficit = call.head.bias, call.options.transform, 0.5**2 / 2
    if bias is None:
        return max(math.log(call.shard.vocab) - deficit, 0)
    unmasked = (bias >= bias.max() - _MASKED_NATS / transform.grad_factor).sum(dtype=torch.float32)
    return unmasked.log_().sub_(deficit).clamp_min_(0)
