"""Inputs on which exponentials, subtractions and 16-bit floats go wrong."""

import math

import pytest
import torch

import loss_head
from harness import (
    ALL_OUTPUTS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    compare,
    expect,
    gradients,
    head,
    head_for,
    randn,
    relative_error,
    tensor,
)

LOGPROBS, CE = "linear_logprobs", "linear_cross_entropy"
INF, LOWEST = math.inf, torch.finfo(FP32).min
PLANS = {
    "kept": (None, None),
    "blocks": (None, ONE_TILE),
    "frozen": (("hidden",), None),
    "frozen blocks": (("hidden",), ONE_TILE),
}


@pytest.fixture(params=["logits", *PLANS])
def on_rows(request, backend):
    """Compares a function whose logits are exactly `rows`, by each route. Returns the scores and dZ, where known."""

    def run(rows, labels, differentiate=None, dtype=BF16, **options):
        options = {"backend": backend, "outputs": ALL_OUTPUTS, **options}
        if request.param == "logits":
            inputs = {
                "logits": torch.as_tensor(rows, dtype=dtype, device=DEVICE).requires_grad_(),
                "labels": tensor(labels),
            }
            scores, grads = compare("token_logprobs", inputs, differentiate, **options)
            return scores, grads["logits"]
        train, size = PLANS[request.param]
        inputs = head_for(rows, labels, dtype, train)
        scores, grads = compare(LOGPROBS, inputs, differentiate, memory_budget=size, **options)
        return scores, grads["weight"].T if "weight" in grads else None

    return run


def test_confident_tokens_keep_their_loss_and_gradient(on_rows):
    gaps = torch.tensor([8.0, 12, 17, 24, 30, 45, 70])
    rows = torch.zeros(len(gaps), 4)
    rows[:, 0] = gaps
    scores, gradient = on_rows(rows, [0] * len(gaps), {"logprobs": -torch.ones(len(gaps), device=DEVICE)})
    others = 3 * (-gaps.double()).exp().to(DEVICE)
    torch.testing.assert_close(scores.logprobs.double(), -others.log1p(), rtol=2e-5, atol=0)
    if gradient is not None:
        torch.testing.assert_close(gradient[:, 0].double(), -others / (1 + others), rtol=1e-2, atol=0)
        assert gradient[0, 0].item() == pytest.approx(-0.001005, rel=1e-2)


def test_lanes_past_the_vocabulary(on_rows):
    scores, _ = on_rows([[-20.0] * 130], [7], {"logprobs": tensor([0.0])}, atol=1e-5)
    assert (scores.logprobs.item(), scores.entropy.item()) == pytest.approx((-4.8675, 4.8675), abs=1e-4)


def test_softcap_is_applied(on_rows):
    scores, _ = on_rows([[30.0, 60.0]], [0], softcap=30.0)
    assert scores.logprobs.item() == pytest.approx(-6.0753, abs=1e-4)


@pytest.mark.parametrize("softcap", [0.5, 30.0, 1e5])
def test_softcap_is_precise_at_any_size(on_rows, softcap):
    on_rows(randn(4, 300) * 3, [0, 1, 2, 299], ("logprobs", "entropy"), dtype=FP32, softcap=softcap, atol=1e-5)


def test_ties_go_to_the_first_index(on_rows):
    pairs = [(3, 9), (3, 200), (255, 256), (10, 590), (0, 599)]
    rows = torch.zeros(2 * len(pairs), 600)
    for number, pair in enumerate(pairs):
        rows[2 * number : 2 * number + 2, pair] = 5
    scores, _ = on_rows(rows, [column for pair in pairs for column in pair])
    assert scores.is_top1.tolist() == [True, False] * len(pairs)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("differentiate", [("logprobs",), ("logprobs", "entropy")])
