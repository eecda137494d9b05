"""Chooses how logprobs and cross entropy are cut into blocks, and what forward leaves for backward.

These are pure functions of options and sizes. They plan for `Sharding.widest`, so that all ranks cut their tokens
alike. A wider slice gets wider blocks of whole rows.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple, Protocol

from .._common.options import Options
from .._common.tiling import MIB, NARROWEST_TILE, TILE_COLS, TILE_ROWS, col_pitch, even_rows, round_up

# A block's hidden states are copied, so a plan that gains nothing from taller blocks stops at this many rows.
# In FP32 it stops at half as many.
_MAX_ROWS = 16384
# Each chunk reads and writes the whole FP32 sum of dW. With fewer rows than these, that pass takes a noticeable part
# of the chunk's time. The second is for `linear_loss`, whose chunks also take more launches.
_FAST_CHUNK_ROWS = 3072
_FAST_LOSS_ROWS = 4096
_MOST_FROZEN_BYTES = 704 * MIB
# Blocks that are not kept get no faster beyond this budget.
_FAST_BLOCK_BYTES = 4096 * MIB
# The top k are found in stored FP32 logits, for which the workspace grows up to this size.
_MOST_TOP_K_BYTES = 512 * MIB


class Strategy(enum.Enum):
    STATISTICS = "no gradient: statistics only"
    FROZEN = "sum E @ W in forward, scale its rows in backward"
    KEEP = "keep one block of E, which may be all of it; project the other blocks again"
    CHUNKS = "form the gradients in forward, a chunk of tokens at a time"
    RECOMPUTE = "keep nothing; project every block again"


class Plan(NamedTuple):
    strategy: Strategy
    rows: int  # The largest block of dZ has this many rows and columns.
    cols: int
    projected_rows: int  # Forward projects this many rows at a time.
    early_gradients: bool  # Forward forms the gradients, and backward only scales them.
    saved_bytes: int
    workspace: int  # The backend gets these bytes of the budget.
    needs_count: bool = False  # The blocks depend on the number of scored tokens, so the host has to wait for it.

    def col_spans(self, vocab: int) -> list[slice]:
        """The narrow block comes first. The last one is kept, because only its guard has seen the whole row."""
        if self.cols >= vocab:
            return [slice(0, vocab)]
        stops = range(round_up(vocab, TILE_COLS), 0, -self.cols)
        return [slice(max(stop - self.cols, 0), min(stop, vocab)) for stop in reversed(stops)]


class Planner(Protocol):
    """What the layers above ask of an objective's plans. This module and `jsd_plan` each implement it."""

    def budget_range(self, options: Options, total: int) -> tuple[int, int]: ...

    def plan_of_all(self, options: Options, total: int) -> Plan: ...

    def saved_buffer_bytes(self, options: Options, total: int) -> int: ...


