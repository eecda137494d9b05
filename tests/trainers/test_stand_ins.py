"""The stand-ins that a model's caller gets for its logits, which the patches of trainers build on."""

import threading

import pytest
import torch
from torch.nn import functional

import tiny
from loss_head_adapters import FallbackWarning, Patch
from loss_head_adapters._transformers.lazy_logits import real
from loss_head_adapters._transformers.stand_in_kernels import is_stand_in, jsd, logprobs, own_loss
from loss_head_adapters._transformers.stand_ins import stand_in_logits
from patching import gradients_of, no_logits, step
from tiny import assert_same_tensors

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]
IDS = tiny.batch()["input_ids"]


@pytest.fixture
def patch(default_backend):
    return Patch(None, None, {"warm_up": False})


def test_a_divergence_of_two_adapted_models(patch):
    student = tiny.with_lora(tiny.model("cohere"), target_modules=["lm_head", "q_proj"])
    teacher = tiny.model("gemma2", seed=1, head_dim=8, final_logit_softcapping=2.0)
    teacher = tiny.with_lora(teacher, target_modules=["lm_head"])

    def both():
        with torch.no_grad():
            taught = teacher(input_ids=IDS).logits
        return student(input_ids=IDS).logits[:, 2:-1], taught[:, 2:-1]

    ours, theirs = (logits.log_softmax(-1) for logits in both())
    (expected := functional.kl_div(ours, theirs, log_target=True, reduction="sum")).backward()
    gradients = gradients_of(student)
    student.zero_grad()
    with no_logits(), stand_in_logits(student, patch), stand_in_logits(teacher, patch):
        (loss := jsd(*both(), beta=0.0, reduction="sum").loss).backward()
    torch.testing.assert_close(loss, expected)
    assert_same_tensors(gradients_of(student), gradients)
    assert (gradients_of(teacher), patch.stats.served) == ({}, 1)


def test_the_models_own_loss_and_metrics_without_a_gradient(patch):
    stock, expected = step(model := tiny.model())
    with no_logits(), stand_in_logits(model, patch), stand_in_logits(model, patch):
        outputs, gradients = step(model)
    labels, result = own_loss(outputs.logits)
    scores = logprobs(outputs.logits.detach()[:, :-1], labels.view(2, -1)[:, :-1])
    torch.testing.assert_close(
        (outputs.loss, result.per_token.entropy.view(2, -1)[:, :-1]), (stock.loss, scores.entropy)
    )
    assert_same_tensors(gradients, expected)
    assert not scores.logprobs.requires_grad


def test_another_use_computes_the_logits_and_says_so(patch):
    expected = (model := tiny.model())(IDS).logits
    with stand_in_logits(model, patch, {"argmax": lambda logits, dim: "served" if dim == -1 else NotImplemented}):
        logits = model(IDS).logits
    detached = logits.detach()
    assert (logits.argmax(-1), is_stand_in(logits)) == ("served", True)
    with pytest.warns(FallbackWarning, match="the caller applies argmax"):
        assert torch.equal(logits.argmax(0), expected.argmax(0))
    assert (is_stand_in(logits), real(logits).requires_grad, real(detached).requires_grad) == (False, True, False)


def test_other_calls_get_real_logits_meanwhile_and_after_an_error(patch):
    model, seen = tiny.with_lora(tiny.model()), []
    with stand_in_logits(model, patch):
        with pytest.raises(ValueError, match="input_ids"):
            model()
        thread = threading.Thread(target=lambda: seen.append(model(input_ids=IDS).logits))
        thread.start()
        thread.join()
        seen.append(model.get_base_model()(IDS).logits)
        assert is_stand_in(model(input_ids=IDS).logits)
    torch.testing.assert_close(seen, [model(input_ids=IDS).logits] * 2)
