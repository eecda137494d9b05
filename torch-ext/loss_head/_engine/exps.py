"""A call's one block of scratch, which holds E in forward and dZ in backward."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._common.blocks import Kept, Selected, Terms
from .._common.tiling import rows_in
from .._common.token_stats import Stat, Wanted
from .call import Call, block_in


class Scratch:
    def __init__(self, call: Call) -> None:
        self._call = call

    @functools.cached_property
    def _bytes(self) -> Tensor:
        return self._call.new_scratch()

    def exps(self, rows: slice, cols: slice) -> Tensor:
        """Views it as a block of E, which is bf16 for fp16 operands: fp16 lacks an exponential's range."""
        return block_in(self._bytes, torch.float32 if self._call.options.itemsize == 4 else torch.bfloat16, rows, cols)

    def gradient(self, rows: slice, cols: slice) -> Tensor:
        return block_in(self._bytes, self._call.head.hidden.dtype, rows, cols)


def gradient_from_exps(call: Call, exps: Tensor, rows: slice, cols: slice, terms: Terms) -> Tensor:
    """Turns E into dZ, up to its row scale, in place. Without a `linear` term it is that already."""
    if terms.linear is None:
        return exps
    kept, out = Kept(exps, rows_in(call.own_targets, rows), cols.start), exps.view(call.head.hidden.dtype)
    transform = call.head.transform.of(rows)
    call.backend.exps_to_gradient(kept, call.stats(rows), transform, terms, out, call.plan.workspace)
    return out


def unselected_bound(call: Call, rows: slice, selected: Selected | None, targets: Tensor, seen: int) -> Tensor | None:
    """Bounds e^d and -d e^d outside the selected columns, among the first `seen`. None stands for a bound of 1.

    Where a confident selected column is at TOP, scaling for it would leave all the others below fp16's range.
    """
    may_lead = call.options.wanted & Wanted.TAIL and not call.options.excludes_ids
    if selected is None or call.head.hidden.dtype != torch.float16 or not may_lead:
        return None
    (columns, _, unscaled_logits), token_stats = selected.of(rows), call.stats(rows)
    others = (columns >= 0) & (columns < seen) & (columns != targets[rows, None])
    leads = (others & (unscaled_logits == token_stats[Stat.TOP, :, None])).any(1) & (token_stats[Stat.MASS] < 1.5)
    # -d is under 100 wherever e^d is not 0.
    return torch.where(leads, (100 * token_stats[Stat.TAIL]).clamp_(2.0**-80, 1), 1)
