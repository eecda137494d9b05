"""`score` on real models, against the log-softmax of their stock logits."""

import warnings

import pytest
import torch
from torch import nn

import tiny
from harness import BF16, DEVICE
from loss_head_adapters import FallbackWarning, LoadError, score
from loss_head_adapters._transformers import scoring
from patching import gradients_of, no_logits, patched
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
    with patched(model := tiny.model()) as patch:
        assert_stock_scores(model)
        assert (patch.stats.served, patch.stats.declined, scoring._loaded) == (1, {}, {})
        assert model(**tiny.batch()).logits is None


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


def test_packing_changes_no_texts_score():
    model, ids = tiny.model(), tiny.batch()["input_ids"][:2, :4]
    packed = {"input_ids": ids.reshape(1, 8), "position_ids": torch.arange(8, device=DEVICE)[None] % 4}
    first, second = score(model, {"input_ids": ids}).logprobs
    torch.testing.assert_close(score(model, packed).logprobs[0], torch.cat([first, first.new_zeros(1), second]))
    with pytest.raises(ValueError, match="not shift_labels"):
        score(model, packed | {"shift_labels": packed["input_ids"]})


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
        (lambda: Sharpened(tiny.model()), "inside a Sharpened"),
        (clamped, "applies clamp"),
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


def test_a_model_that_is_not_causal():
    with pytest.raises(TypeError, match="language-model head"):
        score(nn.Linear(2, 2), tiny.batch())
    with pytest.raises(TypeError, match="encoder-decoder"):
        score(tiny.bart(), tiny.batch())
