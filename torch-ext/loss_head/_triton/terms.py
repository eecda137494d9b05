"""`_terms` inside a kernel. As torch ops it takes longer to launch than the kernels take to run."""

from __future__ import annotations

import math

import triton
import triton.language as tl
from torch import Tensor

from .._primitives import Kept, Terms, Transform, Upstream
from .._table import Row, token_pitch
from .intrinsics import narrow
from .layout import OTHERS_PROB, REF_PROB, TARGET_EXCESS, TARGET_PROB, TARGET_SLOPE, TOP, TOP_EXCESS, TOP_PROB
from .numerics import LEAST_SIZE, LOWEST, fp16_unit
from .tiles import launch

_TOKENS = 256


def contiguous(upstream: Upstream) -> Upstream:
    return Upstream(upstream.logprobs.contiguous(), *(g if g is None else g.contiguous() for g in upstream[1:]))


@triton.jit
def whole_terms(
    table: tl.tensor,
    pitch: tl.tensor,
    logprobs: tl.tensor,
    upstream: tl.tuple,
    rows: tl.tensor,
    chain: tl.tensor,
    squash: tl.tensor,
    ABOUT_REF: tl.constexpr = False,
    per_column: tl.tensor = None,
) -> tl.tuple:
    """`ref`, `linear`, `slope` and `target` of `Terms`. `table` points at the tokens' columns.

    `linear` is for exponentials about TOP, or about REF. Only `mean_logprob` needs `per_column`, 1 / V.
    """
    logprobs *= chain
    factor, target, slope = -logprobs, logprobs * tl.load(table + OTHERS_PROB * pitch), 0.0
    unit_prob = tl.load(table + (REF_PROB if ABOUT_REF else TOP_PROB) * pitch)
    target_prob = tl.load(table + TARGET_PROB * pitch)
    if upstream.logsumexp is not None:
        logsumexp = tl.load(upstream.logsumexp + rows) * chain
        factor += logsumexp
        target += logsumexp * target_prob
    if upstream.entropy is not None:
        entropy = tl.load(upstream.entropy + rows) * chain
        factor -= entropy * tl.load(table + TOP_EXCESS * pitch)
        target -= entropy * target_prob * tl.load(table + TARGET_EXCESS * pitch)
        slope = -entropy * unit_prob
    if upstream.mean_logprob is not None:
        mean_logprob = tl.load(upstream.mean_logprob + rows) * chain
        factor -= mean_logprob
        target += mean_logprob * (per_column - target_prob)
    if squash is not None:
        target *= tl.load(table + TARGET_SLOPE * pitch)
    return tl.maximum(tl.load(table + TOP * pitch), LOWEST), factor * unit_prob, slope, target


@triton.jit(
    do_not_specialize=["logprobs", "logsumexp", "largest", "targets", "tokens", "kept_rows", "kept_cols", "first"]
)
def row_scale_kernel(
    table: tl.tensor,
    pitch: tl.int64,
    logprobs: tl.tensor,
    logsumexp: tl.tensor,
    largest: tl.tensor,
    scales: tl.tensor,
    entries: tl.tensor,
    tokens: tl.int32,
    chain: tl.float32,
    squash: tl.tensor,
    exps: tl.tensor,
    exps_pitch: tl.int64,
    targets: tl.tensor,
    kept_rows: tl.int32,
    kept_cols: tl.int32,
    first: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    # Lanes past the end repeat the last token, and so need no mask.
    numbers = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)
    table += numbers
    upstream = Upstream(logprobs, None, logsumexp, None)
    _, scale, _, entry = whole_terms(
        table, pitch, tl.load(logprobs + numbers), upstream, numbers, chain, squash, ABOUT_REF=True
    )
    if largest is not None:
        entry = tl.load(largest + numbers)
    if logsumexp is not None:
        least = entry * 2.0**-24 * tl.load(table + REF_PROB * pitch)
        scale = tl.where(tl.abs(scale) < tl.abs(least), least, scale)
    entry = tl.where(scale == 0, 0.0, tl.div_rn(entry, scale))
    tl.store(scales + numbers, scale)
    tl.store(entries + numbers, entry)
    if exps is not None:
        columns = tl.load(targets + numbers, numbers < kept_rows, -1) - first
        inside = (columns >= 0) & (columns < kept_cols)
        tl.store(exps + numbers.to(tl.int64) * exps_pitch + columns, narrow(entry, exps.dtype.element_ty), inside)


