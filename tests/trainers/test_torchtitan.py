"""The override, in torchtitan's own Trainer on four CPU ranks, against the stock loss.

The tests take the release that is installed, and have the settings that it has.
"""

import importlib.util

import pytest
import torch

import torchtitan_runs as runs
from torchtitan_runs import Job

if importlib.util.find_spec("torchtitan") is None:
    pytest.skip("torchtitan is not installed", allow_module_level=True)

IS_0_3 = runs.is_0_3()
BACKENDS = ["spmd_types", "partial_dtensor", "full_dtensor"] if IS_0_3 else ["spmd_types"]
CAPPED = {"output_multiplier": 1.7, "output_soft_cap_temp": 2.0}
# The ranks that neither tensor nor pipeline parallelism takes are FSDP's.
LAYOUTS = {
    "fsdp": {"tp": 1},
    "fsdp, tp, sp": {"accumulation": 2},
    "fsdp, tp, tied": {"sp": False, "tied": True},
    "tp, sp, softcap": {"tp": 4, "head": CAPPED},
}
if IS_0_3:  # 0.4 refuses a vocabulary that the ranks do not divide.
    LAYOUTS["tp, short slice"] = {"tp": 4, "sp": False, "vocab": 601}
    LAYOUTS["fsdp, tp, sp, tied, softcap, short slice"] = {"tied": True, "head": CAPPED, "vocab": 603}
OTHERS = {
    "context": Job(cp=2),
    "pipeline": Job(pp=2),
    "hsdp, scale": Job(tp=1, replicas=2, head={"output_multiplier": 0.3}),
    "checked types": Job(edit="check_types"),
    "compiled loss": Job(edit="compile_the_loss"),
    "always reshard": Job(edit="always_reshard"),
    "triton, options": Job(kernels="triton", options={"memory_budget": 0, "skip_ignored": True}),
    "bf16": Job(dtype="bfloat16"),
}
if not IS_0_3:
    OTHERS["multi-token"] = Job(edit="predict_two_tokens", accumulation=2)
    OTHERS["deferred reduction, remat"] = Job(edit="defer_the_reduction", accumulation=2)
    OTHERS["tied, softcap"] = Job(tied=True, head=CAPPED)


def assert_same_step(ours, stock, error=1e-5):
    assert ours.loss == pytest.approx(stock.loss, rel=error / 10)
    # A rank with no scored token makes this one NaN.
    assert ours.highest_loss == pytest.approx(stock.highest_loss, rel=error / 10, nan_ok=True)
    assert ours.gradients.keys() == stock.gradients.keys()
    for name, expected in stock.gradients.items():
        assert torch.dist(ours.gradients[name], expected) <= error * expected.norm(), name


def compare(ranks, job):
    results = ranks.run(4, runs.ours_and_stock, job)
    for rank, (ours, stats, stock) in enumerate(results):
        has_head = job.pp == 1 or rank >= 2
        assert (ours.made_logits, stock.made_logits) == (False, has_head)
        assert (ours.warnings, stats.declined) == ([], {})
        assert stats.served >= 2 * job.accumulation if has_head else stats.served == 0
        assert_same_step(ours, stock, 2e-2 if job.dtype == "bfloat16" else 1e-5)
    for name in results[-1][2].gradients:
        assert any(stock.gradients[name].any() for *_, stock in results if name in stock.gradients), name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("spmd_backend", BACKENDS)
def test_the_loss_and_every_gradient_are_stock(ranks, spmd_backend, layout):
    compare(ranks, Job(spmd_backend, **LAYOUTS[layout]))


def test_grad_samples_reaches_the_decoder_and_not_the_head(ranks):
    for ours, _, stock in ranks.run(4, runs.ours_and_stock, Job(options={"grad_samples": 20})):
        assert ours.loss == pytest.approx(stock.loss, rel=1e-6)
        errors = {name: torch.dist(ours.gradients[name], g) / g.norm() for name, g in stock.gradients.items()}
        assert errors["lm_head.weight"] < 1e-5
        assert 1e-3 < errors["norm.weight"] < 1


@pytest.mark.parametrize("setting", OTHERS)
def test_other_settings(ranks, setting):
    compare(ranks, OTHERS[setting])


def test_the_output_dtype_of_fsdp_rounds_neither_the_loss_nor_its_gradient(ranks):
    for cast, plain in ranks.run(4, runs.with_and_without_an_output_dtype):
        assert not cast.made_logits
        assert_same_step(cast, plain, error=0)


def test_plain_tensors_with_a_short_slice_a_bias_validation_and_a_frozen_decoder(ranks):
    for ours, stock, served in ranks.run(4, runs.short_slice_alone):
        assert served == 3
        torch.testing.assert_close(ours, stock)


def test_the_latest_patch_serves_a_trainer_that_is_built_already(ranks):
    for history in ranks.run(4, runs.stacked_patches):
        assert [(step.made_logits, *served) for step, *served in history] == [
            (False, 0, 1),
            (False, 1, 1),
            (True, 1, 1),
        ]
        for step, *_ in history[:2]:
            assert step.warnings == []
            assert_same_step(step, history[-1][0])


PLAIN = Job(tp=1, options=None)
# The job, a change to its Trainer, the calls that are declined in two steps, and a part of the one warning.
UNSERVED = {
    "lora": (Job(options=None, edit="lora_head"), None, 2, "LoRALinear with a forward of its own"),
    "other loss": (PLAIN, runs.other_loss, 2, "its loss_fn is OtherLoss"),
    "wrapped loss": (PLAIN, runs.doubled_loss, 2, "has replaced its cross_entropy_loss"),
    "hook": (PLAIN, runs.hooked_head, 2, "may need its logits"),
    "scale": (Job(options=None, head=CAPPED), runs.negated_logits, 2, "scaled or capped by -1.0"),
    "unchunked": (Job(options=None, edit="unchunked"), None, 0, "first step of Trainer: its loss is CrossEntropyLoss"),
    "bypassed": (PLAIN, runs.bypassed, 0, "never reached the patched ChunkedLossWrapper.__call__"),
}
if not IS_0_3:
    UNSERVED["fp32 head"] = Job(options=None, edit="fp32_head"), None, 2, "HiMidLoLinear with a forward of its own"


@pytest.mark.parametrize("case", UNSERVED)
def test_an_unserved_job_trains_as_stock_with_one_warning(ranks, case):
    job, change, declined, cause = UNSERVED[case]
    for (first, second), stats, stock in ranks.run(4, runs.unserved_steps, job, change, {}):
        (warning,) = first.warnings + second.warnings
        assert cause in warning
        assert (stats.served, sum(stats.declined.values())) == (0, declined)
        assert_same_step(second, stock, error=0)


@pytest.mark.parametrize(
    ("job", "change", "options", "cause"),
    [
        (PLAIN, runs.other_loss, {"strict": True}, "OtherLoss, and only CrossEntropyLoss is served. strict=True"),
        (PLAIN, runs.bypassed, {"strict": True}, "did not serve the loss in the first step"),
        *(
            (Job(name, options=None), runs.hooked_head, {}, "under tensor parallelism: the hook")
            for name in BACKENDS[:2]
        ),
    ],
)
def test_refusals(ranks, job, change, options, cause):
    for message in ranks.run(4, runs.unserved_steps, job, change, options):
        assert cause in message
