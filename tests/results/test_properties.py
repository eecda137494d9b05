"""Seeded draws over shapes, strides and options."""

import contextlib
import random
from pathlib import Path

import pytest
import torch

import loss_head
from free_memory import pretending
from harness import (
    ALL_OUTPUTS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    ONE_CHUNK,
    ONE_TILE,
    TWO_BLOCKS,
    compare,
    compare_sampled,
    head,
    leaves,
    logits,
    low_rank,
    pair,
    randn,
    relative_error,
    tensor,
    token_ids,
)

# A few small rows do not average their roundings, and a gradient can be a difference of larger terms.
ERROR = {BF16: 2e-2, FP16: 2e-2, FP32: 2e-4}


def restride(value, draw):
    """The same values in another layout."""
    kind, plain = draw.choice(["contiguous", "contiguous", "reversed", "padded", "offset", "stepped"]), value.detach()
    if plain.ndim == 0 or kind == "contiguous":
        return value
    if kind == "reversed":
        order = list(reversed(range(plain.ndim)))
        result = plain.permute(order).contiguous().permute(order)
    else:
        last = plain.shape[-1]
        window = {"padded": slice(0, last), "offset": slice(1, last + 1), "stepped": slice(0, 2 * last, 2)}[kind]
        result = plain.new_zeros(*plain.shape[:-1], 2 * last + 8)[..., window].copy_(plain)
    return result.requires_grad_(value.requires_grad)


