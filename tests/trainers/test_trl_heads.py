"""The functions that `patch_trl` replaces, called directly."""

import pytest
import torch

import oracle
import tiny
from harness import BF16, DEVICE, FP32, head, logits, pair, randn, relative_error, token_ids
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from loss_head_adapters._logits import Operands
from loss_head_adapters._trl.one_pass import scores_in_one_pass
from tiny import assert_same_tensors, called, watching
from trl_functions import distillation, left_as_found, utils  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")

CE, LOGPROBS, JSD = "linear_cross_entropy", "linear_logprobs", "linear_jsd"


@quickly
@pytest.mark.parametrize(
    ("upstream", "again"), [([], 0), ([3], 0), ([3, 3, 3], 0), ([2, 3, 3], 1), ([3, 2, 3], 1), ([3, 3, 2], 1)]
)
def test_one_pass_projects_again_only_if_a_tokens_gradient_differs(upstream, again):
    inputs, upstream = head(len(upstream), dtype=FP32), torch.tensor(upstream, dtype=FP32, device=DEVICE)
    leaves, labels = (inputs["hidden"], inputs["weight"]), inputs["labels"]
    with watching(patch := patch_trl(warm_up=False)) as calls:
        scores = scores_in_one_pass(patch, Operands(*leaves), {"labels": labels})
        gradients = torch.autograd.grad(scores.logprobs, leaves, upstream)
    expected = -torch.nn.functional.cross_entropy(leaves[0] @ leaves[1].T, labels, reduction="none")
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, upstream), atol=1e-4, rtol=1e-4)
    assert [name for name, _ in calls] == [CE] + [LOGPROBS] * again


@quickly
def test_the_call_that_async_grpo_makes():
    """Its trainer needs an inference server. It scores labels and the sampler's top ids within the sampler's set."""
    model, ids = tiny.model(), tiny.batch(1, 24)["input_ids"]
    utils.add_fused_lm_head(model, temperature=0.7, outputs=("log_probs", "entropy"))
    labels = tiny.batch(1, 24, seed=1)["labels"]
    support = token_ids((1, 24), 12, tiny.VOCAB, including=labels)
    top = torch.cat([support[..., :4], token_ids((1, 24), 3, tiny.VOCAB)], -1)
    inside = (top[..., None] == support[..., None, :]).any(-1)
    advantages, residual = randn(1, 24), randn(1, 24, 7) * inside
    assert not inside[labels >= 0].all()

    def step():
        model.zero_grad()
        out = model(input_ids=ids, shift_labels=labels, support_ids=support, score_ids=top, fused_lm_head=True)
        (advantages * (out.log_probs - (residual * out.score_log_probs).sum(-1))).sum().backward()
        return out, {name: value.grad for name, value in model.named_parameters()}

    stock, expected = step()
    with watching(patch_trl(warm_up=False)) as calls:
        ours, gradients = step()
    assert called(calls) == {LOGPROBS}
    torch.testing.assert_close((ours.log_probs, ours.entropy), (stock.log_probs, stock.entropy), atol=2e-5, rtol=0)
    torch.testing.assert_close(ours.score_log_probs, stock.score_log_probs * inside, atol=2e-5, rtol=0)
    assert_same_tensors(gradients, expected)


@quickly
@pytest.mark.parametrize("tokens", [0, 40])
def test_every_output_and_argument_of_the_logprob_function(tokens):
    inputs = head(tokens, dtype=FP32, bias=True)
    ids, leaves = token_ids((tokens,), 3, 400), [inputs[name] for name in ("hidden", "weight", "bias")]
    outputs = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    upstream = [randn(tokens), randn(tokens), randn(tokens, 3)]

    def results():
        scores = utils._ChunkedLogProbFunction.apply(*leaves, inputs["labels"], 0.7, 128, 9.0, 1.5, outputs, None, ids)
        return scores, torch.autograd.grad([scores[0], scores[1], scores[5]], leaves, upstream)

    expected = results()
    with patch_trl(warm_up=False):
        torch.testing.assert_close(results(), expected, atol=2e-4, rtol=1e-4)
        bare = utils._ChunkedLogProbFunction.apply(*leaves, inputs["labels"], 1.0, 128, None, 1.0, ("log_probs",))
    assert bare[1:] == (None,) * 5


@quickly
@pytest.mark.parametrize(
    ("train", "cast", "given", "expected"),
    [
        (["hidden"], False, None, 448 * 2**20 + 8 * 2**17),
        (None, False, None, None),
        ([], True, None, None),
        ([], False, 9, 9),
    ],
)
def test_a_frozen_head_gets_more_scratch_unless_it_is_cast(train, cast, given, expected):
    inputs = head(8, dtype=FP32, train=train)
    with watching(patch_trl(warm_up=False, memory_budget=given)) as calls, torch.autocast(DEVICE.type, BF16, cast):
        utils._ChunkedLogProbFunction.apply(inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 128)
    assert calls[0][1]["memory_budget"] == expected


