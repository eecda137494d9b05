"""The choice of plan, as arithmetic."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loss_head._common.options import Options, Sharding, Transform
from loss_head._common.tiling import col_pitch, spans
from loss_head._engine import jsd_plan
from loss_head._engine.plan import Strategy, budget_for, choose_plan, early_gradient_sizes, saved_buffer_bytes

MIB, GIB = 2**20, 2**30
CAPPED = Transform(tanh_scale=0.1)
QWEN = Options(
    Sharding(151936, 151936), Transform(), "auto", -100, ("entropy",), weight_grad=True, width=4096, itemsize=2
)
FROZEN = QWEN._replace(weight_grad=False)
AUTOCAST = QWEN._replace(fp32_head=True, donates=True)


def plan(options, tokens):
    return choose_plan(options, tokens, tokens, 132)


@pytest.mark.parametrize(
    ("options", "tokens", "strategy", "blocks"),
    [
        (FROZEN._replace(hidden_grad=False), 8192, Strategy.STATISTICS, 1),
        (FROZEN, 8192, Strategy.FROZEN, 11),
        (FROZEN._replace(reduction="sum"), 8192, Strategy.FROZEN, 11),
        (FROZEN._replace(bias_grad=True), 512, Strategy.KEEP, 1),
        (QWEN, 8192, Strategy.KEEP, 1),
        (QWEN._replace(reduction="sum"), 8192, Strategy.KEEP, 1),
        (QWEN._replace(reduction="sum"), 16384, Strategy.CHUNKS, 4),
        (QWEN, 16384, Strategy.KEEP, 2),
        (QWEN._replace(reduction="sum", budget=2**60), 65536, Strategy.KEEP, 1),
        (QWEN._replace(reduction="sum", budget=0), 128, Strategy.KEEP, 594),
        (QWEN._replace(label_smoothing=0.1, transform=CAPPED), 8192, Strategy.RECOMPUTE, 1),
        (QWEN._replace(reduction="sum", fp32_head=True), 8192, Strategy.KEEP, 6),
        (QWEN._replace(reduction="sum", fp32_head=True, width=1024), 8192, Strategy.CHUNKS, 6),
        (AUTOCAST, 8192, Strategy.KEEP, 1),
        (AUTOCAST._replace(reduction="sum", width=8192), 65536, Strategy.CHUNKS, 43),
        (AUTOCAST._replace(reduction="sum", itemsize=4), 8192, Strategy.CHUNKS, 11),
        (QWEN._replace(reduction="sum", width=1024), 8192, Strategy.CHUNKS, 3),
        (FROZEN._replace(width=1024), 8192, Strategy.FROZEN, 4),
        (FROZEN._replace(entropy_grad=True), 8192, Strategy.KEEP, 4),
    ],
)
def test_choice(options, tokens, strategy, blocks):
    chosen = plan(options, tokens)
    assert (chosen.strategy, len(spans(tokens, chosen.rows)) * len(chosen.col_spans(options.sharding.vocab))) == (
        strategy,
        blocks,
    )


def test_default_budgets():
    weights = QWEN.sharding.vocab * QWEN.width
    assert budget_for(QWEN, Strategy.KEEP) == 4 * weights + GIB // 2
    assert budget_for(QWEN, Strategy.CHUNKS) == 2 * weights + GIB // 2
    assert budget_for(QWEN._replace(fp32_head=True), Strategy.KEEP) == GIB // 2
    assert budget_for(FROZEN, Strategy.FROZEN) == 256 * MIB
    assert budget_for(FROZEN, Strategy.STATISTICS) == 128 * MIB


OPTIONS = st.builds(
    QWEN._replace,
    width=st.integers(1, 16384),
    sharding=st.integers(1, 300_000).map(lambda vocab: Sharding(vocab, vocab)),
    itemsize=st.sampled_from([2, 4]),
    top_k=st.sampled_from([0, 0, 1, 64]),
    low_width=st.just(16),
    low_weight_grad=st.booleans(),
    outputs=st.sets(st.sampled_from(["entropy", "id_logprobs", "mean_logits", "log_sum_sq_probs"]))
    .map(sorted)
    .map(tuple),
    reduction=st.sampled_from(["sum", "none"]),
    label_smoothing=st.sampled_from([0.0, 0.1]),
    transform=st.sampled_from([Transform(), CAPPED]),
    budget=st.none() | st.integers(0, 2**22) | st.integers(0, 2**34),
    **dict.fromkeys(("hidden_grad", "weight_grad", "bias_grad", "fp32_head", "donates", "entropy_grad"), st.booleans()),
)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(OPTIONS, st.integers(1, 300) | st.integers(1, 500_000), st.integers(0, 3), st.sampled_from([1, 108, 132]))
def test_blocks_tile_the_head_within_the_budget_and_the_stash(options, tokens, spare, parallel_tiles):
    capacity = tokens * (1 + spare)
    chosen = choose_plan(options, capacity, tokens, parallel_tiles)
    for cuts, size, step in (
        (spans(tokens, chosen.rows), tokens, 128),
        (chosen.col_spans(options.sharding.vocab), options.sharding.vocab, 256),
    ):
        assert [span.start for span in cuts] + [size] == [0] + [span.stop for span in cuts]
        assert all(span.start % step == 0 and span.start < span.stop for span in cuts)
    assert max(span.stop - span.start for span in chosen.col_spans(options.sharding.vocab)) <= chosen.cols

    entries = chosen.rows * col_pitch(chosen.cols)
    exps = 0 if chosen.strategy is Strategy.STATISTICS else entries * options.itemsize
    statistics = entries // 128 * 4 * (options.wanted.totals + 2 * options.selects)
    # The Triton backend stores the logits of at least one row of tiles, or with no gradient of the whole block.
    stored = (entries if not exps else min(chosen.rows, 128) * col_pitch(chosen.cols)) * 4 * (options.top_k > 1)
    fits = exps + max(statistics, stored) <= budget_for(options, chosen.strategy) and stored <= chosen.workspace
    assert fits or entries <= 128 * 256 or (options.top_k > 1 and chosen.cols <= 256)

    needed = {
        Strategy.KEEP: exps,
        Strategy.FROZEN: 4 * tokens * options.width,
        Strategy.CHUNKS: 4 * sum(early_gradient_sizes(options, tokens)),
    }
    assert needed.get(chosen.strategy, 0) <= saved_buffer_bytes(options, capacity)
    if chosen.strategy is Strategy.KEEP:
        assert saved_buffer_bytes(options, capacity) <= max(
            budget_for(options, Strategy.KEEP), 128 * 256 * options.itemsize
        )


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(OPTIONS, st.integers(1, 300) | st.integers(1, 500_000), st.integers(1, 8))
def test_a_wider_slice_cuts_its_tokens_alike_and_has_room_for_its_blocks(options, tokens, times):
    columns = options.sharding.widest * times
    wider = options._replace(sharding=options.sharding._replace(start=0, rows=columns))
    for choose in (lambda own: choose_plan(own, tokens, tokens, 1), lambda own: jsd_plan.choose_plan(own, tokens)):
        average, chosen = choose(options), choose(wider)
        assert (chosen.strategy, chosen.rows, chosen.projected_rows) == (
            average.strategy,
            average.rows,
            average.projected_rows,
        )
        assert not chosen.early_gradients or len(chosen.col_spans(columns)) == 1
        kept = chosen.rows * col_pitch(min(chosen.cols, columns)) * options.itemsize
        assert chosen.strategy is not Strategy.KEEP or kept <= chosen.saved_bytes


LLAMA = QWEN._replace(sharding=Sharding(128256, 128256), reduction="sum")


@pytest.mark.parametrize(
    ("options", "tokens", "strategy", "rows", "projected_rows"),
    [
        (LLAMA, 4096, Strategy.KEEP, 4096, 1024),
        (LLAMA, 65536, Strategy.CHUNKS, 4480, 896),
        (LLAMA._replace(reduction="none"), 65536, Strategy.RECOMPUTE, 4480, 896),
        (LLAMA._replace(fp32_head=True), 4096, Strategy.CHUNKS, 1408, 512),
        (LLAMA._replace(fp32_head=True, donates=True), 4096, Strategy.KEEP, 4096, 1024),
        (LLAMA._replace(fp32_head=True, donates=True, itemsize=4), 4096, Strategy.CHUNKS, 1024, 512),
        (LLAMA._replace(weight_grad=False), 4096, Strategy.FROZEN, 2048, 768),
        (LLAMA._replace(weight_grad=False, hidden_grad=False), 4096, Strategy.STATISTICS, 4096, 1024),
        (LLAMA._replace(budget=0), 4096, Strategy.CHUNKS, 1, 1),
    ],
)
def test_choice_for_a_divergence(options, tokens, strategy, rows, projected_rows):
    chosen = jsd_plan.choose_plan(options, tokens)
    assert (chosen.strategy, chosen.rows, chosen.projected_rows) == (strategy, rows, projected_rows)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(OPTIONS, st.integers(1, 300) | st.integers(1, 500_000))
def test_a_divergence_stays_within_the_budget_and_the_stash(options, tokens):
    strategy, rows, _, projected_rows, _, _, workspace, _ = jsd_plan.choose_plan(options, tokens)
    pitch = col_pitch(options.sharding.vocab)
    gradient = 0 if strategy is Strategy.STATISTICS else rows * pitch * options.itemsize
    budget = 4 * options.sharding.vocab * options.width + 3 * GIB // 2 if options.budget is None else options.budget
    least = max(128 * 256, pitch) * (8 + options.itemsize)
    assert 1 <= projected_rows <= rows <= tokens
    assert gradient + projected_rows * pitch * 8 + workspace <= budget + least
    needed = {
        Strategy.KEEP: tokens * pitch * options.itemsize,
        Strategy.FROZEN: 4 * tokens * options.width,
        Strategy.CHUNKS: 4 * sum(early_gradient_sizes(options, tokens)),
        Strategy.RECOMPUTE: 16,
    }
    assert jsd_plan.saved_buffer_bytes(options, tokens) == needed.get(strategy, 0)
