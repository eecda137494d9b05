"""Chooses how a head is cut into blocks and what forward leaves for backward: pure functions of sizes and flags."""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from ._table import round_up, spans

MIB = 2**20

# Blocks start at multiples of these, which every backend's tiles divide.
TILE_ROWS = 128
TILE_COLS = 256
# A backend keeps one set of totals for at least this many columns.
NARROWEST_TILE = 128

# Bounds the copies of a block's hidden states, where nothing asks for taller blocks. For 16 bits; FP32 gets half.
_MAX_ROWS = 16384


class Strategy(enum.Enum):
    STATISTICS = "no gradient: statistics only"
    FROZEN = "sum E @ W in forward, scale its rows in backward"
    KEEP = "keep one block of E, which may be all of it; project the other blocks again"
    CHUNKS = "form the gradients in forward, a chunk of tokens at a time"
    RECOMPUTE = "keep nothing; project every block again"


class Job(NamedTuple):
    """Everything about a call that its plan depends on, but the token count."""

    width: int
    vocab: int  # of the widest rank, so that all ranks choose one plan
    itemsize: int  # of the GEMM operands
    totals: int  # 4-byte numbers per token and tile: its statistics, and where its picks start
    hidden_grad: bool
    weight_grad: bool
    bias_grad: bool
    summed: bool  # the result is one weighted sum, so the upstream gradient is known up to a scalar
    smoothed: bool
    softcapped: bool
    fp32_head: bool  # the caller's weight is FP32, whatever autocast made of it
    budget: int | None
    supported: bool = False  # scores are normalised over a support
    many_picks: bool = False  # see `are_many`
    uneven_upstream: bool = True  # some of the active rows may get a gradient of 0 while others do not


class Plan(NamedTuple):
    strategy: Strategy
    rows: int  # of the largest block
    cols: int
    workspace: int  # the bytes of the budget that E leaves to the backend

    def row_spans(self, tokens: int) -> list[slice]:
        return spans(tokens, self.rows)

    def col_spans(self, vocab: int) -> list[slice]:
        """The narrow block comes first. The last one is kept, because only its guard has seen the whole row."""
        if self.cols >= vocab:
            return spans(vocab, self.cols)
        stops = range(round_up(vocab, TILE_COLS), 0, -self.cols)
        return [slice(max(stop - self.cols, 0), min(stop, vocab)) for stop in reversed(stops)]


def col_pitch(cols: int) -> int:
    """Rows of E are aligned for the copy engine and for cuBLAS, whatever the vocabulary."""
    return round_up(cols, 64)


