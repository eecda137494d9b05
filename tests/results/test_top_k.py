"""`top_k`, `use_support`, and scores without labels."""

import math

import pytest
import torch

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_TILE,
    compare,
    head,
    head_for,
    logits,
    randn,
    same_bits,
    tensor,
    token_ids,
)

LOGITS, LOGPROBS = NAMES = "token_logprobs", "linear_logprobs"
INF = math.inf


def inputs_with(name, rows, labels=None, dtype=FP32):
    """A projection would turn -inf into NaN, so the first row's are put in the bias, and all rows must share them."""
    rows = torch.as_tensor(rows, dtype=dtype, device=DEVICE)
    labels = None if labels is None else tensor(labels)
    if name == LOGITS:
        return {"logits": rows.requires_grad_(), "labels": labels}
    bias = torch.where(rows[0].isneginf(), rows[0], 0)
    return head_for(rows.masked_fill(rows.isneginf(), 0), [], dtype) | {"labels": labels, "bias": bias}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("label", [0, 3, 700])
def test_ties_go_to_the_first_id_wherever_the_label_is(backend, name, label):
    row = torch.full((1, 1000), -1.0).index_fill_(1, torch.tensor([700, 3, 256, 255, 999]), 2)
    row[0, 5], row[0, 4] = 0.0, -0.0
    options = {} if name == LOGITS else {"memory_budget": ONE_TILE}
    result, _ = compare(name, inputs_with(name, row, [label]), ["top_logprobs"], top_k=9, backend=backend, **options)
    assert result.top_ids.tolist() == [[3, 255, 256, 700, 999, 4, 5, 0, 1]]


@pytest.mark.parametrize("size", [None, ONE_TILE])
def test_the_argmax_is_the_first_of_equal_logits_wherever_the_label_is(backend, size):
    """The first row is all ties, of 0 and -0. The last has its maximum in the last column, in a ragged tile."""
    rows = torch.full((8, 1000), -1.0).index_fill_(1, torch.tensor([700, 259, 263, 300, 999]), 2)
    rows[0], rows[0, 0], rows[7, 999] = 0.0, -0.0, 3
    inputs = inputs_with(LOGPROBS, rows, [0, 0, 258, 259, 263, 700, 999, 259], BF16)
    result, _ = compare(LOGPROBS, inputs, ["top_logprobs"], top_k=1, backend=backend, memory_budget=size)
    assert result.top_ids[:, 0].tolist() == [0, *[259] * 6, 999]


@pytest.mark.parametrize(("name", "step"), [(LOGITS, 1), (LOGPROBS, -1)])
def test_1024_of_a_long_sorted_row(backend, name, step):
    """The row is longer than the tiles whose bounds a program holds, and a few tiles have all of its top."""
    row = torch.arange(33_100)[None] * (step / 256)
    result = getattr(loss_head, name)(**inputs_with(name, row), top_k=1024, backend=backend)
    assert torch.equal(result.top_ids.cpu(), row.argsort(descending=True)[:, :1024])
    torch.testing.assert_close(result.top_logprobs.cpu(), row.double().log_softmax(1).topk(1024).values.float())


