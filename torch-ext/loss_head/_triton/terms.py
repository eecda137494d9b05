"""The formulas of `_common/terms.py` as kernels. As torch ops they take longer to launch than to run."""

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Gather, Kept, LossUpstream, Scored, Terms, Upstream
from .._common.tiling import token_pitch
from .._common.token_stats import Stat
from .intrinsics import narrow
from .launcher import launch
from .layout import (
    IGNORED,
    OFFSET_PROB,
    OTHERS_PROB,
    SCORED_COUNT,
    TARGET_EXCESS,
    TARGET_PROB,
    TARGET_SLOPE,
    TOP,
    TOP_EXCESS,
    TOP_PROB,
)
from .numerics import LEAST_SIZE, LOWEST, fp16_unit, tempered
from .states import STATE_ROWS, compile_unfused, scale_states

_TOKENS = 256


def contiguous(upstream: Upstream) -> Upstream:
    return Upstream(upstream.logprobs.contiguous(), *(g if g is None else g.contiguous() for g in upstream[1:]))


@triton.jit
def whole_terms(
    token_stats: tl.tensor,
    pitch: tl.tensor,
    logprobs: tl.tensor,
    upstream: tl.tuple,
    rows: tl.tensor,
    transform: tl.tuple,
    ABOUT_OFFSET: tl.constexpr = False,
    per_column: tl.tensor = None,
) -> tl.tuple:
    """Returns `exp_offset`, `linear`, `slope` and `target` of `Terms`. `token_stats` points at the tokens' columns.

    `linear` is for exponentials about TOP, or with `ABOUT_OFFSET` about EXP_OFFSET. `per_column` is 1 / V, which only
    `mean_logprob` needs.
    """
    grad_factor = tempered(transform.grad_factor, transform, rows, None)
    logprobs *= grad_factor
    factor, target, slope = -logprobs, logprobs * tl.load(token_stats + OTHERS_PROB * pitch), 0.0
    unit_prob = tl.load(token_stats + (OFFSET_PROB if ABOUT_OFFSET else TOP_PROB) * pitch)
    target_prob = tl.load(token_stats + TARGET_PROB * pitch)
    if upstream.logsumexp is not None:
        logsumexp = tl.load(upstream.logsumexp + rows) * grad_factor
        factor += logsumexp
        target += logsumexp * target_prob
    if upstream.entropy is not None:
        entropy = tl.load(upstream.entropy + rows) * grad_factor
        factor -= entropy * tl.load(token_stats + TOP_EXCESS * pitch)
        target -= entropy * target_prob * tl.load(token_stats + TARGET_EXCESS * pitch)
        slope = -entropy * unit_prob
    if upstream.mean_logprob is not None:
        mean_logprob = tl.load(upstream.mean_logprob + rows) * grad_factor
        factor -= mean_logprob
        target += mean_logprob * (per_column - target_prob)
    if transform.tanh_scale is not None:
        target *= tl.load(token_stats + TARGET_SLOPE * pitch)
    return tl.maximum(tl.load(token_stats + TOP * pitch), LOWEST), factor * unit_prob, slope, target


def _upstream_arguments(upstream: Upstream | LossUpstream) -> tuple[Any, ...]:
    """Returns the fields of `Upstream`, then `counts` and `is_mean`."""
    if isinstance(upstream, Upstream):
        return *contiguous(upstream), None, 0
    return upstream.value, None, None, None, upstream.counts, int(upstream.is_mean)


@triton.jit
def _logprob_grads(
    logprobs: tl.tensor, counts: tl.tensor, is_mean: tl.tensor, targets: tl.tensor, numbers: tl.tensor
) -> tl.tensor:
    """Loads each token's upstream gradient. With `counts`, it expands the `LossUpstream` value at `logprobs`."""
    if counts is None:
        grads = tl.load(logprobs + numbers)
    else:
        divisor = tl.where(is_mean != 0, tl.maximum(tl.load(counts + SCORED_COUNT), 1), 1).to(tl.float32)
        grads = tl.where(tl.load(targets + numbers) == IGNORED, 0.0, tl.div_rn(tl.load(logprobs), divisor) * -1.0)
    return grads


_SIZES = ["tokens", "is_mean", "kept_rows", "kept_cols", "first", "state_rows"]


@triton.jit(do_not_specialize=["logprobs", "logsumexp", "largest", "targets", "own_targets", *_SIZES])
def row_scale_kernel(
    token_stats: tl.tensor,
    pitch: tl.int64,
    targets: tl.tensor,
    logprobs: tl.tensor,
    logsumexp: tl.tensor,
    counts: tl.tensor,
    is_mean: tl.int32,
    largest: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    tokens: tl.int32,
    transform: tl.tuple,
    exps: tl.tensor,
    exps_pitch: tl.int64,
    own_targets: tl.tensor,
    kept_rows: tl.int32,
    kept_cols: tl.int32,
    first: tl.int32,
    states: tl.tuple,
    state_rows: tl.int32,
    width: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    # Lanes past the end repeat the last token, and so need no mask.
    numbers = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)
    token_stats += numbers
    grad = _logprob_grads(logprobs, counts, is_mean, targets, numbers)
    upstream = Upstream(logprobs, None, logsumexp, None)
    _, scale, _, entry = whole_terms(token_stats, pitch, grad, upstream, numbers, transform, ABOUT_OFFSET=True)
    if largest is not None:
        entry = tl.load(largest + numbers)
    if logsumexp is not None:
        least = entry * 2.0**-24 * tl.load(token_stats + OFFSET_PROB * pitch)
        scale = tl.where(tl.abs(scale) < tl.abs(least), least, scale)
    entry = tl.where(scale == 0, 0.0, tl.div_rn(entry, scale))
    tl.store(scales + numbers, scale)
    tl.store(entries + numbers, entry)
    if exps is not None:
        columns = tl.load(own_targets + numbers, numbers < kept_rows, -1) - first
        inside = (columns >= 0) & (columns < kept_cols)
        tl.store(exps + numbers.to(tl.int64) * exps_pitch + columns, narrow(entry, exps.dtype.element_ty), inside)
    if states is not None:
        scale_states(states, numbers, scale, tl.where(state_rows > 0, width, 0), width)


