"""The arguments and the handle of `patch_trl`, and the releases of TRL that it takes or refuses."""

import re
import sys

import pytest

import tiny
from harness import FP32, head
from loss_head_adapters import LoadError, _trl, patch_trl
from tiny import watching
from trl_functions import distillation, left_as_found, replaceable, trl, utils  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")


@quickly
@pytest.mark.parametrize("undone_first", [0, 1])
def test_two_patches_in_either_order(undone_first):
    inputs, budgets = head(5, dtype=FP32), [1000, 2000]
    patches = [patch_trl(warm_up=False, memory_budget=budget) for budget in budgets]

    def score():
        utils._ChunkedLogProbFunction.apply(inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 128)

    with watching(patches[0]) as first, watching(patches[1]) as second:
        score()
        assert (len(first), len(second)) == (0, 1)
        patches[undone_first].undo()
        patches[undone_first].undo()
        score()
    assert [options["memory_budget"] for _, options in second + first] == [2000, budgets[1 - undone_first]]


@quickly
def test_undoing_under_someone_elses_wrapper(monkeypatch, tmp_path):
    patch, stock = patch_trl(warm_up=False), replaceable()[-1].__wrapped__
    ours = trl.SFTTrainer.compute_loss
    try:
        trl.SFTTrainer.compute_loss = theirs = lambda *args, **kwargs: ours(*args, **kwargs)
        with watching(patch) as calls:
            pass
        assert trl.SFTTrainer.compute_loss is theirs
        tiny.trainer("SFT", tiny.model(), tmp_path, max_steps=1).train()
        assert not calls
    finally:
        trl.SFTTrainer.compute_loss = stock


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (distillation, "_chunked_divergence_loss", lambda hidden: None, r"_chunked_divergence_loss takes \(hidden\)"),
        (utils, "add_fused_lm_head", lambda model: None, "add_fused_lm_head does not use _ChunkedLogProbFunction"),
        (utils, "maybe_gather_lm_head_ctx", None, "maybe_gather_lm_head_ctx"),
    ],
)
@quickly
def test_a_trl_with_other_functions_keeps_its_whole_fused_head_and_is_told_so(owner, name, value, message, tmp_path):
    trainer = tiny.trainer("DPO", tiny.model(), tmp_path, teacher=tiny.model(), max_steps=1)
    with pytest.MonkeyPatch.context() as edits:
        edits.delattr(owner, name) if value is None else edits.setattr(owner, name, value)
        before = utils._ChunkedLogProbFunction
        assert re.search(message, _trl.unknown_head())
        patch = patch_trl(warm_up=False, strict=True)
    with patch, pytest.raises(LoadError, match=f"is not one that we know: .*{message}"):
        trainer.train()
    assert (utils._ChunkedLogProbFunction, patch.stats.served) == (before, 0)


@quickly
def test_a_later_trl_with_the_same_functions_is_served_with_a_warning(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.22.0.dev0")
    with pytest.warns(UserWarning, match="1.22.0.dev0 is untested, but .* take the same parameters"):
        patch_trl(warm_up=False).undo()


def test_a_trl_before_the_first_known_one_is_refused(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "0.23.1")
    with pytest.raises(LoadError, match=r"TRL 0\.23\.1 is older"):
        patch_trl()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"grad_samples": 0}, ValueError, "grad_samples must be at least 1"),
        ({"grad_samples": 3e3}, TypeError, "grad_samples must be an integer"),
        ({"memory_budget": "1GB"}, TypeError, "memory_budget must be a number"),
        ({"memory_budget": float("nan")}, ValueError, "memory_budget must not be negative"),
        ({"repo_id": "nobody"}, ValueError, "repo_id must name a Hub repository"),
        ({"snapshot": "nowhere"}, LoadError, "snapshot.json is missing"),
        ({"warmup": False}, TypeError, "warmup"),
    ],
)
def test_a_bad_argument_patches_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        patch_trl(**arguments)


def test_without_trl(monkeypatch):
    with monkeypatch.context() as edits, pytest.raises(LoadError, match="TRL does not import"):  # noqa: PT012
        edits.setitem(sys.modules, "trl", None)
        patch_trl()
