"""Turns labels into targets, the token order and an initial `token_stats`, in one launch.

As torch ops, this takes some twenty-five launches.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.tiling import token_pitch
from .._common.token_stats import STAT_COUNT, Count
from .compiling import is_compile_only
from .launcher import launch
from .layout import ACTIVE_COUNT, EARLIER, EXP_OFFSET, IGNORED, INVALID, INVALID_COUNT, SCORED_COUNT, TOP
from .numerics import NEG_INF

_TOKENS, _COUNTS = 1024, len(Count)
_STATS = tl.constexpr(STAT_COUNT)


@triton.jit
def to_targets(labels: tl.tensor, vocab: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    labels = labels.to(tl.int64)
    targets = tl.where((labels >= 0) & (labels < vocab), labels, INVALID).to(tl.int32)
    return tl.where(labels == ignore_index, IGNORED, targets)


@triton.jit
def _load_targets(
    labels: tl.tensor, numbers: tl.tensor, total: tl.tensor, vocab: tl.tensor, ignore_index: tl.tensor
) -> tl.tensor:
    targets = to_targets(tl.load(labels + numbers, numbers < total, 0), vocab, ignore_index)
    return tl.where(numbers < total, targets, IGNORED)


@triton.jit(do_not_specialize=["labels", "total", "vocab", "ignore_index"])
def list_tokens_kernel(
    labels: tl.tensor,
    token_stats: tl.tensor,
    token_order: tl.tensor,
    targets_out: tl.tensor,
    counts: tl.tensor,
    total: tl.int32,
    pitch: tl.int64,
    vocab: tl.int32,
    ignore_index: tl.int64,
    SCORED_FIRST: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    first, lanes = tl.program_id(0) * TOKENS, tl.arange(0, TOKENS)
    numbers = first + lanes
    for row in tl.static_range(_STATS):
        blank = NEG_INF if row == TOP or (row >= EARLIER and row <= EXP_OFFSET) else 0.0
        tl.store(token_stats + pitch * row + numbers, blank, numbers < pitch)

    targets = _load_targets(labels, numbers, total, vocab, ignore_index)
    # Each program counts the labels before its own again, which costs less than a second launch.
    scored, invalid = tl.zeros((TOKENS,), tl.int32), (targets == INVALID).to(tl.int32)
    for start in range(0, first, TOKENS):
        earlier = _load_targets(labels, start + lanes, total, vocab, ignore_index)
        scored += (earlier != IGNORED).to(tl.int32)
        invalid += (earlier == INVALID).to(tl.int32)
    through = tl.sum(scored) + tl.cumsum((targets != IGNORED).to(tl.int32))
    places = numbers
    if SCORED_FIRST:  # Ignored rows fill the order from its end.
        places = tl.where(targets != IGNORED, through - 1, total - 1 - (numbers - through))
    tl.store(token_order + places, numbers, numbers < total)
    tl.store(targets_out + places, targets, numbers < total)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(counts + ACTIVE_COUNT, tl.max(through) if SCORED_FIRST else total)
        tl.store(counts + INVALID_COUNT, tl.sum(invalid))
        tl.store(counts + SCORED_COUNT, tl.max(through))


def list_tokens(
    labels: Tensor, vocab: int, ignore_index: int, scored_first: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = labels.shape[0]
    pitch, counts = token_pitch(total), labels.new_empty(_COUNTS, dtype=torch.int32)
    results = (
        labels.new_empty(STAT_COUNT, pitch, dtype=torch.float32),
        counts.new_empty(total),
        counts.new_empty(total),
        counts,
    )
    launch(
        list_tokens_kernel,
        max(math.ceil(pitch / _TOKENS), 1),
        *(labels.contiguous(), *results, total, pitch, vocab, ignore_index),
        SCORED_FIRST=scored_first,
        TOKENS=_TOKENS,
    )
    if is_compile_only.get():  # The host counts rows by these, and torch indexes with them.
        results[1].zero_()
        counts.fill_(total)[Count.INVALID] = 0
    return results