def are_many(picks: int, vocab: int) -> bool:
    """Whether gathering this many rows of the head for each token takes longer than a GEMM with all of them."""
    return picks > max(vocab // 256, 16)


def budget_for(job: Job, strategy: Strategy) -> int:
    """The defaults keep the peak within 0.5 GiB of a head that sums dW in FP32 and then casts it."""
    if job.budget is not None:
        return job.budget
    if strategy is Strategy.STATISTICS:
        return 128 * MIB
    if not job.weight_grad:
        return 256 * MIB
    # Such a head holds 6 bytes per weight; we hold 2 beside kept scratch and 4 beside chunks. An FP32 head has no cast.
    spare_bytes = 0 if job.fp32_head else 2 if strategy is Strategy.CHUNKS else 4
    return spare_bytes * job.vocab * job.width + 512 * MIB


def workspace_of(budget: int) -> int:
    """The part of a budget that is left to the backend."""
    return budget // 8


def _entries(job: Job, strategy: Strategy) -> int:
    """How many logits a block may cover."""
    budget = budget_for(job, strategy)
    if strategy is Strategy.STATISTICS:
        entries = budget * NARROWEST_TILE // (4 * job.totals)
    else:
        entries = (budget - workspace_of(budget)) // job.itemsize
    return max(entries, TILE_ROWS * TILE_COLS)


def _base_strategy(job: Job) -> Strategy:
    """The strategy while the token count is no obstacle."""
    head_grad = job.weight_grad or job.bias_grad
    if not (job.hidden_grad or head_grad):
        return Strategy.STATISTICS
    if job.smoothed and job.softcapped:
        # Smoothing needs the softcap's derivative on its own, and E holds only its product with the exponential.
        return Strategy.RECOMPUTE
    if head_grad or job.smoothed or job.many_picks:
        return Strategy.KEEP
    # The gradient under a support has no use for E @ W.
    return Strategy.RECOMPUTE if job.supported else Strategy.FROZEN


def _may_chunk(job: Job) -> bool:
    # Backward scales the formed dW into a second tensor. For an FP32 head that doubles it, which a default must afford.
    too_costly = job.budget is None and job.fp32_head and job.weight_grad and 4 * job.vocab * job.width > 768 * MIB
    fits = TILE_ROWS * col_pitch(job.vocab) <= _entries(job, Strategy.CHUNKS)
    return job.summed and fits and not too_costly and _base_strategy(job) is Strategy.KEEP


def _tokens_kept_whole(job: Job) -> int:
    return _entries(job, Strategy.KEEP) // col_pitch(job.vocab)


def even_rows(tokens: int, limit: int) -> int:
    """The height of the fewest, most equal spans of at most `limit` tokens."""
    if tokens <= max(limit, TILE_ROWS):
        return tokens
    spans = math.ceil(tokens / max(limit // TILE_ROWS * TILE_ROWS, TILE_ROWS))
    return round_up(math.ceil(tokens / spans), TILE_ROWS)


def _block_cols(rows: int, vocab: int, entries: int, parallel_tiles: int) -> int:
    """Of the few widest blocks that fit, the one whose launches leave the fewest processors idle."""
    if rows * col_pitch(vocab) <= entries:
        return vocab
    row_tiles, col_tiles = math.ceil(rows / TILE_ROWS), math.ceil(vocab / TILE_COLS)

    def waves(width: int) -> int:
        full, rest = divmod(col_tiles, width)
        return full * math.ceil(row_tiles * width / parallel_tiles) + math.ceil(row_tiles * rest / parallel_tiles)

    widest = entries // rows // TILE_COLS
    return min(range(widest, max(widest - 4, widest * 7 // 8, 1) - 1, -1), key=waves) * TILE_COLS


def choose_strategy(job: Job, total: int) -> Strategy:
    """By all of a call's rows, ignored or not: the stash is sized before they are counted."""
    return Strategy.CHUNKS if _may_chunk(job) and total > _tokens_kept_whole(job) else _base_strategy(job)


@functools.lru_cache(maxsize=1024)
def needs_count(job: Job, total: int) -> bool:
    """Whether the blocks should be cut for the scored tokens alone: the fewer those are, the more columns are kept."""
    return choose_strategy(job, total) is Strategy.KEEP and total > _tokens_kept_whole(job)


@functools.lru_cache(maxsize=1024)
def choose_plan(job: Job, total: int, scored: int, parallel_tiles: int) -> Plan:
    """The plan for a call of `total` rows. `scored` is read only where `needs_count`."""
    strategy, tokens = choose_strategy(job, total), scored if needs_count(job, total) else total
    entries, budget = _entries(job, strategy), budget_for(job, strategy)

    limit = entries // col_pitch(job.vocab)
    if strategy is not Strategy.CHUNKS:
        # Every column block revisits dX and every row span dW, so blocks are near square, a little taller than wide.
        limit = max(limit, min(2 * math.isqrt(entries), entries // TILE_COLS))
    if strategy in (Strategy.STATISTICS, Strategy.FROZEN):
        limit = min(limit, _MAX_ROWS * 2 // job.itemsize)
    rows = even_rows(max(tokens, 1), limit)
    workspace = budget if strategy is Strategy.STATISTICS else workspace_of(budget)
    return Plan(strategy, rows, _block_cols(rows, job.vocab, entries, parallel_tiles), workspace)


def formed_sizes(job: Job, tokens: int) -> tuple[int, int, int]:
    """The FP32 elements of dW, dbias and dX when they are formed in forward, each padded to align the next."""
    return (
        round_up(job.vocab * job.width, 64) * int(job.weight_grad),
        round_up(job.vocab, 64) * int(job.bias_grad),
        tokens * job.width * int(job.hidden_grad),
    )


def stash_bytes(job: Job, total: int) -> int:
    """The size of the buffer that forward leaves for backward.

    `total` may be symbolic. Nothing branches on it, so a new token count needs no new graph.
    """
    strategy = _base_strategy(job)
    if strategy is Strategy.FROZEN:
        return 4 * total * job.width
    if strategy is not Strategy.KEEP:
        return 0
    # 1 where E is not kept whole, else 0. A symbolic minimum would become a guard when a cached graph is loaded.
    overflows = 2 * total // (total + _tokens_kept_whole(job) + 1)
    whole = total * col_pitch(job.vocab) * job.itemsize
    otherwise = 4 * sum(formed_sizes(job, total)) if _may_chunk(job) else _entries(job, strategy) * job.itemsize
    return (1 - overflows) * whole + overflows * otherwise
