"""`grad_samples` and `grad_tolerance` through the patches of TRL and transformers, and through `score`."""

import shutil

import numpy as np
import pytest
import torch

import tiny
from loss_head_adapters import LoadError, patch_trl, score
from patching import gradients_of, patched, step
from processes import SUPPORT
from tiny import watching

pytestmark = pytest.mark.usefixtures("default_backend")


def assert_only_the_decoder_differs(sampled, exact):
    errors = {name: torch.dist(sampled[name], value) / value.norm() for name, value in exact.items()}
    assert errors["lm_head.weight"] == 0
    assert 1e-4 < errors["model.norm.weight"] < 1


def test_a_patched_model_keeps_its_loss_and_its_heads_gradient():
    model, results = tiny.model(), []
    for count in (np.int64(1), None):
        with patched(model, grad_samples=count):
            results.append(step(model))
    assert results[0][0].loss == results[1][0].loss
    assert_only_the_decoder_differs(results[0][1], results[1][1])


def test_score():
    model, results = tiny.model(), []
    for count in (1, None):
        model.zero_grad()
        score(model, tiny.batch(), grad_samples=count, warm_up=False).logprobs.sum().backward()
        results.append(gradients_of(model))
    assert_only_the_decoder_differs(*results)


@pytest.mark.parametrize(("kind", "expected"), [("SFT", 7), ("DPO", 7), ("GRPO", 7), ("Distillation", None)])
def test_trl_samples_all_but_a_divergence(kind, expected, tmp_path):
    pytest.importorskip("trl")
    teacher = tiny.model(seed=1) if kind in ("DPO", "Distillation") else None
    with watching(patch_trl(warm_up=False, grad_samples=7, grad_tolerance=0.01)) as calls:
        tiny.trainer(kind, tiny.model(), tmp_path, teacher=teacher, max_steps=1).train()
    assert {options.get("grad_samples") for _, options in calls} == {expected}
    assert {options.get("grad_tolerance") for _, options in calls} == {expected and 0.01}


def test_a_patched_model_leaves_rows_out_and_keeps_its_loss():
    model, results = tiny.model(), []
    for tolerance in (np.float32(0.9), None):
        with patched(model, grad_tolerance=tolerance):
            results.append(step(model, **tiny.batch(32)))
    assert results[0][0].loss == results[1][0].loss
    sampled, exact = (gradients["lm_head.weight"] for _, gradients in results)
    assert 0.01 < torch.dist(sampled, exact) / exact.norm() < 0.9


@pytest.mark.parametrize("value", [0, 1, "0.003"])
def test_a_bad_tolerance_is_refused_by_the_patch(value):
    with pytest.raises((TypeError, ValueError), match="grad_tolerance"):
        patched(tiny.model(), grad_tolerance=value)


def test_older_kernels_are_refused_before_the_first_step(tmp_path):
    shutil.unpack_archive(SUPPORT.parent / "loading/snapshot_53c4088.tar.xz", tmp_path / "snapshot", filter="data")
    with pytest.raises(LoadError, match="too old for grad_samples"):
        patched(tiny.model(), snapshot=tmp_path / "snapshot", grad_samples=1)
