"""Forward's pass over the logits: it adds them to the totals in `token_stats`, and stores their exponentials."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._common.blocks import Block, Gather, Logits
from .._common.targets import targets_in
from .._common.terms import top_logit
from .._common.token_stats import DOT_SLACK, HEADROOM_NATS, IGNORED, LOWEST, SAFE_NATS, UNDERFLOW, Stat, Wanted
from .scores import finish
from .selected import exclude_selected, take_selected
from .slabs import (
    as_column,
    logits_slabs,
    projected_logits,
    row_spans,
    slab_spans,
    times_factor,
    times_slope,
    to_unscaled_logits,
)
from .tokens import new_token_stats, to_targets
from .top_k import merge_top


def parallel_tiles(device: torch.device, itemsize: int) -> int:
    return 1


def _lower_bound(states: Tensor, weight_rows: Tensor) -> Tensor:
    """Returns a little less than each row's dot product, however that is summed."""
    products = states.float() * weight_rows
    return products.sum(1) - DOT_SLACK * products.abs_().sum(1)


def choose_exp_offset(block: Block, token_stats: Tensor, gather: Gather | None = None) -> None:
    if gather is not None and len(gather.out):
        torch.index_select(gather.source, 0, gather.positions, out=gather.out)
        gather.out.masked_fill_(block.targets[:, None] == IGNORED, 0)
    for rows in row_spans(*block.hidden.shape):
        targets = block.targets[rows]
        columns = targets.clamp_min(0)
        raw = _lower_bound(block.hidden[rows], block.weight[columns])
        if block.low_rank is not None:
            raw += _lower_bound(block.low_rank.hidden[rows], block.low_rank.weight[columns])
        if block.bias is not None:
            raw += block.bias[columns]
        exp_offset = to_unscaled_logits(raw, block.transform) + HEADROOM_NATS / block.transform.of(rows).logit_factors
        token_stats[Stat.EXP_OFFSET, rows] = exp_offset.clamp_(LOWEST, -LOWEST).masked_fill_(targets < 0, -LOWEST)


def merge_slab(
    token_stats: Tensor,
    unscaled_logits: Tensor,
    first: int,
    targets: Tensor,
    vocab: int,
    logit_factor: float | Tensor,
    wanted: Wanted,
    overwrites: bool = True,
) -> Tensor:
    """Adds a slab whose first column is `first` to the totals. Returns its exponentials about the new TOP.

    The targets' entries of `unscaled_logits` become -inf. Without `overwrites` the others stay as they are.
    """
    width, top, mass = unscaled_logits.shape[1], token_stats[Stat.TOP], token_stats[Stat.MASS]
    own = targets_in(targets, first, width)
    has_target, target = own.present[:, 0], token_stats[Stat.TARGET]
    torch.where(has_target, own.swap(unscaled_logits, -math.inf)[:, 0], target, out=target)
    if wanted & Wanted.TOP1:
        # Only a tie at the top reads EARLIER, and `max` gives the first of equal entries.
        highest, column = unscaled_logits.max(1)
        token_stats[Stat.EARLIER].clamp_min_(torch.where(column < own.offsets[:, 0], highest, -math.inf))
    else:
        highest = unscaled_logits.amax(1)

    old_base = top.clamp_min(LOWEST)
    base = torch.maximum(top, highest, out=top).clamp_min(LOWEST)
    gaps, drop = torch.sub(unscaled_logits, base[:, None], out=unscaled_logits if overwrites else None), old_base - base
    if wanted & Wanted.MEAN:
        shares = gaps / vocab
        own.swap(shares, 0.0)
        token_stats[Stat.DEPTH] += torch.where(token_stats[Stat.SHARE] > 0, token_stats[Stat.SHARE] * drop, 0)
        token_stats[Stat.DEPTH] += shares.sum(1)
        token_stats[Stat.SHARE] += (width - has_target.float()) / vocab
        del shares

    exponents, shift = times_factor(gaps, as_column(logit_factor)), drop * logit_factor
    exps, decay = exponents.exp(), shift.clamp_min_(-UNDERFLOW).exp()
    if wanted & Wanted.TAIL:
        below = torch.where(exponents < 0, exps, 0).sum(1)
        token_stats[Stat.TAIL] = torch.where(drop < 0, decay * mass, token_stats[Stat.TAIL]) + below
    if wanted & Wanted.ENTROPY:
        # A masked column gives -inf times 0, which `nansum` leaves out. A logit of NaN still shows in the mass.
        token_stats[Stat.MOMENT].sub_(shift * mass).mul_(decay).sub_(exponents.mul_(exps).nansum(1))
    mass.mul_(decay).add_(exps.sum(1))
    if wanted & Wanted.SQUARES:
        token_stats[Stat.SQUARES].mul_(decay.square()).add_(torch.square(exps, out=exponents).sum(1))
    return exps


