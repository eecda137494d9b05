"""`grad_samples`: dX has no bias and a bounded variance, and all else keeps its bits."""

import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_TILE,
    compare_sampled,
    expect,
    gradients,
    head,
    language_head,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)

LOGPROBS, CE, FROZEN = "linear_logprobs", "linear_cross_entropy", ("hidden",)
either_head = pytest.mark.parametrize("train", [None, FROZEN], ids=["trainable", "frozen"])


def hidden_gradient(inputs, **options):
    return gradients(loss_head.linear_cross_entropy(**inputs, **options), {"loss": randn() * 0 + 1}, inputs)["hidden"]


def errors_of_many_draws(inputs, backend, grad_samples, differentiate=("logprobs",)):
    """Returns `[draws, tokens, H]`: each draw's distance from the FP64 gradient of the scores' sum.

    Each tile of 128 rows draws for itself, so a call on several copies of the tokens gives several draws.
    """
    calls, copies = (8, 8) if backend == "triton" and DEVICE.type == "cpu" else (32, 16)
    ones = torch.ones(128, device=DEVICE)
    exact = expect(LOGPROBS, inputs, dict.fromkeys(differentiate, ones))[1]["hidden"]
    repeated = {"hidden": inputs["hidden"].repeat(copies, 1), "labels": inputs["labels"].repeat(copies)}
    upstream, draws = dict.fromkeys(differentiate, ones.repeat(copies)), []
    for _ in range(calls):
        scores = loss_head.linear_logprobs(**inputs | repeated, grad_samples=grad_samples, backend=backend)
        draws += gradients(scores, upstream, repeated)["hidden"].split(128)
    return torch.stack(draws) - exact


@pytest.mark.parametrize(
    ("dtype", "train", "differentiate"),
    [(FP32, None, ["logprobs"]), (BF16, FROZEN, ["logprobs"]), (FP16, None, ["logprobs", "entropy"])],
    ids=["fp32", "frozen", "entropy"],
)
def test_the_mean_of_many_draws_nears_the_exact_gradient(backend, dtype, train, differentiate):
    errors = errors_of_many_draws(language_head(128, 32, 512, dtype, train=train), backend, 2, differentiate)
    one_draw = errors.square().sum((1, 2)).mean().sqrt()
    for count in (4, 16, len(errors)):
        means = errors.unflatten(0, (-1, count)).mean(1)
        assert 0.7 < means.square().sum((1, 2)).mean().sqrt() * math.sqrt(count) / one_draw < 1.4


@either_head
def test_a_flat_tail_that_points_one_way_is_not_lost(backend, train):
    """No column of the tail has a thousandth of the mass, but together they add 0.3 to one feature of dX."""
    hidden, weight = torch.zeros(128, 8), torch.zeros(512, 8)
    hidden[:, 0], weight[:2, 0], weight[2:, 1] = 1, math.log(510 / 0.3 * 0.35), 1
    inputs = {"hidden": hidden.to(DEVICE).requires_grad_(), "weight": weight.to(DEVICE).requires_grad_(train is None)}
    errors = errors_of_many_draws(inputs | {"labels": torch.zeros(128).long().to(DEVICE)}, backend, 4)[:, 0, 1]
    # Each of the 510 columns is kept with the chance q, so the sum's variance is that of a binomial count.
    q = 4 * math.sqrt(128) * (0.3 / 510) / 0.65
    deviation = 0.3 / 510 * math.sqrt(510 * (1 - q) / q)
    assert 0.7 * deviation < errors.std() < 1.3 * deviation
    assert errors.mean().abs() < 4 * deviation / math.sqrt(len(errors)) < 0.3 / 8


