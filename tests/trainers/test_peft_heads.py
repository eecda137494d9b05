"""PEFT's LoRA and trainable tokens on the head of a patched model, against the stock model."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from harness import BF16, DEVICE, FP16, FP32
from loss_head_adapters import FallbackWarning, LoadError, score
from loss_head_adapters._logits import linear_function
from patching import compare, custom, is_deferred, no_logits, patched, plain_loss, step
from processes import SUPPORT, environment
from tiny import assert_same_tensors, assert_same_training, train, watching

peft = pytest.importorskip("peft")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]
quickly = pytest.mark.usefixtures("default_backend")

ON_HEAD = {"target_modules": ["q_proj", "lm_head"], "lora_alpha": 12}
LABELS = [label for label in tiny.batch()["labels"][0, 1:].tolist() if label > 0]
TOKENS = [1, *LABELS[:2], 156]


def lora(family="llama", tied=False, **options):
    return tiny.with_lora(tiny.model(family, tie_word_embeddings=tied), **ON_HEAD | options)


def with_second_adapter(model, **options):
    model.add_adapter("second", peft.LoraConfig(r=3, init_lora_weights=False, **ON_HEAD | options))
    model.base_model.set_adapter(["default", "second"])
    return model


def with_moved_tokens(model):
    """Trainable tokens start as the weight's own rows, where leaving them out would go unseen."""
    for name, value in model.named_parameters():
        if "trainable_tokens_delta" in name:
            value.data.normal_(0, 0.3)
    return model


def tokens(tied, ids=TOKENS, family="llama"):
    indices = ids if tied else {"lm_head": ids}
    return with_moved_tokens(lora(family, tied, target_modules=["q_proj"], trainable_token_indices=indices))


def tokens_alone():
    config = peft.TrainableTokensConfig(token_indices=TOKENS, task_type="CAUSAL_LM")
    return with_moved_tokens(peft.get_peft_model(tiny.model(tie_word_embeddings=True), config))


def merged(model):
    model.merge_adapter()
    return model.requires_grad_()


def disabled(model):
    model.base_model.disable_adapter_layers()
    model.get_base_model().model.norm.requires_grad_()
    return model


# Each model, and the width of the low-rank term that the kernels must be given.
HEADS = {
    "lora": (lora, 4),
    "tied": (lambda: lora(tied=True), 4),
    "tied to the embedding's": (
        lambda: lora(tied=True, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True),
        4,
    ),
    "only on the head": (lambda: lora(target_modules=["lm_head"]), 4),
    "dropout and rslora": (lambda: lora(lora_dropout=0.4, use_rslora=True), 4),
    "two biases": (lambda: lora("phi", lora_bias=True), 4),
    "scaled logits": (lambda: lora("cohere"), 4),
    "a head that learns too": (lambda: lora().requires_grad_(), 4),
    "two adapters": (lambda: with_second_adapter(lora(lora_dropout=0.2), lora_dropout=0.5), 7),
    "one of two adapters": (lambda: with_second_adapter(lora(), target_modules=["v_proj"]), 4),
    "merged": (lambda: merged(lora()), 0),
    "merged dora": (lambda: merged(lora(use_dora=True)), 0),
    "disabled": (lambda: disabled(lora()), 0),
    "disabled while merged": (lambda: disabled(merged(lora())), 0),
    "tokens": (lambda: tokens(tied=False, family="phi"), 4),
    "tied tokens": (lambda: tokens(tied=True), 4),
    "tokens alone": (tokens_alone, 4),
    "tokens of a head that learns": (lambda: tokens(tied=True).requires_grad_(), 0),
    "merged tokens": (lambda: merged(tokens_alone()), 0),
    "disabled tokens": (lambda: disabled(tokens(tied=True)), 0),
}


@quickly
@pytest.mark.parametrize("name", HEADS)
def test_a_head_gets_its_stock_loss_and_gradients_without_logits(name):
    build, rank = HEADS[name]
    stock, expected = step(build())
    with watching(patched(model := build())) as calls, no_logits():
        ours, gradients = step(model)
    [(_, options)] = calls
    assert (is_deferred(ours.logits), options["low_rank"][1].shape[1] if "low_rank" in options else 0) == (True, rank)
    torch.testing.assert_close(ours.loss, stock.loss, rtol=1e-5, atol=1e-5)
    assert_same_tensors(gradients, expected)


def test_on_triton():
    assert is_deferred(compare(lora(lora_dropout=0.2))[1].logits)


def test_the_warm_up_leaves_nothing_to_compile(tmp_path):
    if pytest.importorskip("triton").__version__.startswith("3.4."):
        pytest.skip("this Triton has no step to watch before its compiler")
    command = [sys.executable, SUPPORT / "peft_steps.py"]
    process = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout.splitlines()[-1])
    assert (report["warm-up"] > 0, report["served"], report["steps"]) == (True, 24, [])


