"""Executes the recipes of docs/start.md, and compares each with the same formula on full logits."""

import re

import pytest
import torch
from torch.nn import functional

import tiny
from build_variants import ROOT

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


def padded_batch(rows=3, seed=0):
    batch = tiny.batch(rows, seed=seed)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["attention_mask"][0, -3:], batch["labels"][0, -3:] = 0, -100
    return batch


def full_logprobs(model, batch):
    """Returns the labelled tokens' logprobs over the whole vocabulary, their labels, and their rows."""
    logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
    labels = batch["labels"][:, 1:]
    kept = labels != -100
    return logits[kept].log_softmax(-1), labels[kept], kept.nonzero()[:, 0]


def assert_same_loss(model, actual, expected):
    torch.testing.assert_close(actual, expected)
    parameters = dict(model.named_parameters())
    gradients = (torch.autograd.grad(loss, list(parameters.values())) for loss in (actual, expected))
    tiny.assert_same_tensors(*(dict(zip(parameters, each)) for each in gradients))


def test_a_custom_loss():
    policy, batch, advantages = model(), padded_batch(), torch.tensor([1.0, -2.0, 0.5], device=tiny.DEVICE)
    logprobs, labels, rows = full_logprobs(policy, batch)
    entropy = torch.distributions.Categorical(logits=logprobs).entropy()
    expected = (advantages[rows] * functional.nll_loss(logprobs, labels, reduction="none") - 0.3 * entropy).mean()
    assert_same_loss(policy, recipe("policy_loss")(policy, batch, advantages, bonus=0.3), expected)


def test_top_k_distillation():
    student, teacher, batch = model(), model(seed=1), padded_batch()
    top = full_logprobs(teacher, batch)[0].detach().topk(32)
    predicted = full_logprobs(student, batch)[0].gather(1, top.indices)
    expected = functional.kl_div(predicted, top.values.softmax(-1), reduction="batchmean")
    assert_same_loss(student, recipe("top_k_loss")(student, teacher, batch), expected)


def test_perplexity():
    scored, batches = model(), [padded_batch(3), padded_batch(1, seed=1)]
    logprobs, labels, _ = map(torch.cat, zip(*(full_logprobs(scored, batch) for batch in batches)))
    expected = functional.nll_loss(logprobs, labels).exp().item()
    assert recipe("perplexity")(scored, batches) == pytest.approx(expected, rel=1e-5)
