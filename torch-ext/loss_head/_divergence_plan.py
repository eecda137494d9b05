"""The plan of a divergence, whose blocks are whole rows: a pure function of sizes and flags."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ._plan import (
    MIB,
    TILE_COLS,
    TILE_ROWS,
    Job,
    Plan,
    Strategy,
    budget_for,
    col_pitch,
    even_rows,
    formed_sizes,
    workspace_of,
)

# Both models' FP32 levels take this much for each token and column. More of them at a time is no faster.
_LEVEL_BYTES = 8
_MOST_LEVEL_BYTES = 1024 * MIB


class DivergencePlan(NamedTuple):
    gradient: Plan  # its blocks of dZ go through dX and dW
    level_rows: int  # how many rows of such a block are projected at a time


def _usable(budget: int) -> int:
    return budget - workspace_of(budget)


def _row_bytes(job: Job) -> int:
    return col_pitch(job.vocab) * job.itemsize


def _tokens_kept_whole(job: Job) -> int:
    """A third is left for the levels."""
    return _usable(budget_for(job, Strategy.KEEP)) * 2 // 3 // _row_bytes(job)


def unkept_strategy(job: Job) -> Strategy:
    """The strategy where dZ does not fit, or is not worth keeping."""
    if not (job.weight_grad or job.bias_grad):
        return Strategy.FROZEN if job.hidden_grad else Strategy.STATISTICS
    # Backward scales the formed dW into a second tensor. In FP32 that doubles it, which a default must afford.
    too_costly = job.budget is None and job.itemsize == 4 and job.weight_grad and 4 * job.vocab * job.width > 1024 * MIB
    return Strategy.CHUNKS if job.summed and not too_costly else Strategy.RECOMPUTE


def _budget(job: Job, strategy: Strategy, total: int) -> int:
    """The default adds the levels of a head that works on two FP32 tiles of up to 4096 by 32768."""
    if job.budget is not None:
        return job.budget
    tiles = min(total, 4096) * 32768 * _LEVEL_BYTES
    if strategy not in (Strategy.CHUNKS, Strategy.RECOMPUTE):
        return max(budget_for(job, strategy), 448 * MIB) + tiles
    # Beside FP32 sums, the copy of a head that was cast takes all the margin.
    is_cast = job.fp32_head and job.weight_grad and job.itemsize < 4
    return max(tiles, 448 * MIB) if is_cast else max(budget_for(job, Strategy.CHUNKS), 448 * MIB) + tiles


def _rows_within(room: int, bytes_per_row: int, tokens: int, vocab: int) -> int:
    """At least one row, or one tile's worth of them."""
    limit = max(room // bytes_per_row, TILE_ROWS * TILE_COLS // col_pitch(vocab), 1)
    return even_rows(tokens, limit) if limit >= TILE_ROWS else min(tokens, limit)


@functools.lru_cache(maxsize=1024)
def choose_plan(job: Job, total: int) -> DivergencePlan:
    """By all of a call's rows, ignored or not: the stash is sized before they are counted."""
    strategy = unkept_strategy(job)
    if strategy in (Strategy.CHUNKS, Strategy.RECOMPUTE) and total <= _tokens_kept_whole(job):
        strategy = Strategy.KEEP
    budget, rows = _budget(job, strategy, total), max(total, 1)
    room = _usable(budget)
    if strategy not in (Strategy.STATISTICS, Strategy.KEEP):
        # Every block revisits dW, or all of the head for dX, so dZ gets half although its rows are the narrower.
        rows = _rows_within(min(room // 2, 4 * _MOST_LEVEL_BYTES), _row_bytes(job), rows, job.vocab)
    if strategy is not Strategy.STATISTICS:
        room -= rows * _row_bytes(job)
    level_rows = _rows_within(min(room, _MOST_LEVEL_BYTES), col_pitch(job.vocab) * _LEVEL_BYTES, rows, job.vocab)
    return DivergencePlan(Plan(strategy, rows, job.vocab, workspace_of(budget)), level_rows)


def stash_bytes(job: Job, total: int) -> int:
    """As in `_plan.stash_bytes`, nothing branches on `total`."""
    strategy = unkept_strategy(job)
    if strategy in (Strategy.STATISTICS, Strategy.FROZEN):
        return 4 * total * job.width * int(job.hidden_grad)
    overflows = 2 * total // (total + _tokens_kept_whole(job) + 1)
    # torch.compile would make a new graph for a size of 0.
    otherwise = 4 * sum(formed_sizes(job, total)) if strategy is Strategy.CHUNKS else 16
    return (1 - overflows) * total * _row_bytes(job) + overflows * otherwise