@quickly
def test_more_tokens_than_a_low_rank_term_holds():
    options = {"target_modules": ["q_proj"], "trainable_token_indices": list(range(513))}
    model = with_moved_tokens(tiny.with_lora(tiny.model(vocab_size=520, tie_word_embeddings=True), **options))
    assert is_deferred(compare(model)[1].logits)


@quickly
@pytest.mark.parametrize("build", [lambda: lora(tied=True, lora_dropout=0.2), tokens_alone], ids=["lora", "tokens"])
def test_under_the_trainer(build, tmp_path):
    expected = train(tiny.trainer("plain", build(), tmp_path, gradient_accumulation_steps=2))
    with patched(model := build()) as patch, no_logits():
        assert_same_training(train(tiny.trainer("plain", model, tmp_path, gradient_accumulation_steps=2)), expected)
    assert (patch.stats.served, patch.stats.declined) == (6, {})


@quickly
@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_on_a_16_bit_model(autocast):
    model = with_second_adapter(tiny.with_lora(tiny.model().to(BF16), **ON_HEAD))
    assert model.get_output_embeddings().lora_B["default"].weight.dtype == FP32
    with torch.autocast(DEVICE.type, BF16, enabled=autocast):
        stock, expected = step(model)
        with patched(model), no_logits():
            ours, gradients = step(model)
    torch.testing.assert_close(ours.loss, stock.loss, rtol=5e-3, atol=0)
    assert_same_tensors(gradients, expected, error=5e-2)


class HeadAlone(tiny.transformers.LlamaForCausalLM):
    """Gives its embeddings straight to its head, so that the head's is the only rounding."""

    def forward(self, input_ids, **_):
        return tiny.transformers.modeling_outputs.CausalLMOutput(
            logits=self.lm_head(self.model.embed_tokens(input_ids))
        )


def head_alone(dtype, adapter_dtype=FP32, **options):
    base = tiny.model(num_hidden_layers=1).to(dtype)
    base.__class__ = HeadAlone
    base.model.embed_tokens.weight.data.normal_()
    model = with_moved_tokens(tiny.with_lora(base, **options))
    for value in model.parameters():
        value.data = value.data.to(adapter_dtype) if value.requires_grad else value.data
    return model


def logits_in_fp64(model, ids, autocast=None):
    """Returns the logits of the head with its adapter merged. Autocast rounds the operands and nothing else."""

    def wide(value):
        return value.to(autocast or value.dtype).double()

    head, hidden = model.get_output_embeddings(), wide(model.get_input_embeddings()(ids))
    if hasattr(head, "token_adapter"):
        return hidden @ wide(head.token_adapter.get_merged_weights(["default"])).T
    first, second, scaling = head.lora_A["default"], head.lora_B["default"], head.scaling["default"]
    logits = hidden @ (wide(head.base_layer.weight) + scaling * wide(second.weight) @ wide(first.weight)).T
    return logits if second.bias is None else logits + scaling * second.bias.double()


HEAD_LORA = {"target_modules": ["lm_head"], "lora_alpha": 13}
HEAD_TOKENS = {"trainable_token_indices": {"lm_head": list(range(0, tiny.VOCAB, 2))}}
# The head's dtype, the adapter's, autocast's, and the adapter.
IN_16_BITS = {
    "tokens": (BF16, FP32, None, HEAD_TOKENS),
    "tokens in fp16": (FP16, FP32, None, HEAD_TOKENS),
    "tokens under autocast": (FP32, FP32, BF16, HEAD_TOKENS),
    "fp32 lora": (BF16, FP32, None, HEAD_LORA),
    "bf16 lora with a bias": (BF16, BF16, None, HEAD_LORA | {"lora_bias": True}),
    "lora under autocast": (BF16, FP32, BF16, HEAD_LORA),
    "wide lora under autocast": (BF16, FP32, BF16, HEAD_LORA | {"r": 300, "lora_alpha": 900}),
}


@quickly
@pytest.mark.parametrize("name", IN_16_BITS)
def test_an_adapted_head_rounds_no_part_of_a_logit(name):
    dtype, adapter_dtype, autocast, options = IN_16_BITS[name]
    model, ids = head_alone(dtype, adapter_dtype, **options), tiny.batch(rows=4)["input_ids"]
    expected = logits_in_fp64(model, ids, autocast)[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
        actual = score(model, {"input_ids": ids}, warm_up=False, strict=True).logprobs
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)
    learning = {key: value for key, value in model.named_parameters() if value.requires_grad and "lm_head" in key}
    gradients = (torch.autograd.grad(scores.sum(), list(learning.values())) for scores in (actual, expected))
    assert_same_tensors(*(dict(zip(learning, each)) for each in gradients), error=2e-2)


