"""`score` on real models, against the log-softmax of their stock logits."""

import warnings

import pytest
import torch
from torch import nn

import loss_head
import tiny
from harness import BF16, DEVICE
from loss_head_adapters import FallbackWarning, LoadError, score
from loss_head_adapters._transformers import scoring
from patching import gradients_of, is_deferred, no_logits, patched
from tiny import assert_same_tensors, transformers

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(scoring, "_loaded", {})


def stock_scores(model, batch, temperature=1.0):
    labels = batch["labels"][:, 1:]
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    logprobs = (logits[:, -labels.shape[1] - 1 : -1].float() / temperature).log_softmax(-1)
    chosen = logprobs.gather(-1, labels.clamp_min(0)[..., None])[..., 0]
    return chosen * (labels >= 0), -(logprobs.exp() * logprobs).sum(-1) * (labels >= 0)


def assert_stock_scores(model, batch=None, *, served=True, **options):
    """Compares the scores, and the gradients of a loss that weighs each token differently."""
    batch = batch or tiny.batch()

    def backward(logprobs, entropy):
        weights = torch.arange(logprobs.numel(), device=DEVICE).view_as(logprobs).sin()
        model.zero_grad()
        (logprobs * weights + entropy / 4).sum().backward()
        return (logprobs, entropy), gradients_of(model)

    torch.manual_seed(0)
    expected, expected_gradients = backward(*stock_scores(model, batch, options.get("temperature", 1.0)))
    torch.manual_seed(0)
    with no_logits(expected=served):
        scores = score(model, batch, **options)
    actual, gradients = backward(scores.logprobs, scores.entropy)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)
    assert_same_tensors(gradients, expected_gradients)


def biased():
    model = tiny.model("phi")
    nn.init.normal_(model.lm_head.bias)
    return model


def prompt_tuned():
    import peft

    return peft.get_peft_model(tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


MODELS = {
    "tied": lambda: tiny.model(tie_word_embeddings=True),
    "softcap": lambda: tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0),
    "scale": lambda: tiny.model("granite", logits_scaling=4.0),
    "bias": biased,
    "module around the head": lambda: tiny.model("bert", is_decoder=True),
    "lora": lambda: tiny.with_lora(tiny.model(), target_modules=["q_proj", "lm_head"], lora_dropout=0.3),
    "saved head": lambda: tiny.with_lora(tiny.model(), modules_to_save=["lm_head"]),
    "trainable tokens": lambda: tiny.with_lora(tiny.model(tie_word_embeddings=True), trainable_token_indices=[3, 46]),
    "prompt tuning": prompt_tuned,
}


@pytest.mark.parametrize("name", MODELS)
def test_the_scores_and_gradients_are_the_stock_ones(name):
    model = MODELS[name]()
    attributes = [set(vars(module)) for module in model.modules()]
    assert_stock_scores(model, temperature=0.7)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_patched_model_counts_on_its_patch():
    expected = stock_scores(model := tiny.model(), tiny.batch())[0]
    with patched(model) as patch:
        torch.testing.assert_close(score(model, tiny.batch()).logprobs, expected)
        assert (patch.stats.served, patch.stats.declined, scoring._loaded) == (1, {}, {})
        assert is_deferred(model(**tiny.batch()).logits)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_texts_score(side):
    model, tokenizer, texts = tiny.model(), tiny.tokenizer(), ["w5 w9 w77 w3 w8 w41", "w12 w6 w30"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(DEVICE)
    with torch.inference_mode():
        scores = score(model, batch)
        for row, text in zip(scores.logprobs, texts):
            ids = tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)
            torch.testing.assert_close(row[row != 0], stock_scores(model, {"input_ids": ids, "labels": ids})[0][0])
    assert (scores.logprobs.shape, "labels" in batch) == ((2, 5), False)


TEXTS = tiny.batch(1, 10)["input_ids"].split([4, 1, 5], 1)
POSITIONS = torch.tensor([[0, 1, 2, 3, 0, 0, 1, 2, 3, 4]], device=DEVICE)
NUMBERS = (POSITIONS == 0).cumsum(1)
OFFSETS = torch.tensor([0, 4, 5, 10], dtype=torch.int32, device=DEVICE)
BLOCKS = (NUMBERS[:, None] == NUMBERS[..., None]).tril()[None]
# The last text has an image of 2 by 2 tokens, in which the height and the width fall back and the time stands still.
IMAGE_AXES = torch.cat([POSITIONS[:, :6].expand(3, -1), POSITIONS.new_tensor([[1] * 4, [1, 1, 2, 2], [1, 2, 1, 2]])], 1)


