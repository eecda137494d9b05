"""Each mistake gets an error that names its argument."""

import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch

import loss_head
from harness import ALL_OUTPUTS, DEVICE, gradients, head, logits, operands_of, randn, same_bits, tensor

LOGITS, LOGPROBS, CE = LABELLED = ("token_logprobs", "linear_logprobs", "linear_cross_entropy")
JSD = "linear_jsd"
LINEAR, SCORES, LOSSES = (LOGPROBS, CE, JSD), (LOGITS, LOGPROBS), (CE, JSD)
EVERY = (*LABELLED, JSD)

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
    (LINEAR, "memory_budget", "Auto", TypeError, "'auto' or None.*'Auto'"),
    ((LOGPROBS,), "differentiate", "entropy", TypeError, "collection"),
    ((LOGPROBS,), "differentiate", ["is_top1"], ValueError, "'entropy'.*got 'is_top1'"),
    (LINEAR, "skip_ignored", "no", TypeError, "'no'"),
    (LABELLED, "labels", randn(4), TypeError, "int64.*float32"),
    (LABELLED, "labels", tensor([0, 1, 2]), ValueError, r"\[4\].*got \[3\]"),
    (LABELLED, "labels", tensor([[0, 1], [2, 3]]), ValueError, r"got \[2, 2\]"),
    (LABELLED, "labels", tensor([0] * 4).to("meta"), ValueError, "got meta"),
    ((CE,), "labels", None, TypeError, "NoneType"),
    (EVERY, "temperature", 0, ValueError, "positive"),
    (EVERY, "temperature", tensor([1.0] * 3), ValueError, r"\[4\].*broadcast.*got \[3\]"),
    (EVERY, "temperature", tensor([[1.0]] * 4), ValueError, r"\[4\].*got \[4, 1\]"),
    (EVERY, "temperature", tensor([True] * 4), TypeError, "got torch.bool"),
    (EVERY, "temperature", tensor([1.0] * 4).to("meta"), ValueError, "got meta"),
    (LINEAR, "low_rank", randn(4, 2), TypeError, "pair.*got Tensor"),
    (LINEAR, "low_rank", [randn(4, 2)], TypeError, "got 1 entries"),
    (EVERY, "vocab_start", 0, ValueError, "needs a vocab_group"),
    (EVERY, "vocab_start", 0.0, TypeError, "float"),
    (LINEAR, "reduce_hidden_grad", 0, TypeError, "True or False"),
    (SCORES, "top_k", 0, ValueError, "between 1 and the vocabulary's 8 columns, got 0"),
    (SCORES, "top_k", 9, ValueError, "8 columns, got 9"),
    (SCORES, "top_k", 2.0, TypeError, "float"),
    (SCORES, "top_k", True, TypeError, "bool"),
    (SCORES, "use_support", tensor([True] * 4), ValueError, "support=None"),
    (EVERY, "logit_scale", math.nan, ValueError, "got nan"),
    (EVERY, "logit_scale", randn().requires_grad_(), TypeError, "number, got Tensor"),
    (EVERY, "softcap", -30.0, ValueError, "got -30"),
    (EVERY, "softcap", math.inf, ValueError, "finite"),
    (LABELLED, "ignore_index", None, TypeError, "integer"),
    (EVERY, "vocab_size", 9, ValueError, "8 columns, got 9"),
    (EVERY, "vocab_size", 0, ValueError, "got 0"),
    (EVERY, "vocab_size", 4.0, TypeError, "float"),
    (EVERY, "backend", "cuda", ValueError, "'triton'.*got 'cuda'"),
    (SCORES, "outputs", "entropy", TypeError, "collection"),
    (SCORES, "outputs", ["entropies"], ValueError, "'entropy'.*got 'entropies'"),
    (LOSSES, "reduction", "avg", ValueError, "got 'avg'"),
    ((CE,), "label_smoothing", 1.5, ValueError, "between 0 and 1"),
    ((CE,), "z_loss", -1e-4, ValueError, "not negative"),
    ((CE,), "token_weights", randn(3), ValueError, r"got \[3\]"),
    (LOSSES, "num_items_in_batch", torch.tensor(-2), ValueError, "got -2"),
    (EVERY, "temperature", 1e-40, ValueError, "got 1e-40"),
    (LOSSES, "num_items_in_batch", -2, ValueError, "got -2"),
    (LOSSES, "num_items_in_batch", tensor([1, 2]), ValueError, "one number"),
    (SCORES, "ids", [[1]] * 4, TypeError, "got list"),
    (SCORES, "ids", randn(4, 2), TypeError, "int64.*float32"),
    (SCORES, "ids", tensor([0, 1, 2, 3]), ValueError, r"\[4, K\].*got \[4\]"),
    (SCORES, "support", tensor([[0]] * 3), ValueError, r"\[4, K\].*got \[3, 1\]"),
    (SCORES, "support", tensor([[0]] * 4).to("meta"), ValueError, "got meta"),
    ((JSD,), "teacher_hidden", randn(3, 32), ValueError, r"\[4, 32\].*got \[3, 32\]"),
    ((JSD,), "teacher_hidden", randn(4, 32).to("meta"), ValueError, "got meta"),
    ((JSD,), "teacher_weight", randn(8, 16), ValueError, r"\[V, 32\].*got \[8, 16\]"),
    ((JSD,), "teacher_bias", randn(9), ValueError, r"\[8\].*got \[9\]"),
    ((JSD,), "teacher_softcap", 0.0, ValueError, "positive"),
    ((JSD,), "teacher_logit_scale", None, TypeError, "NoneType"),
    ((JSD,), "mask", tensor([1.0, 1, 0, 0.5]), TypeError, "bool.*int64.*got torch.float32"),
    ((JSD,), "mask", tensor([True] * 3), ValueError, r"\[4\].*got \[3\]"),
    ((JSD,), "beta", 1.5, ValueError, "between 0 and 1"),
    ((JSD,), "beta", math.nan, ValueError, "got nan"),
    ((CE,), "z_loss", 10**400, ValueError, "finite"),
    ((CE,), "z_loss", 1e39, ValueError, "finite in FP32"),
    ((CE,), "label_smoothing", Fraction(10**400), ValueError, "between 0 and 1"),
    (LOSSES, "num_items_in_batch", 10**400, ValueError, "finite"),
    (EVERY, "temperature", Decimal(1), TypeError, "Decimal"),
    (EVERY, "temperature", np.float16("inf"), ValueError, "finite"),
    # Python refuses to print an integer of this size.
    (EVERY, "softcap", 10**5000, ValueError, "finite"),
    (EVERY, "vocab_size", 10**5000, ValueError, "int64"),
    (LINEAR, "memory_budget", -(10**5000), ValueError, "got -inf"),
]


