"""Executes the recipes of the guides, and compares each with its formula on dense FP64 logits."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import loss_head
import tiny
from guides import blocks, recipe
from harness import FP32, ONE_CHUNK, head, randn
from loss_head_adapters import patch_transformers
from patching import gradients_of

pytestmark = [pytest.mark.usefixtures("default_backend"), pytest.mark.filterwarnings("error:loss-head")]


def test_every_recipe_has_a_test():
    names = {name for block in blocks("python") for name in re.findall(r"^def (\w+)\(", block, re.MULTILINE)}
    assert [name for name in names if f'"{name}"' not in Path(__file__).read_text()] == []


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


def stored_targets(teacher, batch, folder):
    recipe("write_targets")(teacher, batch, folder / "targets.pt")
    return folder / "targets.pt"


@each_batch
def test_top_k_distillation(batch, first, rows, tmp_path):
    exact, teacher = in_fp64(student := model()), model(seed=1)
    top = next(full_logprobs(in_fp64(teacher), first)).detach().topk(32)
    parts = top.values.exp(), next(full_logprobs(exact, first)).gather(1, top.indices).exp()
    p, q = (torch.cat((part, 1 - part.sum(1, keepdim=True)), 1) for part in parts)
    actual = recipe("top_k_loss")(student, batch(), stored_targets(teacher, batch(), tmp_path))
    assert_same_loss(student, actual, exact, (p * (p / q).log()).sum(1).mean())


def test_a_model_has_nothing_to_learn_from_itself(tmp_path):
    student, batch = model(), with_prompts_ignored()
    loss = recipe("top_k_loss")(student, batch, stored_targets(student, batch, tmp_path))
    loss.backward()
    assert loss.item() == pytest.approx(0, abs=1e-6)
    assert max(gradient.abs().max() for gradient in gradients_of(student).values()) < 1e-5


@each_batch
@pytest.mark.parametrize("name", ["distillation_loss", "draft_loss"])
def test_distillation(name, batch, first, rows):
    exact, teacher = in_fp64(student := model()), model(seed=1)
    (log_p, labels, _), log_q = full_logprobs(exact, first), next(full_logprobs(in_fp64(teacher), first)).detach()
    actual = recipe(name)(student, teacher, batch())
    if name == "draft_loss":
        (actual, accepted), expected = actual, 1 - torch.minimum(log_p, log_q).exp().sum(1).mean()
        assert accepted.item() == pytest.approx(1 - expected.item(), abs=1e-5)
    else:
        soft = functional.kl_div((log_p / 2).log_softmax(1), (log_q / 2).softmax(1), reduction="batchmean")
        expected = 0.5 * functional.nll_loss(log_p, labels) + 2 * soft
    assert_same_loss(student, actual, exact, expected)


def test_likelihoods():
    scored = model()
    logprobs, labels, texts = full_logprobs(in_fp64(scored), 1)
    sums, _ = recipe("likelihoods")(scored, tokenized("left"))
    expected = logprobs.new_zeros(3).index_add(0, texts, -functional.nll_loss(logprobs, labels, reduction="none"))
    torch.testing.assert_close(sums, expected.float())
    ids = scored.generate(tokenized("right").input_ids[:2, :1], max_new_tokens=2, do_sample=False, eos_token_id=None)
    ids[1, -1] = (ids[1, -1] + 1) % tiny.VOCAB
    assert recipe("likelihoods")(scored, {"input_ids": ids})[1].tolist() == [True, False]


def test_a_loop():
    trained, batches = model(), [tiny.batch(seed=seed) for seed in range(2)]
    optimizer = torch.optim.SGD((exact := copy.deepcopy(trained)).parameters(), 0.1)
    for batch in batches:
        exact(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    stats = recipe("train")(trained, torch.optim.SGD(trained.parameters(), 0.1), batches)
    assert (stats.served, stats.declined) == (2, {})
    tiny.assert_same_tensors(tiny.trainable(trained), tiny.trainable(exact), 1e-5)


def picked(logits, labels):
    return -functional.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


def check_patched(built, ours, dense, served=1):
    exact = copy.deepcopy(built.eval())
    with patch_transformers(built, logits="never") as patch:
        assert_same_loss(built, ours(built), exact, dense(exact))
    assert (patch.stats.served, patch.stats.declined) == (served, {})


def test_a_mixture_of_experts():
    ids, weights = tiny.batch()["input_ids"], randn(2, 8).abs()

    def dense(built):
        outputs = built(input_ids=ids, output_router_logits=True)
        return outputs.aux_loss / 2 - (weights * picked(outputs.logits[:, :-1], ids[:, 1:])).mean()

    built = tiny.model("mixtral", num_local_experts=4, router_aux_loss_coef=0.5, experts_implementation="eager")
    check_patched(built, lambda built: recipe("weighted_loss_with_experts")(built, {"input_ids": ids}, weights), dense)


def test_a_seq2seq_model():
    """The model's own loss is one more call."""
    config = tiny.transformers.T5Config(
        vocab_size=tiny.VOCAB, d_model=32, d_ff=48, num_layers=1, decoder_start_token_id=0
    )
    built, batch = tiny.transformers.T5ForConditionalGeneration(config).to(tiny.DEVICE), tiny.batch()
    scored = (batch["labels"] != -100).sum()
    check_patched(
        built, lambda m: recipe("seq2seq_losses")(m, batch).sum() / scored, lambda m: m(**batch).loss, served=2
    )


