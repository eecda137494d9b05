"""A low-rank term inside a kernel: a few more MMAs on the projection's accumulator."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block
from .._common.tiling import LOW_RANK_STEP
from .intrinsics import add_dot
from .tiles import constant

_STEP = tl.constexpr(LOW_RANK_STEP)


class _LowRank(NamedTuple):
    hidden: Tensor
    weight: Tensor
    width: tl.constexpr


def low_rank_of(block: Block) -> _LowRank | None:
    return None if block.low_rank is None else _LowRank(*block.low_rank, constant(block.low_rank.weight.shape[1]))


@triton.jit
def add_low_rank(
    raw: tl.tensor,
    low_rank: tl.tuple,
    numbers: tl.tensor,
    col: tl.tensor,
    cols: tl.tensor,
    TILE: tl.tuple,
) -> tl.tensor:
    """Adds the low-rank term to the FP32 tile. Columns past the block's edge repeat its last one."""
    columns, inner = tl.minimum(col + tl.arange(0, TILE.cols), cols - 1), tl.arange(0, _STEP)[None, :]
    left = low_rank.hidden + numbers.to(tl.int64)[:, None] * low_rank.width + inner
    right = low_rank.weight + columns.to(tl.int64)[:, None] * low_rank.width + inner
    for start in tl.static_range(0, low_rank.width, _STEP):
        raw = add_dot(raw, tl.load(left + start), tl.load(right + start).T, TILE.tf32)
    return raw
