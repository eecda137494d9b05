"""`divergence` of two real models, against their dense FP64 logits."""

import copy
import shutil

import pytest
import torch
from torch.nn import functional

import oracle
import tiny
from loss_head_adapters import FallbackWarning, LoadError, divergence
from patching import gradients_of, no_logits
from processes import SUPPORT

pytestmark = [pytest.mark.usefixtures("default_backend"), pytest.mark.filterwarnings("error:loss-head")]
OPTIONS = {"beta": 0.3, "temperature": 2.0, "ce_weight": 0.5, "tv_weight": 0.2, "warm_up": False}


def check(student, teacher, size=None):
    exact, batch = copy.deepcopy(student).double(), tiny.batch()
    labels = batch["labels"][:, 1:]
    z, t = (
        model(batch["input_ids"]).logits[:, :-1, :size][labels >= 0]
        for model in (exact, copy.deepcopy(teacher).double())
    )
    log_p, log_q = (z / 2).log_softmax(-1), (t.detach() / 2).log_softmax(-1)
    soft = oracle.divergence(log_p, log_q, 0.3) + 0.1 * (log_p.exp() - log_q.exp()).abs().sum(-1)
    expected = soft.mean() + 0.5 * functional.cross_entropy(z, labels[labels >= 0])
    result = divergence(student, teacher, batch, **OPTIONS, **({"vocab_size": size} if size else {}))
    torch.testing.assert_close(result.loss, expected.float(), atol=2e-5, rtol=1e-5)
    (result.loss + expected).backward()
    tiny.assert_same_tensors(gradients_of(student), gradients_of(exact))
    assert not gradients_of(teacher)


def test_each_model_keeps_its_scale_and_its_softcap():
    student = tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0)
    check(student, teacher := tiny.model("cohere", seed=1, logit_scale=3.0, hidden_size=16))
    with no_logits():
        divergence(student, teacher, tiny.batch(), **OPTIONS)


def test_adapters_on_both_heads():
    check(*(tiny.with_lora(tiny.model(seed=seed), target_modules=["q_proj", "lm_head"]) for seed in (0, 1)))


def test_heads_that_differ_in_padding():
    student, teacher = tiny.model(vocab_size=tiny.VOCAB + 8), tiny.model(seed=1)
    with pytest.raises(ValueError, match=r"vocab_size=len\(tokenizer\)"):
        divergence(student, teacher, tiny.batch(), **OPTIONS)
    check(student, teacher, tiny.VOCAB)


class OwnHead(torch.nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).sinh()


def test_a_teacher_in_fp64():
    with pytest.warns(FallbackWarning, match="stock path"):
        check(tiny.model(), tiny.model(seed=1).double())


@pytest.mark.parametrize("learns", [False, True])
def test_texts_of_one_token(learns):
    with torch.set_grad_enabled(learns):
        loss = divergence(tiny.model(), tiny.model(seed=1), tiny.batch(length=1), **OPTIONS).loss
    assert (loss, loss.requires_grad) == (0, learns)


def test_a_head_that_cannot_be_served():
    plain, odd = tiny.model(), tiny.model(seed=1)
    odd.lm_head.__class__ = OwnHead
    with pytest.warns(FallbackWarning, match="stock path"):
        check(plain, odd)
    with pytest.warns(FallbackWarning), pytest.raises(LoadError, match="the student's head"):
        divergence(odd, plain, tiny.batch(), **OPTIONS)


@pytest.mark.parametrize("name", ["teacher_softcap", "teacher_logits", "labels", "top_k"])
def test_an_option_that_it_cannot_take(name):
    with pytest.raises(TypeError, match=name):
        divergence(tiny.model(), tiny.model(), tiny.batch(), **{name: 1}, warm_up=False)


def test_older_kernels_say_that_they_are_too_old(tmp_path):
    shutil.unpack_archive(SUPPORT.parent / "loading/snapshot_5887b02.tar.xz", tmp_path / "snapshot", filter="data")
    with pytest.raises(LoadError, match="too old"):
        divergence(tiny.model(), tiny.model(), tiny.batch(), snapshot=tmp_path / "snapshot")
