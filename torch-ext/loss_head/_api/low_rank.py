"""Checks `low_rank`, and brings its two factors into the form that the kernels take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._common.tiling import LOW_RANK_STEP
from . import checks as check


def low_rank_operands(low_rank: Any, hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns `[tokens, width]` and `[V, width]` in `dtype`, which is the GEMMs'. Autograd takes gradients back."""
    if not isinstance(low_rank, (tuple, list)) or len(low_rank) != 2:
        got = f"{len(low_rank)} entries" if isinstance(low_rank, (tuple, list)) else type(low_rank).__name__
        raise TypeError(f"low_rank must be a pair, (low_hidden, low_weight), got {got}")
    left, right = low_rank
    check.rows("low_rank's low_hidden", left, "r", hidden.device)
    rank = left.shape[-1]
    check.shape("low_rank's low_hidden", left, (*hidden.shape[:-1], rank), "one row for each row of hidden")
    check.tensor("low_rank's low_weight", right, check.FLOATS, hidden.device)
    reason = "one row for each row of weight and one column for each of low_hidden's"
    check.shape("low_rank's low_weight", right, (weight.shape[0], rank), reason)

    # Promoting the head to a factor's dtype would copy it. So a factor is split into its leading bits and the rest, and
    # the rest takes further columns. Only the product of the two rests, about 2^-18 of the term, is left out.
    is_exact = dtype != torch.float32 and not check.is_autocast(hidden)
    (left, left_rest), (right, right_rest) = (
        _split(left.reshape(-1, rank), dtype, is_exact),
        _split(right, dtype, is_exact),
    )
    lefts, rights = [left], [right]
    if left_rest is not None:
        lefts.append(left_rest)
        rights.append(right.detach())
    if right_rest is not None:
        lefts.append(left.detach())
        rights.append(right_rest)
    padding = -rank * len(lefts) % LOW_RANK_STEP
    return _joined(lefts, padding), _joined(rights, padding)


def _split(factor: Tensor, dtype: torch.dtype, is_exact: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the factor in `dtype` and, if `is_exact`, what that cast has lost."""
    if factor.dtype == dtype or not is_exact:
        return factor.to(dtype), None
    # The compiler would drop a cast to 16 bits and back, so the rounding is done on the bits.
    wide, unit = factor.float(), 2**16 if dtype == torch.bfloat16 else 2**13
    rest = wide.detach() - ((wide.detach().view(torch.int32) + unit // 2) & -unit).view(torch.float32)
    return (wide - rest).to(dtype), rest.to(dtype)


def _joined(parts: list[Tensor], padding: int) -> Tensor:
    if len(parts) == 1 and not padding:
        return parts[0]
    return torch.cat([*parts, parts[0].new_zeros(parts[0].shape[0], padding)], 1)
