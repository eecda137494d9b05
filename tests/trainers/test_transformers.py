"""Which losses `patch_transformers` serves, on real models, and which keep the stock path."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tiny
from harness import DEVICE, FP32
from loss_head_adapters import FallbackWarning, LoadError
from patching import compare, custom, gradients_of, is_deferred, patched, plain_loss, step
from tiny import assert_same_tensors, called, transformers, watching

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")

EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
# Each family's configuration, and what the kernels must be told.
FAMILIES = {
    "llama": ({}, {}),
    "qwen3": ({"head_dim": 8, "tie_word_embeddings": True}, {}),
    "mistral": ({}, {}),
    "gemma2": ({"head_dim": 8, "final_logit_softcapping": 2.0}, {"softcap": 2.0}),
    "gemma3_text": ({"head_dim": 8, "final_logit_softcapping": 3.0}, {"softcap": 3.0}),
    "recurrent_gemma": (
        {"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 0.5, "attention_window_size": 8},
        {"softcap": 0.5},
    ),
    "cohere": ({"logit_scale": 0.5}, {"logit_scale": 0.5}),
    "granite": ({"logits_scaling": 4.0}, {"logit_scale": 0.25}),
    "falcon_h1": ({"lm_head_multiplier": 0.3, "mamba_d_ssm": 64, **MAMBA}, {"logit_scale": 0.3}),
    "phi": ({}, {"bias": True}),
    "gptj": ({"rotary_dim": 4}, {"bias": True}),
    "gpt2": ({}, {}),
    "gpt_neox": ({}, {}),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 16}, {}),
    "mixtral": ({"num_local_experts": 4, **EXPERTS}, {}),
    "qwen3_moe": ({"num_experts": 4, "moe_intermediate_size": 16, **EXPERTS}, {}),
    "mamba": ({"state_size": 4}, {}),
    # These two take their own way to the loss: without `loss_function`, and through a module around the head.
    "bart": ({"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48, "init_std": 0.2}, {}),
    "bert": ({"is_decoder": True}, {"bias": True}),
}


@quickly
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_its_stock_loss_and_gradients_without_logits(family):
    config, told = FAMILIES[family]
    model = tiny.model(family, **config)
    if told.get("bias"):
        nn.init.normal_(model.get_output_embeddings().bias)
    stock, ours, [(name, options)] = compare(model)
    assert (name, is_deferred(ours.logits), type(ours)) == ("linear_cross_entropy", True, type(stock))
    assert list(ours) == list(stock)
    options["bias"] = options["bias"] is not None
    expected = {"softcap": None, "logit_scale": 1.0, "bias": False} | told
    assert {key: options[key] for key in expected} == pytest.approx(expected)


@quickly
def test_a_bias_after_the_head_which_may_learn():
    model = tiny.bart()
    assert is_deferred(compare(model)[1].logits)
    model.final_logits_bias = nn.Parameter(model.final_logits_bias)
    assert is_deferred(compare(model)[1].logits)


@quickly
def test_a_multimodal_model_that_picks_rows_by_its_attention_mask():
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
    audio |= {"num_mel_bins": 8, "max_source_positions": 4}
    config = transformers.Qwen2AudioConfig(audio_config=audio, text_config=dict(tiny.SIZES), audio_token_index=1)
    model, batch = transformers.Qwen2AudioForConditionalGeneration(config).to(DEVICE), tiny.batch()
    batch["input_ids"][:, 4:6], batch["attention_mask"] = 1, torch.ones_like(batch["labels"])
    batch["attention_mask"][0, :3] = 0
    sound = {"input_features": torch.randn(2, 8, 8), "feature_attention_mask": torch.ones(2, 8, dtype=torch.int64)}
    _, ours, calls = compare(model, **batch, **{name: value.to(DEVICE) for name, value in sound.items()})
    assert (is_deferred(ours.logits), called(calls)) == (True, {"linear_cross_entropy"})


def test_on_triton():
    model = tiny.model("gemma2", **FAMILIES["gemma2"][0])
    _, expected = step(model)
    with patched(model, strict=True, memory_budget=0) as patch:
        outputs, gradients = step(model)
    assert (patch.loaded.backend, is_deferred(outputs.logits)) == ("triton", True)
    assert_same_tensors(gradients, expected)


@quickly
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 37},
        {"num_items_in_batch": torch.tensor(37)},
        {"num_items_in_batch": torch.tensor(0.5)},
        {"shift_labels": tiny.batch(seed=1)["labels"]},
        {"ignore_index": 7, "labels": tiny.batch()["labels"].masked_fill(tiny.batch()["labels"] < 0, 7)},
        {"logits_to_keep": 4, "labels": tiny.batch()["labels"][:, -4:]},
        {"return_dict": False, "use_cache": False},
    ],
    ids=lambda inputs: next(iter(inputs)),
)
def test_the_arguments_of_the_loss(inputs):
    stock, ours, calls = compare(tiny.model(), **inputs)
    assert len(calls) == 1
    assert (is_deferred(ours[1]), len(ours)) == (True, len(stock))


@quickly
def test_labels_by_position_and_no_scored_token():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    before = list(inspect.signature(model.forward).parameters).index("labels")
    with patched(model):
        outputs = model(ids, *[None] * (before - 1), torch.full_like(ids, -100))
    outputs.loss.backward()
    assert (outputs.loss.item(), is_deferred(outputs.logits)) == (0, True)
    assert not any(value.grad.any() for value in model.parameters())


@quickly
@pytest.mark.parametrize("count", [0, 0.0, torch.tensor(0), torch.tensor([0.0])], ids=repr)
def test_no_scored_token_and_a_count_of_zero(count):
    model = tiny.model()
    with patched(model):
        outputs, gradients = step(model, labels=torch.full_like(tiny.batch()["labels"], -100), num_items_in_batch=count)
    assert outputs.loss.item() == 0
    assert not any(gradient.any() for gradient in gradients.values())


def written_into(logits, labels):
    doubled = logits * 2
    logits[..., :2] = -5.0
    return plain_loss(logits, labels) + plain_loss(doubled, labels)


def with_a_metric(logits, labels):
    with torch.no_grad():
        assert logits.argmax(-1).shape == labels.shape
    return plain_loss(logits, labels)


BIAS = torch.arange(160.0, device=DEVICE).sin()
SERVED = {
    "biased": lambda z, y: plain_loss((z / 2 + BIAS).tanh() * 3, y),
    "biased-twice-and-unpadded": lambda z, y: plain_loss((z + BIAS[None])[..., :150] * 2 + BIAS[10:], y.clamp(max=149)),
    "unpadded-and-biased": lambda z, y: plain_loss(z[..., :150] + BIAS[:150], y.clamp(max=149)),
    "masked": lambda z, y: plain_loss(z[:, 1:][y[:, 1:] % 3 != 0], y[:, 1:][y[:, 1:] % 3 != 0]),
    "masked-positions": lambda z, y: plain_loss(z[..., y[0] > 50, :], y[:, y[0] > 50]),
    "masked-to-nothing": lambda z, y: plain_loss(z[y > 999], y[y > 999], reduction="sum") + plain_loss(z, y),
    "shifted": lambda z, y: nn.CrossEntropyLoss()(z[..., :-1, :].contiguous().view(-1, 160), y[:, 1:].flatten()),
    "unpadded": lambda z, y: plain_loss(z[..., :150], y.clamp(max=149)),
    "scaled-after-the-cap": lambda z, y: plain_loss(0.5 * torch.mul((z.to(FP32) / 3).tanh(), 4.0), y),
    "smoothed": lambda z, y: plain_loss(z, y, label_smoothing=0.2),
    "per-token": lambda z, y: (plain_loss(z.flatten(0, 1), y, reduction="none") * y.flatten() / 999).sum(),
    "mean-changed-in-place": lambda z, y: plain_loss(z, y).mul_(2),
    "sum-changed-in-place": lambda z, y: plain_loss(z, y, reduction="sum").div_(9),
    "per-token-changed-in-place": lambda z, y: plain_loss(z, y, reduction="none").mul_(2).mean(),
    "divided-by-a-tensor": lambda z, y: plain_loss(z / torch.tensor(2.0), y),
    "divided-in-place": lambda z, y: plain_loss(z.div_(2), y),
    "transposed": lambda z, y: functional.cross_entropy(z.mT, y),
    "with-a-metric": with_a_metric,
    "with-a-z-loss": lambda z, y: plain_loss(z, y) + z.logsumexp(-1).square().mean(),
}
UNSERVED = {
    "add": lambda z, y: plain_loss(z + torch.arange(9 * 160, device=DEVICE).view(9, 160).sin(), y),
    "add of a number": lambda z, y: plain_loss(1.0 + z, y),
    "index of columns": lambda z, y: plain_loss(z[..., BIAS > -0.9], y.clamp(max=99)),
    "add after the cap": lambda z, y: plain_loss(z.tanh() + BIAS, y),
    "sigmoid": lambda z, y: plain_loss(9 * torch.sigmoid(z / 2), y),
    "mul": lambda z, y: plain_loss(z * -1.0, y),
    "tanh": lambda z, y: plain_loss(z.tanh().tanh(), y),
    "tanh_": lambda z, y: (torch.tanh_(z), plain_loss(z, y))[1],
    "_log_softmax of later columns": lambda z, y: plain_loss(z[..., 1:], y.clamp(max=158)),
    "fill_": written_into,
    "cat": lambda z, y: plain_loss(torch.cat([z, z], -1), y),
    "nll_loss_forward with weights": lambda z, y: plain_loss(z, y, weight=torch.arange(160.0, device=DEVICE)),
}


@quickly
@pytest.mark.parametrize("name", SERVED)
def test_a_loss_written_by_hand(name):
    stock, expected = step(model := custom(SERVED[name]))
    with watching(patched(model, logits="never")) as calls:
        for _ in range(2):
            calls.clear()
            ours, gradients = step(model)
            torch.testing.assert_close(ours.loss, stock.loss, rtol=1e-5, atol=1e-5)
            assert_same_tensors(gradients, expected)
    is_per_token = name.startswith(("per-token", "with-a")) or name == "masked-to-nothing"
    assert [function for function, _ in calls] == ["linear_logprobs" if is_per_token else "linear_cross_entropy"]


def assert_stock_with_one_warning(model, message):
    stock, expected = step(model)
    with pytest.warns(FallbackWarning, match=message) as caught, watching(patched(model)) as calls:  # noqa: PT031
        for _ in range(2):
            calls.clear()
            ours, gradients = step(model)
            torch.testing.assert_close((ours.loss, ours.logits), (stock.loss, stock.logits))
            assert_same_tensors(gradients, expected)
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert not calls
    with patched(model, strict=True), pytest.raises(LoadError, match=message):
        step(model)


@quickly
@pytest.mark.parametrize("name", UNSERVED)
def test_an_unknown_transform_keeps_the_stock_path(name):
    assert_stock_with_one_warning(custom(UNSERVED[name]), f"{name.split()[0]} needs dense logits")


@quickly
def test_losses_at_two_scales_keep_the_stock_path():
    model = custom(lambda z, y: plain_loss(z, y) + plain_loss(z * 2, y))
    assert_stock_with_one_warning(model, "at two scales")


class Compressed(torch.Tensor):
    """As torchao's weights are, a tensor of another class inside an ordinary `nn.Linear`."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def quantised(model):
    model.cpu().lm_head.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    model.lm_head = torch.ao.nn.qat.Linear.from_float(model.lm_head).apply(torch.ao.quantization.disable_observer)
    return model.to(DEVICE)


