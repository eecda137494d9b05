"""The choice of plan, as arithmetic."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loss_head import _divergence_plan
from loss_head._plan import Job, Strategy, budget_for, choose_plan, col_pitch, formed_sizes, stash_bytes

MIB, GIB = 2**20, 2**30
QWEN = Job(4096, 151936, 2, 3, True, True, False, False, False, False, fp32_head=False, budget=None)
FROZEN = QWEN._replace(weight_grad=False)


def plan(job, tokens):
    return choose_plan(job, tokens, tokens, 132)


@pytest.mark.parametrize(
    ("job", "tokens", "strategy", "blocks"),
    [
        (FROZEN._replace(hidden_grad=False), 8192, Strategy.STATISTICS, 1),
        (FROZEN, 8192, Strategy.FROZEN, 11),
        (FROZEN._replace(summed=True), 8192, Strategy.FROZEN, 11),
        (FROZEN._replace(bias_grad=True), 512, Strategy.KEEP, 1),
        (QWEN, 8192, Strategy.KEEP, 1),
        (QWEN._replace(summed=True), 8192, Strategy.KEEP, 1),
        (QWEN._replace(summed=True), 16384, Strategy.CHUNKS, 4),
        (QWEN, 16384, Strategy.KEEP, 2),
        (QWEN._replace(summed=True, budget=2**60), 65536, Strategy.KEEP, 1),
        (QWEN._replace(summed=True, budget=0), 128, Strategy.KEEP, 594),
        (QWEN._replace(smoothed=True, softcapped=True), 8192, Strategy.RECOMPUTE, 1),
        (QWEN._replace(summed=True, fp32_head=True), 8192, Strategy.KEEP, 6),
        (QWEN._replace(summed=True, fp32_head=True, width=1024), 8192, Strategy.CHUNKS, 6),
    ],
)
def test_choice(job, tokens, strategy, blocks):
    chosen = plan(job, tokens)
    assert (chosen.strategy, len(chosen.row_spans(tokens)) * len(chosen.col_spans(job.vocab))) == (strategy, blocks)


def test_default_budgets():
    weights = QWEN.vocab * QWEN.width
    assert budget_for(QWEN, Strategy.KEEP) == 4 * weights + GIB // 2
    assert budget_for(QWEN, Strategy.CHUNKS) == 2 * weights + GIB // 2
    assert budget_for(QWEN._replace(fp32_head=True), Strategy.KEEP) == GIB // 2
    assert budget_for(FROZEN, Strategy.FROZEN) == 256 * MIB
    assert budget_for(FROZEN, Strategy.STATISTICS) == 128 * MIB


JOBS = st.builds(
    Job,
    st.integers(1, 16384),
    st.integers(1, 300_000),
    st.sampled_from([2, 4]),
    st.integers(2, 9),
    *[st.booleans()] * 7,
    st.none() | st.integers(0, 2**22) | st.integers(0, 2**34),
)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(JOBS, st.integers(1, 300) | st.integers(1, 500_000), st.integers(0, 3), st.sampled_from([1, 108, 132]))
def test_blocks_tile_the_head_within_the_budget_and_the_stash(job, tokens, spare, parallel_tiles):
    capacity = tokens * (1 + spare)
    chosen = choose_plan(job, capacity, tokens, parallel_tiles)
    for spans, size, step in ((chosen.row_spans(tokens), tokens, 128), (chosen.col_spans(job.vocab), job.vocab, 256)):
        assert [span.start for span in spans] + [size] == [0] + [span.stop for span in spans]
        assert all(span.start % step == 0 and span.start < span.stop for span in spans)
    assert max(span.stop - span.start for span in chosen.col_spans(job.vocab)) <= chosen.cols

    entries = chosen.rows * col_pitch(chosen.cols)
    exps = 0 if chosen.strategy is Strategy.STATISTICS else entries * job.itemsize
    statistics = entries // 128 * 4 * job.totals
    assert exps + statistics <= budget_for(job, chosen.strategy) or entries <= 128 * 256

    needed = {
        Strategy.KEEP: exps,
        Strategy.FROZEN: 4 * tokens * job.width,
        Strategy.CHUNKS: 4 * sum(formed_sizes(job, tokens)),
    }
    assert needed.get(chosen.strategy, 0) <= stash_bytes(job, capacity)
    if chosen.strategy is Strategy.KEEP:
        assert stash_bytes(job, capacity) <= max(budget_for(job, Strategy.KEEP), 128 * 256 * job.itemsize)


LLAMA = QWEN._replace(vocab=128256, summed=True)


@pytest.mark.parametrize(
    ("job", "tokens", "strategy", "rows", "level_rows"),
    [
        (LLAMA, 4096, Strategy.KEEP, 4096, 1024),
        (LLAMA, 65536, Strategy.CHUNKS, 4480, 896),
        (LLAMA._replace(summed=False), 65536, Strategy.RECOMPUTE, 4480, 896),
        (LLAMA._replace(fp32_head=True), 4096, Strategy.CHUNKS, 1408, 512),
        (LLAMA._replace(weight_grad=False), 4096, Strategy.FROZEN, 2048, 768),
        (LLAMA._replace(weight_grad=False, hidden_grad=False), 4096, Strategy.STATISTICS, 4096, 1024),
        (LLAMA._replace(budget=0), 4096, Strategy.CHUNKS, 1, 1),
    ],
)
def test_choice_for_a_divergence(job, tokens, strategy, rows, level_rows):
    chosen = _divergence_plan.choose_plan(job, tokens)
    assert (chosen.gradient.strategy, chosen.gradient.rows, chosen.level_rows) == (strategy, rows, level_rows)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(JOBS, st.integers(1, 300) | st.integers(1, 500_000))
def test_a_divergence_stays_within_the_budget_and_the_stash(job, tokens):
    (strategy, rows, _, workspace), level_rows = _divergence_plan.choose_plan(job, tokens)
    pitch = col_pitch(job.vocab)
    gradient = 0 if strategy is Strategy.STATISTICS else rows * pitch * job.itemsize
    budget = 4 * job.vocab * job.width + 3 * GIB // 2 if job.budget is None else job.budget
    least = max(128 * 256, pitch) * (8 + job.itemsize)
    assert 1 <= level_rows <= rows <= tokens
    assert gradient + level_rows * pitch * 8 + workspace <= budget + least
    needed = {
        Strategy.KEEP: tokens * pitch * job.itemsize,
        Strategy.FROZEN: 4 * tokens * job.width,
        Strategy.CHUNKS: 4 * sum(formed_sizes(job, tokens)),
        Strategy.RECOMPUTE: 16,
    }
    assert _divergence_plan.stash_bytes(job, tokens) == needed.get(strategy, 0)
