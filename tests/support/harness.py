"""Inputs, and the comparison of a public function with its oracle."""

import dataclasses
import math

import torch

import loss_head
import oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ALL_OUTPUTS = ("entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs")

# Gradient error in norm. A 16-bit gradient has three roundings to 8 bits, which average to 0.3% over many rows.
GRADIENT_ERROR = {BF16: 6e-3, FP16: 6e-3, FP32: 3e-5}

# With the default head(), budgets that hold one tile, all rows of 256 columns, and 128 whole rows.
ONE_TILE, TWO_BLOCKS, ONE_CHUNK = 0, 90_000, 132_000


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape):
    """The same numbers with and without a GPU."""
    return torch.randn(shape).to(DEVICE)


def head(tokens=150, width=32, vocab=400, dtype=BF16, spread=3.0, bias=False, ignored=0.0, train=None):
    """Keyword arguments for a linear function. `train` names the inputs that get a gradient; all by default."""
    shape = (tokens,) if isinstance(tokens, int) else tokens
    labels = torch.randint(vocab, shape).masked_fill(torch.rand(shape) < ignored, -100).to(DEVICE)
    inputs = {"hidden": randn(*shape, width), "weight": randn(vocab, width) * spread / math.sqrt(width)}
    if bias:
        inputs["bias"] = randn(vocab)
    inputs = {name: value.to(dtype).requires_grad_(train is None or name in train) for name, value in inputs.items()}
    return {**inputs, "labels": labels}


def confident_head(tokens=256, width=32, vocab=400, dtype=FP32, uncertain=0.2, train=None):
    """Most labels lead by so much that 1 - p spans many decades below 0.1, as in a reasoning model's rollouts."""
    weight, labels = torch.nn.functional.normalize(torch.randn(vocab, width)), torch.randint(vocab, (tokens,))
    sizes = torch.where(torch.rand(tokens) < uncertain, 4, 12 + 38 * torch.rand(tokens))
    inputs = {"hidden": (weight[labels] * sizes[:, None] + torch.randn(tokens, width)) / 4, "weight": 4 * weight}
    inputs = {name: x.to(DEVICE, dtype).requires_grad_(train is None or name in train) for name, x in inputs.items()}
    return {**inputs, "labels": labels.to(DEVICE)}


def large_head(tokens, width, vocab, dtype=BF16):
    """Draws on the device, which at real sizes is much quicker than `head`."""
    hidden, weight = (torch.randn(rows, width, device=DEVICE, dtype=dtype) for rows in (tokens, vocab))
    labels = torch.randint(vocab, (tokens,), device=DEVICE)
    return {"hidden": hidden.requires_grad_(), "weight": weight.mul_(3 / width**0.5).requires_grad_(), "labels": labels}


def language_head(tokens=150, width=32, vocab=1000, dtype=BF16, ignored=0.0, train=None):
    """A head whose softmax has a real model's tail: the first feature is a Zipf prior. Labels come from the softmax."""
    hidden, weight = torch.randn(tokens, width), torch.randn(vocab, width) * 2 / math.sqrt(width)
    prior = -1.55 * torch.arange(10, vocab + 10).log()
    hidden[:, 0], weight[:, 0] = 1, prior - prior.mean()
    labels = torch.multinomial((hidden @ weight.T).softmax(1), 1)[:, 0].masked_fill(torch.rand(tokens) < ignored, -100)
    inputs = {"hidden": hidden.to(DEVICE, dtype), "weight": weight.to(DEVICE, dtype)}
    inputs = {name: value.requires_grad_(train is None or name in train) for name, value in inputs.items()}
    return {**inputs, "labels": labels.to(DEVICE)}