def are_many(selected: int, vocab: int) -> bool:
    """Whether gathering this many rows of the head for each token takes longer than a GEMM with all of them."""
    return selected > max(vocab // 256, 16)


def budget_for(options: Options, strategy: Strategy) -> int:
    if options.budget is not None:
        return options.budget
    if not options.stores_logits:
        return _default_budget(options, strategy)
    if strategy is Strategy.STATISTICS:  # The search for the top k restarts in each block, so blocks are large.
        return _MOST_TOP_K_BYTES
    return _default_budget(options, strategy) + _MOST_TOP_K_BYTES // 2


def _default_budget(options: Options, strategy: Strategy) -> int:
    if strategy is Strategy.STATISTICS:
        return 128 * MIB
    if options.low_weight_grad and not options.weight_grad:
        return 512 * MIB  # Its chunks are whole rows, which need this much to be tall enough for a fast dX.
    if not options.weight_grad:
        # Each block has a fixed cost, so a narrow head, whose GEMMs are short, gets larger blocks. The entropy's
        # gradient gets the largest budget, because each block of E that we keep is one that backward need not project
        # again. If autocast has to copy the head, that copy takes the spare memory, and the budget stays small.
        wanted = _MOST_FROZEN_BYTES if options.entropy_grad else min(2**40 // options.width, _MOST_FROZEN_BYTES)
        return 256 * MIB if options.narrows_head else max(wanted, 256 * MIB)
    budget = trainable_budget(options, strategy)
    if strategy is Strategy.CHUNKS and not options.fp32_head:
        return _raised_towards(_FAST_CHUNK_ROWS, budget, options)
    return budget


def _raised_towards(rows: int, budget: int, options: Options) -> int:
    """Returns the budget with up to 256 MiB more, as far as a chunk of this many rows needs that."""
    return max(budget, min(budget_holding(options, rows), budget + 256 * MIB))


def trainable_budget(options: Options, strategy: Strategy) -> int:
    """Returns the default budget of a head that learns, which keeps the peak within 0.5 GiB of TRL's fused head.

    That head sums dW in FP32 and then casts it, in 6 bytes for each weight. Our dW takes 2 of those in 16 bits, or 4
    if forward sums it, and the scratch gets the rest.
    """
    if not options.fp32_head:
        spare_bytes = 2 if strategy is Strategy.CHUNKS else 4
    elif options.donates and options.narrows_head and strategy is not Strategy.CHUNKS:
        spare_bytes = 4  # Our copy of the head becomes dW, and the scratch is freed before autograd widens that.
    else:
        spare_bytes = 0
    return spare_bytes * options.sharding.widest * options.width + 512 * MIB


def budget_holding(options: Options, rows: int) -> int:
    """Returns a budget whose block can have this many whole rows."""
    return rows * col_pitch(options.sharding.widest) * options.itemsize * 8 // 7 + 8


def budget_range(options: Options, total: int) -> tuple[int, int]:
    """Returns the budget that this call gets, and the budget beyond which it becomes no faster."""
    strategy, whole = choose_strategy(options, total), budget_holding(options, total)
    whole += _MOST_TOP_K_BYTES if options.stores_logits else 0
    if strategy is Strategy.STATISTICS:
        whole = 0
    elif strategy in (Strategy.FROZEN, Strategy.RECOMPUTE):
        whole = min(whole, _FAST_BLOCK_BYTES)
    return budget_for(options, strategy), whole


def workspace_of(budget: int) -> int:
    """Returns the part of a budget that is left to the backend."""
    return budget // 8


def sample_bytes(options: Options, plan: Plan) -> int:
    """Returns the scratch for sampled columns, which comes on top of a default budget and out of a given one.

    It never changes the plan, so `grad_samples` leaves the bits of dW alone. On a default, it holds about half a block.
    """
    return plan.workspace if options.budget is not None else budget_for(options, plan.strategy) * 5 // 8


def _workspace(options: Options, strategy: Strategy) -> int:
    budget = budget_for(options, strategy)
    if strategy is Strategy.STATISTICS:
        return budget
    return max(workspace_of(budget), min(budget // 3, _MOST_TOP_K_BYTES) if options.stores_logits else 0)


def _entries(options: Options, strategy: Strategy) -> int:
    """Returns how many logits a block may cover."""
    budget = budget_for(options, strategy)
    if strategy is Strategy.STATISTICS:
        # For each token and tile, the backend holds the totals and where the tile's selected columns start.
        numbers = options.wanted.totals + 2 * options.selects + (NARROWEST_TILE if options.stores_logits else 0)
        entries = budget * NARROWEST_TILE // (4 * numbers)
    else:
        entries = (budget - _workspace(options, strategy)) // options.itemsize
    return max(entries, TILE_ROWS * TILE_COLS)


def _base_strategy(options: Options) -> Strategy:
    """Returns the strategy for a call that has few enough tokens for its budget."""
    if not (options.hidden_grad or options.head_grad):
        return Strategy.STATISTICS
    is_row_scale = not (options.label_smoothing > 0 or options.entropy_grad)
    if not is_row_scale and options.transform.tanh_scale is not None:
        # These gradients need the tanh's derivative on its own, and E holds only its product with the exponential.
        return Strategy.RECOMPUTE
    # A frozen head sums E @ W in forward, without the selected columns. The top k are not known by then.
    if options.head_grad or not is_row_scale or options.many_selected or options.top_k:
        return Strategy.KEEP
    # Under a support only the selected columns have a gradient, so forward need not sum E @ W.
    return Strategy.RECOMPUTE if options.selects and not options.selects_from_vocab else Strategy.FROZEN


def _may_chunk(options: Options) -> bool:
    # Without donation, backward scales the early dW into a second tensor, which a default must afford for an FP32 head.
    too_costly = (
        options.budget is None
        and options.fp32_head
        and not options.donates
        and options.weight_grad
        and 4 * options.sharding.widest * options.width > 768 * MIB
    )
    fits = TILE_ROWS * col_pitch(options.sharding.widest) <= _entries(options, Strategy.CHUNKS)
    return options.summed and fits and not too_costly and _base_strategy(options) is Strategy.KEEP


def _tokens_kept_whole(options: Options) -> int:
    return _entries(options, Strategy.KEEP) // col_pitch(options.sharding.widest)


def _block_cols(rows: int, vocab: int, entries: int, parallel_tiles: int) -> int:
    """Returns a block's width. Of the few widest that fit, it takes the one that leaves the fewest processors idle."""
    if rows * col_pitch(vocab) <= entries:
        return vocab
    row_tiles, col_tiles = math.ceil(rows / TILE_ROWS), math.ceil(vocab / TILE_COLS)

    def waves(width: int) -> int:
        full, rest = divmod(col_tiles, width)
        return full * math.ceil(row_tiles * width / parallel_tiles) + math.ceil(row_tiles * rest / parallel_tiles)

    widest = entries // rows // TILE_COLS
    return min(range(widest, max(widest - 4, widest * 7 // 8, 1) - 1, -1), key=waves) * TILE_COLS


def choose_strategy(options: Options, total: int) -> Strategy:
    """`total` counts ignored rows too, because the saved buffer is sized before the host knows which those are."""
    return Strategy.CHUNKS if _may_chunk(options) and total > _tokens_kept_whole(options) else _base_strategy(options)


def _needs_count(options: Options, total: int) -> bool:
    """Whether the blocks should be cut for the scored tokens alone: the fewer those are, the more columns are kept."""
    return choose_strategy(options, total) is Strategy.KEEP and total > _tokens_kept_whole(options)


@functools.lru_cache(maxsize=1024)
def choose_plan(options: Options, total: int, scored: int, parallel_tiles: int) -> Plan:
    """Plans a call of `total` rows. `scored` is read only where the plan `needs_count`."""
    needs_count = _needs_count(options, total)
    strategy, tokens = choose_strategy(options, total), scored if needs_count else total
    entries, workspace = _entries(options, strategy), _workspace(options, strategy)

    limit = entries // col_pitch(options.sharding.widest)
    if strategy is not Strategy.CHUNKS:
        # Every column block revisits dX and every row span dW, so blocks are near square, a little taller than wide.
        limit = max(limit, min(2 * math.isqrt(entries), entries // TILE_COLS))
    if strategy in (Strategy.STATISTICS, Strategy.FROZEN):
        limit = min(limit, _MAX_ROWS * 2 // options.itemsize)
    rows = even_rows(max(tokens, 1), limit)
    if options.stores_logits:  # The workspace must hold the FP32 logits of one row of tiles.
        entries = min(entries, rows * max(workspace // 4 // min(rows, TILE_ROWS), TILE_COLS))
    cols = _block_cols(rows, options.sharding.widest, entries, parallel_tiles)
    cols = options.sharding.room if cols >= options.sharding.widest else cols
    return Plan(
        strategy,
        rows,
        cols,
        rows,
        strategy is Strategy.CHUNKS,
        saved_buffer_bytes(options, total),
        workspace,
        needs_count,
    )


def plan_of_all(options: Options, total: int) -> Plan:
    """Returns the plan for a call in which every token is scored."""
    return choose_plan(options, total, total, 1)


def loss_budget(options: Options) -> int:
    """Returns the budget of each chunk of `linear_loss`."""
    budget = budget_for(options, Strategy.CHUNKS)
    if options.budget is not None or options.fp32_head:
        return budget
    return _raised_towards(_FAST_LOSS_ROWS, budget, options)


def loss_chunk_rows(options: Options, total: int) -> int:
    """Returns how many tokens `linear_loss` takes at a time. That is all of them where chunks would save no GEMM."""
    if _base_strategy(options) is not Strategy.KEEP or total <= _tokens_kept_whole(options):
        return total
    limit = _tokens_kept_whole(options._replace(budget=loss_budget(options)))
    return even_rows(total, limit) if limit >= TILE_ROWS else total


def early_gradient_sizes(options: Options, tokens: int) -> tuple[int, ...]:
    """Returns the FP32 elements of the early `Gradients`. All but dX, which lies last, keep the next aligned."""
    columns = options.sharding.room
    sizes = tokens * options.width, round_up(columns * options.width, 64), round_up(columns, 64)
    low_sizes = tokens * options.low_width, columns * options.low_width
    return tuple(size * int(is_wanted) for size, is_wanted in zip((*sizes, *low_sizes), options.grads))


def saved_buffer_bytes(options: Options, total: int) -> int:
    """Returns the size of the buffer that forward leaves for backward.

    `total` may be symbolic. Nothing branches on it, so a new token count needs no new graph.
    """
    strategy = _base_strategy(options)
    if strategy is Strategy.FROZEN:
        return 4 * total * options.width
    if strategy is not Strategy.KEEP:
        return 0
    # This is 1 where E does not fit, else 0. A symbolic minimum would become a guard when a cached graph is loaded.
    overflows = 2 * total // (total + _tokens_kept_whole(options) + 1)
    pitch = col_pitch(options.sharding.room)
    whole = total * pitch * options.itemsize
    otherwise = (
        4 * sum(early_gradient_sizes(options, total))
        if _may_chunk(options)
        else _entries(options, strategy) * pitch // col_pitch(options.sharding.widest) * options.itemsize
    )
    return (1 - overflows) * whole + overflows * otherwise
