"""Checks `low_rank`, and brings its two factors into the form that the kernels take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.tiling import LOW_RANK_STEP
from . import checks as check

# The projection unrolls its steps over the rank, so its time to compile grows with that.
_MOST_RANK = 512


def low_rank_operands(low_rank: Any, hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns `[tokens, width]` and `[V, width]` with no more digits than `dtype`, which is the GEMMs'.

    Factors that are split come in FP32, so that their gradients do too. Autograd takes those back to the caller's.
    """
    if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
        got = f"{len(low_rank)} entries" if isinstance(low_rank, (tuple, list)) else type(low_rank).__name__
        raise TypeError(f"low_rank must be a pair, (low_hidden, low_weight), got {got}")
    left, right = low_rank
    check.rows("low_rank's low_hidden", left, "r", hidden.device)
    rank = left.shape[-1]
    if rank > _MOST_RANK:
        raise ValueError(f"low_rank's low_hidden must have at most {_MOST_RANK} columns, got {rank}")
    check.shape("low_rank's low_hidden", left, (*hidden.shape[:-1], rank), "one row for each row of hidden")
    check.tensor("low_rank's low_weight", right, check.FLOATS, hidden.device)
    reason = "one row for each row of weight and one column for each of low_hidden's"
    check.shape("low_rank's low_weight", right, (weight.shape[0], rank), reason)

    left = left.reshape(-1, rank)
    if dtype == torch.float32 or check.is_autocast(hidden) or dtype == left.dtype == right.dtype:
        return _joined([left.to(dtype)]), _joined([right.to(dtype)])
    # Promoting the head to a factor's dtype would copy it. So a factor is split into its leading bits and the rest, and
    # the rest takes further columns. Only the product of the two rests, about 2^-18 of the term, is left out.
    (left, left_rest), (right, right_rest) = _split(left, dtype), _split(right, dtype)
    lefts, rights = [left], [right]
    if left_rest is not None:
        lefts.append(left_rest)
        rights.append(right.detach())
    if right_rest is not None:
        lefts.append(left.detach())
        rights.append(right_rest)
    return _joined(lefts), _joined(rights)


def _split(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Returns the factor rounded to the digits of `dtype`, and what that has lost. Both are FP32."""
    if factor.dtype == dtype:
        return factor.float(), None
    # The compiler would drop a cast to 16 bits and back, so the rounding is done on the bits.
    wide, unit = factor.float(), 2**16 if dtype == torch.bfloat16 else 2**13
    rest = wide.detach() - ((wide.detach().view(torch.int32) + unit // 2) & -unit).view(torch.float32)
    return wide - rest, rest


def _joined(parts: list[Tensor]) -> Tensor:
    padding = -parts[0].shape[1] * len(parts) % LOW_RANK_STEP
    if len(parts) == 1 and not padding:
        return parts[0]
    return torch.cat([*parts, parts[0].new_zeros(parts[0].shape[0], padding)], 1)
