"""PEFT's LoRA and trainable tokens on the head, under the trainers that use TRL's fused head.

TRL takes neither, so the reference is stock TRL with a head whose weight has the adapter added to it.
"""

import contextlib
import copy
import io
import pickle

import pytest
import torch

import tiny
import trl_runs
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from patching import is_deferred, patched, plain_loss
from tiny import assert_same_training
from trl_functions import left_as_found  # noqa: F401
from trl_runs import CE, JSD, LOGPROBS, serving, student, train, with_summed_weight

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]

LORA = {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 6}
TOKENS = {"trainable_token_indices": [3, 7, 20]}
TIED = {"tie_word_embeddings": True}
# The trainer, its student, its options, and the function that it must reach.
RUNS = {
    "sft": ("SFT", {"lora": LORA, "family": "phi"}, {"gradient_checkpointing": True}, CE),
    "sft-tied": ("SFT", {"lora": LORA, **TIED}, {}, CE),
    "sft-tokens": ("SFT", {"lora": TOKENS, **TIED}, {}, CE),
    "dpo": ("DPO", {"lora": LORA}, {}, LOGPROBS),
    "kto": ("KTO", {"lora": LORA}, {}, LOGPROBS),
    "grpo": ("GRPO", {"lora": LORA}, {"beta": 0.1}, LOGPROBS),
    "rloo": ("RLOO", {"lora": LORA}, {}, LOGPROBS),
    "distillation": ("Distillation", {"lora": LORA}, {"beta": 0.5}, JSD),
}


def build(name, folder, prepare=lambda model: model, **more):
    kind, config, options, _ = RUNS[name]
    teacher = tiny.model(seed=1) if kind == "Distillation" else None
    options = {"max_steps": 2, "gradient_accumulation_steps": 2, **options, **more}
    return tiny.trainer(kind, prepare(student(**config)), folder, teacher=teacher, **options)


@pytest.mark.parametrize("name", RUNS)
def test_the_adapter_learns(name, tmp_path):
    expected = train(build(name, tmp_path, with_summed_weight))
    with serving({RUNS[name][-1]}, makes_logits=RUNS[name][0] not in ("SFT", "DPO", "KTO")):  # The others sample.
        assert_same_training(train(build(name, tmp_path)), expected)
    assert all(move.any() for key, move in expected[1].items() if "lm_head" in key or "tokens" in key)


@pytest.mark.usefixtures("compiling_keeps_fp32")
def test_a_compiled_model_keeps_its_adapter(tmp_path):
    options = {"max_steps": 1, "gradient_accumulation_steps": 1}
    expected = train(build("sft-tied", tmp_path, with_summed_weight, **options))
    with serving({CE}, makes_logits=True):
        assert_same_training(train(build("sft-tied", tmp_path, torch_compile_backend="eager", **options)), expected)
    torch.compiler.reset()


def test_dropout_and_disabled_and_merged_adapters(tmp_path):
    def check():
        torch.manual_seed(1)
        ours = model(**batch, fused_lm_head=True).log_probs[is_scored]
        torch.manual_seed(1)
        hidden = inner.model(batch["input_ids"]).last_hidden_state[:, :-1][is_scored]
        expected = -torch.nn.functional.cross_entropy(inner.lm_head(hidden), labels[is_scored], reduction="none")
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
        return ours.sum().item()

    model, batch = student(lora={**LORA, "target_modules": ["lm_head"], "lora_dropout": 0.5}), tiny.batch()
    inner, labels = model.get_base_model(), batch["labels"][:, 1:]
    is_scored = labels != -100
    with serving({LOGPROBS}, makes_logits=True):
        tiny.trainer("SFT", model, tmp_path)
        model.train()
        dropped = check()
        model.eval()
        adapted = check()
        with model.disable_adapter():
            assert len({dropped, adapted, check()}) == 3
        model.merge_adapter()
        assert check() == pytest.approx(adapted, rel=1e-5)


def test_the_adapter_is_never_dropped_once_the_patch_is_undone(tmp_path):
    with patch_trl(warm_up=False):
        trainer = build("sft-tied", tmp_path)
    for model in (trainer.model, copy.deepcopy(trainer.model)):
        with pytest.raises(LoadError, match="patch_trl has been undone"):
            model(**tiny.batch(), fused_lm_head=True)
    with serving({CE}):
        trainer.train()
    with pytest.raises(ValueError, match="Applying a PEFT adapter to `lm_head` is not supported"):
        tiny.trainer("SFT", trainer.model, tmp_path)
    merged = trainer.model.merge_and_unload()
    assert merged(**tiny.batch(), fused_lm_head=True).loss > 0

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            """Older releases of `kernels` put modules of a local class, which cannot be pickled, in every model."""
            return "kernel" if type(value).__qualname__.startswith("_create_func_module.") else None

    Pickler(file := io.BytesIO()).dump(merged.get_output_embeddings)
    assert b"get_output_embeddings" in file.getvalue()
    assert b"loss_head" not in file.getvalue()