@either_head
def test_each_rows_variance_is_within_its_bound(backend, train):
    """The tile has one live row, which makes the bound nearly tight: no other row raises its columns' chances."""
    inputs = head(128, 16, 512, FP32, spread=0.5, train=train)
    inputs["weight"].data /= inputs["weight"].data.norm(dim=1, keepdim=True)
    inputs["hidden"].data[0] *= 0.5
    rest = 1 - loss_head.linear_logprobs(**inputs).logprobs[0].exp().item()
    inputs["labels"][1:] = -100
    exact, draws = expect(LOGPROBS, inputs, {"logprobs": torch.ones(128, device=DEVICE)})[1]["hidden"][0], []
    repeated = {"hidden": inputs["hidden"].repeat(16, 1), "labels": inputs["labels"].repeat(16)}
    for _ in range(4):
        scores = loss_head.linear_logprobs(**inputs | repeated, grad_samples=100, skip_ignored=False, backend=backend)
        draws.append(gradients(scores, {"logprobs": torch.ones(2048, device=DEVICE)}, repeated)["hidden"][::128])
    variance = (torch.cat(draws) - exact).square().sum(1).mean()
    assert 0.5 * rest**2 / 100 < variance < rest**2 / 100


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("plan", ["kept", "chunks", "blocks", "frozen"])
def test_every_plan_samples_and_changes_nothing_else(backend, dtype, plan):
    inputs = language_head(260, 16, 600, dtype, ignored=0.2, train=FROZEN if plan == "frozen" else None)
    inputs["hidden"].data[inputs["labels"] == -100] = math.nan
    options = {
        "backend": backend,
        "memory_budget": {"kept": None, "chunks": 100_000 * dtype.itemsize}.get(plan, ONE_TILE),
    }
    if plan != "frozen":
        inputs["bias"] = randn(600).to(dtype).requires_grad_()
    name, upstream = (CE, {"loss": randn()}) if plan == "chunks" else (LOGPROBS, {"logprobs": randn(260).relu()})
    exact, sampled = compare_sampled(name, inputs, upstream, 20, **options)
    assert 0.01 < relative_error(sampled, exact.double()) < 0.1
    assert not sampled[~exact.any(1)].any()


@either_head
def test_both_backends_draw_the_same_sample_however_the_product_is_cut(train):
    pytest.importorskip("triton")
    inputs, results = language_head(260, 16, 2100, FP32, train=train), []
    for backend in ("torch", "triton"):
        torch.manual_seed(1)
        results.append(hidden_gradient(inputs, grad_samples=20, backend=backend, memory_budget=2_800_000))
    assert (
        relative_error(results[1], results[0].double())
        < 1e-3
        < relative_error(hidden_gradient(inputs), results[0].double()) / 10
    )


@pytest.mark.parametrize(("steps", "share"), [(6, 0.7), (10, 0.47)], ids=["counted", "previewed"])
def test_a_tile_that_would_keep_most_columns_gets_the_exact_product(steps, share):
    sampling = pytest.importorskip("loss_head._triton.sampling")
    vocab = steps * sampling._SEGMENTS.value * sampling._STEP.value
    inputs, samples = language_head(256, 16, vocab, FP32), int(share * vocab / math.sqrt(128))
    inputs["hidden"].data[:128], inputs["labels"][:128] = 0, 0  # These rows would keep that share of the columns.
    exact, sampled = (hidden_gradient(inputs, grad_samples=count, backend="triton") for count in (None, samples))
    assert relative_error(sampled[:128], exact[:128].double()) < 1e-5
    assert relative_error(sampled[128:], exact[128:].double()) > 1e-3


@either_head
def test_a_confident_token_keeps_its_precision(backend, train):
    inputs = language_head(8, 32, 600, FP32, train=train)
    targets = inputs["weight"].detach()[inputs["labels"]]
    inputs["hidden"].data += 30 * targets / targets.square().sum(1, keepdim=True)
    exact, sampled = (hidden_gradient(inputs, grad_samples=count, backend=backend) for count in (None, 300))
    assert 0 < max(map(relative_error, sampled, exact.double())) < 0.2


@either_head
def test_a_saturated_label_is_always_kept(backend, train):
    """The label's entry is a five-thousandth of its row's size, and it alone reaches the second feature."""
    inputs = {
        "labels": tensor([0]),
        "hidden": tensor([[1.0, 0]]).requires_grad_(),
        "weight": tensor([[150.0, 1], [25, 0], [0, 0]]).requires_grad_(train is None),
    }
    exact = hidden_gradient(inputs, softcap=30.0, backend=backend)[0, 1]
    assert exact != 0
    for _ in range(3):
        assert hidden_gradient(inputs, softcap=30.0, grad_samples=1, backend=backend)[0, 1] == exact


def test_a_confident_id_keeps_its_precision(backend):
    inputs = head(8, 32, 600, FP32, spread=1.0)
    inputs["hidden"].data += 16 * inputs["weight"].detach()[7] / inputs["weight"].detach()[7].square().sum()
    inputs["ids"] = torch.full((8, 1), 7, device=DEVICE)
    exact, sampled = compare_sampled(LOGPROBS, inputs, {"id_logprobs": randn(8, 1)}, 100, backend=backend)
    assert 0 < relative_error(sampled, exact.double()) < 0.2


