"""What `patch_megatron` leaves as stock has it: a caller's logits, calls with new parameters, and faster losses."""

import contextlib
import functools
import importlib.util
from unittest import mock

import pytest
import torch

import megatron_models as models
from harness import BF16, DEVICE, FP16, FP32, relative_error
from loss_head_adapters import FallbackWarning, LoadError, patch_megatron
from loss_head_adapters._megatron.rules import language_module
from megatron_models import assert_same_step, patched
from next_release import WHY, add_parameter
from old_gpu import WHY_SLOWER, on_an_old_gpu

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

NATIVE = {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "native"}


def loss_of_held_logits(model, dtype, z_loss=False):
    """Returns whether the caller's logits have changed, and their gradient."""
    torch.manual_seed(model.tp_group.rank())
    leaf = torch.randn(models.LENGTH, models.BATCH, models.VOCAB // 2).to(DEVICE, dtype).requires_grad_()
    logits = leaf.clone()
    # This is made first, so its backward reads the logits after that of the cross entropy.
    extra = logits.logsumexp(-1).square().sum() / 10 if z_loss else 0
    (model.compute_language_model_loss(models.batch()["labels"].clamp_min(0), logits).sum() + extra).backward()
    return not torch.equal(logits, leaf), leaf.grad


def held_logits(_, settings):
    model, changes = models.model(**settings), []
    for dtype in (BF16, FP16, FP32):
        stock = loss_of_held_logits(model, dtype, z_loss=dtype != FP32)
        with patched():
            ours = loss_of_held_logits(model, dtype, z_loss=dtype != FP32)
        assert relative_error(ours[1], stock[1].double()) < 1e-2
        changes.append((ours[0], stock[0]))
    return changes


@pytest.mark.parametrize("settings", [{}, NATIVE], ids=["unfused", "native"])
def test_logits_are_overwritten_only_where_stock_overwrites_them(ranks, settings):
    assert ranks.run(4, held_logits, settings) == [[(False, False), (False, False), (True, True)]] * 4


def other_losses(_):
    """Neither Transformer Engine nor Liger is installed, so the stock losses cannot run."""
    model = models.model(**NATIVE | {"cross_entropy_fusion_impl": "te"})
    with patched():
        assert loss_of_held_logits(model, BF16)[0]
        if models.version() >= (0, 20):
            model.vocab_parallel_cross_entropy = functools.partial(
                model.vocab_parallel_cross_entropy, overwrite_input=False
            )
            assert not loss_of_held_logits(model, BF16)[0]
        if models.version() >= (0, 21):
            from megatron.core.ops.loss.liger_cross_entropy import liger_cross_entropy

            model.vocab_parallel_cross_entropy = liger_cross_entropy
            assert not loss_of_held_logits(model, FP32)[0]


def test_transformer_engines_loss_overwrites_logits_and_ligers_does_not(ranks):
    ranks.run(4, other_losses)


def new_parameter(_, name):
    """Returns the counts of served and declined calls, with the new parameter at its default and set."""
    model, counts = models.model(), []
    owner, before, flags = {
        "_postprocess": (type(model), "loss_mask", (True, False)),
        "compute_language_model_loss": (language_module(), None, (False, True)),
    }[name]
    stock = models.step(model)
    with pytest.MonkeyPatch.context() as edits:
        add_parameter(edits, owner, name, before=before)
        for sharpness in (1.0, 2.0):
            model = models.model()
            report = contextlib.nullcontext() if sharpness == 1 else pytest.warns(FallbackWarning, match=WHY)
            with patched(*flags) as patch, report:
                setattr(model, name, functools.partial(getattr(model, name), sharpness=sharpness))
                assert_same_step(models.step(model), stock)
            counts.append((patch.stats.served, sum(patch.stats.declined.values())))
        with patched(*flags, strict=True):
            setattr(model, name, functools.partial(getattr(owner, name), model, sharpness=2.0))
            with pytest.raises(LoadError, match=WHY):
                model(**models.batch())
    return counts


@pytest.mark.parametrize("name", ["_postprocess", "compute_language_model_loss"])
def test_a_new_parameter_declines_only_the_calls_that_set_it(ranks, name):
    assert ranks.run(4, new_parameter, name) == [[(2, 0), (0, 2)]] * 4


def new_parameter_of_a_deferred_head(_, name):
    """Megatron hands the model's output layer and its loss method to multi-token prediction, which calls both."""
    gpt = importlib.import_module("megatron.core.models.gpt.gpt_model")
    model, process, counts = models.model(mtp_num_layers=1), gpt.process_mtp_loss, []
    stock = models.step(model)
    owner, method = (type(model.output_layer), "forward") if name == "output_layer" else (language_module(), name)

    def passing(sharpness, **arguments):
        call = functools.partial(arguments[name], sharpness=sharpness)
        vars(call).update(gather_output=False, tp_group=model.tp_group)
        return process(**arguments | {name: call})

    with pytest.MonkeyPatch.context() as edits:
        add_parameter(edits, owner, method)
        for sharpness in (1.0, 2.0):
            edits.setattr(gpt, "process_mtp_loss", functools.partial(passing, sharpness))
            report = contextlib.nullcontext() if sharpness == 1 else pytest.warns(FallbackWarning, match=WHY)
            with patched(True, False) as patch, report:
                assert_same_step(models.step(models.model(mtp_num_layers=1)), stock)
            counts.append((patch.stats.served, sum(patch.stats.declined.values())))
    models.mtp_logs()
    return counts


@pytest.mark.parametrize("name", ["output_layer", "compute_language_model_loss"])
def test_a_new_parameter_makes_the_logits_of_the_one_head_that_sets_it(ranks, name):
    assert ranks.run(4, new_parameter_of_a_deferred_head, name) == [[(4, 0), (2, 2)]] * 4


def whole_graph(_):
    """The ranks cannot agree on their backend inside a graph."""
    model, labels = models.model(**NATIVE), models.batch()["labels"].clamp_min(0)
    logits = torch.randn(models.LENGTH, models.BATCH, models.VOCAB // 2, device=DEVICE)
    expected = model.compute_language_model_loss(labels, logits.clone())
    with patched() as patch, mock.patch.dict("os.environ", TORCHDYNAMO_DISABLE="0"):
        loss = torch.compile(lambda: model.compute_language_model_loss(labels, logits), fullgraph=True, backend="eager")
        torch.testing.assert_close(loss(), expected, atol=1e-4, rtol=1e-4)
    return patch.stats.served


def test_a_fused_loss_is_served_in_a_whole_graph(ranks):
    assert ranks.run(4, whole_graph) == [1] * 4


def on_the_torch_backend(_, settings):
    model, stock = models.model(BF16, **settings), models.step(models.model(BF16, **settings))
    report = pytest.warns(FallbackWarning, match=WHY_SLOWER) if settings else contextlib.nullcontext()
    with on_an_old_gpu(), patch_megatron(warm_up=False) as patch, report:
        assert_same_step(models.step(model), stock, BF16)
    return patch.stats.served


@pytest.mark.parametrize(("settings", "served"), [({}, 2), (NATIVE, 0)], ids=["unfused", "native"])
def test_an_old_gpu_keeps_a_fused_loss(ranks, settings, served):
    assert ranks.run(4, on_the_torch_backend, settings) == [served] * 4
