"""The per-token table's rows and flags, as constants that a kernel can read.

Import them by name. Triton's cache key misses a constant that is an attribute or a default argument, and another
revision's kernel would then be taken from the cache.
"""

from __future__ import annotations

import triton.language as tl

from .. import _table
from .._table import Row, Wanted

TOP = tl.constexpr(Row.TOP.value)
MASS = tl.constexpr(Row.MASS.value)
MOMENT = tl.constexpr(Row.MOMENT.value)
TAIL = tl.constexpr(Row.TAIL.value)
SQUARES = tl.constexpr(Row.SQUARES.value)
DEPTH = tl.constexpr(Row.DEPTH.value)
SHARE = tl.constexpr(Row.SHARE.value)
EARLIER = tl.constexpr(Row.EARLIER.value)
TARGET = tl.constexpr(Row.TARGET.value)
REF = tl.constexpr(Row.REF.value)
LOGPROBS = tl.constexpr(Row.LOGPROBS.value)
ENTROPY = tl.constexpr(Row.ENTROPY.value)
LOGSUMEXP = tl.constexpr(Row.LOGSUMEXP.value)
IS_TOP1 = tl.constexpr(Row.IS_TOP1.value)
MEAN_LOGITS = tl.constexpr(Row.MEAN_LOGITS.value)
LOG_SUM_SQ_PROBS = tl.constexpr(Row.LOG_SUM_SQ_PROBS.value)
MEAN_LOGPROB = tl.constexpr(Row.MEAN_LOGPROB.value)
TARGET_PROB = tl.constexpr(Row.TARGET_PROB.value)
OTHERS_PROB = tl.constexpr(Row.OTHERS_PROB.value)
TOP_PROB = tl.constexpr(Row.TOP_PROB.value)
REF_PROB = tl.constexpr(Row.REF_PROB.value)
TARGET_EXCESS = tl.constexpr(Row.TARGET_EXCESS.value)
TOP_EXCESS = tl.constexpr(Row.TOP_EXCESS.value)
TARGET_SLOPE = tl.constexpr(Row.TARGET_SLOPE.value)
FORMED_SCALE = tl.constexpr(Row.FORMED_SCALE.value)
PICKS_PEAK = tl.constexpr(Row.PICKS_PEAK.value)
PICKS_REST = tl.constexpr(Row.PICKS_REST.value)
DIVERGENCE = tl.constexpr(Row.DIVERGENCE.value)

WANT_ENTROPY = tl.constexpr(Wanted.ENTROPY.value)
WANT_SQUARES = tl.constexpr(Wanted.SQUARES.value)
WANT_MEAN = tl.constexpr(Wanted.MEAN.value)
WANT_TOP1 = tl.constexpr(Wanted.TOP1.value)
WANT_TAIL = tl.constexpr(Wanted.TAIL.value)

IGNORED = tl.constexpr(_table.IGNORED)
INVALID = tl.constexpr(_table.INVALID)
NO_COLUMN = tl.constexpr(_table.NO_COLUMN)
SUPPORT_SLOT = tl.constexpr(_table.SUPPORT_SLOT)
LABEL_SLOT = tl.constexpr(_table.LABEL_SLOT)