def test_a_flat_fp16_row_does_not_overflow(backend):
    inputs = head(1, 16, 600, FP16, spread=0.01, train=FROZEN)
    assert (
        relative_error(hidden_gradient(inputs, grad_samples=1, backend=backend), hidden_gradient(inputs).double()) < 0.1
    )


@either_head
def test_nan_reaches_only_its_own_row(backend, train):
    inputs = language_head(20, train=train)
    inputs["hidden"].data[3, 5] = math.nan
    is_nan = hidden_gradient(inputs, grad_samples=10, backend=backend).isnan()
    assert is_nan[3].all()
    assert is_nan.any(1).sum() == 1


def test_a_support_and_a_transposed_head_get_the_exact_gradient(backend):
    inputs, upstream = head(20), {"logprobs": randn(20)}
    supported = inputs | {"support": token_ids((20,), 30, 400, including=inputs["labels"])}
    transposed = inputs | {"weight": inputs["weight"].detach().T.contiguous().T.requires_grad_()}
    for each in (supported, transposed):
        assert same_bits(*compare_sampled(LOGPROBS, each, upstream, 1, backend=backend))


@either_head
def test_manual_seed_repeats_a_run_and_a_second_backward_repeats_the_first(backend, train):
    inputs, runs = language_head(20, train=train), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([hidden_gradient(inputs, grad_samples=np.int64(10), backend=backend) for _ in range(2)])
    assert all(map(same_bits, *runs))
    assert not same_bits(*runs[0])
    scores, upstream = loss_head.linear_logprobs(**inputs, grad_samples=10, backend=backend), {"logprobs": randn(20)}
    assert same_bits(*(gradients(scores, upstream, inputs, retain_graph=True)["hidden"] for _ in range(2)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_sample_and_any_dropout_after_it(reentrant):
    hidden, weight, labels = language_head(20).values()

    def dropped(hidden):
        return torch.dropout(loss_head.linear_logprobs(hidden, weight, labels, grad_samples=10).logprobs, 0.5, True)

    results = []
    for function in (dropped, lambda hidden: checkpoint(dropped, hidden, use_reentrant=reentrant)):
        torch.manual_seed(1)
        hidden.grad = None
        (value := function(hidden)).sum().backward()
        results.append((value, hidden.grad))
    assert all(map(same_bits, *results))


def test_a_compiled_graph_draws_in_each_call_and_for_each_use():
    def two_losses(first, second, weight, labels):
        return sum(loss_head.linear_cross_entropy(x, weight, labels, grad_samples=20).loss for x in (first, second))

    torch.compiler.reset()
    compiled, draws = torch.compile(two_losses, fullgraph=True, dynamic=True, backend="aot_eager"), []
    for tokens in (40, 40, 23):
        torch.manual_seed(0)
        inputs = language_head(tokens)
        torch.manual_seed(len(draws))
        twins = inputs["hidden"], inputs["hidden"].detach().clone().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if draws else "default"):
            draws += torch.autograd.grad(compiled(*twins, inputs["weight"], inputs["labels"]), twins)
        assert 0 < relative_error(draws[-1], hidden_gradient(inputs).double()) < 0.2
    assert not same_bits(draws[0], draws[1])
    assert not same_bits(draws[0], draws[2])
    torch.compiler.reset()


def test_a_call_without_it_leaves_the_generator_alone():
    inputs = head(5)
    generator = torch.get_device_module(DEVICE) if DEVICE.type != "cpu" else torch
    before = generator.get_rng_state()
    loss_head.linear_cross_entropy(**inputs).loss.backward()
    assert torch.equal(generator.get_rng_state(), before)


@pytest.mark.parametrize("name", [LOGPROBS, CE])
@pytest.mark.parametrize("value", [0, -1, 2.5, 3000.0, True, "3000", torch.tensor(3), 2**63])
def test_only_a_positive_integer_will_do(name, value):
    with pytest.raises((TypeError, ValueError), match="grad_samples must"):
        getattr(loss_head, name)(**head(2), grad_samples=value)


def test_a_huge_count_keeps_every_column(backend):
    inputs = language_head(20, dtype=FP32)
    assert (
        relative_error(
            hidden_gradient(inputs, grad_samples=2**63 - 1, backend=backend), hidden_gradient(inputs).double()
        )
        < 1e-5
    )
