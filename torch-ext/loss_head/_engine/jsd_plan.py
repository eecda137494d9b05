"""The plan of a divergence, whose blocks are whole rows: a pure function of options and sizes."""

from __future__ import annotations

import functools

from .._common.options import Options
from .._common.tiling import MIB, TILE_COLS, TILE_ROWS, col_pitch, even_rows
from .plan import Plan, Strategy, budget_holding, early_gradient_sizes, trainable_budget, workspace_of

# The two models' FP32 logits take this much for each token and column.
_LOGIT_BYTES = 8
# Projecting more than this at a time is no faster.
_MOST_LOGIT_BYTES = 1024 * MIB


def _usable(budget: int) -> int:
    return budget - workspace_of(budget)


def _row_bytes(options: Options) -> int:
    return col_pitch(options.sharding.widest) * options.itemsize


def _head_budget(options: Options, strategy: Strategy) -> int:
    return trainable_budget(options, strategy) if options.weight_grad else 448 * MIB


def _tokens_kept_whole(options: Options) -> int:
    """A third of the budget is left for the FP32 logits."""
    budget = _head_budget(options, Strategy.KEEP) if options.budget is None else options.budget
    return _usable(budget) * 2 // 3 // _row_bytes(options)


def unkept_strategy(options: Options) -> Strategy:
    """Returns the strategy where dZ does not fit, or is not worth keeping."""
    if not options.head_grad:
        return Strategy.FROZEN if options.hidden_grad else Strategy.STATISTICS
    # Without donation, backward scales the early dW into a second tensor, which a default must afford in FP32.
    too_costly = (
        options.budget is None
        and not options.donates
        and options.itemsize == 4
        and options.weight_grad
        and 4 * options.sharding.widest * options.width > 1024 * MIB
    )
    return Strategy.CHUNKS if options.summed and not too_costly else Strategy.RECOMPUTE


def _budget(options: Options, strategy: Strategy, total: int) -> int:
    """The default adds what TRL's head holds: two tiles of FP32 logits, each of up to 4096 by 32768."""
    if options.budget is not None:
        return options.budget
    tiles = min(total, 4096) * 32768 * _LOGIT_BYTES
    if strategy not in (Strategy.CHUNKS, Strategy.RECOMPUTE):
        return _head_budget(options, strategy) + tiles
    # A head that was cast costs a copy. Beside the FP32 sums of dW, that copy uses up the default's margin.
    is_cast = options.narrows_head and options.weight_grad
    return max(tiles, 448 * MIB) if is_cast else _head_budget(options, Strategy.CHUNKS) + tiles


def _rows_within(room: int, bytes_per_row: int, tokens: int, vocab: int) -> int:
    """Returns a block height that fits in `room` bytes, but at least one row, or as many as one tile has entries."""
    limit = max(room // bytes_per_row, TILE_ROWS * TILE_COLS // col_pitch(vocab), 1)
    return even_rows(tokens, limit) if limit >= TILE_ROWS else min(tokens, limit)


def _strategy(options: Options, total: int) -> Strategy:
    strategy = unkept_strategy(options)
    fits = strategy in (Strategy.CHUNKS, Strategy.RECOMPUTE) and total <= _tokens_kept_whole(options)
    return Strategy.KEEP if fits else strategy


def budget_range(options: Options, total: int) -> tuple[int, int]:
    """Returns the budget that this call gets, and the budget beyond which it becomes no faster."""
    strategy = _strategy(options, total)
    gains = strategy in (Strategy.CHUNKS, Strategy.RECOMPUTE)
    return _budget(options, strategy, total), budget_holding(options, total) * 3 // 2 + 8 if gains else 0


@functools.lru_cache(maxsize=1024)
def choose_plan(options: Options, total: int) -> Plan:
    """`total` counts ignored rows too, because the saved buffer is sized before the host knows which those are."""
    strategy = _strategy(options, total)
    budget, rows = _budget(options, strategy, total), max(total, 1)
    room = _usable(budget)
    if strategy not in (Strategy.STATISTICS, Strategy.KEEP):
        # Every block revisits dW, or all of the head for dX, so dZ gets half although its rows are the narrower.
        rows = _rows_within(min(room // 2, 4 * _MOST_LOGIT_BYTES), _row_bytes(options), rows, options.sharding.widest)
    if strategy is not Strategy.STATISTICS:
        room -= rows * _row_bytes(options)
    projected_rows = _rows_within(
        min(room, _MOST_LOGIT_BYTES), col_pitch(options.sharding.widest) * _LOGIT_BYTES, rows, options.sharding.widest
    )
    early = strategy in (Strategy.FROZEN, Strategy.CHUNKS)
    saved_bytes = saved_buffer_bytes(options, total)
    return Plan(strategy, rows, options.sharding.room, projected_rows, early, saved_bytes, workspace_of(budget))


def plan_of_all(options: Options, total: int) -> Plan:
    return choose_plan(options, total)


def saved_buffer_bytes(options: Options, total: int) -> int:
    """As in `plan.saved_buffer_bytes`, nothing branches on `total`."""
    strategy = unkept_strategy(options)
    if strategy in (Strategy.STATISTICS, Strategy.FROZEN):
        return 4 * total * options.width * int(options.hidden_grad)
    overflows = 2 * total // (total + _tokens_kept_whole(options) + 1)
    # torch.compile would make a new graph for a size of 0.
    otherwise = 4 * sum(early_gradient_sizes(options, total)) if strategy is Strategy.CHUNKS else 16
    return (1 - overflows) * total * col_pitch(options.sharding.room) * options.itemsize + overflows * otherwise
