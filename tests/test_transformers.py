"""Real transformers models, with and without `patch_transformers`."""

import copy
import gc
import inspect
import io
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tiny
from harness import BF16, DEVICE, FP32, relative_error
from loss_head_adapters import FallbackWarning, LoadError, patch_transformers
from tiny import assert_same_tensors, assert_same_training, called, train, transformers, watching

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


def step(model, **inputs):
    """The outputs and gradients, with the same dropout each time."""
    model.zero_grad()
    torch.manual_seed(0)
    outputs = model(**tiny.batch() | inputs)
    (outputs[0] * 3).backward()
    return outputs, {name: value.grad.clone() for name, value in model.named_parameters() if value.grad is not None}


def patched(model, **options):
    return patch_transformers(model, warm_up=False, **options)


def compare(model, **inputs):
    """Returns the patched outputs and the calls of the kernels."""
    stock, expected = step(model, **inputs)
    with watching(patched(model)) as calls:
        ours, gradients = step(model, **inputs)
    torch.testing.assert_close(ours[0], stock[0], rtol=1e-5, atol=1e-5)
    assert_same_tensors(gradients, expected)
    return stock, ours, calls


@quickly
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gets_its_stock_loss_and_gradients_without_logits(family):
    config, told = FAMILIES[family]
    model = tiny.model(family, **config)
    if told.get("bias"):
        nn.init.normal_(model.get_output_embeddings().bias)
    stock, ours, [(name, options)] = compare(model)
    assert (name, ours.logits, type(ours)) == ("linear_cross_entropy", None, type(stock))
    assert list(ours) == [key for key in stock if key != "logits"]
    options["bias"] = options["bias"] is not None
    expected = {"softcap": None, "logit_scale": 1.0, "bias": False} | told
    assert {key: options[key] for key in expected} == pytest.approx(expected)


def test_on_triton():
    model = tiny.model("gemma2", **FAMILIES["gemma2"][0])
    _, expected = step(model)
    with patched(model, strict=True, memory_budget=0) as patch:
        outputs, gradients = step(model)
    assert (patch.loaded.backend, outputs.logits) == ("triton", None)
    assert_same_tensors(gradients, expected)


@quickly
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 37},
        {"num_items_in_batch": torch.tensor(37)},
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
    assert ours == (ours[0], None) if isinstance(stock, tuple) else ours.logits is None


@quickly
def test_labels_by_position_and_no_scored_token():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    before = list(inspect.signature(model.forward).parameters).index("labels")
    with patched(model):
        outputs = model(ids, *[None] * (before - 1), torch.full_like(ids, -100))
    outputs.loss.backward()
    assert (outputs.loss.item(), outputs.logits) == (0, None)
    assert not any(value.grad.any() for value in model.parameters())


class Custom(transformers.LlamaForCausalLM):
    """Stands for remote code: `finish` takes the logits and the labels to the loss."""

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return transformers.modeling_outputs.CausalLMOutput(loss=self.finish(logits, labels), logits=logits)


def custom(finish):
    model = tiny.model()
    model.__class__, model.finish = Custom, finish
    return model


def plain_loss(logits, labels, **options):
    return functional.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


def written_into(logits, labels):
    doubled = logits * 2
    logits[..., :2] = -5.0
    return plain_loss(logits, labels) + plain_loss(doubled, labels)


def with_a_metric(logits, labels):
    with torch.no_grad():
        assert logits.argmax(-1).shape == labels.shape
    return plain_loss(logits, labels)


