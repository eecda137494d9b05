"""The random numbers of `grad_samples` and `grad_tolerance`, which are the same on both backends.

The seed stays on the device, where no generator of torch's can read it. So each number is a hash of the seed, the
token or its tile, and any column, and it does not depend on how the plan cuts the blocks.
"""

from __future__ import annotations

from torch import Tensor

SEEDS = 2**32
# A random number has this many levels. Each column's probability is rounded up to a level, so that it holds exactly.
LEVELS = 2**24
# These are the multipliers of MurmurHash3's last step. It permutes the 32-bit integers, so each number is uniform.
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x85EBCA6B, 0xC2B2AE35


def mix(bits: Tensor) -> Tensor:
    """Hashes the low 32 bits of each int64."""
    for shift, multiplier in ((16, FIRST_MULTIPLIER), (13, SECOND_MULTIPLIER), (16, 1)):
        bits = bits & (SEEDS - 1)
        bits = (bits ^ (bits >> shift)) * multiplier
    return bits
