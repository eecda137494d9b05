"""TRL's real trainers, with and without `patch_trl`."""

import sys
from pathlib import Path

import pytest
import torch

import oracle
import tiny
from harness import BF16, DEVICE, FP32, head, logits, pair, randn, relative_error, token_ids
from hub import REPO
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from processes import run
from tiny import assert_same_tensors, assert_same_training, called, train, watching

trl = pytest.importorskip("trl")
utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")
pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")

CE, LOGPROBS, JSD = "linear_cross_entropy", "linear_logprobs", "linear_jsd"
GEMMA = {"family": "gemma2", "head_dim": 8, "final_logit_softcapping": 2.0}
COHERE = {"family": "cohere", "logit_scale": 0.5}
ACCUMULATED = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
# The trainer, its student, its teacher or reference, its options, and the functions that it must reach.
RUNS = {
    "sft": ("SFT", {}, None, {}, {CE}),
    "sft-softcap-tied-accumulated": ("SFT", GEMMA, None, ACCUMULATED, {CE}),
    "sft-lora": ("SFT", {"lora": True}, None, ACCUMULATED, {CE}),
    "sft-experts": ("SFT", {"family": "mixtral", "num_local_experts": 4, "output_router_logits": True}, None, {}, {CE}),
    "sft-bias-offloaded": ("SFT", {"family": "phi"}, None, {"activation_offloading": DEVICE.type != "cpu"}, {CE}),
    "dft": ("SFT", {}, None, {"loss_type": "dft"}, {LOGPROBS}),
    "dpo": ("DPO", {}, {}, {"use_weighting": True}, {LOGPROBS}),
    "dpo-lora": ("DPO", {"lora": True}, None, ACCUMULATED, {LOGPROBS}),
    "kto": ("KTO", COHERE, COHERE, {}, {LOGPROBS}),
    "grpo": ("GRPO", {}, None, {"temperature": 0.8, "num_iterations": 2, "entropy_coef": 0.1}, {LOGPROBS}),
    "grpo-lora": ("GRPO", {"lora": True}, None, {"beta": 0.1}, {LOGPROBS}),
    "rloo": ("RLOO", {}, None, {"temperature": 1.2}, {LOGPROBS}),
    "distillation": ("Distillation", {}, {"hidden_size": 48}, {"beta": 0.5, "temperature": 0.9}, {JSD}),
    "distillation-transformed": ("Distillation", COHERE, GEMMA, {"beta": 1.0, **ACCUMULATED}, {JSD}),
}


def build(name, folder, **more):
    kind, student, teacher, options, _ = RUNS[name]
    model = tiny.model(**{key: value for key, value in student.items() if key != "lora"})
    model = tiny.with_lora(model) if student.get("lora") else model
    teacher = None if teacher is None else tiny.model(seed=1, **teacher)
    return tiny.trainer(kind, model, folder, teacher=teacher, **options | more)


def seams():
    names = ("_ChunkedLogProbFunction", "_fused_logprob_entropy", "_use_triton")
    others = distillation.ChunkedDivergenceFunction, distillation._chunked_divergence_loss
    return [getattr(utils, name) for name in names] + [*others, trl.SFTTrainer.compute_loss]


@pytest.fixture(autouse=True)
def left_as_found():
    before = seams()
    yield
    assert seams() == before


@quickly
@pytest.mark.parametrize("name", RUNS)
def test_a_trainer_learns_what_it_learns_unpatched(name, tmp_path):
    expected = train(build(name, tmp_path))
    with watching(patch_trl(warm_up=False)) as calls:
        assert_same_training(train(build(name, tmp_path)), expected)
    assert called(calls) == RUNS[name][-1]


@pytest.mark.parametrize("name", ["sft", "dpo", "distillation"])
def test_triton_serves_a_trainer_that_was_built_before_the_patch(name, tmp_path):
    expected, trainer = train(build(name, tmp_path, max_steps=2)), build(name, tmp_path, max_steps=2)
    with watching(patch := patch_trl(warm_up=False, strict=True)) as calls:
        assert_same_training(train(trainer), expected)
    assert (called(calls), patch.loaded.backend) == (RUNS[name][-1], "triton")


