"""The rows of `token_stats`, the `Wanted` flags and the special indices, as constants that a kernel can read.

Import them by name. Triton's cache key misses a constant that is an attribute or a default argument, and another
revision's kernel would then be taken from the cache.
"""

from __future__ import annotations

import triton.language as tl

from .._common import token_stats as stats
from .._common.token_stats import Count, Stat, Wanted

TOP = tl.constexpr(Stat.TOP.value)
MASS = tl.constexpr(Stat.MASS.value)
MOMENT = tl.constexpr(Stat.MOMENT.value)
TAIL = tl.constexpr(Stat.TAIL.value)
SQUARES = tl.constexpr(Stat.SQUARES.value)
DEPTH = tl.constexpr(Stat.DEPTH.value)
SHARE = tl.constexpr(Stat.SHARE.value)
EARLIER = tl.constexpr(Stat.EARLIER.value)
TARGET = tl.constexpr(Stat.TARGET.value)
EXP_OFFSET = tl.constexpr(Stat.EXP_OFFSET.value)
LOGPROBS = tl.constexpr(Stat.LOGPROBS.value)
ENTROPY = tl.constexpr(Stat.ENTROPY.value)
LOGSUMEXP = tl.constexpr(Stat.LOGSUMEXP.value)
IS_TOP1 = tl.constexpr(Stat.IS_TOP1.value)
MEAN_LOGITS = tl.constexpr(Stat.MEAN_LOGITS.value)
LOG_SUM_SQ_PROBS = tl.constexpr(Stat.LOG_SUM_SQ_PROBS.value)
MEAN_LOGPROB = tl.constexpr(Stat.MEAN_LOGPROB.value)
TARGET_PROB = tl.constexpr(Stat.TARGET_PROB.value)
OTHERS_PROB = tl.constexpr(Stat.OTHERS_PROB.value)
TOP_PROB = tl.constexpr(Stat.TOP_PROB.value)
OFFSET_PROB = tl.constexpr(Stat.OFFSET_PROB.value)
TARGET_EXCESS = tl.constexpr(Stat.TARGET_EXCESS.value)
TOP_EXCESS = tl.constexpr(Stat.TOP_EXCESS.value)
TARGET_SLOPE = tl.constexpr(Stat.TARGET_SLOPE.value)
ROW_SCALE = tl.constexpr(Stat.ROW_SCALE.value)
SELECTED_PEAK = tl.constexpr(Stat.SELECTED_PEAK.value)
SELECTED_REST = tl.constexpr(Stat.SELECTED_REST.value)
SUPPORT_PEAK = tl.constexpr(Stat.SUPPORT_PEAK.value)
SUPPORT_REST = tl.constexpr(Stat.SUPPORT_REST.value)
DIVERGENCE = tl.constexpr(Stat.DIVERGENCE.value)
TOTAL_VARIATION = tl.constexpr(Stat.TOTAL_VARIATION.value)

WANT_ENTROPY = tl.constexpr(Wanted.ENTROPY.value)
WANT_SQUARES = tl.constexpr(Wanted.SQUARES.value)
WANT_MEAN = tl.constexpr(Wanted.MEAN.value)
WANT_TOP1 = tl.constexpr(Wanted.TOP1.value)
WANT_TAIL = tl.constexpr(Wanted.TAIL.value)

ACTIVE_COUNT = tl.constexpr(Count.ACTIVE.value)
INVALID_COUNT = tl.constexpr(Count.INVALID.value)
SCORED_COUNT = tl.constexpr(Count.SCORED.value)

IGNORED = tl.constexpr(stats.IGNORED)
INVALID = tl.constexpr(stats.INVALID)
NO_COLUMN = tl.constexpr(stats.NO_COLUMN)
SUPPORT_SLOT = tl.constexpr(stats.SUPPORT_SLOT)
LABEL_SLOT = tl.constexpr(stats.LABEL_SLOT)