def row_scale_terms(
    table: Tensor, upstream: Upstream, transform: Transform, largest: Tensor | None = None, kept: Kept | None = None
) -> tuple[Terms, Tensor]:
    tokens, upstream = table.shape[1], contiguous(upstream)
    scale, entries = table.new_empty(tokens), table.new_empty(tokens)
    block = (None, 0, None, 0, 0, 0)
    if kept is not None:
        block = (kept.exps, kept.exps.stride(0), kept.targets, *kept.exps.shape, kept.first)  # type: ignore[assignment]
    launch(
        row_scale_kernel,
        math.ceil(tokens / _TOKENS),
        *(table, table.stride(0), upstream.logprobs, upstream.logsumexp, largest, scale, entries, tokens),
        *(transform.chain, transform.squash, *block),
        TOKENS=_TOKENS,
    )
    return Terms(table[Row.REF], target=entries), scale


@triton.jit(do_not_specialize=["logprobs", "entropy", "logsumexp", "mean_logprob", "largest", "reach", "tokens"])
def normalised_terms_kernel(
    table: tl.tensor,
    pitch: tl.int64,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    logsumexp: tl.tensor,
    mean_logprob: tl.tensor,
    largest: tl.tensor,
    reach: tl.tensor,
    out: tl.tensor,
    out_pitch: tl.int64,
    tokens: tl.int32,
    chain: tl.float32,
    squash: tl.tensor,
    per_column: tl.float32,
    TOKENS: tl.constexpr,
) -> None:
    """`out`'s rows are the fields of `Terms`, then the scales."""
    numbers = tl.minimum(tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tokens - 1)
    upstream = Upstream(logprobs, entropy, logsumexp, mean_logprob)
    ref, linear, slope, target = whole_terms(
        table + numbers, pitch, tl.load(logprobs + numbers), upstream, numbers, chain, squash, per_column=per_column
    )
    constant = 0.0 if mean_logprob is None else tl.load(mean_logprob + numbers) * chain * per_column
    zeros = tl.zeros_like(ref)
    terms = (linear, zeros + slope, zeros + constant, target)

    bound = tl.abs(terms[0]) + tl.abs(terms[1]) + tl.abs(terms[2])
    if reach is not None:
        bound *= tl.load(reach + numbers)
    bound += tl.abs(target) if largest is None else tl.load(largest + numbers)
    scale = fp16_unit(tl.where(bound < LEAST_SIZE, LEAST_SIZE, bound))
    out += numbers
    tl.store(out, ref)
    for term in tl.static_range(4):
        tl.store(out + (1 + term) * out_pitch, tl.div_rn(terms[term], scale))
    tl.store(out + 5 * out_pitch, tl.where(bound == 0, 0.0, scale))


def normalised_terms(
    table: Tensor,
    upstream: Upstream,
    vocab: int,
    transform: Transform,
    largest: Tensor | None = None,
    reach: Tensor | None = None,
) -> tuple[Terms, Tensor]:
    tokens = table.shape[1]
    out = table.new_empty(len(Terms._fields) + 1, token_pitch(tokens))
    launch(
        normalised_terms_kernel,
        math.ceil(tokens / _TOKENS),
        *(table, table.stride(0), *contiguous(upstream), largest, reach, out, out.stride(0), tokens),
        *(transform.chain, transform.squash, 1 / vocab),
        TOKENS=_TOKENS,
    )
    ref, linear, slope, constant, target, scale = out[:, :tokens].unbind()
    optional = None if upstream.entropy is None else slope, None if upstream.mean_logprob is None else constant
    return Terms(ref, linear, *optional, target), scale