def row_scale_terms(
    scored: Scored,
    upstream: Upstream | LossUpstream,
    largest: Tensor | None = None,
    kept: Kept | None = None,
    scaled_states: Gather | None = None,
) -> tuple[Terms, Tensor]:
    token_stats, tokens = scored.token_stats, scored.targets.shape[0]
    scale, entries = token_stats.new_empty(tokens), token_stats.new_empty(tokens)
    logprobs, _, logsumexp, _, counts, is_mean = _upstream_arguments(upstream)
    block: Any = None, 0, None, 0, 0, 0
    if kept is not None:
        block = kept.exps, kept.exps.stride(0), kept.targets, *kept.exps.shape, kept.first
    height = _TOKENS
    if scaled_states is not None:
        height, source = STATE_ROWS, scaled_states.source
        compile_unfused(source.device, source.dtype, source.shape[1])
    launch(
        row_scale_kernel,
        math.ceil(tokens / height),
        *(
            token_stats,
            token_stats.stride(0),
            scored.targets,
            logprobs,
            logsumexp,
            counts,
            is_mean,
            largest,
            scale,
            entries,
            tokens,
        ),
        *(scored.transform, *block, scaled_states, *((0, 0) if scaled_states is None else scaled_states.out.shape)),
        TOKENS=height,
    )
    return Terms(token_stats[Stat.EXP_OFFSET], target=entries), scale


@triton.jit(do_not_specialize=[*Upstream._fields, "targets", "largest", "unselected_bound", *_SIZES])
def normalised_terms_kernel(
    token_stats: tl.tensor,
    pitch: tl.int64,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    mean_logprob: tl.tensor,
    counts: tl.tensor,
    is_mean: tl.int32,
    targets: tl.tensor,
    largest: tl.tensor,
    unselected_bound: tl.tensor,
    out: tl.tensor,
    out_pitch: tl.int64,
    tokens: tl.int32,
    transform: tl.tuple,
    per_column: tl.float32,
    TOKENS: tl.constexpr,
) -> None:
    """Writes one row of `out` for each field of `Terms`, and a last row with the scales."""
    numbers = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)
    upstream = Upstream(logprobs, entropy, logsumexp, mean_logprob)
    grad = _logprob_grads(logprobs, counts, is_mean, targets, numbers)
    exp_offset, linear, slope, target = whole_terms(
        token_stats + numbers, pitch, grad, upstream, numbers, transform, per_column=per_column
    )
    grad_factor = tempered(transform.grad_factor, transform, numbers, None)
    constant = 0.0 if mean_logprob is None else tl.load(mean_logprob + numbers) * grad_factor * per_column
    zeros = tl.zeros_like(exp_offset)
    terms = (linear, zeros + slope, zeros + constant, target)

    bound = tl.abs(terms[0]) + tl.abs(terms[1]) + tl.abs(terms[2])
    if unselected_bound is not None:
        bound *= tl.load(unselected_bound + numbers)
    bound += tl.abs(target) if largest is None else tl.load(largest + numbers)
    scale = fp16_unit(tl.where(bound < LEAST_SIZE, LEAST_SIZE, bound))
    out += numbers
    tl.store(out, exp_offset)
    for term in tl.static_range(4):
        tl.store(out + (1 + term) * out_pitch, tl.div_rn(terms[term], scale))
    tl.store(out + 5 * out_pitch, tl.where(bound == 0, 0.0, scale))


def normalised_terms(
    scored: Scored,
    upstream: Upstream | LossUpstream,
    vocab: int,
    largest: Tensor | None = None,
    unselected_bound: Tensor | None = None,
) -> tuple[Terms, Tensor]:
    token_stats, tokens = scored.token_stats, scored.targets.shape[0]
    out, grads = token_stats.new_empty(len(Terms._fields) + 1, token_pitch(tokens)), _upstream_arguments(upstream)
    launch(
        normalised_terms_kernel,
        math.ceil(tokens / _TOKENS),
        *(token_stats, token_stats.stride(0), *grads, scored.targets, largest, unselected_bound),
        *(out, out.stride(0), tokens, scored.transform, 1 / vocab),
        TOKENS=_TOKENS,
    )
    exp_offset, linear, slope, constant, target, scale = out[:, :tokens].unbind()
    _, entropy, _, mean_logprob, *_ = grads
    optional = None if entropy is None else slope, None if mean_logprob is None else constant
    return Terms(exp_offset, linear, *optional, target), scale
