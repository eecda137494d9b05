"""`linear_loss`: a caller's own loss inside the loop over chunks."""

import numpy
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    assert_gradients,
    budget,
    compare,
    expect,
    gradients,
    head,
    randn,
    relative_error,
    same_bits,
    tensor,
)

LOSS, TOKENS = "linear_loss", 300


def weighted(scores, weights):
    return scores.logprobs * weights


def run(inputs, loss_fn=weighted, *data, **options):
    return loss_head.linear_loss(*inputs.values(), loss_fn, *data, **{"memory_budget": ONE_CHUNK} | options)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("tokens", [(300,), (10, 30), (5, 2, 30)], ids=str)
def test_a_long_batch_takes_three_gemms(backend, gemms, tokens, dtype):
    inputs, seen = head(tokens, dtype=dtype), []

    def loss_fn(scores, weights):
        seen.append(scores.logprobs.shape)
        of_entry = scores.logprobs.reshape(len(weights), -1).mean(1)
        return of_entry.div(9).sin().sum() + (weights * scores.entropy).sum() / 64

    options = {"loss_fn": loss_fn, "data": [randn(*tokens)], "memory_budget": budget(ONE_CHUNK, dtype)}
    compare(LOSS, inputs, backend=backend, **options)
    assert len(seen) == 4  # The oracle makes the last call.
    assert {shape[1:] for shape in seen} == {tokens[1:]}
    assert gemms(inputs) == pytest.approx(3)


def test_an_entry_that_outgrows_the_budget(backend):
    compare(LOSS, head((2, 300)), backend=backend, loss_fn=weighted, data=[randn(2, 300)], memory_budget=ONE_CHUNK)


def test_the_scores_have_the_bits_of_linear_logprobs(triton_tiles):
    inputs = head(TOKENS, ignored=0.2)
    scores, expected = (
        run(inputs, weighted, 1.0, backend="triton"),
        loss_head.linear_logprobs(**inputs, backend="triton"),
    )
    assert not scores.per_token.logprobs.requires_grad
    assert same_bits(scores.per_token.logprobs, expected.logprobs)
    assert same_bits(scores.per_token.entropy, expected.entropy)


@pytest.mark.parametrize("size", [None, ONE_CHUNK])
def test_data_and_closed_over_tensors_get_their_gradients(backend, size):
    inputs, weights, scale = head(TOKENS), randn(TOKENS).requires_grad_(), tensor(0.5).requires_grad_()
    shared = scale.exp()  # Every chunk's loss goes through this one node.
    result = run(inputs, lambda s, w: s.logprobs * w * shared, weights * 2, memory_budget=size, backend=backend)
    (3 * result.loss).backward()
    torch.testing.assert_close(weights.grad, 6 * result.per_token.logprobs * shared.detach())
    torch.testing.assert_close(scale.grad, 3 * result.loss.detach(), rtol=1e-4, atol=1e-3)


def test_a_loss_that_also_reads_the_hidden_states(backend):
    inputs, probe = head(TOKENS, dtype=FP32), randn(32)
    loss = run(inputs, lambda s, h: s.logprobs * (h @ probe), inputs["hidden"], backend=backend).loss
    dense = (inputs["hidden"] @ inputs["weight"].T).log_softmax(1).gather(1, inputs["labels"][:, None])[:, 0]
    expected = (dense * (inputs["hidden"] @ probe)).sum()
    actual, wanted = (torch.autograd.grad(each, inputs["hidden"])[0] for each in (loss, expected))
    assert relative_error(actual, wanted.double()) < 1e-4


@pytest.mark.parametrize("upstream", [2.0, 0.0, -0.25])
def test_a_scalar_upstream_gradient_and_a_second_backward(backend, upstream):
    inputs, weights = head(TOKENS), randn(TOKENS)
    result, given = run(inputs, weighted, weights, backend=backend), {"loss": tensor(upstream)}
    expected = expect(LOSS, inputs, given, loss_fn=weighted, data=[weights])[1]
    for _ in range(2):
        assert_gradients(gradients(result, given, inputs, retain_graph=True), expected, inputs)