def test_a_masked_model():
    config = tiny.transformers.BertConfig(**tiny.SIZES)
    built, (ids, labels) = tiny.transformers.BertForMaskedLM(config).to(tiny.DEVICE).eval(), tiny.batch().values()
    labels[0] = built(ids).logits[0].argmax(-1)
    accuracy = (built(ids).logits.argmax(-1) == labels).sum() / (labels != -100).sum()

    def ours(built):
        loss, found = recipe("masked_loss_and_accuracy")(built, {"input_ids": ids}, labels)
        assert found == accuracy
        return loss

    check_patched(built, ours, lambda built: built(ids, labels=labels).loss)


def test_a_value_head():
    ids, value_head = tiny.batch()["input_ids"], torch.nn.Linear(tiny.WIDTH, 1, device=tiny.DEVICE)

    def dense(built):
        values = value_head(built.model(ids).last_hidden_state[:, :-1])[..., 0]
        return (picked(built(ids).logits[:, :-1], ids[:, 1:]) * values).mean()

    check_patched(
        model(),
        lambda built: torch.mul(*recipe("logprobs_and_values")(built, value_head, {"input_ids": ids})).mean(),
        dense,
    )


def clipped(ratio, advantages):
    """The recipes' helper "clipped", in other terms."""
    return -advantages * torch.where(advantages > 0, ratio.clamp_max(1.2), ratio.clamp_min(0.8))


@pytest.mark.parametrize("name", ["grpo_loss", "gspo_loss", "dpo_loss", "dft_loss"])
def test_a_loss_inside_the_chunk_loop(name, monkeypatch, backend, gemms):
    small = functools.partial(loss_head.linear_loss, memory_budget=2 * ONE_CHUNK, backend=backend)
    monkeypatch.setattr(loss_head, "linear_loss", small)
    shape = {"grpo_loss": (300,), "dpo_loss": (5, 2, 30)}.get(name, (10, 30))
    hidden, weight, labels = (inputs := head(shape, dtype=FP32, ignored=0.2)).values()
    logprobs, mask = picked(hidden.double() @ weight.double().T, labels), labels != -100
    old, advantages, data = (
        (logprobs.detach() + randn(*shape) * (0.3 if len(shape) == 1 else 1)).float(),
        randn(shape[0]),
        [],
    )
    if name == "grpo_loss":
        data, expected = [old, advantages], clipped((logprobs - old).exp(), advantages)[mask].mean()
    elif name == "gspo_loss":
        ratios = torch.stack([row[kept].mean().exp() for row, kept in zip(logprobs - old, mask)])
        data, expected = [old, advantages], clipped(ratios, advantages).mean()
    elif name == "dpo_loss":
        margins = (logprobs - old).sum(2)
        data, expected = [old.sum(2)], functional.softplus(0.1 * (margins[:, 1] - margins[:, 0])).mean()
    else:
        expected = -(logprobs.detach().exp() * logprobs)[mask].mean()
    actual = recipe(name)(hidden, weight, labels, *data)
    torch.testing.assert_close(actual, expected.float(), atol=2e-5, rtol=1e-5)
    tiny.assert_same_tensors(*(dict(enumerate(torch.autograd.grad(x, (hidden, weight)))) for x in (actual, expected)))
    assert gemms(inputs) <= 3


@each_batch
def test_perplexity(batch, first, rows):
    scored, another = model(), tiny.tokenizer()(TEXTS[1], return_tensors="pt").to(tiny.DEVICE)
    parts = full_logprobs(in_fp64(scored), first), full_logprobs(in_fp64(scored), 1, TEXTS[1:2])
    logprobs, labels, _ = map(torch.cat, zip(*parts))
    expected = functional.nll_loss(logprobs, labels).exp().item()
    assert recipe("perplexity")(scored, [batch(), another]) == pytest.approx(expected, rel=1e-5)


def test_a_batch_with_no_scored_token_has_a_loss_of_0(tmp_path):
    batch = with_prompts_ignored()
    batch["labels"][:] = -100
    assert recipe("policy_loss")(model(), batch, torch.ones(3, device=tiny.DEVICE)) == 0
    assert recipe("top_k_loss")(model(), batch, stored_targets(model(seed=1), batch, tmp_path)) == 0