def inputs_for(name):
    return operands_of(name, 4, 8)


@pytest.mark.parametrize(
    ("name", "argument", "value", "error", "detail"),
    [pytest.param(name, *rest, id=f"{name}-{rest[0]}") for names, *rest in MISTAKES for name in names],
)
def test_error_names_the_argument(name, argument, value, error, detail):
    with pytest.raises(error, match=f"{argument} .*{detail}"):
        getattr(loss_head, name)(**inputs_for(name) | {argument: value})


@pytest.mark.parametrize("name", LINEAR)
@pytest.mark.parametrize(
    ("factors", "error", "detail"),
    [
        ((randn(3, 2), randn(8, 2)), ValueError, r"low_hidden .*\[4, 2\].*got \[3, 2\]"),
        ((randn(4, 0), randn(8, 0)), ValueError, "low_hidden .*r at least 1"),
        ((randn(4, 2), randn(2, 8)), ValueError, r"low_weight .*\[8, 2\].*got \[2, 8\]"),
        ((randn(4, 513), randn(8, 513)), ValueError, "low_hidden .*at most 512 columns, got 513"),
        ((randn(4, 2), None), TypeError, "low_weight .*NoneType"),
        ((randn(4, 2).double(), randn(8, 2)), TypeError, "low_hidden .*float64"),
        ((randn(4, 2), randn(8, 2).to("meta")), ValueError, "low_weight .*got meta"),
    ],
)
def test_error_names_the_factor(name, factors, error, detail):
    with pytest.raises(error, match=f"low_rank's {detail}"):
        getattr(loss_head, name)(**inputs_for(name), low_rank=factors)