def test_a_loss_scale_that_comes_after_the_chunks(backend):
    """Without the scale these gradients would lie below fp16's range."""
    inputs, weights = head(TOKENS, dtype=FP16), randn(TOKENS) * 2.0**-28
    weights[:128] *= 2.0**-6
    options = {"loss_fn": weighted, "data": [weights], "memory_budget": ONE_CHUNK}
    compare(LOSS, inputs, {"loss": tensor(2.0**24)}, backend=backend, **options)


def test_a_buffer_takes_the_heads_gradient(backend):
    inputs, weights, buffer = head(TOKENS), randn(TOKENS), torch.ones(400, 32, device=DEVICE)
    result = run(inputs, weighted, weights, weight_grad=buffer, backend=backend)
    assert (buffer == 1).all()
    (result.loss / 2).backward()
    expected = expect(LOSS, inputs, {"loss": tensor(0.5)}, loss_fn=weighted, data=[weights])[1]
    assert inputs["weight"].grad is None
    assert relative_error(buffer - 1, expected["weight"]) < 6e-3


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile", "offload"])
def test_under_torchs_tools(backend, how):
    inputs, weights = head(TOKENS), randn(TOKENS)

    def loss(hidden):
        return run(inputs | {"hidden": hidden * 1}, weighted, weights, backend=backend).loss

    if how == "compile":
        torch.compiler.reset()
        value = torch.compile(loss, backend="aot_eager")(inputs["hidden"])
    elif how == "offload":
        with torch.autograd.graph.save_on_cpu():
            value = loss(inputs["hidden"])
    else:
        value = checkpoint(loss, inputs["hidden"], use_reentrant=how == "reentrant")
    value.backward()
    expected = expect(LOSS, inputs, {"loss": tensor(1.0)}, loss_fn=weighted, data=[weights])[1]
    assert_gradients({name: inputs[name].grad for name in expected}, expected, inputs)


@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_nothing_to_score(backend, tokens):
    inputs = head(tokens, ignored=1.1)
    inputs["hidden"].data.fill_(torch.nan)
    result = run(inputs, weighted, 1.0, backend=backend)
    assert result.loss == 0
    assert not any(grad.any() for grad in gradients(result, {"loss": tensor(1.0)}, inputs).values())


def test_a_loss_that_ignores_the_scores_gives_zeros(backend):
    inputs = head(TOKENS)
    run(inputs, lambda scores: torch.ones_like(scores.logprobs), backend=backend).loss.backward()
    assert not inputs["weight"].grad.any()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((3,), {}, TypeError, "loss_fn must be a function"),
        ((lambda scores: 1.0,), {}, TypeError, "loss_fn must return a floating-point tensor, got float"),
        ((lambda scores: None,), {"memory_budget": None}, TypeError, "loss_fn must return .* got NoneType"),
        ((weighted, torch.ones(7)), {}, ValueError, r"data\[0\] must start with the first dimension"),
        ((weighted, [1.0]), {}, TypeError, r"data\[0\] must be a tensor"),
        ((weighted, 1.0), {"reduction": "sum"}, TypeError, "keywords of linear_logprobs, got 'reduction'"),
    ],
)
def test_bad_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        run(head(TOKENS), *arguments, **options)


@pytest.mark.parametrize("size", [None, ONE_CHUNK])
def test_a_loss_may_edit_its_arguments_and_hook_them(size):
    inputs, weights, seen = head(TOKENS), randn(TOKENS), []

    def loss_fn(scores, weights):
        scores.logprobs.register_hook(lambda grad: seen.append(len(grad)))
        return scores.logprobs.mul_(2) * weights.clamp_(-1, 1)

    result = run(inputs, loss_fn, given := weights.clone(), memory_budget=size)
    assert same_bits(given, weights)
    upstream = {"loss": tensor(1.0)}
    exact, expected = expect(LOSS, inputs, upstream, loss_fn=weighted, data=[2 * weights.clamp(-1, 1)])
    assert_gradients(gradients(result, upstream, inputs), expected, inputs)
    torch.testing.assert_close(result.per_token.logprobs, exact.per_token.logprobs.float(), atol=1e-4, rtol=1e-4)
    assert sum(seen) == TOKENS


