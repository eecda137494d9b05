"""TRL's real trainers, with and without `patch_trl`."""

import pytest
import torch

import tiny
from harness import DEVICE, FP32
from hub import REPO
from loss_head_adapters import patch_trl
from processes import SUPPORT, run
from tiny import assert_same_tensors, assert_same_training, called, train, watching
from trl_functions import left_as_found  # noqa: F401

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


@quickly
@pytest.mark.parametrize("name", RUNS)
def test_a_trainer_learns_what_it_learns_unpatched(name, tmp_path):
    expected = train(build(name, tmp_path))
    with watching(patch := patch_trl(warm_up=False)) as calls:
        assert_same_training(train(build(name, tmp_path)), expected)
    assert called(calls) == RUNS[name][-1]
    assert (patch.stats.served, patch.stats.declined) == (len(calls), {})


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
@pytest.mark.parametrize(
    ("options", "hinted"), [({}, False), ({"entropy_coef": 0.1}, True), ({"use_adaptive_entropy": True}, True)], ids=str
)
def test_grpo_says_when_it_has_an_entropy_bonus(options, hinted, tmp_path):
    with watching(patch_trl(warm_up=False, memory_budget="auto")) as calls:
        build("grpo-lora", tmp_path, max_steps=1, **options).train()
    # The first call scores the reference model, outside the loss.
    assert [keywords.get("differentiate") for _, keywords in calls] == [None, ("entropy",) if hinted else None]
    assert [keywords["memory_budget"] == "auto" for _, keywords in calls] == [False, True]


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
sys.path.append({str(SUPPORT)!r})
import loss_head_adapters, tiny
def trained(): return tiny.train(tiny.trainer("SFT", tiny.model(), ".", max_steps=2))
expected = trained()
patch = loss_head_adapters.patch_trl({REPO!r}, timeout=float("inf"), strict=True, warm_up=False)
with tiny.watching(patch) as calls:
    tiny.assert_same_training(trained(), expected)
print(patch.loaded.source, patch.loaded.revision, patch.loaded.kernels._module.__name__ != "loss_head", len(calls))
"""
    assert run(code, tmp_path, HF_ENDPOINT=hub.url).splitlines()[-1] == f"hub {commit} True 2"
    assert hub.downloads()


@pytest.mark.parametrize(("name", "count"), [("sft", 3), ("distillation", 4)])
@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_a_uniform_loss_takes_one_pass_when_its_logits_do_not_fit(name, count, gemms, monkeypatch, tmp_path):
    monkeypatch.setattr("loss_head_adapters._loading.loaded.expects_triton", lambda: False)
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: False)  # Or TRL's head would stay.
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