SERVED = {
    "shifted": lambda z, y: nn.CrossEntropyLoss()(z[..., :-1, :].contiguous().view(-1, 160), y[:, 1:].flatten()),
    "unpadded": lambda z, y: plain_loss(z[..., :150], y.clamp(max=149)),
    "scaled-after-the-cap": lambda z, y: plain_loss(0.5 * torch.mul((z.to(FP32) / 3).tanh(), 4.0), y),
    "smoothed": lambda z, y: plain_loss(z, y, label_smoothing=0.2),
    "per-token": lambda z, y: (plain_loss(z.flatten(0, 1), y, reduction="none") * y.flatten() / 999).sum(),
    "twice": lambda z, y: plain_loss(z[:1], y[:1]) + plain_loss(z[1:] * 2, y[1:]),
}
UNSERVED = {
    "add": lambda z, y: plain_loss(z + torch.arange(160, device=DEVICE) / 99, y),
    "radd": lambda z, y: plain_loss(1.0 + z, y),
    "sigmoid": lambda z, y: plain_loss(9 * torch.sigmoid(z / 2), y),
    "mul": lambda z, y: plain_loss(z * -1.0, y),
    "truediv": lambda z, y: plain_loss(z / torch.tensor(2.0), y),
    "tanh": lambda z, y: plain_loss(z.tanh().tanh(), y),
    "in-place div": lambda z, y: plain_loss(z.div_(2), y),
    "getitem": lambda z, y: plain_loss(z[..., 1:], y.clamp(max=158)),
    "setitem": written_into,
    "argmax": with_a_metric,
    "cat": lambda z, y: plain_loss(torch.cat([z, z], -1), y),
    "mT": lambda z, y: functional.cross_entropy(z.mT, y),
    "cross_entropy": lambda z, y: plain_loss(z, y, weight=torch.arange(160.0, device=DEVICE)),
    "logsumexp": lambda z, y: plain_loss(z, y) + z.logsumexp(-1).square().mean(),
}


@quickly
@pytest.mark.parametrize("name", SERVED)
def test_a_loss_written_by_hand(name):
    _, ours, calls = compare(custom(SERVED[name]))
    assert (ours.logits, called(calls)) == (None, {"linear_cross_entropy"})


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
    assert_stock_with_one_warning(custom(UNSERVED[name]), f"applies {name} to its logits")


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


def with_another_loss(model):
    model.loss_function = lambda logits, labels, **_: plain_loss(logits, labels)
    return model


@quickly
@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda model: tiny.with_lora(model, target_modules=["lm_head"]), "peft.*Linear with a forward of its own"),
        (quantised, "qat.*Linear with a forward of its own"),
        (compressed, "a Compressed of torch.float32"),
        (lambda model: model.double(), "torch.float64"),
        (hooked, "the hook hooked.*may need its logits"),
        (with_another_loss, "loss has been replaced"),
    ],
)
def test_a_head_that_cannot_be_served_keeps_the_stock_path(alter, message):
    assert_stock_with_one_warning(alter(tiny.model()), message)


@quickly
def test_a_global_hook_keeps_the_stock_path():
    model = tiny.model()
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: out / 2 if m is model.lm_head else None):
        assert_stock_with_one_warning(model, "the hook .* may need its logits")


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
    assert compare(tiny.with_lora(tiny.model(tie_word_embeddings=True), **options))[1].logits is None


@quickly
def test_a_real_z_loss_keeps_the_stock_path():
    model = tiny.model("bamba", z_loss_coefficient=0.1, attn_layer_indices=[1], **MAMBA)
    assert_stock_with_one_warning(model, "applies logsumexp")


@quickly
def test_a_gradient_is_never_dropped_in_someone_elses_function():
    class Fused(torch.autograd.Function):
        forward = staticmethod(lambda ctx, logits: logits.sum())

    model = custom(lambda logits, labels: plain_loss(logits, labels) + Fused.apply(logits))
    with patched(model), pytest.raises(LoadError, match="autograd Function"):
        step(model)
    assert isinstance(model.lm_head, nn.Linear)


@quickly
def test_logits_that_a_model_kept_say_how_to_get_them():
    kept = []
    model = custom(lambda logits, labels: (kept.append(logits), plain_loss(logits, labels))[1])
    with patched(model):
        step(model)
    with pytest.raises(LoadError, match=r"patch.logits\(\)"):
        kept[0].argmax()


@quickly
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "saved"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(options, patch_first):
    _, expected = step(tiny.with_lora(tiny.model(), **options))
    base = tiny.model()
    patch = patched(base) if patch_first else None
    model = tiny.with_lora(base, **options)
    with patch or patched(model):
        outputs, gradients = step(model)
    assert outputs.logits is None
    assert any("lm_head" in name for name in gradients) == bool(options)
    assert_same_tensors(gradients, expected)


@quickly
def test_the_head_is_the_one_in_place_now_and_its_hooks_fire_once():
    model, seen = tiny.model(), []
    with patched(model):
        model.resize_token_embeddings(200, mean_resizing=False)
        nn.init.zeros_(model.lm_head.weight)
        model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape))
        outputs, gradients = step(model)
    assert (outputs.logits, seen) == (None, [(2, 9, tiny.WIDTH)])
    assert outputs.loss.item() == pytest.approx(torch.tensor(200.0).log().item())
    assert gradients["lm_head.weight"].any()