@quickly
def test_a_trainable_token_keeps_a_small_lead_over_a_large_logit():
    model = head_alone(BF16, trainable_token_indices={"lm_head": [3]})
    adapter = model.get_output_embeddings().token_adapter
    with torch.no_grad():
        model.get_input_embeddings().weight.zero_()[:, :2] = 1
        adapter.base_layer.weight.zero_()[4, 0] = 256
        adapter.trainable_tokens_delta["default"].zero_()[0, :2] = torch.tensor([256, 0.5])
    logprob = score(model, {"input_ids": torch.tensor([[2, 3]], device=DEVICE)}, warm_up=False).logprobs
    assert logprob.item() == pytest.approx(-math.log1p(math.exp(-0.5)), abs=1e-4)


@quickly
@pytest.mark.parametrize(("dtype", "shrink"), [(BF16, 1), (FP16, 1e-7)])
def test_a_teachers_fp32_lora_is_not_rounded(dtype, shrink):
    student, teacher, ids = tiny.model(), head_alone(dtype, **HEAD_LORA), tiny.batch()["input_ids"]
    head = teacher.get_output_embeddings()
    head.lora_A["default"].weight.data /= shrink
    head.lora_B["default"].weight.data *= shrink
    target, predicted = logits_in_fp64(teacher, ids).log_softmax(-1), student(ids).logits.double().log_softmax(-1)
    with patched(student), patched(teacher):
        own, taught = student(input_ids=ids).logits, teacher(input_ids=ids).logits
        divergence = linear_function("linear_jsd", own, teacher=taught, beta=0.0, reduction="none")
    expected = (target.exp() * (target - predicted)).sum(-1)
    torch.testing.assert_close(divergence.loss.double(), expected, atol=1e-4, rtol=0)


@quickly
def test_every_use_of_the_logits_sees_one_dropout():
    twice = custom(lambda logits, labels: plain_loss(logits[:1], labels[:1]) + plain_loss(logits, labels))
    twice = peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5, **ON_HEAD), twice)
    assert len(compare(twice)[2]) == 2
    stock, _ = step(model := lora(lora_dropout=0.5))
    with patched(model), pytest.warns(FallbackWarning, match="needs dense logits"):
        torch.testing.assert_close(step(model)[0].logits, stock.logits)


def hooked(part):
    model = lora()
    model.get_output_embeddings().get_submodule(part).register_forward_hook(lambda module, inputs, output: output * 2)
    return model


@quickly
def test_a_hook_before_the_logits_takes_effect():
    assert is_deferred(compare(hooked("lora_A.default"))[1].logits)


@quickly
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: with_second_adapter(lora(), use_dora=True), "it has DoRA"),
        (lambda: lora(alora_invocation_tokens=LABELS[:1]), "its LoRA is a ALoraLinearVariant"),
        (lambda: lora(r=513), "rank 513"),
        (lambda: hooked("lora_B.default"), "the hook"),
        (lambda: hooked("base_layer"), "the hook"),
        (lambda: lora().double(), "float64"),
        (
            lambda: peft.get_peft_model(tiny.model(), peft.LoHaConfig(target_modules=["lm_head"])),
            "loha.* and no nn.Linear",
        ),
    ],
)
def test_what_is_no_low_rank_term_keeps_the_stock_path(build, message):
    with pytest.warns(FallbackWarning, match=message):
        stock, ours, calls = compare(build())
    assert not calls
    torch.testing.assert_close(ours.logits, stock.logits)


@quickly
def test_a_batch_of_mixed_adapters_keeps_the_stock_path():
    model, inputs = lora().eval(), tiny.batch() | {"adapter_names": ["default", "__base__"]}
    expected = model(**inputs).loss
    with patched(model), pytest.warns(FallbackWarning, match="the hook"):
        torch.testing.assert_close(model(**inputs).loss, expected)


@quickly
def test_kernels_from_before_low_rank_refuse_lora_and_serve_the_rest(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "loading/snapshot_53c4088.tar.xz", tmp_path, filter="data")
    for name in ("lora", "merged", "tied tokens"):
        stock, expected = step(model := HEADS[name][0]())
        logprobs = score(model, tiny.batch(), warm_up=False).logprobs
        with patched(model, snapshot=tmp_path, strict=True):
            if name == "lora":
                with pytest.raises(LoadError, match="too old for low_rank"):
                    step(model)
                continue
            ours, gradients = step(model)
            torch.testing.assert_close((ours.loss, score(model, tiny.batch()).logprobs), (stock.loss, logprobs))
        assert_same_tensors(gradients, expected)