@quickly
@pytest.mark.parametrize("name", ["sft", "dpo", "distillation"])
def test_autocast_with_an_fp32_head(name, tmp_path):
    """Autocast moves the first step by about a percent, with either head."""
    options = {"bf16": True, "max_steps": 1}
    expected = train(build(name, tmp_path, **options))
    with watching(patch_trl(warm_up=False)) as calls:
        logs, moves = train(build(name, tmp_path, **options))
    assert called(calls) == RUNS[name][-1]
    assert logs[0]["loss"] == pytest.approx(expected[0][0]["loss"], rel=2e-2)
    assert {move.dtype for move in moves.values()} == {FP32}
    assert_same_tensors(moves, expected[1], error=5e-2)


@quickly
def test_evaluation(tmp_path):
    trainer = build("sft", tmp_path)
    data = tiny.dataset("completions", rows=6)
    trainer.evaluate(data)
    with watching(patch_trl(warm_up=False)) as calls:
        trainer.evaluate(data)
    stock, ours = tiny.logged(trainer)
    assert calls
    assert ours == pytest.approx(stock, rel=1e-5)


def test_a_trainer_with_kernels_from_the_hub(hub, tmp_path):
    pytest.importorskip("kernels")
    commit = hub.publish()
    code = f"""
sys.path.append({str(Path(__file__).parent)!r})
import loss_head_adapters, tiny
def trained(): return tiny.train(tiny.trainer("SFT", tiny.model(), ".", max_steps=2))
expected = trained()
patch = loss_head_adapters.patch_trl({REPO!r}, timeout=60, strict=True, warm_up=False)
with tiny.watching(patch) as calls:
    tiny.assert_same_training(trained(), expected)
print(patch.loaded.source, patch.loaded.revision, patch.loaded.kernels._module.__name__ != "loss_head", len(calls))
"""
    assert run(code, tmp_path, HF_ENDPOINT=hub.url).splitlines()[-1] == f"hub {commit} True 2"
    assert hub.downloads()


@pytest.mark.parametrize(("name", "count"), [("sft", 3), ("distillation", 4)])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_uniform_loss_takes_one_pass_when_its_logits_do_not_fit(name, count, gemms, monkeypatch, tmp_path):
    monkeypatch.setattr("loss_head_adapters._loaded.expects_triton", lambda: False)
    student, teacher = tiny.model(), tiny.model(seed=1) if name != "sft" else None
    options = {"data": tiny.dataset("tokens", 4, 300)} if name == "sft" else {"max_completion_length": 200}
    trainer = tiny.trainer(RUNS[name][0], student, tmp_path, teacher=teacher, max_steps=1, **options)
    scored, patch = [], patch_trl(memory_budget=120_000)
    function = getattr(patch.loaded.kernels, RUNS[name][-1].copy().pop())
    setattr(patch.loaded.kernels, function.__name__, lambda *a, **k: (scored.append(function(*a, **k)), scored[0])[1])
    with patch:
        trainer.train()
    tokens = scored[0].num_tokens.item()
    assert tokens * tiny.VOCAB * 4 > 120_000
    assert gemms({"hidden": torch.empty(tokens, tiny.WIDTH), "weight": range(tiny.VOCAB)}) == count


@quickly
@pytest.mark.parametrize("field", ["log_probs", "entropy"])
def test_a_hook_that_makes_sfts_gradient_uneven_gets_the_exact_one(field, tmp_path):
    def reweight(module, inputs, outputs):
        extra = getattr(outputs, field) * torch.arange(outputs.log_probs.shape[1], device=DEVICE) / 4
        outputs.log_probs = outputs.log_probs + extra

    def trained():
        trainer = build("sft", tmp_path)
        trainer.model.register_forward_hook(reweight)
        return train(trainer)

    expected = trained()
    with watching(patch_trl(warm_up=False, memory_budget=0)) as calls:
        assert_same_training(trained(), expected)
    assert [name for name, _ in calls] == [CE, LOGPROBS] * 3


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
def test_every_output_and_argument_of_the_logprob_seam(tokens):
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
def test_the_divergence_seam_takes_any_upstream_gradient():
    inputs, upstream = pair(40, dtype=FP32, bias=True, teacher_width=48), randn(40)
    tensors = [inputs[prefix + name] for prefix in ("", "teacher_") for name in ("hidden", "weight", "bias")]

    def results():
        scores = distillation.ChunkedDivergenceFunction.apply(*tensors, 0.3, 0.8, 1.5, 9.0, 0.5, 7.0)
        return scores, torch.autograd.grad(scores[0], tensors[:3], upstream)

    expected = results()
    with watching(patch_trl(warm_up=False)) as calls:
        torch.testing.assert_close(results(), expected, atol=1e-4, rtol=1e-4)
    assert [options["reduction"] for _, options in calls] == ["none"]


