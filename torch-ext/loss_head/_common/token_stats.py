"""`token_stats`: an FP32 matrix with one row for each `Stat` and one column for each token.

Maxima and offsets are unscaled logits: the projection plus the bias, after any tanh and before `logit_factor`.
Differences are taken before that factor, so an offset that all of a token's logits share costs no precision.
"""

from __future__ import annotations

import enum
import functools
import math

import torch

# This stands in for a maximum of -inf, so that `logit - maximum` is -inf rather than NaN.
LOWEST = torch.finfo(torch.float32).min

# e^-UNDERFLOW is 0 in FP32, and so is 2^-UNDERFLOW. Clamping an exponent d there keeps d * e^d from being NaN.
UNDERFLOW = 200.0

# These targets name no column.
IGNORED = -1
INVALID = -2
# Another rank has the target's column. Only the steps that make scores treat INVALID specially, and they get the
# targets of the whole head, so the two can share a value.
ELSEWHERE = INVALID

# Padding among the selected columns gets this column, which sorts last.
NO_COLUMN = 2**30
# A selected column that is neither one of `ids` nor of the top k gets one of these slots.
SUPPORT_SLOT = -1
LABEL_SLOT = -2

# A factor under e^-SAFE_NATS is applied in two steps, since alone it could underflow where the product does not.
FIRST_DECAY_BITS = 57

# Stored exponentials stay below e^40: V of them sum far inside FP32, and a row scale of e^-40 leaves room in bf16.
SAFE_NATS = 40.0

# EXP_OFFSET starts this far above the target's logit. Exponentials that straddle 1 flip all 8 exponent bits from one to
# the next, and the GEMMs that read them, which run at the power limit, are slower for it.
HEADROOM_NATS = 16 * math.log(2)

# Two summations of a dot product differ by less than this share of the products' absolute sum, even in TF32.
DOT_SLACK = 2.0**-9


class Stat(enum.IntEnum):
    # The totals cover every column but the target's. Those of two sets of columns merge into those of their union.
    TOP = 0  # the highest unscaled logit
    MASS = 1  # the sum of e^d, with d = logit_factor * (unscaled logit - TOP)
    MOMENT = 2  # the sum of -d e^d
    TAIL = 3  # MASS without the columns at TOP, whose 1 would swallow a small remainder
    SQUARES = 4  # the sum of e^2d
    DEPTH = 5  # the sum of (unscaled logit - TOP) / V
    SHARE = 6  # the number of columns / V

    EARLIER = 7  # the highest unscaled logit left of the target, wherever that decides a tie
    TARGET = 8  # the target's unscaled logit; -inf until its column has been seen
    EXP_OFFSET = 9  # E is e^(logit_factor * (unscaled logit - EXP_OFFSET)); -inf until it is chosen

    # These are the scores. Each has the name of its field in `Outputs`.
    LOGPROBS = 10
    ENTROPY = 11
    LOGSUMEXP = 12
    IS_TOP1 = 13
    MEAN_LOGITS = 14
    LOG_SUM_SQ_PROBS = 15
    MEAN_LOGPROB = 16  # Label smoothing adds this to the loss.

    # The gradient needs these.
    TARGET_PROB = 17
    OTHERS_PROB = 18  # 1 - TARGET_PROB, without the subtraction
    TOP_PROB = 19  # the probability of a column at TOP
    OFFSET_PROB = 20  # the probability of a column at EXP_OFFSET
    TARGET_EXCESS = 21  # logprob + entropy, at the target
    TOP_EXCESS = 22  # logprob + entropy, at TOP
    TARGET_SLOPE = 23  # the tanh's derivative at the target
    ROW_SCALE = 24  # the factor that a dZ or dX made in forward still lacks

    # A selected column's probability is e^(logit_factor * (unscaled logit - SELECTED_PEAK)) / (1 + SELECTED_REST).
    SELECTED_PEAK = 25
    SELECTED_REST = 26
    # These two take their place where that probability is normalised over the support.
    SUPPORT_PEAK = 27
    SUPPORT_REST = 28

    DIVERGENCE = 29
    TOTAL_VARIATION = 30
    AGREEMENT = 31  # 1 where the student's and the teacher's argmax are equal

    DRAW = 32  # the token's random number for `grad_tolerance`


STAT_COUNT = len(Stat)


class Count(enum.IntEnum):
    """The entries of a call's `counts`, which stay on the device."""

    ACTIVE = 0  # These rows go through the GEMMs. It comes first, so that a projection can take `counts` as its count.
    INVALID = 1
    SCORED = 2


class Wanted(enum.IntFlag):
    """The statistics that cost work for each logit, and so are computed only on request."""

    ENTROPY = 1
    SQUARES = 2
    MEAN = 4
    TOP1 = 8
    TAIL = 16

    @functools.cached_property
    def totals(self) -> int:
        """How many of the first rows of `token_stats` it takes to hold these statistics' totals."""
        last = {
            Wanted.ENTROPY: Stat.MOMENT,
            Wanted.TAIL: Stat.TAIL,
            Wanted.SQUARES: Stat.SQUARES,
            Wanted.MEAN: Stat.SHARE,
        }
        return 1 + max((row for flag, row in last.items() if self & flag), default=Stat.MASS)