def _score_slab(block: Block, rows: slice, cols: slice, totals: Tensor, wanted: Wanted, out: Tensor | None) -> None:
    """Stores the slab's E in `out`, after raising EXP_OFFSET wherever the logits so far would make that unsafe."""
    transform, first = block.transform.of(rows), block.first + cols.start
    logit_factor, needs_slope = transform.logit_factors, out is not None and transform.tanh_scale is not None
    unscaled_logits = projected_logits(block, rows, cols)
    if block.selected is not None:
        take_selected(block.selected.of(rows), unscaled_logits, first)
        if block.excludes_selected:
            exclude_selected(block.selected.columns[rows], block.targets[rows], unscaled_logits, first)
    if block.top_keys is not None:
        merge_top(block.top_keys[rows], unscaled_logits, first)
    exps = merge_slab(
        totals, unscaled_logits, first, block.targets[rows], block.vocab, logit_factor, wanted, not needs_slope
    )
    if out is None:
        return
    peak, exp_offset = torch.fmax(totals[Stat.TOP], totals[Stat.TARGET]), totals[Stat.EXP_OFFSET]
    torch.where(times_factor(peak - exp_offset, logit_factor) > SAFE_NATS, peak, exp_offset, out=exp_offset)
    if needs_slope:
        times_slope(exps, unscaled_logits.clamp_min_(-1), transform)
    torch.mul(exps, times_factor(top_logit(totals).sub_(exp_offset), logit_factor).exp_()[:, None], out=out)


def score_block(
    block: Block,
    token_stats: Tensor,
    wanted: Wanted,
    exps: Tensor | None = None,
    summed: Tensor | None = None,
    finishes: bool = False,
) -> None:
    all_rows, all_cols = slab_spans(len(block.hidden), len(block.weight), block.workspace, token_stats.device)
    for rows in all_rows:
        totals, exp_offsets = token_stats[:, rows], []
        for cols in all_cols:
            if exps is not None:
                exp_offsets.append(totals[Stat.EXP_OFFSET].clone())
            _score_slab(block, rows, cols, totals, wanted, None if exps is None else exps[rows, cols])
        if exps is not None:
            # Torch cannot pick out the unsafe rows without a sync, so it projects none again. It rescales all that it
            # wrote under an earlier offset, in most rows by exactly 1.
            rises = torch.stack(exp_offsets).sub_(totals[Stat.EXP_OFFSET])
            factors = times_factor(rises, block.transform.of(rows).logit_factors).exp_()[:, :, None]
            written = [None if summed is None else summed[rows], *(exps[rows, cols] for cols in all_cols[:-1])]
            for earlier, factor in zip(written, factors):
                if earlier is not None:
                    earlier.mul_(factor)
    if finishes:
        finish(token_stats, block.targets, block.vocab, block.transform, wanted)


def score_logits(
    logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted, excluded: Tensor | None = None
) -> Tensor:
    """This backend alone can leave the `excluded` columns of each token out of its softmax."""
    token_stats = new_token_stats(len(labels), labels.device)
    if len(labels):
        logits.targets.copy_(to_targets(labels, logits.columns, ignore_index))
        for rows, cols, _, unscaled_logits in logits_slabs(logits):
            if excluded is not None:
                exclude_selected(excluded[rows], logits.targets[rows], unscaled_logits, cols.start)
            merge_slab(
                token_stats[:, rows],
                unscaled_logits,
                cols.start,
                logits.targets[rows],
                logits.vocab,
                logits.transform.of(rows).logit_factors,
                wanted,
            )
        finish(token_stats[:, : len(labels)], logits.targets, logits.vocab, logits.transform, wanted)
    return token_stats