@quickly
def test_a_head_that_accelerate_offloads():
    import accelerate

    model = tiny.model()
    with torch.no_grad():
        expected = model(**tiny.batch()).loss
        accelerate.cpu_offload(model, DEVICE)
        with patched(model):
            outputs = model(**tiny.batch())
    assert (model.lm_head.weight.is_meta, outputs.logits) == (True, None)
    torch.testing.assert_close(outputs.loss, expected)


@quickly
def test_autocast_with_an_fp32_head():
    model, seen = tiny.model(), []
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with patched(model), torch.autocast(DEVICE.type, BF16):
        outputs, gradients = step(model)
    hidden, weight = (value.detach().bfloat16().double() for value in (seen[0][:, :-1], model.lm_head.weight))
    expected = plain_loss(hidden @ weight.requires_grad_().T, tiny.batch()["labels"][:, 1:])
    assert outputs.loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert gradients["lm_head.weight"].dtype == FP32
    assert relative_error(gradients["lm_head.weight"], torch.autograd.grad(expected * 3, weight)[0]) < 6e-3


@quickly
def test_generation_and_calls_without_labels_are_untouched():
    model, ids = tiny.model().eval(), tiny.batch()["input_ids"]

    def results():
        return model(ids).logits, model.generate(ids, max_new_tokens=4, do_sample=False)

    expected, signature = results(), inspect.signature(model.forward)
    with watching(patch := patched(model)) as calls:
        torch.testing.assert_close(results(), expected, atol=0, rtol=0)
        whole = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(whole(ids, use_cache=False).logits, expected[0])
        assert inspect.signature(model.forward) == signature
        with patch.logits():
            assert torch.equal(model(**tiny.batch()).logits, expected[0])
        assert not calls
        assert model(**tiny.batch()).logits is None


@quickly
def test_another_thread_gets_logits_meanwhile():
    seen = []

    def finish(logits, labels):
        if labels is not None:
            thread = threading.Thread(target=lambda: seen.append(model(tiny.batch()["input_ids"]).logits))
            thread.start()
            thread.join()
            return plain_loss(logits, labels)
        return None

    model = custom(finish)
    assert compare(model)[1].logits is None
    assert torch.equal(*seen)


@quickly
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, {"label_smoothing_factor": 0.1}],
    ids=["plain", "accumulated", "smoothed"],
)
def test_the_trainer(options, tmp_path):
    expected = train(tiny.trainer("plain", tiny.model(), tmp_path, **options))
    with watching(patched(model := tiny.model())) as calls:
        assert_same_training(train(tiny.trainer("plain", model, tmp_path, **options)), expected)
    # The Trainer smooths by itself, and gives the model no labels.
    assert len(calls) == 3 * options.get("gradient_accumulation_steps", "label_smoothing_factor" not in options)


@quickly
@pytest.mark.parametrize("patch_first", [False, True])
def test_beside_accelerates_autocast(patch_first, tmp_path):
    trainer = tiny.trainer("plain", model := tiny.model(), tmp_path, bf16=True)
    patch = patched(model) if patch_first else None
    trainer.train()
    with patch or patched(model):
        assert model(**tiny.batch()).logits is None
        if patch_first:
            assert trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**tiny.batch()).logits is None
    assert model(**tiny.batch()).logits.dtype == FP32


@quickly
def test_the_trainer_gets_logits_only_where_it_needs_them(tmp_path):
    trainer, data = tiny.trainer("plain", tiny.model(), tmp_path), tiny.dataset("tokens", rows=6)
    expected, stock = trainer.predict(data), transformers.Trainer.prediction_step
    with watching(patched(trainer.model)) as calls:
        assert (trainer.predict(data).predictions == expected.predictions).all()
        assert not calls
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
        assert calls
        trainer.compute_metrics = lambda result: {"top": result.predictions.max()}
        assert trainer.evaluate(data)["eval_top"] == expected.predictions.max()
    gc.collect()
    assert transformers.Trainer.prediction_step is stock


@quickly
def test_the_seq2seq_trainer_gets_logits_to_smooth(tmp_path):
    options = tiny.arguments(tmp_path, predict_with_generate=True, label_smoothing_factor=0.1, generation_max_length=12)
    trainer = transformers.Seq2SeqTrainer(tiny.model(), transformers.Seq2SeqTrainingArguments(**options))
    expected = trainer.predict(data := tiny.dataset("tokens", rows=2))
    with patched(trainer.model):
        assert trainer.predict(data).metrics["test_loss"] == expected.metrics["test_loss"]