@pytest.mark.parametrize("name", NAMES)
def test_masked_columns_come_last_and_padding_never(backend, name):
    inputs = inputs_with(name, [[-INF, 1.0, -INF, 2, 9]])
    result = getattr(loss_head, name)(**inputs, top_k=4, vocab_size=4, backend=backend)
    assert result.top_ids.tolist() == [[3, 1, 0, 2]]
    assert result.top_logprobs[0].tolist() == pytest.approx([-0.313262, -1.313262, -INF, -INF], abs=1e-6)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_a_confident_argmax_keeps_its_logprob_and_gradient(backend, name, dtype):
    inputs, upstream = inputs_with(name, [[0.0, 20, 0, 0]], dtype=dtype), {"top_logprobs": tensor([[2.0**20]])}
    result, _ = compare(name, inputs, upstream, top_k=1, backend=backend)
    assert result.top_logprobs.item() == pytest.approx(-3 * math.exp(-20), rel=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("skip_ignored", [True, False])
@pytest.mark.parametrize("junk", [math.nan, INF])
@pytest.mark.parametrize("k", [1, 3])
def test_ignored_rows_and_rows_without_a_softmax(backend, name, skip_ignored, junk, k):
    inputs = logits(3, 300) if name == LOGITS else head(3, vocab=300) | {"skip_ignored": skip_ignored}
    inputs["logits" if name == LOGITS else "hidden"].data[:2, 7] = junk
    result = getattr(loss_head, name)(**inputs | {"labels": tensor([-100, 5, 5])}, top_k=k, backend=backend)
    assert result.top_ids[:2].tolist() == [[-1] * k, [0, 1, 2][:k]]
    assert result.top_logprobs[0].tolist() == [0] * k
    assert result.top_logprobs[1:].isnan().tolist() == [[True] * k, [False] * k]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("tokens", [0, 4])
def test_nothing_to_score(backend, name, tokens):
    inputs = (logits if name == LOGITS else head)(tokens, vocab=50) | {"labels": tensor([-100] * tokens, torch.int64)}
    result, _ = compare(name, inputs, ["top_logprobs"], top_k=3, backend=backend)
    assert result.top_ids.shape == (tokens, 3)


@pytest.mark.parametrize(("train", "size", "count"), [((), 300_000, 1), (None, 700_000, 3), (("hidden",), 700_000, 2)])
def test_it_adds_no_gemm_where_the_workspace_holds_only_some_rows(backend, gemms, train, size, count):
    inputs = head(384, spread=3.0, train=train)
    compare(LOGPROBS, inputs, ["logprobs", "top_logprobs"], top_k=4, backend=backend, memory_budget=size)
    assert gemms(inputs) == pytest.approx(count)


def test_it_changes_no_bit_and_none_of_its_own_depend_on_the_batch():
    pytest.importorskip("triton")
    inputs = head(140, vocab=700, ignored=0.1) | {"backend": "triton"}
    whole, plain = loss_head.linear_logprobs(**inputs, top_k=5), loss_head.linear_logprobs(**inputs)
    assert same_bits(whole.logprobs, plain.logprobs)
    assert same_bits(whole.top_logprobs, loss_head.linear_logprobs(**inputs, ids=whole.top_ids).id_logprobs)
    some = inputs | {name: inputs[name][130:] for name in ("hidden", "labels")}
    with torch.no_grad():
        assert same_bits(loss_head.linear_logprobs(**inputs, top_k=1).top_logprobs, whole.top_logprobs[:, :1].clone())
        assert same_bits(loss_head.linear_logprobs(**some, top_k=5).top_logprobs, whole.top_logprobs[130:])
        assert same_bits(loss_head.linear_logprobs(**inputs, top_k=5, memory_budget=0).top_logprobs, whole.top_logprobs)


def test_more_than_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"top_k .* 4096, the most that is served, got 4097"):
        loss_head.token_logprobs(randn(1, 5000), top_k=4097)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("outputs", [["entropy"], ["logsumexp", "mean_logits"]])
def test_scores_without_labels(backend, name, outputs):
    rows = [[-INF, 1.0, 90, 2], [-INF, 0, 1, -1]]
    result, _ = compare(name, inputs_with(name, rows), outputs[:1], outputs=outputs, backend=backend)
    assert result.logprobs is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"outputs": ()}, TypeError, "labels must be a tensor unless"),
        ({"outputs": ("logprobs", "entropy")}, TypeError, "labels must be a tensor unless"),
        ({"support": tensor([[1]])}, ValueError, "support"),
    ],
)
def test_without_labels_something_else_must_be_asked_for(options, error, message):
    with pytest.raises(error, match=message):
        loss_head.token_logprobs(randn(1, 8), **options)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("train", [LOGITS, None, ("hidden",)])
def test_rows_that_use_no_support_ignore_what_it_holds(backend, dtype, train):
    name, inputs = (
        (LOGITS, logits(40, 400, dtype)) if train == LOGITS else (LOGPROBS, head(40, dtype=dtype, train=train))
    )
    uses, support = torch.arange(40, device=DEVICE) % 2, token_ids((40,), 9, 400, including=inputs["labels"])
    mixed = inputs | {"support": support.masked_fill(uses[:, None] == 0, 10**6), "use_support": uses}
    result, _ = compare(name, mixed, backend=backend)
    function = getattr(loss_head, name)
    assert same_bits(result.logprobs[::2], function(**inputs, backend=backend).logprobs[::2])
    assert same_bits(result.logprobs[1::2], function(**inputs, support=support, backend=backend).logprobs[1::2])


def test_the_top_k_are_the_whole_vocabulary_s_under_a_support(backend):
    inputs = inputs_with(LOGPROBS, [[0.0, 1, 2, 3]], [0]) | {"support": tensor([[0, 1]]), "ids": tensor([[1, 3]])}
    upstream = {"top_logprobs": randn(1, 3), "id_logprobs": randn(1, 2), "logprobs": randn(1)}
    result, _ = compare(LOGPROBS, inputs, upstream, top_k=3, backend=backend)
    assert result.top_ids.tolist() == [[3, 2, 1]]
    assert result.id_logprobs[0].tolist() == pytest.approx([-0.313262, -INF], abs=1e-6)