def qwen_vl():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": tiny.WIDTH, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=tiny.SIZES | {"rope_parameters": rope}, vision_config=vision)
    return transformers.Qwen2VLForConditionalGeneration(config).to(DEVICE)


class AnyInputs(transformers.LlamaForCausalLM):
    """Stands for a model on FlashAttention, which takes forms of these inputs that the CPU's attention does not."""

    def forward(self, input_ids, **marks):
        return super().forward(input_ids, position_ids=POSITIONS, use_cache=False)


def any_inputs():
    model = tiny.model()
    model.__class__ = AnyInputs
    return model


def additive(mask):
    return torch.zeros(mask.shape, device=DEVICE).masked_fill(~mask, torch.finfo(torch.float32).min)


PACKINGS = {
    "positions": (tiny.model, {"position_ids": POSITIONS}),
    "positions from 2": (tiny.model, {"position_ids": POSITIONS + 2}),
    "positions with gaps": (tiny.model, {"position_ids": POSITIONS + 10 * NUMBERS}),
    "flat positions": (any_inputs, {"position_ids": POSITIONS[0]}),
    "four axes": (qwen_vl, {"position_ids": POSITIONS.expand(4, 1, 10)}),
    "three axes": (any_inputs, {"position_ids": IMAGE_AXES[:, None]}),
    "offsets": (any_inputs, {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}),
    "seq_idx": (any_inputs, {"seq_idx": NUMBERS.int() - 1}),
    "numbered mask": (any_inputs, {"attention_mask": NUMBERS}),
    "boolean blocks": (tiny.model, {"attention_mask": BLOCKS}),
    "additive blocks": (tiny.model, {"attention_mask": additive(BLOCKS)}),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_packing_changes_no_texts_score(name):
    build, marks = PACKINGS[name]
    model, ids = build(), torch.cat(TEXTS, 1)
    plain = tiny.model() if build is any_inputs else model
    alone = [stock_scores(plain, {"input_ids": text, "labels": text})[0] for text in TEXTS]
    expected = torch.cat([nn.functional.pad(text, (1, 0)) for text in alone], 1)[:, 1:]
    batch = {"input_ids": ids} | marks
    torch.testing.assert_close(score(model, batch).logprobs, expected, atol=2e-5, rtol=1e-5)


def test_the_flattening_collators_marks_each_find_its_ignored_labels():
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch, model = collate([{"input_ids": text[0].tolist()} for text in TEXTS]), any_inputs()
    for key in ("position_ids", "seq_idx", "cu_seq_lens_q"):
        scores = score(model, {name: batch[name].to(DEVICE) for name in ("input_ids", key)})
        assert torch.equal(scores.logprobs.cpu() == 0, batch["labels"][:, 1:] == -100), key


def test_a_gap_in_the_positions_under_a_mask_starts_no_text():
    ids = torch.cat(TEXTS, 1)
    positions = torch.arange(10, device=DEVICE) + 7 * NUMBERS
    model, batch = tiny.model(), {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    torch.testing.assert_close(score(model, batch).logprobs, stock_scores(model, batch | {"labels": ids})[0])


def test_labels_say_what_is_scored_as_they_do_for_the_models_loss():
    model, ids = tiny.model(), torch.cat(TEXTS, 1)
    batch = {"input_ids": ids, "labels": ids, "position_ids": POSITIONS, "use_cache": False}
    torch.testing.assert_close(-score(model, batch).logprobs.mean(), model(**batch).loss)


def test_the_options_reach_the_kernels_which_are_loaded_once():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    expected = model(ids).logits[:, :-1].log_softmax(-1).topk(3)
    top = score(model, {"input_ids": ids}, top_k=3, warm_up=False)
    again = score(model, {"input_ids": ids, "return_dict": False}, ids=top.top_ids, outputs=(), warm_up=False)
    assert (torch.equal(top.top_ids, expected.indices), again.entropy, len(scoring._loaded)) == (True, None, 1)
    torch.testing.assert_close((top.top_logprobs, again.id_logprobs), (expected.values,) * 2)


def test_under_accelerates_autocast():
    from accelerate.utils import convert_outputs_to_fp32

    model = tiny.model()
    model.forward = convert_outputs_to_fp32(torch.autocast(DEVICE.type, BF16)(model.forward))
    with no_logits(), tiny.watching(patched(model)) as calls:
        scores = score(model, tiny.batch())
    torch.testing.assert_close(scores.logprobs, stock_scores(model, tiny.batch())[0], atol=3e-2, rtol=0)
    assert tiny.called(calls) == {"linear_logprobs"}


def test_an_offloaded_head():
    import accelerate

    model = tiny.model()
    with torch.no_grad():
        expected = stock_scores(model, tiny.batch())[0]
        accelerate.cpu_offload(model, DEVICE)
        with no_logits():
            torch.testing.assert_close(score(model, tiny.batch()).logprobs, expected)
    assert model.lm_head.weight.is_meta


def test_a_compiled_model_is_compiled_once():
    model, graphs = tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0), []
    expected = stock_scores(model, tiny.batch())[0]
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: (graphs.append(graph), graph.forward)[1])
    counts = []
    for _ in range(3):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            torch.testing.assert_close(score(compiled, tiny.batch()).logprobs, expected)
        counts.append(len(graphs))
    assert counts == [counts[0]] * 3
    assert max(len(graph.graph.nodes) for graph in graphs) > 100  # The decoder is one graph still.


