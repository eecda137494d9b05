"""TRL's trainers that compute their loss from logits: GKD, ORPO, CPO and online DPO."""

import importlib.util
import shutil

import pytest
import torch

import tiny
import trl_runs
from loss_head_adapters import FallbackWarning, LoadError, _trl, patch_trl
from patching import patched
from processes import SUPPORT, run
from tiny import assert_same_tensors, assert_same_training, transformers
from trl_functions import left_as_found, trl  # noqa: F401
from trl_runs import JSD, LOGPROBS, RUNS, build, classes, serving, train

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")
ONE_STEP = {"max_steps": 1, "gradient_accumulation_steps": 1}
HAS_ONLINE_DPO = importlib.util.find_spec("trl.experimental.online_dpo") is not None


@quickly
@pytest.mark.parametrize(
    "name", [name for name, (kind, *_) in RUNS.items() if kind in ("GKD", "ORPO", "CPO", "OnlineDPO")]
)
def test_a_trainer_learns_and_logs_what_it_does_unpatched(name, tmp_path):
    if RUNS[name][0] == "OnlineDPO" and not HAS_ONLINE_DPO:
        pytest.skip("TRL 1.21 has no online DPO")
    trl_runs.check(name, tmp_path)


@pytest.mark.parametrize("name", ["gkd", "orpo"])
def test_triton_serves_a_trainer_that_was_built_before_the_patch(name, tmp_path):
    expected, trainer = train(build(name, tmp_path, **ONE_STEP)), build(name, tmp_path, **ONE_STEP)
    with serving(RUNS[name][-1]):
        assert_same_training(train(trainer), expected)


def test_a_trainer_that_is_imported_after_the_patch(tmp_path):
    code = f"""
sys.path.append({str(SUPPORT)!r})
import trl_runs
with trl_runs.serving({{"linear_jsd"}}):
    assert "trl.experimental.gkd" not in sys.modules
    trl_runs.build("gkd", ".").train()
"""
    run(code, tmp_path, TRITON_INTERPRET=None)


@quickly
@pytest.mark.parametrize("name", ["gkd", "cpo"])
def test_autocast(name, tmp_path):
    """Autocast moves the first step by about a percent, with either head."""
    expected = train(build(name, tmp_path, bf16=True, **ONE_STEP))
    with serving(RUNS[name][-1]):
        logs, moves = train(build(name, tmp_path, bf16=True, **ONE_STEP))
    assert logs[0]["loss"] == pytest.approx(expected[0][0]["loss"], rel=2e-2)
    assert_same_tensors(moves, expected[1], error=5e-2)


@quickly
@pytest.mark.usefixtures("compiling_keeps_fp32")
def test_a_compiled_model(tmp_path):
    expected = train(build("gkd", tmp_path, **ONE_STEP))
    with serving({JSD}, makes_logits=True):  # The compiler would trace the check for logits.
        assert_same_training(train(build("gkd", tmp_path, torch_compile_backend="eager", **ONE_STEP)), expected)
    torch.compiler.reset()


@quickly
def test_kernels_from_before_low_rank_serve_these_and_refuse_lora_on_the_fused_head(tmp_path):
    snapshot = tmp_path / "snapshot"
    shutil.unpack_archive(SUPPORT.parent / "loading/snapshot_53c4088.tar.xz", snapshot, filter="data")
    for name in ("gkd", "orpo"):
        expected = train(build(name, tmp_path, **ONE_STEP))
        with serving(RUNS[name][-1], snapshot=snapshot):
            assert_same_training(train(build(name, tmp_path, **ONE_STEP)), expected)
    with patch_trl(snapshot=snapshot, warm_up=False), pytest.raises(LoadError, match="too old for low_rank"):
        build("nll-head-lora", tmp_path, **ONE_STEP).train()


@quickly
def test_cpo_projects_each_token_once(tmp_path):
    trainer = build("cpo", tmp_path, **ONE_STEP)
    with serving({LOGPROBS}), trl_runs.scored_tokens() as counts:
        trainer.train()
    batch = next(iter(trainer.get_train_dataloader()))
    assert counts == [8 * max(batch[f"{half}_labels"].shape[1] for half in ("chosen", "rejected"))]


@quickly
def test_evaluation(tmp_path):
    trl_runs.check_evaluation(build("gkd", tmp_path), tiny.dataset("tokens", rows=6), {JSD})


@quickly
def test_a_head_that_is_declined_trains_as_it_does_unpatched(tmp_path):
    def dora():
        model = trl_runs.student(lora={"target_modules": ["lm_head"], "use_dora": True})
        return trl_runs.trainer("ORPO", model, tmp_path, **ONE_STEP)

    expected = train(dora())
    with patch_trl(warm_up=False) as patch, pytest.warns(FallbackWarning, match="DoRA"):
        assert_same_training(train(dora()), expected)
    assert [count for why, count in patch.stats.declined.items() if "DoRA" in why] == [1]
    with patch_trl(warm_up=False, strict=True), pytest.raises(LoadError, match="DoRA"):
        dora().train()


@quickly
def test_a_subclass_that_does_more_with_the_logits_gets_them(tmp_path):
    class Regularised(classes("CPO")[0]):
        def concatenated_forward(self, model, batch):
            *outputs, nll = super().concatenated_forward(model, batch)
            return *outputs, nll + outputs[2].square().mean()

    def trained():
        trainer = build("cpo", tmp_path, **ONE_STEP)
        trainer.__class__ = Regularised
        return train(trainer)

    expected = trained()
    with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="pow needs dense logits"):
        assert_same_training(trained(), expected)


@quickly
def test_patches_stack_and_come_off(tmp_path):
    gkd, orpo = classes("GKD")[0], classes("ORPO")[0]
    before = [dict(vars(owner)) for owner in (gkd, orpo, transformers.Trainer)]
    trainer = build("gkd", tmp_path, **ONE_STEP)
    with patch_trl(warm_up=False) as first, patched(trainer.model) as model, patch_trl(warm_up=False) as second:
        trainer.train()
        second.undo()
        trainer.train()
    assert [patch.stats.served for patch in (first, model, second)] == [1, 0, 1]
    assert [dict(vars(owner)) for owner in (gkd, orpo, transformers.Trainer)] == before


@quickly
def test_a_trainer_whose_functions_differ_is_left_alone_and_says_why(monkeypatch, tmp_path):
    def other_loss(student_logits, teacher_logits, **_):
        return torch.nn.functional.mse_loss(student_logits, teacher_logits)

    monkeypatch.setattr(classes("GKD")[0], "generalized_jsd_loss", staticmethod(other_loss))
    with patch_trl(warm_up=False) as patch, pytest.warns(FallbackWarning, match="mse_loss needs dense logits"):
        build("gkd", tmp_path, **ONE_STEP).train()
    assert patch.stats.served == 0


def test_which_trainers_are_served():
    class Derived(classes("ORPO")[0]):
        pass

    class SFTTrainer(transformers.Trainer):
        pass

    served = [_trl.serves(cls) for cls in (Derived, trl.DPOTrainer, trl.RewardTrainer, SFTTrainer)]
    assert served == [True, True, False, False]