def test_guard(on_rows, request, dtype, differentiate):
    """The maximum lies 30 to 6000 nats above the target, and arrives early, late or in steps."""
    tokens = 6 if "logits" in request.node.name else 140  # Logits have no row tiles to fill.
    rows = randn(tokens, 700)
    for row, columns, heights in [
        (0, [650], [30]),
        (1, [5, 6], [90, 89]),
        (2, [650, 651], [200, 199]),
        (3, [10, 300, 600, 601], [39, 41, 42, 40]),
        (4, [10, 300, 600], [100, 200, 300]),
        (-1, [300, 699], [6000, 6000]),
    ]:
        rows[row, columns] = tensor(heights, FP32)
    upstream = {name: randn(tokens) * tensor([1.0] * 5 + [0.01] * (tokens - 6) + [1e-3]) for name in differentiate}
    on_rows(rows, [400] * tokens, upstream, dtype=dtype, atol=1e-3, error=2e-2)


def test_guard_in_token_chunks(backend):
    compare(CE, head(tokens=300, spread=40.0), backend=backend, memory_budget=ONE_CHUNK, atol=3e-4)


@pytest.mark.parametrize("size", [1e4, 1e10, 1e30, 3e38])
def test_any_finite_logits(on_rows, size):
    rows = [[size, size, -size], [-size, -size, -size], [size, 0.0, 1.0], [1.0, 0.0, -size]]
    upstream = {"logprobs": tensor([0.25, 0.0, 0.5, 0.125])}
    outputs = ("entropy", "logsumexp", "is_top1")
    scores, gradient = on_rows(rows, [1, 2, 1, 0], upstream, outputs=outputs, error=INF if size > 1e37 else None)
    assert scores.entropy[:3].tolist() == pytest.approx([math.log(2), math.log(3), 0])
    if gradient is not None:
        assert gradient[:3].tolist() == [[-0.125, 0.125, 0], [0, 0, 0], [-0.5, 0.5, 0]]


@pytest.mark.parametrize("train", [None, ("hidden",)])
@pytest.mark.parametrize("offset", [-1e6, 1e6])
def test_a_common_offset_costs_no_precision(backend, train, offset):
    inputs = head_for((randn(8, 300) * 12).round() / 4, list(range(8)), train=train)
    bias = torch.full((300,), offset, device=DEVICE)
    compare(CE, inputs, bias=bias, backend=backend, temperature=0.7, label_smoothing=0.2, reduction="none", atol=1e-5)


@pytest.mark.parametrize(("train", "size"), PLANS.values(), ids=PLANS)
def test_cancelling_products_do_not_mislead_the_reference(backend, train, size):
    inputs = head(tokens=4, train=train)
    with torch.no_grad():
        inputs["hidden"][:] = 0
        inputs["hidden"][:, :2] = 1024
        inputs["weight"][:, 0] = torch.randint(8, 16, (400,)) * 16
        inputs["weight"][:, 1] = -inputs["weight"][:, 0]
    compare(LOGPROBS, inputs, backend=backend, memory_budget=size, error=2e-2)


