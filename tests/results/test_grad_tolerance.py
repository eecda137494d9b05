"""`grad_tolerance`: backward leaves out confident tokens at random, without bias and within the error asked for."""

import numpy
import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    TWO_BLOCKS,
    budget,
    call,
    confident_head,
    expect,
    gradients,
    low_rank,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)

LOGPROBS, CE, LOSS, TOKENS = "linear_logprobs", "linear_cross_entropy", "linear_loss", 256


def case(name):
    """Returns the function's name, its inputs, the upstream gradients and the options."""
    inputs, upstream, ones = confident_head(TOKENS), {"logprobs": randn(TOKENS)}, {"loss": tensor(1.0)}
    chunks = {"memory_budget": budget(ONE_CHUNK, FP32)}
    if name == "one huge advantage":
        upstream["logprobs"][int(loss_head.linear_logprobs(**inputs).logprobs.argmin())] = 300
    return {
        "logprobs": (LOGPROBS, inputs, upstream, {}),
        "one huge advantage": (LOGPROBS, inputs, upstream, {}),
        "blocks": (LOGPROBS, inputs, upstream, {"memory_budget": 2 * TWO_BLOCKS}),
        "entropy bonus": (LOGPROBS, inputs, upstream | {"entropy": randn(TOKENS)}, {}),
        "ids": (
            LOGPROBS,
            inputs | {"ids": token_ids((TOKENS,), 3, 400)},
            upstream | {"id_logprobs": randn(TOKENS, 3) / 3000},
            {},
        ),
        "temperatures": (LOGPROBS, inputs, upstream, {"temperature": 0.5 + torch.rand(TOKENS).to(DEVICE)}),
        "softcap": (LOGPROBS, inputs, upstream, {"softcap": 60.0}),
        "low rank": (LOGPROBS, inputs | low_rank(inputs), upstream, {}),
        "cross entropy": (CE, inputs, ones, {}),
        "smoothing": (CE, inputs, ones, {"label_smoothing": 0.001}),
        "chunks": (CE, inputs, ones, chunks),
        "a caller's loss": (
            LOSS,
            inputs,
            ones,
            chunks | {"loss_fn": lambda s, a: s.logprobs * a, "data": [randn(TOKENS)]},
        ),
    }[name]


CASES = ["logprobs", "one huge advantage", "blocks", "entropy bonus", "ids", "temperatures", "softcap", "low rank"]
CASES += ["cross entropy", "smoothing", "chunks", "a caller's loss"]


def draw(name, inputs, upstream, options, tolerance, backend="torch"):
    return gradients(call(name, inputs, **options, grad_tolerance=tolerance, backend=backend), upstream, inputs)


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_within_the_tolerance_and_averages_away(name):
    """Dropping the same rows in every draw would leave the mean as wrong as one draw."""
    arguments, count, tolerance = case(name), 200, 0.02
    exact, draws = expect(*arguments[:3], **arguments[3])[1], [draw(*arguments, tolerance) for _ in range(count)]
    assert 0.1 < draws[0]["hidden"].any(1).float().mean() < 0.7 or name == "one huge advantage"
    for key in ("hidden", "weight"):
        error = (sum(relative_error(each[key], exact[key]) ** 2 for each in draws) / count) ** 0.5
        assert tolerance / 20 < error < 1.15 * tolerance, key
        mean = sum(each[key].double() for each in draws) / count
        assert relative_error(mean, exact[key]) < 1.6 * error / count**0.5, key


@pytest.mark.parametrize("name", CASES)
def test_both_backends_leave_out_the_same_rows(triton_tiles, name):
    arguments, found = case(name), []
    for backend in ("torch", "triton"):
        torch.manual_seed(1)
        found.append(draw(*arguments, 0.02, backend))
    assert torch.equal(found[0]["hidden"].any(1), found[1]["hidden"].any(1))
    assert all(relative_error(found[1][key], found[0][key].double()) < 1e-3 for key in found[0])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("name", "size"), [(LOGPROBS, None), (LOGPROBS, 2 * TWO_BLOCKS), (CE, 2 * ONE_CHUNK)])
@pytest.mark.parametrize("backend", ["triton"])
def test_the_gemms_skip_those_rows_and_the_scores_keep_their_bits(triton_tiles, backend, gemms, name, size, dtype):
    inputs, options = confident_head(512, dtype=dtype), {"memory_budget": size, "backend": backend}
    result = call(name, inputs, **options, grad_tolerance=0.01)
    upstream = {"loss": tensor(1.0)} if name == CE else {"logprobs": randn(512)}
    actual = gradients(result, upstream, inputs)
    assert gemms(inputs) < 2.5
    assert all(relative_error(actual[key], exact) < 0.02 for key, exact in expect(name, inputs, upstream)[1].items())
    for ours, exact in zip(*(tree_leaves(each) for each in (result, call(name, inputs, **options)))):
        assert exact is None or same_bits(ours, exact)


def test_a_batch_of_only_confident_tokens_still_learns():
    inputs, losses = confident_head(TOKENS, uncertain=0), {}
    for tolerance in (None, 0.01):
        own = {name: value.detach().clone().requires_grad_(value.requires_grad) for name, value in inputs.items()}
        optimizer, losses[tolerance] = torch.optim.Adam([own["weight"]], 0.01, eps=1e-30), []
        for _ in range(30):
            optimizer.zero_grad()
            loss = loss_head.linear_cross_entropy(**own, grad_tolerance=tolerance, backend="torch").loss
            loss.backward()
            optimizer.step()
            losses[tolerance].append(loss.item())
    assert losses[None][-1] < losses[None][0] / 5
    assert losses[0.01][-1] == pytest.approx(losses[None][-1], rel=0.05)


def test_the_seed_is_torchs_and_a_checkpoint_repeats_it(backend):
    inputs, found = confident_head(TOKENS), []

    def loss(hidden):
        return loss_head.linear_cross_entropy(**inputs | {"hidden": hidden}, grad_tolerance=0.05, backend=backend).loss

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for seed, function in (
        (1, loss),
        (1, lambda x: checkpoint(loss, x, use_reentrant=False)),
        (1, compiled),
        (2, loss),
    ):
        torch.manual_seed(seed)
        found.append(torch.autograd.grad(function(inputs["hidden"]), inputs["hidden"])[0])
    assert [same_bits(found[0], other) for other in found[1:]] == [True, True, False]


def test_a_gradient_that_is_not_finite_still_shows(backend):
    inputs, upstream = confident_head(TOKENS), randn(TOKENS)
    upstream[int(loss_head.linear_logprobs(**inputs).logprobs.argmax())] = torch.inf
    assert not draw(LOGPROBS, inputs, {"logprobs": upstream}, {}, 0.01, backend)["weight"].isfinite().all()
    assert not draw(LOGPROBS, inputs, {"logprobs": torch.zeros_like(upstream)}, {}, 0.01, backend)["weight"].any()


@pytest.mark.parametrize("value", [0, 1, -0.1, float("nan"), True, "0.003"])
def test_bad_input(value):
    with pytest.raises((TypeError, ValueError), match="grad_tolerance"):
        loss_head.linear_logprobs(**confident_head(3), grad_tolerance=value)


def test_a_numpy_scalar():
    assert loss_head.linear_cross_entropy(**confident_head(3), grad_tolerance=numpy.float32(0.003)).loss.isfinite()
