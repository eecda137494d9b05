"""`linear_jsd` with cross entropy, total variation and a teacher's logits."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import BF16, DEVICE, FP16, FP32, ONE_CHUNK, compare, pair, pair_for, randn, same_bits, tensor

JSD, ALL = "linear_jsd", {"ce_weight": 0.3, "tv_weight": 0.5, "jsd_weight": 4.0, "temperature": 2.0}


def labelled(tokens=150, **options):
    return pair(tokens, **options) | {"labels": torch.randint(400, (tokens,)).to(DEVICE)}


def with_logits(inputs, logits):
    return {name: value for name, value in inputs.items() if "teacher" not in name} | {"teacher_logits": logits}


@pytest.mark.parametrize("size", [None, 4 * ONE_CHUNK])
@pytest.mark.parametrize("has_logits", [False, True])
def test_all_terms_take_one_pass(backend, gemms, size, has_logits):
    inputs = with_logits(labelled(), randn(150, 400).bfloat16()) if has_logits else labelled()
    compare(JSD, inputs, backend=backend, beta=0, memory_budget=size, outputs=["agreement"], **ALL)
    assert gemms(inputs) == pytest.approx(3 if has_logits else 4)


def test_a_metric_is_there_only_if_it_is_wanted():
    def present(**options):
        return {
            name for name, value in vars(loss_head.linear_jsd(**labelled(3), **options)).items() if value is not None
        }

    always = {"loss", "entropy", "num_tokens"}
    assert present() == always | {"divergence"}
    assert present(jsd_weight=0, tv_weight=1) == always | {"total_variation"}
    assert present(outputs=["nll", "agreement"]) == always | {"divergence", "nll", "agreement"}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_student_that_equals_its_teacher(backend, dtype):
    inputs = pair(9, dtype=dtype)
    inputs |= {"teacher_hidden": inputs["hidden"].detach(), "teacher_weight": inputs["weight"].detach()}
    result = loss_head.linear_jsd(**inputs, tv_weight=1, outputs=["agreement"], backend=backend)
    assert (result.loss, result.total_variation, result.agreement) == (0, 0, 1)
    assert not torch.autograd.grad(result.loss, inputs["weight"])[0].any()


def test_total_variation_keeps_its_digits_near_the_teacher(backend):
    teacher = randn(4, 300).cpu()
    inputs = pair_for(teacher + 1e-4 * torch.randn(4, 300).sign(), teacher, FP32)
    options = {"jsd_weight": 0, "tv_weight": 1e4, "reduction": "none"}
    compare(JSD, inputs, backend=backend, atol=3e-3, error=1e-3, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("term", ["tv_weight", "ce_weight"])
def test_a_confident_token_keeps_its_digits(backend, dtype, term):
    inputs = pair_for([[22, 0, 1, -1]], [[20, 0, 0, 3]], dtype) | {"labels": tensor([0])}
    compare(JSD, inputs, {"loss": tensor(1.0)}, backend=backend, atol=2e-3, jsd_weight=0, **{term: 1e8})


@pytest.mark.parametrize("beta", [0, 0.5])
def test_the_logarithm_of_soft_targets_serves_as_a_teacher(backend, beta):
    targets = torch.rand(7, 400).to(DEVICE) * (torch.rand(7, 400) < 0.02).to(DEVICE)
    targets[:, 0] = 1
    compare(JSD, with_logits(labelled(7), targets.log()), backend=backend, beta=beta, **ALL)


def test_an_infinite_term_without_a_weight_adds_nothing(backend):
    inputs = with_logits(pair(2, vocab=4, dtype=FP32), tensor([[0, -math.inf, 0, 0]] * 2))
    options = {"beta": 1, "jsd_weight": 0, "tv_weight": 1, "outputs": ["divergence"]}
    assert compare(JSD, inputs, backend=backend, **options)[0].divergence == math.inf


@pytest.mark.parametrize("has_logits", [False, True])
def test_ignored_rows_may_hold_anything(backend, has_logits):
    inputs = with_logits(labelled(20), randn(20, 400)) if has_logits else labelled(20)
    inputs["labels"][::3], inputs["mask"], weights = -100, torch.arange(20, device=DEVICE) % 4 > 0, randn(20).abs()
    ignored = (inputs["labels"] < 0) | ~inputs["mask"]
    for value in (inputs["hidden"], inputs["teacher_logits" if has_logits else "teacher_hidden"], weights):
        value.data[ignored] = math.nan
    compare(JSD, inputs, backend=backend, outputs=["agreement"], **ALL | {"tv_weight": weights})


def test_nothing_to_score(backend):
    result, grads = compare(JSD, labelled(5) | {"labels": tensor([-100] * 5)}, backend=backend, **ALL)
    assert result.loss == 0
    assert not grads["weight"].any()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_weight_may_learn(backend, reduction):
    inputs = labelled(9, dtype=FP32, ignored=0.3) | {"tv_weight": randn(9).abs().requires_grad_()}
    compare(JSD, inputs, backend=backend, reduction=reduction)


@pytest.mark.parametrize("how", ["compile", "checkpoint"])
@pytest.mark.parametrize("has_logits", [False, True])
def test_under_torchs_tools(backend, how, has_logits):
    torch.compiler.reset()
    inputs, weights = with_logits(labelled(9), randn(9, 400)) if has_logits else labelled(9), randn(9).abs()

    def loss():
        return loss_head.linear_jsd(**inputs, **ALL | {"ce_weight": weights}, backend=backend).loss

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    values = loss(), compiled() if how == "compile" else checkpoint(loss, use_reentrant=False)
    assert same_bits(*values)
    assert same_bits(*(torch.autograd.grad(value, inputs["weight"])[0] for value in values))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": None, "ce_weight": 1}, ValueError, "ce_weight .* need labels"),
        ({"tv_weight": -1}, ValueError, "tv_weight"),
        ({"jsd_weight": torch.ones(4, device=DEVICE)}, ValueError, "jsd_weight"),
        ({"outputs": ["accuracy"]}, ValueError, "outputs"),
        ({"teacher_logits": torch.ones(3, 400, device=DEVICE)}, ValueError, "teacher_hidden must be None"),
        ({"teacher_hidden": None, "teacher_weight": None}, TypeError, "teacher_hidden"),
        (
            {"teacher_hidden": None, "teacher_weight": None, "teacher_logits": torch.ones(4, 400, device=DEVICE)},
            ValueError,
            "teacher_logits",
        ),
        ({"labels": torch.full((3,), 400, device=DEVICE), "ce_weight": 1}, ValueError, "label"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        loss_head.linear_jsd(**labelled(3) | changes)
