"""Executes the recipes of docs/start.md, and compares each with its formula in FP64, on one text at a time."""

import copy
import re

import pytest
import torch
from torch.nn import functional

import tiny
from build_variants import ROOT
from patching import gradients_of

pytestmark = [pytest.mark.usefixtures("default_backend"), pytest.mark.filterwarnings("error:loss-head")]


def recipe(name):
    """Each block runs alone, so it must hold its own imports."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "start.md").read_text(), re.DOTALL)
    assert len(blocks) == 3, "a new recipe needs a test"
    (block,), names = [block for block in blocks if f"def {name}(" in block], {}
    exec(block, names)
    return names[name]


def model(seed=0):
    """Gemma 2 has a softcap, which the recipes must not need to know of."""
    return tiny.model("gemma2", seed, head_dim=8, final_logit_softcapping=2.0).eval()


TEXTS = ["w5 w9 w77 w3 w8 w41", "w12 w6 w30", "w7 w150 w2 w19"]
PROMPT = 2


def tokenized(side):
    return tiny.tokenizer()(TEXTS, padding=True, padding_side=side, return_tensors="pt").to(tiny.DEVICE)


def with_prompts_ignored():
    batch = tokenized("right")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["labels"][:, :PROMPT] = -100
    return batch


def packed():
    batch = tiny.transformers.DataCollatorWithFlattening()([tiny.tokenizer()(text) for text in TEXTS])
    return {name: batch[name].to(tiny.DEVICE) for name in ("input_ids", "position_ids")}


# Each batch, the first token of each text that is scored, and the row that holds each text.
BATCHES = {
    "right": (lambda: tokenized("right"), 1, [0, 1, 2]),
    "left": (lambda: tokenized("left"), 1, [0, 1, 2]),
    "labels": (with_prompts_ignored, PROMPT, [0, 1, 2]),
    "packed": (packed, 1, [0, 0, 0]),
}
each_batch = pytest.mark.parametrize(("batch", "first", "rows"), BATCHES.values(), ids=BATCHES)


def in_fp64(model):
    return copy.deepcopy(model).double()


def full_logprobs(model, first, texts=TEXTS):
    """Returns the scored tokens' logprobs over the whole vocabulary, their labels, and the numbers of their texts."""
    found = []
    for number, text in enumerate(texts):
        ids = tiny.tokenizer()(text, return_tensors="pt").input_ids.to(tiny.DEVICE)
        logprobs, labels = model(ids).logits[0, first - 1 : -1].log_softmax(-1), ids[0, first:]
        found.append((logprobs, labels, torch.full_like(labels, number)))
    return map(torch.cat, zip(*found))


def assert_same_loss(model, actual, exact, expected):
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=1e-5)
    actual.backward()
    expected.backward()
    tiny.assert_same_tensors(gradients_of(model), gradients_of(exact))


@each_batch
def test_a_custom_loss(batch, first, rows):
    exact, advantages = in_fp64(policy := model()), torch.tensor([1.0, -2.0, 0.5], device=tiny.DEVICE)
    logprobs, labels, texts = full_logprobs(exact, first)
    entropy = torch.distributions.Categorical(logits=logprobs).entropy()
    expected = advantages[rows][texts] * functional.nll_loss(logprobs, labels, reduction="none") - 0.3 * entropy
    actual = recipe("policy_loss")(policy, batch(), advantages[: max(rows) + 1], bonus=0.3)
    assert_same_loss(policy, actual, exact, expected.mean())


@each_batch
def test_top_k_distillation(batch, first, rows):
    exact, teacher = in_fp64(student := model()), model(seed=1)
    top = next(full_logprobs(in_fp64(teacher), first)).detach().topk(32)
    p, q = top.values.exp(), next(full_logprobs(exact, first)).gather(1, top.indices).exp()
    expected = (p * (p / q).log() - p + q).sum(1).mean()
    assert_same_loss(student, recipe("top_k_loss")(student, teacher, batch()), exact, expected)


def test_a_model_has_nothing_to_learn_from_itself():
    loss = recipe("top_k_loss")(student := model(), student, with_prompts_ignored())
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert max(gradient.abs().max() for gradient in gradients_of(student).values()) < 1e-5


@each_batch
def test_perplexity(batch, first, rows):
    scored, another = model(), tiny.tokenizer()(TEXTS[1], return_tensors="pt").to(tiny.DEVICE)
    parts = full_logprobs(in_fp64(scored), first), full_logprobs(in_fp64(scored), 1, TEXTS[1:2])
    logprobs, labels, _ = map(torch.cat, zip(*parts))
    expected = functional.nll_loss(logprobs, labels).exp().item()
    assert recipe("perplexity")(scored, [batch(), another]) == pytest.approx(expected, rel=1e-5)


def test_a_batch_with_no_scored_token_has_a_loss_of_0():
    batch = with_prompts_ignored()
    batch["labels"][:] = -100
    assert recipe("policy_loss")(model(), batch, torch.ones(3, device=tiny.DEVICE)) == 0
    assert recipe("top_k_loss")(model(), model(seed=1), batch) == 0