def compressed(model):
    weight = model.lm_head.weight.detach().as_subclass(Compressed)
    del model.lm_head.weight
    model.lm_head.weight = weight
    return model


def hooked(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.clamp(max=1))
    return model


@quickly
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda model: tiny.with_lora(model, target_modules=["lm_head"], use_dora=True), "DoRA"),
        (quantised, "qat.*Linear with a forward of its own"),
        (compressed, "a Compressed of torch.float32"),
        (lambda model: model.double(), "torch.float64"),
        (hooked, "clamp needs dense logits"),
    ],
)
def test_a_head_that_cannot_be_served_keeps_the_stock_path(alter, message):
    assert_stock_with_one_warning(alter(tiny.model()), message)


@quickly
def test_a_hook_and_a_loss_function_of_the_programs_own_are_served():
    model = tiny.model()
    model.loss_function = lambda logits, labels, **_: plain_loss(logits, labels)
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: out / 2 if m is model.lm_head else None):
        [(_, options)] = compare(model)[2]
    assert options["logit_scale"] == 0.5


@quickly
def test_a_replaced_cross_entropy_keeps_the_stock_path(monkeypatch):
    theirs = functional.cross_entropy
    monkeypatch.setattr(functional, "cross_entropy", lambda *args, **kwargs: 2 * theirs(*args, **kwargs))
    assert_stock_with_one_warning(tiny.model(), "has replaced torch's cross_entropy")


