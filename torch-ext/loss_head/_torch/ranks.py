"""Merges the ranks' totals into one `token_stats`, and raises EXP_OFFSET where the merged maximum is too high."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._common.options import Transform
from .._common.token_stats import FIRST_DECAY_BITS, LOWEST, SAFE_NATS, UNDERFLOW, Stat, Wanted


def join(
    parts: Tensor, token_stats: Tensor, transform: Transform, wanted: Wanted, owners: Tensor | None = None
) -> None:
    rows = parts[:, :, : token_stats.shape[1]].unbind(1)
    tops, mass = rows[Stat.TOP], rows[Stat.MASS]
    token_stats[Stat.TOP] = tops.amax(0)
    drop = tops.clamp_min(LOWEST) - token_stats[Stat.TOP].clamp_min(LOWEST)
    shift = (drop * transform.logit_factors).clamp_min_(-UNDERFLOW)
    decay = shift.exp()
    token_stats[Stat.MASS] = (decay * mass).sum(0)
    if wanted & Wanted.ENTROPY:
        token_stats[Stat.MOMENT] = (decay * (rows[Stat.MOMENT] - shift * mass)).sum(0)
    if wanted & Wanted.TAIL:
        token_stats[Stat.TAIL] = torch.where(drop < 0, decay * mass, rows[Stat.TAIL]).sum(0)
    if wanted & Wanted.SQUARES:
        token_stats[Stat.SQUARES] = (decay.square() * rows[Stat.SQUARES]).sum(0)
    if wanted & Wanted.MEAN:
        share = rows[Stat.SHARE]
        token_stats[Stat.DEPTH] = (rows[Stat.DEPTH] + torch.where(share > 0, share * drop, 0)).sum(0)
        token_stats[Stat.SHARE] = share.sum(0)
    if owners is not None:
        owners = owners.clamp_min(0).long()[None]
        token_stats[Stat.TARGET] = rows[Stat.TARGET].gather(0, owners)[0]
        before = torch.arange(len(parts), device=parts.device)[:, None] < owners
        earlier = torch.where(before, tops, -math.inf).amax(0)
        token_stats[Stat.EARLIER] = torch.maximum(earlier, rows[Stat.EARLIER].gather(0, owners)[0])


def raise_exp_offset(token_stats: Tensor, stored: Tensor, transform: Transform) -> None:
    peak = torch.fmax(token_stats[Stat.TOP], token_stats[Stat.TARGET])
    rise = (peak - token_stats[Stat.EXP_OFFSET]) * transform.logit_factors
    unsafe = rise > SAFE_NATS
    stored.mul_(torch.where(unsafe, 2.0**-FIRST_DECAY_BITS, 1.0)[:, None])
    stored.mul_(torch.where(unsafe, (FIRST_DECAY_BITS * math.log(2) - rise).exp(), 1.0)[:, None])
    token_stats[Stat.EXP_OFFSET] = torch.where(unsafe, peak, token_stats[Stat.EXP_OFFSET])