def test_beside_patch_transformers(tmp_path):
    with patched(model := student(lora=LORA), strict=True) as patch, serving({CE}):
        tiny.trainer("SFT", model, tmp_path, max_steps=1).train()
        assert is_deferred(model(**tiny.batch()).logits)
    assert patch.stats.served == 1


def test_what_cannot_be_served_is_refused_with_its_reason(tmp_path):
    with patch_trl(warm_up=False):
        with pytest.raises(LoadError, match=r"would drop the adapter: .*DoRA"):
            tiny.trainer("DPO", student(lora={**LORA, "use_dora": True}), tmp_path)
        with pytest.raises(ValueError, match="cast_lm_head_to_fp32=True` is not supported"):
            build("grpo", tmp_path, cast_lm_head_to_fp32=True)
        trainer = build("sft-tied", tmp_path)
        with pytest.raises(LoadError, match=r"would drop the adapter: .*float64"):
            trainer.model.double()(**tiny.batch(), fused_lm_head=True)


@pytest.mark.parametrize("how", ["add_adapter", "after the trainer"])
def test_an_adapter_that_trl_does_not_look_for_learns_too(how, tmp_path):
    import peft

    config = peft.LoraConfig(init_lora_weights=False, **LORA)
    with serving({CE}):
        if how == "add_adapter":
            (model := tiny.model()).add_adapter(config)
            trainer = tiny.trainer("SFT", model, tmp_path, max_steps=1)
        else:
            trainer = tiny.trainer("SFT", tiny.with_lora(tiny.model()), tmp_path, max_steps=1)
            trainer.model.add_adapter("head", config)
            trainer.model.set_adapter("head")
        moves = [move for key, move in train(trainer)[1].items() if "lm_head.lora" in key]
    assert [bool(move.any()) for move in moves] == [True, True]


@pytest.mark.parametrize("calls_the_head", [False, True])
def test_a_subclass_that_reads_the_heads_weight_is_refused(calls_the_head, tmp_path):
    class OwnHead(trl_runs.classes("SFT")[0]):
        def compute_loss(self, model, inputs, **_):
            inner, ids = model.get_base_model(), inputs["input_ids"]
            hidden, head = inner.model(ids).last_hidden_state, inner.get_output_embeddings()
            return plain_loss(head(hidden) if calls_the_head else hidden @ head.weight.T, ids)

    refused = pytest.raises(LoadError, match="adapter on the head gets no gradient, because OwnHead")
    with patch_trl(warm_up=False), pytest.warns(FallbackWarning) if calls_the_head else refused:
        trainer = build("sft-tied", tmp_path)
        trainer.__class__ = OwnHead
        assert all(move.any() for key, move in train(trainer)[1].items() if "lm_head" in key)


def test_a_teacher_keeps_its_adapter(tmp_path):
    def distil(teacher):
        return train(tiny.trainer("Distillation", student(), tmp_path, teacher=teacher, max_steps=1))

    expected = distil(student(seed=1, lora=LORA).merge_and_unload())
    with serving({JSD}, makes_logits=True):
        assert_same_training(distil(student(seed=1, lora=LORA)), expected)


def test_an_offloaded_head_keeps_its_adapter(tmp_path):
    from accelerate.hooks import attach_align_device_hook

    model, batch = student(lora=LORA).eval(), tiny.batch()
    with serving({LOGPROBS}), torch.no_grad():
        tiny.trainer("SFT", model, tmp_path)
        expected = model(**batch, fused_lm_head=True).loss
        attach_align_device_hook(model.get_base_model().lm_head, execution_device=model.device, offload=True)
        torch.testing.assert_close(model(**batch, fused_lm_head=True).loss, expected)


@pytest.mark.parametrize("kind", ["SFT", "GKD"])
def test_activation_offloading_and_its_hooks_on_the_head(kind, tmp_path, monkeypatch):
    """TRL's offloader needs an accelerator. Without one, only its hooks are real."""

    class Idle(contextlib.nullcontext):
        def __init__(self, *_, **__):
            super().__init__()

        def update_model_params(self, model):
            pass

    def run(**options):
        return train(trl_runs.trainer(kind, student(lora=LORA), tmp_path, max_steps=1, **options))

    if not torch.cuda.is_available():
        monkeypatch.setattr("trl.models.activation_offloading.OffloadActivations", Idle)
    with serving({CE if kind == "SFT" else JSD}):
        assert_same_training(run(activation_offloading=True), run())
