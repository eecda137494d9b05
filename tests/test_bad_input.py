"""Each mistake gets an error that names its argument."""

import math

import pytest
import torch

import loss_head
from harness import ALL_OUTPUTS, DEVICE, gradients, head, logits, randn, tensor
from loss_head import _logits_op, _tokens

LOGITS, LOGPROBS, CE = FUNCTIONS = ("token_logprobs", "linear_logprobs", "linear_cross_entropy")
LINEAR = (LOGPROBS, CE)

MISTAKES = [
    ((LOGITS,), "logits", [[0.0]], TypeError, "must be a tensor, got list"),
    ((LOGITS,), "logits", randn(4, 8).double(), TypeError, "float64"),
    ((LOGITS,), "logits", randn(), ValueError, r"\[\.\.\., V\]"),
    ((LOGITS,), "logits", randn(4, 0), ValueError, r"got \[4, 0\]"),
    ((LOGITS,), "inplace_backward", 1, TypeError, "True or False"),
    (LINEAR, "hidden", randn(4, 32).long(), TypeError, "int64"),
    (LINEAR, "hidden", randn(4, 32).to_sparse(), TypeError, "dense"),
    (LINEAR, "weight", None, TypeError, "NoneType"),
    (LINEAR, "weight", randn(32, 8), ValueError, r"\[V, 32\].*got \[32, 8\]"),
    (LINEAR, "weight", randn(0), ValueError, r"got \[0\]"),
    (LINEAR, "weight", randn(8, 32).to("meta"), ValueError, "got meta"),
    (LINEAR, "bias", randn(7), ValueError, r"\[8\].*got \[7\]"),
    (LINEAR, "bias", True, TypeError, "bool"),
    (LINEAR, "memory_budget", -1, ValueError, "got -1"),
    (LINEAR, "memory_budget", math.nan, ValueError, "got nan"),
    (LINEAR, "memory_budget", "1GB", TypeError, "str"),
    (LINEAR, "skip_ignored", "no", TypeError, "'no'"),
    (FUNCTIONS, "labels", randn(4), TypeError, "int64.*float32"),
    (FUNCTIONS, "labels", tensor([0, 1, 2]), ValueError, r"\[4\].*got \[3\]"),
    (FUNCTIONS, "labels", tensor([[0, 1], [2, 3]]), ValueError, r"got \[2, 2\]"),
    (FUNCTIONS, "labels", tensor([0] * 4).to("meta"), ValueError, "got meta"),
    (FUNCTIONS, "labels", None, TypeError, "NoneType"),
    (FUNCTIONS, "temperature", 0, ValueError, "positive"),
    (FUNCTIONS, "temperature", tensor(1.0), TypeError, "Tensor"),
    (FUNCTIONS, "logit_scale", math.nan, ValueError, "got nan"),
    (FUNCTIONS, "softcap", -30.0, ValueError, "got -30"),
    (FUNCTIONS, "softcap", math.inf, ValueError, "finite"),
    (FUNCTIONS, "ignore_index", None, TypeError, "integer"),
    (FUNCTIONS, "vocab_size", 9, ValueError, "8 columns, got 9"),
    (FUNCTIONS, "vocab_size", 0, ValueError, "got 0"),
    (FUNCTIONS, "vocab_size", 4.0, TypeError, "float"),
    (FUNCTIONS, "backend", "cuda", ValueError, "'triton'.*got 'cuda'"),
    ((LOGITS, LOGPROBS), "outputs", "entropy", TypeError, "collection"),
    ((LOGITS, LOGPROBS), "outputs", ["entropies"], ValueError, "'entropy'.*got 'entropies'"),
    ((CE,), "reduction", "avg", ValueError, "got 'avg'"),
    ((CE,), "label_smoothing", 1.5, ValueError, "between 0 and 1"),
    ((CE,), "z_loss", -1e-4, ValueError, "not negative"),
    ((CE,), "token_weights", randn(3), ValueError, r"got \[3\]"),
    ((CE,), "num_items_in_batch", torch.tensor(-2), ValueError, "got -2"),
    (FUNCTIONS, "temperature", 1e-40, ValueError, "got 1e-40"),
    ((CE,), "num_items_in_batch", -2, ValueError, "got -2"),
    ((CE,), "num_items_in_batch", tensor([1, 2]), ValueError, "one number"),
]


def inputs_for(name):
    return logits(4, 8) if name == LOGITS else head(tokens=4, vocab=8)


@pytest.mark.parametrize(
    ("name", "argument", "value", "error", "detail"),
    [pytest.param(name, *rest, id=f"{name}-{rest[0]}") for names, *rest in MISTAKES for name in names],
)
def test_error_names_the_argument(name, argument, value, error, detail):
    with pytest.raises(error, match=f"{argument} .*{detail}"):
        getattr(loss_head, name)(**inputs_for(name) | {argument: value})


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_divisor_needs_a_mean(reduction):
    with pytest.raises(ValueError, match="num_items_in_batch needs reduction='mean'"):
        loss_head.linear_cross_entropy(**head(), reduction=reduction, num_items_in_batch=3)


@pytest.mark.parametrize("name", FUNCTIONS if DEVICE.type == "cpu" else LINEAR)
@pytest.mark.parametrize("label", [6, 8, -5, 2**32 + 1])
def test_a_label_outside_the_vocabulary_raises(backend, name, label):
    inputs = inputs_for(name) | {"labels": tensor([-100, 3, label, 0])}
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 6\).*{label}"):
        getattr(loss_head, name)(**inputs, backend=backend, vocab_size=6)


@pytest.mark.parametrize(("name", "train"), [(LOGITS, None), (LOGPROBS, None), (LOGPROBS, ("hidden",))])
def test_without_a_sync_it_gives_nan(backend, monkeypatch, name, train):
    if DEVICE.type == "cpu":  # Reading labels is free there, so the check has to be taken out.
        for module in (_tokens, _logits_op):
            monkeypatch.setattr(module, "reject_invalid", lambda *_: None)
    inputs = logits(5, 8) if name == LOGITS else head(tokens=5, vocab=8, train=train)
    inputs["labels"] = tensor([-100, 3, 8, -5, 2**32 + 1])
    options = {} if name == LOGITS else {"skip_ignored": False}
    scores = getattr(loss_head, name)(**inputs, backend=backend, outputs=ALL_OUTPUTS, **options)
    rows = gradients(scores, {"logprobs": randn(5)}, inputs)["logits" if name == LOGITS else "hidden"]
    assert not scores.is_top1[2:].any()
    for values in (rows.sum(1), *(value for key, value in vars(scores).items() if key != "is_top1")):
        assert values.isnan().tolist() == [False, False, True, True, True]
