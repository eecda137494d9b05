"""Turns complete totals into scores, and copies the scores to a call's outputs."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.options import Transform
from .._common.records import Outputs
from .._common.token_stats import IGNORED, INVALID, LOWEST, UNDERFLOW, Stat, Wanted


def normaliser(
    token_stats: Tensor, beside_top: Tensor, unscaled_logit: Tensor, logit_factor: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the highest unscaled logit, the target's included, and `rest`.

    About that peak the normaliser is 1 + rest. Keeping the 1 apart saves the digits of a tiny rest.
    """
    base = token_stats[Stat.TOP].clamp_min(LOWEST)
    peak = torch.fmax(base, unscaled_logit)
    own_gap = (unscaled_logit - peak) * logit_factor
    return peak, torch.where(
        own_gap == 0, token_stats[Stat.MASS] * ((base - peak) * logit_factor).exp(), beside_top + own_gap.exp()
    )


def finish(token_stats: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
    logit_factor, mass = transform.logit_factors, token_stats[Stat.MASS]
    unscaled_logit = token_stats[Stat.TARGET].masked_fill(targets == INVALID, torch.nan)
    base = token_stats[Stat.TOP].clamp_min(LOWEST)
    peak, rest = normaliser(token_stats, mass - 1, unscaled_logit, logit_factor)
    own_gap, top_gap = (unscaled_logit - peak) * logit_factor, (base - peak) * logit_factor
    own, lead = own_gap.exp(), top_gap.exp()
    norm, log_norm = 1 + rest, rest.log1p()

    exp_offset = torch.where(token_stats[Stat.EXP_OFFSET].isneginf(), peak, token_stats[Stat.EXP_OFFSET])
    token_stats[Stat.EXP_OFFSET] = exp_offset
    token_stats[Stat.LOGPROBS] = own_gap - log_norm
    token_stats[Stat.LOGSUMEXP] = peak * logit_factor + log_norm
    token_stats[Stat.TARGET_PROB] = own / norm
    token_stats[Stat.OTHERS_PROB] = mass * lead / norm
    token_stats[Stat.TOP_PROB] = lead / norm
    token_stats[Stat.OFFSET_PROB] = ((exp_offset - peak) * logit_factor).exp() / norm
    if transform.tanh_scale is not None:
        token_stats[Stat.TARGET_SLOPE] = (1 - unscaled_logit) * (1 + unscaled_logit)
    if wanted & Wanted.ENTROPY:
        own_gap, top_gap = own_gap.clamp_min(-UNDERFLOW), top_gap.clamp_min(-UNDERFLOW)
        deficit = (lead * (token_stats[Stat.MOMENT] - mass * top_gap) - own * own_gap) / norm
        token_stats[Stat.ENTROPY] = log_norm + deficit
        token_stats[Stat.TARGET_EXCESS] = own_gap + deficit
        token_stats[Stat.TOP_EXCESS] = top_gap + deficit
    if wanted & Wanted.TOP1:
        is_top1 = (unscaled_logit >= token_stats[Stat.TOP]) & (unscaled_logit > token_stats[Stat.EARLIER])
        token_stats[Stat.IS_TOP1] = is_top1 & ~rest.isnan()
    if wanted & Wanted.SQUARES:
        token_stats[Stat.LOG_SUM_SQ_PROBS] = (
            own.square() + lead.square() * token_stats[Stat.SQUARES]
        ).log() - 2 * log_norm
    if wanted & Wanted.MEAN:
        drop = torch.where(token_stats[Stat.SHARE] > 0, token_stats[Stat.SHARE] * (base - peak), 0)
        mean_gap = token_stats[Stat.DEPTH] + drop + (unscaled_logit - peak) / vocab
        token_stats[Stat.MEAN_LOGITS] = (peak + mean_gap) * logit_factor
        token_stats[Stat.MEAN_LOGPROB] = mean_gap * logit_factor - log_norm
    token_stats[Stat.LOGPROBS : Stat.DRAW].masked_fill_(targets == IGNORED, 0)


def write_outputs(
    token_stats: Tensor, token_order: Tensor | None, targets: Tensor, outputs: Outputs, is_mean: bool = False
) -> None:
    token_stats = token_stats[:, : len(targets)]
    for name, out in outputs._asdict().items():
        if out is not None and name.upper() in Stat.__members__:
            values = token_stats[Stat[name.upper()]]
            out[slice(None) if token_order is None else token_order] = values == 1 if name == "is_top1" else values
    if outputs.loss is not None:
        divisor = torch.sum(targets != IGNORED, 0, out=outputs.num_tokens).clamp_min(1)
        nll = 0.0 - token_stats[Stat.LOGPROBS].sum()
        torch.div(nll, divisor if is_mean else 1, out=outputs.loss)
        torch.div(nll, divisor, out=outputs.mean_nll)
        torch.div(token_stats[Stat.ENTROPY].sum(), divisor, out=outputs.mean_entropy)
        hits = torch.where(nll.isnan(), nll, (token_stats[Stat.IS_TOP1] == 1).sum().float())
        torch.div(hits, divisor, out=outputs.accuracy)