@quickly
def test_a_label_outside_its_support_scores_zero():
    inputs = head(2, dtype=FP32)
    support = torch.stack([(inputs["labels"] + 1) % 400, inputs["labels"] * 0 - 1], 1)
    support[1] = -1
    with patch_trl(warm_up=False):
        arguments = inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 128, None, 1.0, (), support
        logprobs = utils._ChunkedLogProbFunction.apply(*arguments)[0]
    assert logprobs.tolist() == [0, 0]
    assert not torch.autograd.grad(logprobs.sum(), inputs["weight"])[0].any()


@quickly
@pytest.mark.parametrize(
    ("states", "weights", "gemm"), [("widened", BF16, BF16), (FP32, BF16, FP32), (BF16, FP32, BF16)]
)
def test_operands_of_two_dtypes_give_unrounded_logits_in_trls_dtype(states, weights, gemm, monkeypatch):
    """`cast_lm_head_to_fp32` widens the states alone."""
    inputs, patch = head(dtype=FP32), patch_trl(warm_up=False)
    hidden = (inputs["hidden"].bfloat16().float() if states == "widened" else inputs["hidden"].to(states)).detach()
    weight, seen, real = inputs["weight"].to(weights).detach(), [], patch.loaded.kernels.linear_logprobs
    patch.loaded.kernels.linear_logprobs = lambda x, w, **k: (seen.append((x.dtype, w.dtype)), real(x, w, **k))[1]
    with patch:
        leaves = hidden.requires_grad_(), weight.requires_grad_()
        logprobs = utils._ChunkedLogProbFunction.apply(*leaves, None, inputs["labels"], 1.0, 128)[0]
    exact = [hidden.detach().double().requires_grad_(), weight.detach().to(gemm).double().requires_grad_()]
    expected = oracle.linear_logprobs(*exact, inputs["labels"]).logprobs
    assert seen == [(gemm, gemm)]
    torch.testing.assert_close(logprobs.double(), expected, atol=1e-4, rtol=0)
    for got, wanted in zip(torch.autograd.grad(logprobs.sum(), leaves), torch.autograd.grad(expected.sum(), exact)):
        assert relative_error(got, wanted) < 6e-3


@quickly
def test_the_divergence_function_takes_any_upstream_gradient():
    inputs, upstream = pair(40, dtype=FP32, bias=True, teacher_width=48), randn(40)
    tensors = [inputs[prefix + name] for prefix in ("", "teacher_") for name in ("hidden", "weight", "bias")]

    def results():
        scores = distillation.ChunkedDivergenceFunction.apply(*tensors, 0.3, 0.8, 1.5, 9.0, 0.5, 7.0)
        return scores, torch.autograd.grad(scores[0], tensors[:3], upstream)

    expected = results()
    with watching(patch_trl(warm_up=False)) as calls:
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert [options["reduction"] for _, options in calls] == ["none"]


def test_the_functions_that_take_logits():
    """TRL sends only a GPU's logits to its kernel. Here it sends the CPU's too, for the interpreter."""
    inputs, mask = logits((2, 5), dtype=FP32), torch.arange(10, device=DEVICE).view(2, 5) % 3
    values, index = inputs["logits"], inputs["labels"]

    def results():
        both = utils.selective_log_softmax_and_entropy(values, index, temperature=0.7, row_mask=mask)
        scores = *both, utils.selective_log_softmax(values, index), utils.entropy_from_logits(values)
        return scores, torch.autograd.grad(sum(s.sum() * n for n, s in enumerate(scores, 1)), values)

    expected = results()
    with pytest.MonkeyPatch.context() as edits:
        if DEVICE.type == "cpu":
            edits.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)
        with watching(patch_trl(warm_up=False)) as calls:
            torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert [name for name, _ in calls] == ["token_logprobs"] * 3


@quickly
def test_what_the_kernels_cannot_take_stays_with_trl():
    inputs = head(5, dtype=FP32)
    arguments = inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 128, None, 0.0
    expected = utils._ChunkedLogProbFunction.apply(*arguments)
    with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="scaled or capped by 0.0") as caught:
        results = [utils._ChunkedLogProbFunction.apply(*arguments) for _ in range(2)]
    torch.testing.assert_close(results, [expected] * 2)
    assert len(caught) == 1
    with patch_trl(warm_up=False, strict=True), pytest.raises(LoadError, match="strict=True"):
        utils._ChunkedLogProbFunction.apply(*arguments)
