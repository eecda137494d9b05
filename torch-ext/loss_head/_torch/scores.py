"""Complete totals into scores, and scores into what a cross entropy reports."""

from __future__ import annotations

import torch
from torch import Tensor

from .._primitives import Summary, Transform
from .._table import IGNORED, INVALID, LOWEST, UNDERFLOW, Row, Wanted


def normaliser(table: Tensor, beside_top: Tensor, level: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """The highest level, and `rest`: about that peak the normaliser is 1 + rest, and a tiny rest keeps its digits."""
    base = table[Row.TOP].clamp_min(LOWEST)
    peak = torch.fmax(base, level)
    own_gap = (level - peak) * gain
    return peak, torch.where(own_gap == 0, table[Row.MASS] * ((base - peak) * gain).exp(), beside_top + own_gap.exp())


def finish(table: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
    gain, mass = transform.gain, table[Row.MASS]
    level = table[Row.TARGET].masked_fill(targets == INVALID, torch.nan)
    base = table[Row.TOP].clamp_min(LOWEST)
    peak, rest = normaliser(table, mass - 1, level, gain)
    own_gap, top_gap = (level - peak) * gain, (base - peak) * gain
    own, lead = own_gap.exp(), top_gap.exp()
    norm, log_norm = 1 + rest, rest.log1p()

    ref = torch.where(table[Row.REF].isneginf(), peak, table[Row.REF])
    table[Row.REF] = ref
    table[Row.LOGPROBS] = own_gap - log_norm
    table[Row.LOGSUMEXP] = peak * gain + log_norm
    table[Row.TARGET_PROB] = own / norm
    table[Row.OTHERS_PROB] = mass * lead / norm
    table[Row.TOP_PROB] = lead / norm
    table[Row.REF_PROB] = ((ref - peak) * gain).exp() / norm
    if transform.softcap is not None:
        table[Row.TARGET_SLOPE] = (1 - level) * (1 + level)
    if wanted & Wanted.ENTROPY:
        own_gap, top_gap = own_gap.clamp_min(-UNDERFLOW), top_gap.clamp_min(-UNDERFLOW)
        deficit = (lead * (table[Row.MOMENT] - mass * top_gap) - own * own_gap) / norm
        table[Row.ENTROPY] = log_norm + deficit
        table[Row.TARGET_EXCESS] = own_gap + deficit
        table[Row.TOP_EXCESS] = top_gap + deficit
    if wanted & Wanted.TOP1:
        table[Row.IS_TOP1] = (level >= table[Row.TOP]) & (level > table[Row.EARLIER])
    if wanted & Wanted.SQUARES:
        table[Row.LOG_SUM_SQ_PROBS] = (own.square() + lead.square() * table[Row.SQUARES]).log() - 2 * log_norm
    if wanted & Wanted.MEAN:
        drop = torch.where(table[Row.SHARE] > 0, table[Row.SHARE] * (base - peak), 0)
        mean_gap = table[Row.DEPTH] + drop + (level - peak) / vocab
        table[Row.MEAN_LOGITS] = (peak + mean_gap) * gain
        table[Row.MEAN_LOGPROB] = mean_gap * gain - log_norm
    table[Row.LOGPROBS :].masked_fill_(targets == IGNORED, 0)


def sum_up(table: Tensor, listing: Tensor, total: int) -> Summary:
    positions, count = listing[0, :total], (listing[1, :total] != IGNORED).sum()
    listed = table[Row.LOGPROBS, :total], table[Row.ENTROPY, :total], table[Row.IS_TOP1, :total] == 1
    logprobs, entropy, is_top1 = (values.new_empty(total).index_put_((positions,), values) for values in listed)
    nll_sum = 0.0 - listed[0].sum()
    nll, mean_entropy, accuracy = (x.float() / count.clamp_min(1) for x in (nll_sum, listed[1].sum(), listed[2].sum()))
    return Summary(logprobs, entropy, is_top1, nll_sum, nll, mean_entropy, accuracy, count)