OTHER_NUMBERS = [
    (LOSSES, "num_items_in_batch", [Fraction(3), np.int64(3), np.uint8(3), np.float16(3), np.longdouble(3)], 3),
    (LOSSES, "num_items_in_batch", [10**30], 1e30),
    (EVERY, "temperature", [Fraction(1, 2), np.float16(0.5), np.float32(0.5), np.float64(0.5)], 0.5),
    (EVERY, "softcap", [np.int8(2), np.uint64(2)], 2.0),
    (EVERY, "vocab_size", [np.int8(8), np.uint64(8)], 8),
    (EVERY, "sequence_parallel", [np.False_], False),
    ((CE,), "z_loss", [Fraction(1, 4), np.float16(0.25)], 0.25),
    ((JSD,), "beta", [Fraction(1, 4), np.float16(0.25)], 0.25),
    (LINEAR, "memory_budget", [10**400, np.float16("inf"), np.uint64(2**63)], math.inf),
    (LINEAR, "memory_budget", [np.float16(100), np.int8(100), Fraction(201, 2)], 100),
    (LINEAR, "skip_ignored", [np.False_], False),
    (SCORES, "top_k", [np.int64(2), np.uint8(2)], 2),
    (LABELLED, "ignore_index", [np.int8(-100)], -100),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "argument", "values", "plain"),
    [pytest.param(name, *rest, id=f"{name}-{rest[0]}") for names, *rest in OTHER_NUMBERS for name in names],
)
def test_a_number_of_another_type_gives_the_plain_number_s_result(name, argument, values, plain):
    inputs, field = inputs_for(name), "loss" if name in LOSSES else "logprobs"
    expected, *others = (getattr(loss_head, name)(**inputs, **{argument: value}) for value in (plain, *values))
    assert all(same_bits(getattr(other, field), getattr(expected, field)) for other in others)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_divisor_needs_a_mean(reduction):
    with pytest.raises(ValueError, match="num_items_in_batch needs reduction='mean'"):
        loss_head.linear_cross_entropy(**head(), reduction=reduction, num_items_in_batch=3)


@pytest.mark.parametrize("name", LABELLED if DEVICE.type == "cpu" else (LOGPROBS, CE))
@pytest.mark.parametrize("label", [6, 8, -5, 2**32 + 1])
def test_a_label_outside_the_vocabulary_raises(backend, name, label):
    inputs = inputs_for(name) | {"labels": tensor([-100, 3, label, 0])}
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 6\).*{label}"):
        getattr(loss_head, name)(**inputs, backend=backend, vocab_size=6)


@pytest.mark.parametrize(("name", "train"), [(LOGITS, None), (LOGPROBS, None), (LOGPROBS, ("hidden",))])
def test_without_a_sync_it_gives_nan(backend, monkeypatch, name, train):
    if DEVICE.type == "cpu":  # Reading labels is free there, so the check has to be taken out.
        monkeypatch.setattr("loss_head._engine.tokens.reject_invalid", lambda *_: None)
    inputs = logits(5, 8) if name == LOGITS else head(tokens=5, vocab=8, train=train)
    inputs["labels"] = tensor([-100, 3, 8, -5, 2**32 + 1])
    options = {} if name == LOGITS else {"skip_ignored": False}
    scores = getattr(loss_head, name)(**inputs, backend=backend, outputs=ALL_OUTPUTS, **options)
    rows = gradients(scores, {"logprobs": randn(5)}, inputs)["logits" if name == LOGITS else "hidden"]
    assert not scores.is_top1[2:].any()
    for values in (
        rows.sum(1),
        *(value for key, value in vars(scores).items() if key != "is_top1" and value is not None),
    ):
        assert values.isnan().tolist() == [False, False, True, True, True]


