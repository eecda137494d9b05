"""Turns a token's complete totals into its scores, and into the probabilities that its gradient needs."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .._common.options import Transform
from .._common.token_stats import Wanted
from .launcher import launch
from .layout import (
    EARLIER,
    ENTROPY,
    EXP_OFFSET,
    IGNORED,
    INVALID,
    IS_TOP1,
    LOG_SUM_SQ_PROBS,
    LOGPROBS,
    LOGSUMEXP,
    MEAN_LOGITS,
    MEAN_LOGPROB,
    OFFSET_PROB,
    OTHERS_PROB,
    TARGET,
    TARGET_EXCESS,
    TARGET_PROB,
    TARGET_SLOPE,
    TOP_EXCESS,
    TOP_PROB,
    WANT_ENTROPY,
    WANT_MEAN,
    WANT_SQUARES,
    WANT_TOP1,
)
from .numerics import LOWEST, NEG_INF, UNDERFLOW, log1p, tempered, times_slope
from .totals import load_totals

_TOKENS = 256


@triton.jit
def normaliser(
    base: tl.tensor, mass: tl.tensor, beside_top: tl.tensor, unscaled_logit: tl.tensor, logit_factor: tl.tensor
) -> tl.tuple:
    """Returns the highest unscaled logit, the target's included, and `rest`.

    About that peak the normaliser is 1 + rest. Keeping the 1 apart saves the digits of a tiny rest.
    """
    peak = tl.where(unscaled_logit > base, unscaled_logit, base)
    own_gap = (unscaled_logit - peak) * logit_factor
    return peak, tl.where(own_gap == 0, mass * tl.exp((base - peak) * logit_factor), beside_top + tl.exp(own_gap))


@triton.jit
def write_scores(
    token_stats: tl.tensor,
    pitch: tl.tensor,
    target: tl.tensor,
    exists: tl.tensor,
    transform: tl.tuple,
    numbers: tl.tensor,
    per_column: tl.tensor,
    WANTED: tl.constexpr,
) -> None:
    """Does the work of `Backend.finish` inside a kernel. `token_stats` points at each token's own column."""
    scored = target != IGNORED  # The scores of ignored tokens stay at the 0 that `token_stats` starts with.
    top, mass, moment, _tail, squares, depth, share = load_totals(token_stats, pitch, exists, WANTED)
    unscaled_logit = tl.load(token_stats + TARGET * pitch, exists & (target != INVALID), float("nan"))

    base, logit_factor = tl.maximum(top, LOWEST), tempered(transform.logit_factor, transform, numbers, exists)
    peak, rest = normaliser(base, mass, mass - 1.0, unscaled_logit, logit_factor)
    own_gap, top_gap = (unscaled_logit - peak) * logit_factor, (base - peak) * logit_factor
    own, lead = tl.exp(own_gap), tl.exp(top_gap)
    norm, log_norm = 1.0 + rest, log1p(rest)
    is_number = rest == rest  # A logit of NaN or +inf always reaches this sum, whereas a maximum may drop it.

    exp_offset = tl.load(token_stats + EXP_OFFSET * pitch, exists, 0.0)
    exp_offset = tl.where(exp_offset == NEG_INF, peak, exp_offset)
    tl.store(token_stats + EXP_OFFSET * pitch, exp_offset, exists)
    tl.store(token_stats + LOGPROBS * pitch, own_gap - log_norm, scored)
    tl.store(token_stats + LOGSUMEXP * pitch, peak * logit_factor + log_norm, scored)
    tl.store(token_stats + TARGET_PROB * pitch, own / norm, scored)
    tl.store(token_stats + OTHERS_PROB * pitch, mass * lead / norm, scored)
    tl.store(token_stats + TOP_PROB * pitch, lead / norm, scored)
    tl.store(token_stats + OFFSET_PROB * pitch, tl.exp((exp_offset - peak) * logit_factor) / norm, scored)
    if transform.tanh_scale is not None:
        tl.store(token_stats + TARGET_SLOPE * pitch, times_slope(1.0, unscaled_logit, transform.tanh_scale), scored)
    if WANT_ENTROPY & WANTED:
        own_gap, top_gap = tl.maximum(own_gap, -UNDERFLOW), tl.maximum(top_gap, -UNDERFLOW)
        deficit = (lead * (moment - mass * top_gap) - own * own_gap) / norm
        tl.store(token_stats + ENTROPY * pitch, log_norm + deficit, scored)
        tl.store(token_stats + TARGET_EXCESS * pitch, own_gap + deficit, scored)
        tl.store(token_stats + TOP_EXCESS * pitch, top_gap + deficit, scored)
    if WANT_TOP1 & WANTED:
        is_top1 = (unscaled_logit >= top) & (unscaled_logit > tl.load(token_stats + EARLIER * pitch, exists, 0.0))
        tl.store(token_stats + IS_TOP1 * pitch, (is_top1 & is_number).to(tl.float32), scored)
    if WANT_SQUARES & WANTED:
        log_sum_sq = tl.log(own * own + lead * lead * squares) - 2.0 * log_norm
        tl.store(token_stats + LOG_SUM_SQ_PROBS * pitch, log_sum_sq, scored)
    if WANT_MEAN & WANTED:
        mean_gap = depth + tl.where(share > 0, share * (base - peak), 0.0) + (unscaled_logit - peak) * per_column
        mean_gap = tl.where(is_number, mean_gap, rest)
        tl.store(token_stats + MEAN_LOGITS * pitch, (peak + mean_gap) * logit_factor, scored)
        tl.store(token_stats + MEAN_LOGPROB * pitch, mean_gap * logit_factor - log_norm, scored)


@triton.jit(do_not_specialize=["tokens"])
def finish_kernel(
    token_stats: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    tokens: tl.int32,
    transform: tl.tuple,
    per_column: tl.float32,
    WANTED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    target = tl.load(targets + numbers, numbers < tokens, IGNORED)
    write_scores(token_stats + numbers, pitch, target, numbers < tokens, transform, numbers, per_column, WANTED)


def finish(token_stats: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
    launch(
        finish_kernel,
        math.ceil(len(targets) / _TOKENS),
        *(token_stats, token_stats.stride(0), targets, len(targets), transform, 1 / vocab),
        WANTED=wanted.value,
        TOKENS=_TOKENS,
    )