@pytest.mark.parametrize("in_place", [False, True])
def test_a_whole_graph_is_scored_from_its_logits_and_says_so(in_place):
    model, whole = tiny.model(num_hidden_layers=1), {"fullgraph": True, "backend": "eager"}
    expected = stock_scores(model, tiny.batch())[0]
    torch.compiler.reset()
    compiled = model.compile(**whole) or model if in_place else torch.compile(model, **whole)
    for _ in range(2):
        with pytest.warns(FallbackWarning, match="fullgraph=True"):
            torch.testing.assert_close(score(compiled, tiny.batch()).logprobs, expected)


class Sharpened(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.model(**inputs).logits.square())


class Clamped(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        return transformers.modeling_outputs.CausalLMOutput(logits=super().forward(input_ids).logits.clamp(max=1))


def clamped():
    model = tiny.model()
    model.__class__ = Clamped
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny.with_lora(tiny.model(), target_modules=["lm_head"], use_dora=True), "DoRA"),
        (lambda: tiny.model().double(), "float64"),
        (lambda: Sharpened(tiny.model()), "pow needs dense logits"),
        (clamped, "clamp needs dense logits"),
    ],
)
def test_what_cannot_be_served_is_scored_from_its_logits_and_says_so(build, message):
    model = build()
    with pytest.warns(FallbackWarning, match=message):
        assert_stock_scores(model, served=False, memory_budget=0)
    with pytest.raises(LoadError, match=message):
        score(model, tiny.batch(), strict=True)
    assert isinstance(model(input_ids=tiny.batch()["input_ids"]).logits, torch.Tensor)


IDS = tiny.batch()["input_ids"]


@pytest.mark.parametrize(
    ("batch", "options", "error", "message"),
    [
        (IDS, {}, TypeError, "batch must be a dictionary"),
        ({"text": "w2"}, {}, ValueError, "input_ids or labels"),
        ({"input_ids": IDS.tolist()}, {}, TypeError, "return_tensors"),
        ({"input_ids": IDS[0]}, {}, ValueError, r"\[batch, length\], got \[9\]"),
        ({"input_ids": IDS, "attention_mask": IDS[:, 1:]}, {}, ValueError, "attention_mask must be"),
        ({"input_ids": IDS, "position_ids": IDS[:, 1:]}, {}, ValueError, "position_ids must be"),
        ({"input_ids": IDS, "cu_seq_lens_q": [0, 9, 18]}, {}, ValueError, "cu_seq_lens_q must be a tensor"),
        ({"input_ids": IDS, "shift_labels": IDS}, {}, ValueError, "not shift_labels"),
        ({"input_ids": IDS, "labels": IDS[:, 1:]}, {}, ValueError, r"tokens are \[2, 8\]"),
        ({"input_ids": IDS, "attention_mask": IDS}, {"ignore_index": "0"}, TypeError, "ignore_index must be"),
        ({"input_ids": IDS}, {"softcap": 2.0}, TypeError, "softcap from the model"),
        ({"input_ids": IDS}, {"labels": IDS}, TypeError, "labels from the batch"),
        ({"input_ids": IDS}, {"topk": 2}, TypeError, "'topk', which neither"),
    ],
)
def test_bad_input(batch, options, error, message):
    with pytest.raises(error, match=message):
        score(tiny.model(), batch, **options)


