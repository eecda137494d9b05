"""Complete totals into scores, and scores into what a cross entropy reports."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Summary, Transform
from .._table import Wanted
from .layout import (
    EARLIER,
    ENTROPY,
    IGNORED,
    INVALID,
    IS_TOP1,
    LOG_SUM_SQ_PROBS,
    LOGPROBS,
    LOGSUMEXP,
    MEAN_LOGITS,
    MEAN_LOGPROB,
    OTHERS_PROB,
    REF,
    REF_PROB,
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
from .numerics import LOWEST, NEG_INF, UNDERFLOW, log1p, times_slope
from .tiles import launch
from .totals import load_totals

_TOKENS, _SUMMED_TOKENS = 256, 4096


@triton.jit
def normaliser(base: tl.tensor, mass: tl.tensor, beside_top: tl.tensor, level: tl.tensor, gain: tl.tensor) -> tl.tuple:
    """The highest level, and `rest`: about that peak the normaliser is 1 + rest, and a tiny rest keeps its digits."""
    peak = tl.where(level > base, level, base)
    own_gap = (level - peak) * gain
    return peak, tl.where(own_gap == 0, mass * tl.exp((base - peak) * gain), beside_top + tl.exp(own_gap))


@triton.jit
def write_scores(
    table: tl.tensor,
    pitch: tl.tensor,
    target: tl.tensor,
    exists: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    per_column: tl.tensor,
    WANTED: tl.constexpr,
) -> None:
    """`table` points at each token's own column."""
    scored = target != IGNORED  # The scores of ignored tokens stay at the 0 that the table starts with.
    top, mass, moment, _tail, squares, depth, share = load_totals(table, pitch, exists, WANTED)
    level = tl.load(table + TARGET * pitch, exists & (target != INVALID), float("nan"))

    base = tl.maximum(top, LOWEST)
    peak, rest = normaliser(base, mass, mass - 1.0, level, gain)
    own_gap, top_gap = (level - peak) * gain, (base - peak) * gain
    own, lead = tl.exp(own_gap), tl.exp(top_gap)
    norm, log_norm = 1.0 + rest, log1p(rest)

    ref = tl.load(table + REF * pitch, exists, 0.0)
    ref = tl.where(ref == NEG_INF, peak, ref)
    tl.store(table + REF * pitch, ref, exists)
    tl.store(table + LOGPROBS * pitch, own_gap - log_norm, scored)
    tl.store(table + LOGSUMEXP * pitch, peak * gain + log_norm, scored)
    tl.store(table + TARGET_PROB * pitch, own / norm, scored)
    tl.store(table + OTHERS_PROB * pitch, mass * lead / norm, scored)
    tl.store(table + TOP_PROB * pitch, lead / norm, scored)
    tl.store(table + REF_PROB * pitch, tl.exp((ref - peak) * gain) / norm, scored)
    if squash is not None:
        tl.store(table + TARGET_SLOPE * pitch, times_slope(1.0, level, squash), scored)
    if WANT_ENTROPY & WANTED:
        own_gap, top_gap = tl.maximum(own_gap, -UNDERFLOW), tl.maximum(top_gap, -UNDERFLOW)
        deficit = (lead * (moment - mass * top_gap) - own * own_gap) / norm
        tl.store(table + ENTROPY * pitch, log_norm + deficit, scored)
        tl.store(table + TARGET_EXCESS * pitch, own_gap + deficit, scored)
        tl.store(table + TOP_EXCESS * pitch, top_gap + deficit, scored)
    if WANT_TOP1 & WANTED:
        is_top1 = (level >= top) & (level > tl.load(table + EARLIER * pitch, exists, 0.0))
        tl.store(table + IS_TOP1 * pitch, is_top1.to(tl.float32), scored)
    if WANT_SQUARES & WANTED:
        log_sum_sq = tl.log(own * own + lead * lead * squares) - 2.0 * log_norm
        tl.store(table + LOG_SUM_SQ_PROBS * pitch, log_sum_sq, scored)
    if WANT_MEAN & WANTED:
        mean_gap = depth + tl.where(share > 0, share * (base - peak), 0.0) + (level - peak) * per_column
        tl.store(table + MEAN_LOGITS * pitch, (peak + mean_gap) * gain, scored)
        tl.store(table + MEAN_LOGPROB * pitch, mean_gap * gain - log_norm, scored)


@triton.jit(do_not_specialize=["tokens"])
def finish_kernel(
    table: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    tokens: tl.int32,
    gain: tl.float32,
    squash: tl.tensor,
    per_column: tl.float32,
    WANTED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    target = tl.load(targets + numbers, numbers < tokens, IGNORED)
    write_scores(table + numbers, pitch, target, numbers < tokens, gain, squash, per_column, WANTED)


def finish(table: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
    launch(
        finish_kernel,
        math.ceil(len(targets) / _TOKENS),
        *(table, table.stride(0), targets, len(targets), transform.gain, transform.squash, 1 / vocab),
        WANTED=wanted.value,
        TOKENS=_TOKENS,
    )


@triton.jit(do_not_specialize=["total"])
def sum_up_kernel(
    table: tl.tensor, listing: tl.tensor, pitch: tl.int64, summary: tl.tuple, total: tl.int32, TOKENS: tl.constexpr
) -> None:
    zeros = tl.zeros((TOKENS,), tl.float32)
    nll, entropy, hits, scored = zeros, zeros, zeros.to(tl.int32), zeros.to(tl.int32)
    for start in range(0, total, TOKENS):
        numbers = start + tl.arange(0, TOKENS)
        exists = numbers < total
        places = tl.load(listing + numbers, exists, 0)
        logprobs = tl.load(table + LOGPROBS * pitch + numbers, exists, 0.0)
        entropies = tl.load(table + ENTROPY * pitch + numbers, exists, 0.0)
        is_top1 = tl.load(table + IS_TOP1 * pitch + numbers, exists, 0.0) == 1
        scored += (tl.load(listing + pitch + numbers, exists, IGNORED) != IGNORED).to(tl.int32)
        nll, entropy, hits = nll - logprobs, entropy + entropies, hits + is_top1.to(tl.int32)
        tl.store(summary.logprobs + places, logprobs, exists)
        tl.store(summary.entropy + places, entropies, exists)
        tl.store(summary.is_top1 + places, is_top1, exists)
    count, nll_sum = tl.sum(scored), tl.sum(nll)
    divisor = tl.maximum(count, 1).to(tl.float32)
    tl.store(summary.nll_sum, nll_sum)
    tl.store(summary.num_tokens, count.to(tl.int64))
    tl.store(summary.mean_nll, tl.div_rn(nll_sum, divisor))
    tl.store(summary.mean_entropy, tl.div_rn(tl.sum(entropy), divisor))
    tl.store(summary.accuracy, tl.div_rn(tl.sum(hits).to(tl.float32), divisor))


def sum_up(table: Tensor, listing: Tensor, total: int) -> Summary:
    """One program, so the sums have one order."""
    summary = Summary.empty(table, total)
    launch(sum_up_kernel, 1, table, listing, table.shape[1], summary, total, TOKENS=_SUMMED_TOKENS, num_warps=16)
    return summary