@quickly
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_whole_model_inside_a_checkpoint_is_served(is_reentrant):
    model = tiny.model()

    def gradients():
        model.zero_grad()
        factor = torch.ones((), device=DEVICE, requires_grad=True)
        checkpoint(
            lambda x: x * model(**tiny.batch(), use_cache=False).loss, factor, use_reentrant=is_reentrant
        ).backward()
        return gradients_of(model)

    expected = gradients()
    with patched(model, strict=True, logits="never"):
        assert_same_tensors(gradients(), expected)


@quickly
def test_a_head_inside_a_checkpoint_keeps_the_stock_path():
    class Chunked(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            pairs = zip(self.model(input_ids).last_hidden_state, labels)
            losses = (checkpoint(lambda x, y: plain_loss(self.lm_head(x), y), *p, use_reentrant=False) for p in pairs)
            return transformers.modeling_outputs.CausalLMOutput(loss=sum(losses))

    model = tiny.model()
    model.__class__ = Chunked
    assert_stock_with_one_warning(model, "inside a checkpoint")


@quickly
def test_a_batch_of_mixed_adapters_keeps_the_stock_path():
    model = tiny.with_lora(tiny.model(), modules_to_save=["lm_head"]).eval()
    inputs = tiny.batch() | {"adapter_names": ["default", "__base__"]}
    expected = model(**inputs)
    with patched(model), pytest.warns(FallbackWarning, match="the hook"):
        torch.testing.assert_close(model(**inputs).loss, expected.loss)


@quickly
def test_a_head_that_peft_ties_to_a_saved_embedding():
    options = {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}
    assert is_deferred(compare(tiny.with_lora(tiny.model(tie_word_embeddings=True), **options))[1].logits)


@quickly
def test_a_real_z_loss_is_served():
    model = tiny.model("bamba", z_loss_coefficient=0.1, attn_layer_indices=[1], **MAMBA)
    assert is_deferred(compare(model)[1].logits)


@quickly
def test_a_gradient_is_never_dropped_in_someone_elses_function():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            ctx.save_for_backward(logits)
            return logits.square().mean()

        @staticmethod
        def backward(ctx, gradient):
            (logits,) = ctx.saved_tensors
            return gradient * 2 * logits / logits.numel()

    model = custom(lambda logits, labels: plain_loss(logits, labels) + Fused.apply(logits))
    assert_stock_with_one_warning(model, "needs dense logits")


@quickly
def test_logits_that_a_model_kept_can_be_read_later():
    kept = []
    model = custom(lambda logits, labels: (kept.append(logits), plain_loss(logits, labels))[1])
    compare(model)
    assert torch.equal(kept[0].argmax(-1), kept[1].argmax(-1))
