"""Forward: levels into the table's totals, and into stored exponentials."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._primitives import Block, Logits
from .._table import DOT_SLACK, HEADROOM_NATS, LOWEST, SAFE_NATS, UNDERFLOW, Row, Wanted
from .picks import take_picks
from .scores import finish
from .slabs import column_numbers, logits_slabs, projected_levels, row_spans, slab_spans, times_slope, to_levels
from .tokens import new_table, to_targets


def parallel_tiles(device: torch.device, dtype: torch.dtype) -> int:
    return 1


def choose_ref(block: Block, table: Tensor) -> None:
    for rows in row_spans(*block.hidden.shape):
        targets = block.targets[rows]
        columns = targets.clamp_min(0)
        products = block.hidden[rows].float() * block.weight[columns]
        raw = products.sum(1) - DOT_SLACK * products.abs_().sum(1)
        if block.bias is not None:
            raw += block.bias[columns]
        ref = to_levels(raw, block.transform) + HEADROOM_NATS / block.transform.gain
        table[Row.REF, rows] = ref.clamp_(LOWEST, -LOWEST).masked_fill_(targets < 0, -LOWEST)


def merge_slab(
    table: Tensor, levels: Tensor, columns: Tensor, targets: Tensor, vocab: int, gain: float, wanted: Wanted
) -> None:
    """Adds a slab to the totals, and sets the targets' entries of `levels` to -inf."""
    is_target = columns == targets[:, None]
    has_target = is_target.any(1)
    table[Row.TARGET] = torch.where(has_target, torch.where(is_target, levels, 0).sum(1), table[Row.TARGET])
    if wanted & Wanted.TOP1:
        earlier = torch.where(columns < targets[:, None], levels, -math.inf).amax(1)
        table[Row.EARLIER] = torch.maximum(table[Row.EARLIER], earlier)
    levels.masked_fill_(is_target, -math.inf)

    old_base = table[Row.TOP].clamp_min(LOWEST)
    table[Row.TOP] = torch.maximum(table[Row.TOP], levels.amax(1))
    base = table[Row.TOP].clamp_min(LOWEST)
    gaps, drop = levels - base[:, None], old_base - base
    if wanted & Wanted.MEAN:
        table[Row.DEPTH] += torch.where(table[Row.SHARE] > 0, table[Row.SHARE] * drop, 0)
        table[Row.DEPTH] += (gaps / vocab).masked_fill_(is_target, 0).sum(1)
        table[Row.SHARE] += (len(columns) - has_target.float()) / vocab

    exponents, shift = gaps.mul_(gain).clamp_min_(-UNDERFLOW), (drop * gain).clamp_min_(-UNDERFLOW)
    exps, decay = exponents.exp(), shift.exp()
    if wanted & Wanted.TAIL:
        below = torch.where(exponents < 0, exps, 0).sum(1)
        table[Row.TAIL] = torch.where(drop < 0, decay * table[Row.MASS], table[Row.TAIL]) + below
    if wanted & Wanted.ENTROPY:
        table[Row.MOMENT] = decay * (table[Row.MOMENT] - shift * table[Row.MASS]) - exponents.mul_(exps).sum(1)
    table[Row.MASS] = decay * table[Row.MASS] + exps.sum(1)
    if wanted & Wanted.SQUARES:
        table[Row.SQUARES] = decay.square() * table[Row.SQUARES] + exps.square_().sum(1)


def score_block(
    block: Block, table: Tensor, wanted: Wanted, exps: Tensor | None = None, summed: Tensor | None = None
) -> None:
    gain = block.transform.gain
    all_rows, all_cols = slab_spans(len(block.hidden), len(block.weight), block.workspace)
    for rows in all_rows:
        totals, refs = table[:, rows], [table[Row.REF, rows].clone()]
        for cols in all_cols:
            levels = projected_levels(block, rows, cols)
            columns = column_numbers(cols, levels.device, block.first)
            if block.picks is not None:
                take_picks(block.picks.of(rows), levels, block.first + cols.start)
            merge_slab(totals, levels, columns, block.targets[rows], block.vocab, gain, wanted)
            if exps is not None:
                peak = torch.fmax(totals[Row.TOP], totals[Row.TARGET])
                refs.append(torch.where((peak - refs[-1]) * gain > SAFE_NATS, peak, refs[-1]))
                values = (levels - refs[-1][:, None]).mul_(gain).exp_()
                exps[rows, cols] = times_slope(values, levels.clamp_min_(-1), block.transform)
        if exps is not None:
            # Torch cannot skip rows without a sync, so it rescales rather than projects again: mostly by exactly 1.
            totals[Row.REF] = refs[-1]
            written = [None if summed is None else summed[rows], *(exps[rows, cols] for cols in all_cols[:-1])]
            for earlier, ref in zip(written, refs):
                if earlier is not None:
                    earlier.mul_(((ref - refs[-1]) * gain).exp_()[:, None])


def score_logits(logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted) -> Tensor:
    table = new_table(len(labels), labels.device)
    if len(labels):
        logits.targets.copy_(to_targets(labels, logits.columns, ignore_index))
        for rows, cols, _, levels in logits_slabs(logits):
            columns = column_numbers(cols, levels.device)
            merge_slab(
                table[:, rows], levels, columns, logits.targets[rows], logits.vocab, logits.transform.gain, wanted
            )
        finish(table[:, : len(labels)], logits.targets, logits.vocab, logits.transform, wanted)
    return table
