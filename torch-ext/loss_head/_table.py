"""The per-token table: one FP32 row for each quantity, one column for each token.

Quantities are measured in *levels*: `logit = gain * level`, where the level is the raw projection plus bias, or its
tanh under a softcap. Differences are taken between levels, before the gain, so a common offset costs no precision.
"Others" are all of a token's columns but its target's. "Picks" are the columns named by its support, ids and label.
"""

from __future__ import annotations

import enum
import functools
import math

import torch

# Stands in for a maximum of -inf, so that `level - maximum` is -inf rather than NaN.
LOWEST = torch.finfo(torch.float32).min

# e^-UNDERFLOW is 0 in FP32, and so is 2^-UNDERFLOW. Clamping an exponent d there keeps d * e^d from being NaN.
UNDERFLOW = 200.0

# Targets that name no column.
IGNORED = -1
INVALID = -2
# Another rank has the column. Only the steps that make scores would tell this from INVALID, and they never see it.
ELSEWHERE = INVALID

# The column of a pick that is padding, which sorts last, and the slots of picks that are not among `ids`.
NO_COLUMN = 2**30
SUPPORT_SLOT = -1
LABEL_SLOT = -2

# A factor under e^-SAFE_NATS is applied in two steps, since alone it could underflow where the product does not.
FIRST_DECAY_BITS = 57

# Stored exponentials stay below e^40: V of them sum far inside FP32, and a row scale of e^-40 leaves room in bf16.
SAFE_NATS = 40.0

# REF starts this far above the target's logit. Exponentials that straddle 1 flip all 8 exponent bits from one to the
# next, and the GEMMs that read them, which run at the power limit, are slower for it.
HEADROOM_NATS = 16 * math.log(2)

# A projection differs from another summation of its products by less than this share of their absolute sum (TF32).
DOT_SLACK = 2.0**-9


class Row(enum.IntEnum):
    # Totals over the others. Those of two sets of columns merge into those of their union.
    TOP = 0  # highest level
    MASS = 1  # sum of e^d, with d = gain * (level - TOP)
    MOMENT = 2  # sum of -d e^d
    TAIL = 3  # MASS without the columns at TOP, whose 1 would swallow a small remainder
    SQUARES = 4  # sum of e^2d
    DEPTH = 5  # sum of (level - TOP) / V
    SHARE = 6  # their count / V

    EARLIER = 7  # highest level left of the target, wherever that decides a tie
    TARGET = 8  # the target's level; -inf until its column has been seen
    REF = 9  # stored exponentials are e^(gain * (level - REF)); -inf until it is chosen

    # Scores.
    LOGPROBS = 10
    ENTROPY = 11
    LOGSUMEXP = 12
    IS_TOP1 = 13
    MEAN_LOGITS = 14
    LOG_SUM_SQ_PROBS = 15
    MEAN_LOGPROB = 16  # what label smoothing scores

    # What the gradient needs.
    TARGET_PROB = 17
    OTHERS_PROB = 18  # 1 - TARGET_PROB, without the subtraction
    TOP_PROB = 19  # the probability of a column at TOP
    REF_PROB = 20  # the probability of a column at REF
    TARGET_EXCESS = 21  # logprob + entropy, at the target
    TOP_EXCESS = 22  # logprob + entropy, at TOP
    TARGET_SLOPE = 23  # the softcap's derivative at the target
    FORMED_SCALE = 24  # the row scale of a gradient that was formed in forward

    # A pick's probability is e^(gain * (level - PICKS_PEAK)) / (1 + PICKS_REST).
    PICKS_PEAK = 25
    PICKS_REST = 26

    DIVERGENCE = 27


class Wanted(enum.IntFlag):
    """The statistics that cost work per logit."""

    ENTROPY = 1
    SQUARES = 2
    MEAN = 4
    TOP1 = 8
    TAIL = 16

    @functools.cached_property
    def totals(self) -> int:
        """How many leading rows of the table hold these statistics' totals."""
        needs = {Wanted.ENTROPY: Row.MOMENT, Wanted.TAIL: Row.TAIL, Wanted.SQUARES: Row.SQUARES, Wanted.MEAN: Row.SHARE}
        return 1 + max((row for flag, row in needs.items() if self & flag), default=Row.MASS)


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def spans(count: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def token_pitch(tokens: int) -> int:
    """Triton specialises on alignment; a padded pitch keeps that the same for every token count."""
    return round_up(tokens, 16)