def test_a_model_with_no_head():
    with pytest.raises(TypeError, match="language-model head"):
        score(nn.Linear(2, 2), tiny.batch())


def masked(family="bert", auto=transformers.AutoModelForMaskedLM):
    torch.manual_seed(0)
    return auto.from_config(transformers.AutoConfig.for_model(family, **tiny.SIZES)).to(DEVICE)


def xlnet():
    torch.manual_seed(0)
    config = transformers.XLNetConfig(vocab_size=tiny.VOCAB, d_model=tiny.WIDTH, n_layer=1, n_head=4, d_inner=48)
    return transformers.XLNetLMHeadModel(config).to(DEVICE)


NOT_CAUSAL = {
    "masked": (masked, "masked language model BertForMaskedLM"),
    "pretraining": (lambda: masked(auto=transformers.AutoModelForPreTraining), "masked language model"),
    "encoder-decoder": (tiny.bart, "encoder-decoder"),
    "no decoder": (lambda: tiny.model("roberta"), "is_decoder=True"),
    "xlm": (lambda: tiny.model("xlm"), "causal=True"),
    "xlnet": (xlnet, "both directions"),
    "is_causal": (lambda: tiny.model(is_causal=False), "is_causal is False"),
    "bidirectional": (lambda: tiny.model("gemma3_text", head_dim=8, use_bidirectional_attention=True), "bidirectional"),
}


@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_a_model_that_is_not_causal_is_refused(name):
    build, message = NOT_CAUSAL[name]
    with pytest.raises(TypeError, match=f"causal language model.*{message}.*patch_transformers.*token_logprobs"):
        score(build(), tiny.batch())


def test_a_batch_that_switches_causality_off_is_refused():
    with pytest.raises(TypeError, match="is_causal is False"):
        score(tiny.model(), tiny.batch() | {"is_causal": False})


@pytest.mark.parametrize("build", [masked, xlnet, tiny.bart])
def test_the_ways_that_the_refusal_names(build):
    model, batch = build().eval(), tiny.batch()
    logits, labels = model(**batch).logits, batch["labels"]
    expected = nn.functional.cross_entropy(logits.double().transpose(1, 2), labels, reduction="none")
    torch.testing.assert_close(loss_head.token_logprobs(logits, labels).logprobs, -expected.float())
    with patched(model), no_logits():
        torch.testing.assert_close(model(**batch).loss, expected[labels != -100].mean().float())


class RemoteLM(transformers.PreTrainedModel):
    """Is causal, but cannot generate and is in none of transformers' tables."""

    def __init__(self):
        super().__init__(transformers.PretrainedConfig(is_decoder=False))
        self.embed_tokens = nn.Embedding(tiny.VOCAB, 8)
        self.layer, self.lm_head = nn.Linear(8, 8), nn.Linear(8, tiny.VOCAB)

    def forward(self, input_ids):
        hidden = self.layer(self.embed_tokens(input_ids).cumsum(1))
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(hidden))


CAUSAL = {
    "is_decoder unread": lambda: tiny.model("gpt_neox"),
    "xlm": lambda: tiny.model("xlm", causal=True),
    "vision tower": qwen_vl,
    "remote": lambda: RemoteLM().to(DEVICE),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_that_looks_like_another_kind_is_scored(name):
    assert_stock_scores(CAUSAL[name]())


def test_a_prefix_that_is_read_in_both_directions_is_not_scored():
    torch.manual_seed(0)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.PaliGemmaConfig(vision_config=vision, text_config=tiny.SIZES | {"head_dim": 8})
    model = transformers.PaliGemmaForConditionalGeneration(config).to(DEVICE)
    is_suffix = (torch.arange(9, device=DEVICE) >= 4).expand(2, 9)
    batch = {"input_ids": IDS, "token_type_ids": is_suffix.long()}
    expected = stock_scores(model, batch | {"labels": IDS.masked_fill(~is_suffix, -100)})[0]
    torch.testing.assert_close(score(model, batch).logprobs, expected)