def draw_options(draw, inputs, columns):
    vocab = draw.choice([columns, columns, draw.randint(max(columns // 2, 2), columns)])
    ignore_index = draw.choice([-100, -100, -1, 0])
    labels = inputs["labels"] % vocab
    labels = labels.masked_fill(torch.rand(labels.shape).to(DEVICE) < draw.choice([0, 0.3]), ignore_index)
    inputs["labels"] = labels.to(draw.choice([torch.int64, torch.int32]))
    inputs.update({name: restride(value, draw) for name, value in inputs.items()})
    return {
        "vocab_size": vocab,
        "ignore_index": ignore_index,
        "logit_scale": draw.choice([1.0, 0.25, 2]),
        "softcap": draw.choice([None, None, 10.0]),
        "temperature": draw.choice([1.0, 0.6, 1.5]),
    }


def draw_more(seed, name, inputs, options, differentiate=None):
    """Adds the options that are tensors or change the results' fields, with a generator of their own."""
    draw, rows = random.Random(f"{name} {seed}"), inputs.get("hidden", inputs.get("logits"))
    tokens = rows.shape[:-1]
    if draw.random() < 0.4:
        shape = draw.choice([tokens, tokens, (), (*tokens[:-1], 1)[: len(tokens)], tokens[1:]])
        options["temperature"] = restride((0.4 + 2 * torch.rand(shape)).to(DEVICE, draw.choice([FP32, BF16])), draw)
    if inputs.get("mask") is not None:
        inputs["mask"] = (inputs["mask"] * draw.choice([1, 3])).to(draw.choice([torch.bool, torch.int64, torch.uint8]))
    if "weight" in inputs and draw.random() < 0.4:
        train = draw.choice([("low_hidden", "low_weight")] * 2 + [("low_hidden",), ("low_weight",), ()])
        factors = low_rank(inputs, draw.choice([1, 4, 16, 40]), train=train)
        inputs |= {key: restride(value, draw) for key, value in factors.items()}
    if "support" in inputs and draw.random() < 0.6:
        inputs["use_support"] = (torch.rand(tokens) < 0.5).to(DEVICE, draw.choice([torch.bool, torch.int64]))
    if name.endswith("logprobs") and draw.random() < 0.45:
        options["top_k"] = min(draw.choice([1, 2, 5, 20]), options["vocab_size"])
        differentiate += ["top_logprobs"] * (draw.random() < 0.7)


def draw_outputs(draw):
    outputs = draw.sample(ALL_OUTPUTS, draw.randint(0, 5))
    return outputs, [
        "logprobs",
        *(name for name in ("entropy", "logsumexp") if name in outputs and draw.random() < 0.6),
    ]


def spread_low_rank(inputs):
    """Turns the factors into FP32 ones with the same product, whose columns may lie far outside fp16's range."""
    rank = inputs["low_weight"].shape[1]
    sizes = tensor(random.Random(inputs["low_hidden"].numel()).choices([1.0, 1e-7, 1e6], k=rank))
    for key, size in (("low_hidden", 1 / sizes), ("low_weight", sizes)):
        inputs[key] = (inputs[key].detach() * size).requires_grad_(inputs[key].requires_grad)


def compare_as_drawn(draw, name, inputs, differentiate, dtype, **options):
    """Some linear calls get an FP32 head under autocast, a budget from the free memory, or sampled gradients."""
    with contextlib.ExitStack() as stack:
        if options.get("memory_budget") and draw.random() < 0.4:
            stack.enter_context(pretending(2 * options["memory_budget"]))
            options["memory_budget"] = "auto"
        same_dtype = inputs.get("teacher_weight", inputs.get("weight", inputs.get("logits"))).dtype == dtype
        if "weight" in inputs and dtype != FP32 and same_dtype and draw.random() < 0.4:
            stack.enter_context(torch.autocast(DEVICE.type, dtype))
            inputs["weight"] = inputs["weight"].detach().float().requires_grad_(inputs["weight"].requires_grad)
        elif "low_hidden" in inputs and dtype == FP16:
            spread_low_rank(inputs)
        result, _ = compare(name, inputs, differentiate, error=ERROR[dtype], **options)
        if name in ("linear_logprobs", "linear_cross_entropy") and leaves(inputs) and draw.random() < 0.5:
            upstream = {key: randn(*getattr(result, key).shape) for key in differentiate}
            exact, sampled = compare_sampled(name, inputs, upstream, 2000, **options)
            assert exact is None or relative_error(sampled, exact.double()) < 2e-2
        if name in ("linear_logprobs", "linear_cross_entropy", "linear_loss") and draw.random() < 0.3:
            compare(name, inputs, differentiate, error=ERROR[dtype] + 0.01, grad_tolerance=0.003, **options)


@pytest.mark.parametrize("seed", range(60))
def test_linear(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens = draw.choice([(), 1, 7, (2, 9), 129, (3, 2, 25), 260])
    vocab, width = draw.choice([2, 31, 256, 257, 401, 600]), draw.choice([3, 8, 33, 64, 72])
    dtype, bias = draw.choice([BF16, BF16, FP16, FP32]), draw.random() < 0.5
    train = draw.choice([None, None, None, ("hidden",), ("weight",), ("hidden", "bias"), ()])
    inputs = head(tokens, width, vocab, dtype, draw.choice([1.0, 4.0]), bias, train=train)
    options = draw_options(draw, inputs, vocab) | {
        "memory_budget": draw.choice([None, ONE_TILE, TWO_BLOCKS, ONE_CHUNK, 2 * ONE_CHUNK]),
        "skip_ignored": draw.random() < 0.7,
    }
    if draw.random() < 0.5:
        name = "linear_logprobs"
        options["outputs"], differentiate = draw_outputs(draw)
        inputs["differentiate"] = draw.choice([(), ("entropy",)])
    else:
        name, differentiate = "linear_cross_entropy", ["loss"]
        options |= {
            "reduction": draw.choice(["mean", "sum", "none"]),
            "label_smoothing": draw.choice([0.0, 0.0, 0.1, 1.0]),
            "z_loss": draw.choice([0.0, 0.01]),
            "token_weights": draw.choice([None, restride(torch.rand(inputs["labels"].shape).to(DEVICE), draw)]),
        }
        if options["reduction"] == "mean":
            options["num_items_in_batch"] = draw.choice([None, 7, 0.5, torch.tensor(11)])
    draw_more(seed, name, inputs, options, differentiate)
    compare_as_drawn(draw, name, inputs, differentiate, dtype, backend=backend, **options)


@pytest.mark.parametrize("seed", range(25))
def test_from_logits(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    vocab, dtype = draw.choice([2, 33, 1024, 4100, 8200]), draw.choice([BF16, FP16, FP32])
    inputs = logits(draw.choice([(), 1, 4, (2, 3), (2, 1, 2)]), vocab, dtype, draw.choice([1.0, 4.0]))
    options = draw_options(draw, inputs, vocab)
    outputs, differentiate = draw_outputs(draw)
    draw_more(seed, "token_logprobs", inputs, options, differentiate)
    compare("token_logprobs", inputs, differentiate, backend=backend, outputs=outputs, error=ERROR[dtype], **options)


@pytest.mark.parametrize("seed", range(20))
def test_ids_and_support(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, vocab, dtype = draw.choice([(), 5, (2, 3)]), draw.choice([31, 257, 600]), draw.choice([BF16, FP16, FP32])
    if draw.random() < 0.4:
        name, inputs, more = "token_logprobs", logits(tokens, vocab, dtype), {}
    else:
        train = draw.choice([None, ("hidden",), ("weight",)])
        name, inputs = "linear_logprobs", head(tokens, draw.choice([8, 33]), vocab, dtype, bias=True, train=train)
        more = {"memory_budget": draw.choice([None, ONE_TILE]), "skip_ignored": draw.random() < 0.7}
    options, (outputs, differentiate) = draw_options(draw, inputs, vocab) | more, draw_outputs(draw)
    labels = inputs["labels"]
    inputs["ids"] = restride(token_ids(labels.shape, draw.choice([1, 6, 140]), options["vocab_size"]), draw)
    if draw.random() < 0.5:
        inputs["support"] = restride(token_ids(labels.shape, 30, options["vocab_size"], including=labels).int(), draw)
    if more:
        inputs["differentiate"] = draw.choice([(), ("entropy",)])
    differentiate.append("id_logprobs")
    draw_more(seed, name, inputs, options, differentiate)
    compare_as_drawn(draw, name, inputs, differentiate, dtype, backend=backend, outputs=outputs, **options)


@pytest.mark.parametrize("seed", range(20))
def test_divergence(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, vocab = draw.choice([(), 1, 7, (2, 9), 129]), draw.choice([2, 31, 256, 257, 1100])
    dtype, train = draw.choice([BF16, BF16, FP16, FP32]), draw.choice([None, None, ("hidden",), ("weight",), ()])
    teacher = {"teacher_width": draw.choice([3, 40]), "teacher_dtype": draw.choice([BF16, FP16, FP32])}
    teacher |= {"teacher_vocab": vocab + draw.choice([0, 5]), "teacher_bias": draw.random() < 0.5}
    bias, ignored = draw.random() < 0.5, draw.choice([0, 0.3])
    inputs = pair(tokens, draw.choice([8, 33, 64]), vocab, dtype, 2.0, bias, ignored, train, **teacher)
    inputs = {name: value if value is None else restride(value, draw) for name, value in inputs.items()}
    options = {
        "beta": draw.choice([0, 0.1, 0.5, 0.9, 1]),
        "reduction": draw.choice(["mean", "sum", "none"]),
        "vocab_size": vocab,
        "logit_scale": draw.choice([1.0, 2]),
        "softcap": draw.choice([None, 10.0]),
        "teacher_logit_scale": draw.choice([1.0, 0.25]),
        "teacher_softcap": draw.choice([None, 5.0]),
        "temperature": draw.choice([1.0, 0.6, 2.0]),
        "memory_budget": draw.choice([None, ONE_TILE, ONE_CHUNK]),
        "skip_ignored": draw.random() < 0.7,
    }
    draw_more(seed, "linear_jsd", inputs, options)
    compare_as_drawn(draw, "linear_jsd", inputs, None, dtype, backend=backend, **options)


@pytest.mark.parametrize("seed", range(30))
def test_distillation_mixtures(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, vocab = draw.choice([(), 1, 7, (2, 9), 129]), draw.choice([2, 31, 256, 257, 1100])
    dtype, train = draw.choice([BF16, BF16, FP16, FP32]), draw.choice([None, None, ("hidden",), ("weight",), ()])
    inputs = pair(tokens, draw.choice([8, 33]), vocab, dtype, 2.0, draw.random() < 0.5, draw.choice([0, 0.3]), train)
    shape = inputs["hidden"].shape[:-1]
    if draw.random() < 0.5:
        inputs = {name: value for name, value in inputs.items() if not name.startswith("teacher")}
        inputs["teacher_logits"] = (2 * randn(*shape, vocab)).to(draw.choice([BF16, FP16, FP32]))
    mask, inputs["labels"] = inputs.pop("mask"), torch.randint(vocab, shape).to(DEVICE)
    options = draw_options(draw, inputs, vocab)
    inputs["mask"] = mask
    for name in ("jsd_weight", "tv_weight", "ce_weight"):
        options[name] = draw.choice([0, 1, 0.3, torch.rand(shape).to(DEVICE), torch.rand(shape[-1:]).to(DEVICE)])
    options["jsd_weight"] += 0.5 * (seed % 3 > 0)
    options["tv_weight"] += 0.5 * (seed % 3 == 0)
    options |= {
        "beta": draw.choice([0, 0, 0.3, 1]),
        "reduction": draw.choice(["mean", "sum", "none"]),
        "outputs": draw.sample(["divergence", "nll", "total_variation", "agreement"], draw.randint(0, 4)),
        "teacher_logit_scale": draw.choice([1.0, 0.25]),
        "teacher_softcap": draw.choice([None, 5.0]),
        "memory_budget": draw.choice([None, ONE_TILE, ONE_CHUNK]),
        "skip_ignored": draw.random() < 0.7,
    }
    draw_more(seed, "linear_jsd", inputs, options)
    compare_as_drawn(draw, "linear_jsd", inputs, None, dtype, backend=backend, **options)


@pytest.mark.parametrize("seed", range(24))
def test_tails(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, vocab, dtype = draw.choice([(), 5, (2, 3)]), draw.choice([61, 257, 600]), draw.choice([BF16, FP16, FP32])
    if draw.random() < 0.3:
        name, inputs, more = "token_logprobs", logits(tokens, vocab, dtype), {}
    else:
        train = draw.choice([None, None, ("hidden",), ("weight",)])
        name, inputs = "linear_logprobs", head(tokens, draw.choice([8, 33]), vocab, dtype, bias=True, train=train)
        more = {"memory_budget": draw.choice([None, ONE_TILE]), "skip_ignored": draw.random() < 0.7}
    options, (outputs, differentiate) = draw_options(draw, inputs, vocab) | more, draw_outputs(draw)
    outputs = [output for output in outputs if seed % 3 == 0 or output in ("entropy", "logsumexp")]
    labels, including = inputs["labels"], draw.choice([None, inputs["labels"]])
    if seed % 4:
        ids = token_ids(labels.shape, draw.choice([1, 6, 24]), options["vocab_size"], including=including)
        inputs["ids"], differentiate = restride(ids, draw), [*differentiate, "id_logprobs"]
    else:
        options["top_k"] = 5
    if seed % 5 == 0:
        inputs["support"] = token_ids(labels.shape, 30, options["vocab_size"], including=labels)
    differentiate = [*draw.choice([differentiate, differentiate, []]), "tail_logprob"]
    draw_more(seed, name, inputs, options, differentiate)
    options |= {"backend": backend, "outputs": [*outputs, "tail_logprob"]}
    compare_as_drawn(draw, name, inputs, differentiate, dtype, **options)


@pytest.mark.parametrize("seed", range(24))
def test_a_callers_loss(backend, seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, vocab = draw.choice([(), 7, 260, (9, 30), (5, 2, 28), (2, 140)]), draw.choice([31, 256, 401])
    dtype, train = draw.choice([BF16, BF16, FP16, FP32]), draw.choice([None, None, None, ("hidden",), ("weight",), ()])
    inputs = head(tokens, draw.choice([8, 33]), vocab, dtype, bias=draw.random() < 0.5, train=train)
    options, (outputs, names) = draw_options(draw, inputs, vocab), draw_outputs(draw)
    if draw.random() < 0.4:
        inputs["ids"], names = token_ids(inputs["labels"].shape, 6, options["vocab_size"]), [*names, "id_logprobs"]
        if draw.random() < 0.5:
            outputs, names = [*outputs, "tail_logprob"], [*names, "tail_logprob"]
    draw_more(seed, "linear_logprobs", inputs, options, names)
    sizes = {"id_logprobs": (6,), "top_logprobs": (options.get("top_k"),)}
    options |= {
        "data": [randn(*inputs["labels"].shape, *sizes.get(name, ())) / 16 for name in names],
        "loss_fn": lambda scores, *data: sum(((getattr(scores, n) / 9).sin() * x).sum() for n, x in zip(names, data)),
        "memory_budget": draw.choice([None, ONE_TILE, *[128 * (vocab + 64) * dtype.itemsize * 8 // 7] * 4]),
        "skip_ignored": draw.random() < 0.7,
    }
    compare_as_drawn(draw, "linear_loss", inputs, None, dtype, backend=backend, outputs=outputs, **options)


def test_shifted_views(backend):
    inputs = head(tokens=(3, 6))
    inputs |= {"hidden": inputs["hidden"][:, :-1], "labels": inputs["labels"][:, 1:]}
    compare("linear_cross_entropy", inputs, backend=backend)


def test_a_vocabulary_of_one(backend):
    result, grads = compare("linear_cross_entropy", head(tokens=5, vocab=1), backend=backend)
    assert result.loss == 0
    assert not grads["weight"].any()


def test_the_documented_recipe_for_class_weights():
    (hidden, weight, labels), class_weights = head(dtype=FP32, ignored=0.2).values(), torch.rand(400).to(DEVICE)
    page = (Path(__file__).resolve().parents[2] / "docs/api.md").read_text()
    recipe = page.partition("Class weights need no keyword")[2].split("```")[1].removeprefix("python")
    scope = {"hidden": hidden, "weight": weight, "labels": labels, "class_weights": class_weights}
    exec(recipe, {"loss_head": loss_head}, scope)
    expected = torch.nn.functional.cross_entropy(hidden @ weight.T, labels, weight=class_weights)
    torch.testing.assert_close(scope["loss"], expected)
