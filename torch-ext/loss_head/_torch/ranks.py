"""The ranks' totals into one table, and the guard that follows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._table import FIRST_DECAY_BITS, LOWEST, SAFE_NATS, UNDERFLOW, Row, Wanted


def join(parts: Tensor, table: Tensor, gain: float, wanted: Wanted, owners: Tensor | None = None) -> None:
    rows = parts[:, :, : table.shape[1]].unbind(1)
    tops, mass = rows[Row.TOP], rows[Row.MASS]
    table[Row.TOP] = tops.amax(0)
    drop = tops.clamp_min(LOWEST) - table[Row.TOP].clamp_min(LOWEST)
    shift = (drop * gain).clamp_min_(-UNDERFLOW)
    decay = shift.exp()
    table[Row.MASS] = (decay * mass).sum(0)
    if wanted & Wanted.ENTROPY:
        table[Row.MOMENT] = (decay * (rows[Row.MOMENT] - shift * mass)).sum(0)
    if wanted & Wanted.TAIL:
        table[Row.TAIL] = torch.where(drop < 0, decay * mass, rows[Row.TAIL]).sum(0)
    if wanted & Wanted.SQUARES:
        table[Row.SQUARES] = (decay.square() * rows[Row.SQUARES]).sum(0)
    if wanted & Wanted.MEAN:
        share = rows[Row.SHARE]
        table[Row.DEPTH] = (rows[Row.DEPTH] + torch.where(share > 0, share * drop, 0)).sum(0)
        table[Row.SHARE] = share.sum(0)
    if owners is not None:
        owners = owners.clamp_min(0).long()[None]
        table[Row.TARGET] = rows[Row.TARGET].gather(0, owners)[0]
        before = torch.arange(len(parts), device=parts.device)[:, None] < owners
        earlier = torch.where(before, tops, -math.inf).amax(0)
        table[Row.EARLIER] = torch.maximum(earlier, rows[Row.EARLIER].gather(0, owners)[0])


def raise_ref(table: Tensor, stored: Tensor, gain: float) -> None:
    peak = torch.fmax(table[Row.TOP], table[Row.TARGET])
    rise = (peak - table[Row.REF]) * gain
    unsafe = rise > SAFE_NATS
    stored.mul_(torch.where(unsafe, 2.0**-FIRST_DECAY_BITS, 1.0)[:, None])
    stored.mul_(torch.where(unsafe, (FIRST_DECAY_BITS * math.log(2) - rise).exp(), 1.0)[:, None])
    table[Row.REF] = torch.where(unsafe, peak, table[Row.REF])