def test_a_compiled_loss_a_default_device_and_a_numpy_flag(backend, gemms):
    torch.compiler.reset()
    inputs, loss_fn = head(TOKENS), lambda scores, weights, flag: (scores.logprobs / 9).exp().square() * weights
    compiled = torch.compile(lambda logprobs, weights: (logprobs / 9).exp().square() * weights, backend="aot_eager")
    data, upstream = [randn(TOKENS), numpy.True_], {"loss": tensor(1.0)}
    with torch.device(DEVICE):
        result = run(inputs, lambda scores, weights, _: compiled(scores.logprobs, weights), *data, backend=backend)
    expected = expect(LOSS, inputs, upstream, loss_fn=loss_fn, data=data)[1]
    assert_gradients(gradients(result, upstream, inputs), expected, inputs)
    assert gemms(inputs) == pytest.approx(3)


@pytest.mark.parametrize(("weight", "scale"), [(1e-8, 2.0**16), (0.5, 1.0)])
def test_a_loss_with_fp16_ops_of_its_own(weight, scale):
    inputs, weights = head(TOKENS, dtype=FP32), torch.full((TOKENS, 1), 0.01, device=DEVICE)
    with torch.autocast(DEVICE.type, FP16):
        result = run(inputs, lambda scores, w: (scores.logprobs[None] @ w).float() * (100 * weight), weights)
    upstream = {"loss": tensor(scale)}
    expected = expect(LOSS, inputs, upstream, loss_fn=weighted, data=[weight])[1]
    assert_gradients(gradients(result, upstream, inputs), expected, inputs, 2e-2)


def test_only_the_data_learns():
    inputs, weights = head(TOKENS) | {"labels": None}, randn(TOKENS).requires_grad_()
    result = run(inputs, lambda scores, weights: scores.mean_logits * weights, weights, outputs=["mean_logits"])
    result.loss.backward()
    assert same_bits(weights.grad, result.per_token.mean_logits)


@pytest.mark.parametrize("name", ["logprobs", "entropy"])
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("how", ["backward", "grad", "a later backward"])
def test_a_term_that_the_loss_does_not_return_cannot_lose_its_gradient(name, learns, how):
    inputs, kept, weights = head(TOKENS), [], torch.ones(TOKENS, device=DEVICE, requires_grad=learns)
    loss = run(inputs, lambda s, w: kept.append(getattr(s, name).sum()) or s.logprobs * w, weights).loss
    uses = {
        "backward": lambda: (loss + 0.001 * sum(kept)).backward(),
        "grad": lambda: torch.autograd.grad(loss + 0.001 * sum(kept), inputs["weight"]),
        "a later backward": lambda: sum(kept).backward(),
    }
    if how == "a later backward":
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="loss_fn did not return"):
        uses[how]()


def test_a_slice_whose_gradient_is_only_rounding_beside_a_tensor_that_learns():
    """At the first step of RL the policy is its reference, and a group with equal rewards has no advantage."""
    inputs, coefficient, advantages = head(TOKENS), tensor(0.04).requires_grad_(), randn(TOKENS)
    reference = loss_head.linear_logprobs(**inputs).logprobs.detach() + 5e-7 * randn(TOKENS)
    advantages[:200] = 0

    def loss_fn(scores, reference, advantages):
        gap = reference - scores.logprobs
        return (coefficient * (gap.exp() - gap - 1) - advantages * scores.logprobs) / TOKENS

    (run(inputs, loss_fn, reference, advantages).loss / 3).backward()
    expected = expect(LOSS, inputs, {"loss": tensor(1 / 3)}, loss_fn=loss_fn, data=[reference, advantages])[1]
    assert_gradients({name: inputs[name].grad for name in expected}, expected, inputs)


def test_fp32_ops_of_the_loss_keep_their_backward_out_of_autocast():
    inputs, weights = head(TOKENS, dtype=FP32), randn(TOKENS)

    def loss_fn(scores, weights):
        with torch.autocast(DEVICE.type, enabled=False):
            return scores.logprobs[None] @ (weights[:, None] * 1e6) / 1e6  # The weights overflow fp16.

    with torch.autocast(DEVICE.type, FP16):
        result = run(inputs, loss_fn, weights)
    upstream = {"loss": tensor(1.0)}
    expected = expect(LOSS, inputs, upstream, loss_fn=weighted, data=[weights])[1]
    assert_gradients(gradients(result, upstream, inputs), expected, inputs, 2e-2)


def test_a_second_derivative_raises():
    inputs = head(TOKENS)
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(run(inputs, weighted, 1.0).loss, inputs["hidden"], create_graph=True)
