"""`_terms.whole_terms` inside a kernel. As torch ops it takes longer to launch than the kernels take to run."""

from __future__ import annotations

import triton
import triton.language as tl

from .._primitives import Upstream
from .layout import OTHERS_PROB, TARGET_EXCESS, TARGET_PROB, TARGET_SLOPE, TOP, TOP_EXCESS, TOP_PROB
from .numerics import LOWEST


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
) -> tl.tuple:
    """`ref`, `linear`, `slope` and `target` of `Terms`. `table` points at the tokens' columns."""
    logprobs *= chain
    factor, target, slope = -logprobs, logprobs * tl.load(table + OTHERS_PROB * pitch), 0.0
    top_prob, target_prob = tl.load(table + TOP_PROB * pitch), tl.load(table + TARGET_PROB * pitch)
    if upstream.logsumexp is not None:
        logsumexp = tl.load(upstream.logsumexp + rows) * chain
        factor += logsumexp
        target += logsumexp * target_prob
    if upstream.entropy is not None:
        entropy = tl.load(upstream.entropy + rows) * chain
        factor -= entropy * tl.load(table + TOP_EXCESS * pitch)
        target -= entropy * target_prob * tl.load(table + TARGET_EXCESS * pitch)
        slope = -entropy * top_prob
    if squash is not None:
        target *= tl.load(table + TARGET_SLOPE * pitch)
    return tl.maximum(tl.load(table + TOP * pitch), LOWEST), factor * top_prob, slope, target