@quickly
@pytest.mark.parametrize("patch_first", [False, True])
def test_beside_trls_own_head(patch_first, tmp_path):
    pytest.importorskip("trl")
    expected, model = train(tiny.trainer("SFT", tiny.model(), tmp_path)), tiny.model()
    patch = patched(model) if patch_first else None
    trainer = tiny.trainer("SFT", model, tmp_path)
    with patch or patched(model):
        assert_same_training(train(trainer), expected)
        assert model(**tiny.batch()).logits is None


@quickly
def test_saving_and_copying(tmp_path):
    model = tiny.model("gpt2").eval()
    stock, keys, file = step(model)[0].loss, list(model.state_dict()), io.BytesIO()
    with patched(model):
        assert list(model.state_dict()) == keys
        model.save_pretrained(tmp_path)
        torch.save(model, file)
        twin = copy.deepcopy(model)
        nn.init.zeros_(model.lm_head.weight)
        assert twin(**tiny.batch()).logits is None
        torch.testing.assert_close(twin(**tiny.batch()).loss, stock)
    assert b"loss_head" not in file.getvalue()
    file.seek(0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for opened in (saved, torch.load(file, weights_only=False), twin):
        outputs = opened(**tiny.batch())
        assert outputs.logits is not None
        torch.testing.assert_close(outputs.loss, stock)


@quickly
def test_a_replica_for_data_parallel_runs_on_its_own_modules():
    with patched(model := tiny.model()):
        replica = model._replicate_for_data_parallel()
        replica._modules["lm_head"] = nn.Linear(tiny.WIDTH, tiny.VOCAB, bias=False, device=DEVICE)
        nn.init.zeros_(replica.lm_head.weight)
        outputs = replica(**tiny.batch())
    assert (outputs.logits, outputs.loss.item()) == (None, pytest.approx(torch.tensor(160.0).log().item()))


@quickly
@pytest.mark.parametrize("undone_first", [0, 1])
def test_two_patches_in_either_order(undone_first):
    model, budgets = tiny.model(), [1000, 2000]
    attributes = set(vars(model))
    patches = [patched(model, memory_budget=budget) for budget in budgets]
    with watching(patches[0]) as first, watching(patches[1]) as second:
        step(model)
        patches[undone_first].undo()
        patches[undone_first].undo()
        step(model)
    assert [options["memory_budget"] for _, options in second + first] == [2000, budgets[1 - undone_first]]
    assert set(vars(model)) == attributes


@quickly
def test_neither_a_step_nor_a_handle_keeps_memory():
    model, seen = tiny.model(), []
    model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(weakref.ref(inputs[0])))
    patch = patched(model)
    gc.disable()
    try:
        model(**tiny.batch())
        assert seen[0]() is None
    finally:
        gc.enable()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    patch.undo()


@quickly
@pytest.mark.parametrize("ran_unpatched", [False, True])
def test_a_compiled_model(ran_unpatched):
    model, graphs = tiny.model("gemma2", **FAMILIES["gemma2"][0]), []
    _, expected = step(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: (graphs.append(graph), graph.forward)[1])
    if ran_unpatched:
        step(compiled, use_cache=False)
        graphs.clear()
    with patched(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        outputs, gradients = step(compiled, use_cache=False)
        count = len(graphs)
        step(compiled, use_cache=False)
    assert outputs.logits is None
    assert_same_tensors({name.removeprefix("_orig_mod."): value for name, value in gradients.items()}, expected)
    assert len(graphs) == count
    assert max(len(graph.graph.nodes) for graph in graphs) > 100  # The decoder is one graph still.


@quickly
def test_a_wrapper_whose_first_model_has_no_head():
    wrapper = nn.ModuleList([tiny.model().model, tiny.model()])
    with patched(wrapper):
        assert wrapper[1](**tiny.batch()).logits is None


@pytest.mark.parametrize("model", ["gpt2", nn.Linear(2, 2), lambda: tiny.model().model], ids=["name", "module", "base"])
def test_what_has_no_head_is_refused(model):
    with pytest.raises(TypeError, match="model must be a transformers model with a language-model head"):
        patch_transformers(model() if inspect.isfunction(model) else model)