def pair(tokens=150, width=32, vocab=400, dtype=BF16, spread=3.0, bias=False, ignored=0.0, train=None, **teacher):
    """Keyword arguments for `linear_jsd`. `teacher` holds the arguments in which the teacher differs."""
    common = {"tokens": tokens, "width": width, "vocab": vocab, "dtype": dtype, "spread": spread, "bias": bias}
    inputs = head(**common, ignored=ignored, train=train)
    other = head(**common | {name.removeprefix("teacher_"): value for name, value in teacher.items()}, train=())
    inputs |= {f"teacher_{name}": value for name, value in other.items() if name != "labels"}
    scored = inputs.pop("labels") != -100
    return inputs | {"mask": scored if ignored else None}


def logits(tokens=6, vocab=300, dtype=BF16, spread=3.0):
    shape = (tokens,) if isinstance(tokens, int) else tokens
    values = (randn(*shape, vocab) * spread).to(dtype).requires_grad_()
    return {"logits": values, "labels": torch.randint(vocab, shape).to(DEVICE)}


def operands_of(name, tokens, vocab):
    """Keyword arguments for the function of this name."""
    return {"token_logprobs": logits, "linear_jsd": pair}.get(name, head)(tokens, vocab=vocab)


def token_ids(shape, count, vocab, padded=0.2, including=None):
    """With repeats and padding. One of each row's is the row's entry of `including`."""
    ids = torch.randint(vocab, (*shape, count)).masked_fill(torch.rand(*shape, count) < padded, -1).to(DEVICE)
    if including is not None:
        ids[..., count // 2] = including.clamp_min(-1)
    return ids


def low_rank(inputs, rank=4, dtype=None, train=("low_hidden", "low_weight")):
    """Returns two more inputs for a head. `keywords` makes the pair of them."""
    factors = {
        "low_hidden": randn(*inputs["hidden"].shape[:-1], rank),
        "low_weight": randn(len(inputs["weight"]), rank),
    }
    factors["low_weight"] /= math.sqrt(rank)
    dtype = dtype or inputs["hidden"].dtype
    return {name: value.to(dtype).requires_grad_(name in train) for name, value in factors.items()}


def keywords(inputs):
    others = {name: value for name, value in inputs.items() if name not in ("low_hidden", "low_weight")}
    return others | {"low_rank": (inputs["low_hidden"], inputs["low_weight"])} if "low_hidden" in inputs else others


def head_for(rows, labels, dtype=BF16, train=None):
    """A head whose logits are exactly `rows`: hidden is the identity."""
    rows = torch.as_tensor(rows, dtype=dtype, device=DEVICE)
    inputs = {"hidden": torch.eye(len(rows), dtype=dtype, device=DEVICE), "weight": rows.T.contiguous()}
    inputs = {name: value.requires_grad_(train is None or name in train) for name, value in inputs.items()}
    return {**inputs, "labels": tensor(labels)}


def pair_for(student, teacher, dtype=BF16):
    """Heads whose logits are exactly these rows."""
    inputs, other = head_for(student, [], dtype, train=("weight",)), head_for(teacher, [], dtype, train=())
    del inputs["labels"]
    return inputs | {"teacher_hidden": other["hidden"], "teacher_weight": other["weight"]}


def budget(size, dtype):
    """Scales one of the sizes above to the dtype."""
    return size if size is None else size * dtype.itemsize // 2


def relative_error(actual, expected):
    """In norm. Tiny values are scaled first, so that their squares do not underflow."""
    unit = expected.abs().max().clamp_min(1e-300) if expected.numel() else 1
    return (((actual.double() - expected) / unit).norm() / (expected / unit).norm().clamp_min(1e-30)).item()


def same_bits(a, b, nan_expected=False):
    """Compares bytes, so 0 differs from -0. Two NaN results would agree too, so NaN fails unless it is expected."""
    assert nan_expected or not (a.isnan().any() or b.isnan().any()), "an unexpected NaN"
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    a, b = (value.new_empty(value.shape).copy_(value.detach()).flatten().view(torch.uint8) for value in (a, b))
    return torch.equal(a, b)


def leaves(inputs):
    return {name: value for name, value in inputs.items() if torch.is_tensor(value) and value.requires_grad}


def gradients(result, upstream, inputs, retain_graph=False):
    outputs, wanted = [getattr(result, name) for name in upstream], leaves(inputs)
    grads = [grad.to(output.dtype) for grad, output in zip(upstream.values(), outputs)]
    return dict(zip(wanted, torch.autograd.grad(outputs, list(wanted.values()), grads, retain_graph=retain_graph)))


def call(name, inputs, data=(), **options):
    """Calls a public function. The `data` of `linear_loss` are its only arguments that have no keyword."""
    given = keywords(inputs) | options
    leading = [given.pop(key) for key in ("hidden", "weight", "labels", "loss_fn")] if name == "linear_loss" else []
    return getattr(loss_head, name)(*leading, *data, **given)


def expect(name, inputs, upstream, **options):
    """The oracle's result and gradients."""
    exact = {key: value.detach().double().requires_grad_() for key, value in leaves(inputs).items()}
    result = getattr(oracle, name)(**keywords(inputs | exact), **options)
    return result, gradients(result, upstream, exact) if exact and upstream else {}


def assert_fields(actual, expected, atol=1e-4):
    for field in dataclasses.fields(actual):
        value, reference = getattr(actual, field.name), getattr(expected, field.name)
        if value is None:
            continue
        if dataclasses.is_dataclass(value):
            assert_fields(value, reference, atol)
            continue
        dtypes = {"is_top1": torch.bool, "num_tokens": torch.int64, "top_ids": torch.int64}
        assert value.dtype == dtypes.get(field.name, FP32), field.name
        assert field.name != "top_ids" or torch.equal(value, reference), f"top_ids: {value} for {reference}"
        torch.testing.assert_close(
            value.double(), reference.double(), rtol=2e-5, atol=atol, msg=lambda text, f=field: f"{f.name}: {text}"
        )


def assert_gradients(actual, expected, inputs, error=None):
    if error is None:
        error = max(GRADIENT_ERROR[value.dtype] for value in leaves(inputs).values())
    for name, reference in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (inputs[name].dtype, inputs[name].shape), name
        assert relative_error(actual[name], reference) <= error, (
            f"{name}: {relative_error(actual[name], reference):.2e}"
        )


def compare(name, inputs, differentiate=None, *, atol=1e-4, error=None, **options):
    """Runs `loss_head.<name>` forward and backward against the oracle, and checks that no input was written.

    `differentiate` names the results that get a random upstream gradient, or maps them to theirs.
    """
    before = {key: value.detach().clone() for key, value in inputs.items() if torch.is_tensor(value)}
    result = call(name, inputs, **options)
    scores = result.per_token if name == "linear_loss" else result
    assert all(getattr(scores, output) is not None for output in options.get("outputs", ["entropy"]))
    upstream = differentiate or ("loss" if hasattr(result, "loss") else "logprobs",)
    if not isinstance(upstream, dict):
        upstream = {key: randn(*getattr(result, key).shape) for key in upstream}
    expected, expected_gradients = expect(name, inputs, upstream, **options)
    assert_fields(result, expected, atol)
    actual = gradients(result, upstream, inputs) if expected_gradients else {}
    if actual:
        assert_gradients(actual, expected_gradients, inputs, error)
    for key, value in before.items():
        assert same_bits(inputs[key], value, nan_expected=True), f"{key} was modified"
    return result, actual


def compare_sampled(name, inputs, upstream, grad_samples, **options):
    """Returns the exact dX and a sampled one, once all else has shown the same bits with and without sampling."""
    results = [getattr(loss_head, name)(**keywords(inputs), **options, grad_samples=n) for n in (None, grad_samples)]
    for field, value in vars(results[0]).items():
        assert not torch.is_tensor(value) or same_bits(getattr(results[1], field), value), field
    exact, sampled = (gradients(result, upstream, inputs) for result in results)
    assert [key for key in exact if key != "hidden" and not same_bits(sampled[key], exact[key])] == []
    return exact.get("hidden"), sampled.get("hidden")
