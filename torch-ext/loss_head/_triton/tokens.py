"""Labels into the listing and an empty table, in one launch: as torch ops they take some twenty-five."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._table import Row, token_pitch
from .layout import EARLIER, IGNORED, INVALID, REF, TOP
from .numerics import NEG_INF
from .tiles import launch

_TOKENS = 1024
_TABLE_ROWS = tl.constexpr(len(Row))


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
    table: tl.tensor,
    listing: tl.tensor,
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
    for row in tl.static_range(_TABLE_ROWS):
        blank = NEG_INF if row == TOP or (row >= EARLIER and row <= REF) else 0.0
        tl.store(table + pitch * row + numbers, blank, numbers < pitch)

    targets = _load_targets(labels, numbers, total, vocab, ignore_index)
    places, active, invalid = numbers, total, 0
    if SCORED_FIRST:
        # Each program counts the labels before its own again, which costs less than a second launch.
        scored, invalid = tl.zeros((TOKENS,), tl.int32), (targets == INVALID).to(tl.int32)
        for start in range(0, first, TOKENS):
            earlier = _load_targets(labels, start + lanes, total, vocab, ignore_index)
            scored += (earlier != IGNORED).to(tl.int32)
            invalid += (earlier == INVALID).to(tl.int32)
        through = tl.sum(scored) + tl.cumsum((targets != IGNORED).to(tl.int32))
        # Ignored rows fill the listing from its end.
        places = tl.where(targets != IGNORED, through - 1, total - 1 - (numbers - through))
        places, active, invalid = tl.where(numbers < total, places, numbers), tl.max(through), tl.sum(invalid)
    tl.store(listing + places, numbers, numbers < pitch)
    tl.store(listing + pitch + places, targets, numbers < pitch)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(counts, active)
        tl.store(counts + 1, invalid)


def list_tokens(labels: Tensor, vocab: int, ignore_index: int, scored_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    pitch = token_pitch(len(labels))
    table = labels.new_empty(len(Row), pitch, dtype=torch.float32)
    listing, counts = labels.new_empty(2, pitch, dtype=torch.int32), labels.new_empty(2, dtype=torch.int32)
    launch(
        list_tokens_kernel,
        max(math.ceil(pitch / _TOKENS), 1),
        *(labels.contiguous(), table, listing, counts, len(labels), pitch, vocab, ignore_index),
        SCORED_FIRST=scored_first,
        TOKENS=_TOKENS,
    )
    return table, listing, counts