def masked_by(name, values):
    """Returns inputs whose `mask` or `use_support` is `values`, and that keyword's name."""
    if name == JSD:
        return inputs_for(name) | {"mask": values}, "mask"
    inputs = inputs_for(name)
    return inputs | {"support": inputs["labels"][:, None].repeat(1, 2), "use_support": values}, "use_support"


@pytest.mark.parametrize("name", [LOGITS, LOGPROBS, JSD] if DEVICE.type == "cpu" else [LOGPROBS, JSD])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int8], ids=str)
def test_labels_are_refused_as_a_mask(backend, name, dtype):
    inputs, argument = masked_by(name, tensor([-100, 3, -128, 0], dtype))
    with pytest.raises(ValueError, match=rf"{argument} must not be negative, but 2 of its 4.*labels != -100"):
        getattr(loss_head, name)(**inputs, backend=backend)


@pytest.mark.parametrize(
    ("name", "train", "options"),
    [
        (LOGITS, "logits", {}),
        (LOGPROBS, "hidden weight", {"skip_ignored": False}),
        (JSD, "hidden", {"skip_ignored": False, "reduction": "none"}),
        (JSD, "hidden weight", {"skip_ignored": False, "reduction": "none"}),
        (JSD, "hidden weight", {"skip_ignored": False, "reduction": "none", "memory_budget": 0}),
    ],
)
def test_without_a_sync_a_negative_mask_gives_nan(backend, monkeypatch, name, train, options):
    if DEVICE.type == "cpu":
        monkeypatch.setattr("loss_head._engine.tokens.reject_invalid", lambda *_: None)
    inputs, field = masked_by(name, tensor([2**32, -100, 0, -1]))[0], "loss" if name == JSD else "logprobs"
    inputs = {key: value.detach().requires_grad_(key in train.split()) for key, value in inputs.items()}
    result = getattr(loss_head, name)(**inputs, **options, backend=backend)
    rows = gradients(result, {field: randn(4)}, inputs)[train.split()[0]]
    for values in (getattr(result, field), rows.sum(1)):
        assert values.isnan().tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("name", "argument"),
    [(LOGITS, "logits"), (LOGPROBS, "weight"), (CE, "weight"), (JSD, "weight"), (JSD, "teacher_weight")],
)
def test_a_quantised_tensor_is_refused(name, argument):
    quantization = pytest.importorskip("torchao.quantization")
    inputs = inputs_for(name)
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(inputs[argument].detach())
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    function = getattr(loss_head, name)
    torch.compiler.reset()
    for call in (function, torch.compile(function, backend="eager")):
        with pytest.raises(TypeError, match=f"{argument} must hold plain values, got a quantised Int8Tensor"):
            call(**inputs | {argument: layer.weight})


def test_a_weight_that_torchao_only_wraps_is_scored():
    training = pytest.importorskip("torchao.prototype.quantized_training.int8_mixed_precision")
    inputs = head(4, vocab=8, train=()) | {"backend": "torch"}
    wrapped = training.Int8MixedPrecisionTrainingLinearWeight(
        inputs["weight"], training.Int8MixedPrecisionTrainingConfig()
    )
    expected = loss_head.linear_cross_entropy(**inputs).loss
    assert same_bits(loss_head.linear_cross_entropy(**inputs | {"weight": wrapped}).loss, expected)


class Tagged(torch.nn.Parameter):
    pass


def test_a_subclass_of_parameter_is_scored():
    inputs, function = head(4, vocab=8) | {"backend": "torch"}, loss_head.linear_cross_entropy
    torch.compiler.reset()
    for call in (function, torch.compile(function, backend="eager", fullgraph=True)):
        assert same_bits(call(**inputs | {"weight": Tagged(inputs["weight"].detach())}).loss, function(**inputs).loss)


def test_is_top1_needs_labels():
    with pytest.raises(ValueError, match=r"outputs may name 'is_top1' only where there are labels"):
        loss_head.token_logprobs(randn(1, 8), None, ids=tensor([[1]]), outputs=["is_top1"])