@pytest.mark.parametrize(("train", "size"), PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("masked", [-INF, LOWEST])
def test_masked_by_the_bias(backend, train, size, masked):
    inputs = head(tokens=130, vocab=800, train=train)
    bias = torch.zeros(800, device=DEVICE)
    bias[:300] = bias[512:790] = masked
    inputs["labels"] = torch.randint(300, 512, (130,), device=DEVICE)
    inputs["labels"][1] = 0  # Itself masked: its gradient is still finite.
    for differentiate in [("logprobs",), ("logprobs", "entropy")]:
        options = {"bias": bias, "backend": backend, "memory_budget": size, "outputs": ALL_OUTPUTS}
        _, grads = compare(LOGPROBS, inputs, differentiate, **options)
        assert "weight" not in grads or not grads["weight"][1:300].any()


def test_masked_vocabulary(backend):
    row = torch.full((70000,), -INF, device=DEVICE)
    row[-2:] = 0
    inputs = {"logits": row[None].bfloat16().requires_grad_(), "labels": tensor([69999])}
    scores, grads = compare("token_logprobs", inputs, backend=backend, outputs=ALL_OUTPUTS)
    assert scores.logprobs.item() == pytest.approx(-0.6931, abs=1e-4)
    assert not grads["logits"][0, :-2].any()

    inputs = head(tokens=1, width=8, vocab=70000, spread=0.0) | {"labels": tensor([69999])}
    result, grads = compare(CE, inputs, {"loss": tensor(1.0)}, bias=row, backend=backend)
    assert result.loss.item() == pytest.approx(0.6931, abs=1e-4)
    assert not grads["weight"][:-2].any()


def test_zero_times_log_zero(backend):
    row = tensor([1, 1, 1, 1, -INF]).requires_grad_()
    operands = torch.zeros(1, 8, dtype=BF16, device=DEVICE), torch.zeros(5, 8, dtype=BF16, device=DEVICE)
    for scores in (
        loss_head.token_logprobs(row, tensor(0), backend=backend),
        loss_head.linear_logprobs(*operands, tensor([0]), bias=row, backend=backend),
    ):
        assert scores.entropy.item() == pytest.approx(1.3863, abs=1e-4)
        assert torch.autograd.grad(scores.entropy.sum(), row)[0].tolist() == [0] * 5


def test_entropy_gradient_when_another_token_is_certain(on_rows):
    """Its logprob plus the entropy, near 0.01, is not far above the rounding of a stored exponential."""
    rows = randn(8, 20)
    rows[:, 5] = torch.linspace(9.3, 12.1, 8)
    on_rows(rows, [0] * 8, ("entropy",), error=1e-2)


@pytest.mark.parametrize("spread", [0.005, 0.1, 0.7])
@pytest.mark.parametrize("size", [None, ONE_TILE])
def test_entropy_gradient_of_a_nearly_uniform_distribution(backend, spread, size):
    compare(LOGPROBS, head(width=128, spread=spread, ignored=0.1), ("entropy",), backend=backend, memory_budget=size)


@pytest.mark.parametrize("masked", [-INF, -1e4])
@pytest.mark.parametrize("allowed", [2, 100])
def test_entropy_gradient_of_a_distribution_that_is_nearly_uniform_within_a_mask(backend, masked, allowed):
    inputs = head(20, width=128, spread=0.005)
    inputs["labels"] %= allowed
    bias = torch.zeros(400, device=DEVICE).masked_fill(torch.arange(400, device=DEVICE) >= allowed, masked)
    compare(LOGPROBS, inputs, ("entropy",), backend=backend, bias=bias)


def test_the_row_scale_may_cancel(on_rows):
    """logprobs + logsumexp is the target's logit, whose gradient is one-hot."""
    ones = torch.ones(3, device=DEVICE)
    _, gradient = on_rows(randn(3, 300), [0, 17, 299], {"logprobs": ones, "logsumexp": ones})
    assert gradient is None or gradient[[0, 1, 2], [0, 17, 299]].tolist() == pytest.approx([1, 1, 1], abs=1e-2)


@pytest.mark.parametrize(("train", "size"), [(None, None), (None, ONE_CHUNK), (("hidden",), None)])
def test_z_loss_changes_the_target_entry(backend, train, size):
    inputs = head(train=train)
    with torch.no_grad():
        inputs["hidden"] += inputs["weight"][inputs["labels"]] * 2
    compare(CE, inputs, backend=backend, memory_budget=size, z_loss=0.1)


@pytest.mark.parametrize("size", [None, 10_000_000])
def test_fp16_loss_scaling(backend, size):
    tokens = 4096 if backend == "torch" or DEVICE.type != "cpu" else 256
    hidden = torch.ones(tokens, 16, dtype=FP16, device=DEVICE)
    weight = torch.zeros(32768, 16, dtype=FP16, device=DEVICE, requires_grad=True)
    labels = torch.zeros(tokens, dtype=torch.int64, device=DEVICE)
    (loss_head.linear_cross_entropy(hidden, weight, labels, backend=backend, memory_budget=size).loss * 1024).backward()
    assert weight.grad[1:].unique().tolist() == [0.03125]
    assert weight.grad[0].unique().tolist() == [-1024]


@pytest.mark.parametrize("size", [None, ONE_TILE, ONE_CHUNK])
def test_fp16_gradients_keep_small_rows(backend, size):
    """Unscaled, these gradients are under fp16's range; scaled, their rows span five orders of magnitude."""
    inputs, weights = head(dtype=FP16), torch.logspace(-12, -7, 150, device=DEVICE)
    options = {"token_weights": weights, "reduction": "sum", "memory_budget": size, "backend": backend}
    upstream = {"loss": tensor(2.0**33)}
    _, grads = compare(CE, inputs, upstream, **options)
    exact = expect(CE, inputs, upstream, **options)[1]
    assert max(relative_error(*rows) for rows in zip(grads["hidden"], exact["hidden"])) < 2e-2


@pytest.mark.parametrize("size", [ONE_TILE, None])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_sums_across_chunks_are_fp32(backend, size, reduction):
    hidden = torch.ones(2048, 8, dtype=BF16, device=DEVICE)
    weight = torch.zeros(2, 8, dtype=BF16, device=DEVICE, requires_grad=True)
    labels = torch.zeros(2048, dtype=torch.int64, device=DEVICE)
    # Each chunk after the first adds less than half a bf16 step of the total.
    weights = torch.cat((torch.full((128,), 1024.0), torch.ones(1920))).to(DEVICE)
    options = {"reduction": reduction, "memory_budget": size, "backend": backend}
    for token_weights, expected in ((None, 1024), (weights, tensor(65536 + 960, BF16).item())):
        result = loss_head.linear_cross_entropy(hidden, weight, labels, token_weights=token_weights, **options)
        assert torch.autograd.grad(result.loss.sum(), weight)[0][1].unique().tolist() == [expected]


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("train", "size"), [*PLANS.values(), (None, ONE_CHUNK)])
@pytest.mark.parametrize("skip_ignored", [True, False])
def test_garbage_in_ignored_rows(backend, dtype, train, size, skip_ignored):
    inputs = head(tokens=170, dtype=dtype, bias=True, ignored=0.15, train=train)
    ignored = inputs["labels"] == -100
    with torch.no_grad():
        inputs["hidden"][ignored] = tensor([math.nan, INF] * 16, dtype)
    options = {"backend": backend, "memory_budget": size, "skip_ignored": skip_ignored}
    weights = torch.rand(170, device=DEVICE).masked_fill(ignored, math.nan)
    _, grads = compare(CE, inputs, token_weights=weights, **options)
    assert not grads["hidden"][ignored].any()


def test_garbage_upstream_of_ignored_rows(backend):
    inputs = head(tokens=6) | {"labels": tensor([1, -100, 2, 3, -100, 4])}
    rows = {"logits": randn(6, 400).index_fill(0, tensor([1]), math.nan).requires_grad_(), "labels": inputs["labels"]}
    upstream = dict.fromkeys(("logprobs", "entropy"), tensor([1, math.nan, 1, 1, INF, 1]))
    compare(LOGPROBS, inputs, upstream, backend=backend, skip_ignored=False)
    compare("token_logprobs", rows, upstream, backend=backend, softcap=9.0)


def test_nan_in_a_scored_row_stays_in_that_row(backend):
    inputs = head(tokens=4, train=("hidden",))
    with torch.no_grad():
        inputs["hidden"][2, 0] = math.nan
    scores = loss_head.linear_logprobs(**inputs, backend=backend)
    grad = gradients(scores, {"logprobs": randn(4)}, inputs)["hidden"]
    for values in (scores.logprobs, scores.entropy, grad.sum(1)):
        assert values.isnan().tolist() == [False, False, True, False]