def test_the_functions_that_take_logits(monkeypatch):
    """TRL sends only a GPU's logits to its kernel. Here it sends the CPU's too, for the interpreter."""
    inputs, mask = logits((2, 5), dtype=FP32), torch.arange(10, device=DEVICE).view(2, 5) % 3
    values, index = inputs["logits"], inputs["labels"]

    def results():
        both = utils.selective_log_softmax_and_entropy(values, index, temperature=0.7, row_mask=mask)
        scores = *both, utils.selective_log_softmax(values, index), utils.entropy_from_logits(values)
        return scores, torch.autograd.grad(sum(s.sum() * n for n, s in enumerate(scores, 1)), values)

    expected = results()
    if DEVICE.type == "cpu":
        monkeypatch.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)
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


@quickly
@pytest.mark.parametrize("undone_first", [0, 1])
def test_two_patches_in_either_order(undone_first):
    inputs, budgets = head(5, dtype=FP32), [1000, 2000]
    patches = [patch_trl(warm_up=False, memory_budget=budget) for budget in budgets]

    def score():
        utils._ChunkedLogProbFunction.apply(inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 128)

    with watching(patches[0]) as first, watching(patches[1]) as second:
        score()
        assert (len(first), len(second)) == (0, 1)
        patches[undone_first].undo()
        patches[undone_first].undo()
        score()
    assert [options["memory_budget"] for _, options in second + first] == [2000, budgets[1 - undone_first]]


@quickly
def test_undoing_under_someone_elses_wrapper(monkeypatch, tmp_path):
    patch, stock = patch_trl(warm_up=False), seams()[-1].__wrapped__
    ours = trl.SFTTrainer.compute_loss
    try:
        trl.SFTTrainer.compute_loss = theirs = lambda *args, **kwargs: ours(*args, **kwargs)
        with watching(patch) as calls:
            pass
        assert trl.SFTTrainer.compute_loss is theirs
        build("sft", tmp_path, max_steps=1).train()
        assert not calls
    finally:
        trl.SFTTrainer.compute_loss = stock


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (distillation, "_chunked_divergence_loss", lambda hidden: None, r"_chunked_divergence_loss takes \(hidden\)"),
        (utils, "add_fused_lm_head", lambda model: None, "add_fused_lm_head does not use _ChunkedLogProbFunction"),
        (utils, "maybe_gather_lm_head_ctx", None, "maybe_gather_lm_head_ctx"),
    ],
)
def test_a_later_trl_with_other_seams_is_refused_whole(owner, name, value, message):
    with pytest.MonkeyPatch.context() as edits:
        edits.setattr(trl, "__version__", "1.23.0")
        edits.delattr(owner, name) if value is None else edits.setattr(owner, name, value)
        before = seams()
        with pytest.raises(LoadError, match=rf"knows TRL 1.17.1 to 1.20, and TRL 1.23.0 differs: .*{message}"):
            patch_trl()
        assert seams() == before


@quickly
def test_a_later_trl_with_the_same_seams_is_served_with_a_warning(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.21.0.dev0")
    with pytest.warns(UserWarning, match="1.21.0.dev0 has the same seams"):
        patch_trl(warm_up=False).undo()


def test_a_real_earlier_trl_is_refused(tmp_path):
    earlier = Path(sys.prefix, "earlier-trl")
    if not earlier.is_dir():
        pytest.skip("`make test` installs TRL 1.16 for this")
    code = f"""
sys.path.insert(0, {str(earlier)!r})
import loss_head_adapters, pytest
with pytest.raises(loss_head_adapters.LoadError) as raised:
    loss_head_adapters.patch_trl()
print(raised.value)
"""
    assert "knows TRL 1.17.1 to 1.20, and TRL 1.16.0 differs" in run(code, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"memory_budget": "1GB"}, TypeError, "memory_budget must be a number"),
        ({"memory_budget": float("nan")}, ValueError, "memory_budget must not be negative"),
        ({"repo_id": "nobody"}, ValueError, "repo_id must name a Hub repository"),
        ({"snapshot": "nowhere"}, LoadError, "snapshot.json is missing"),
        ({"warmup": False}, TypeError, "warmup"),
    ],
)
def test_a_bad_argument_patches_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        patch_trl(**arguments)


def test_without_trl(monkeypatch):
    with monkeypatch.context() as edits, pytest.raises(LoadError, match="TRL does not import"):  # noqa: PT012
        edits.setitem(sys.modules, "trl", None)
        patch_trl()
