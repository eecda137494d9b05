"""The heads of multi-token prediction under `patch_megatron`. Functions that take a group run on each rank."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch

import megatron_models as models
from harness import BF16, FP32
from loss_head_adapters import FallbackWarning, LoadError
from megatron_models import assert_same_step, patched
from mishaps import function_wrapper

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

MTP, HEADS = {"mtp_num_layers": 2}, 3
FUSION, SPLIT, TIED = {"gradient_accumulation_fusion": True}, {"sequence_parallel": True}, {"tied": True}
# The first release that has the settings, the model's settings, and the step's.
SETTINGS = {
    "plain": (18, {}, {}),
    "tied": (18, TIED, {}),
    "sequence parallel, MuP": (18, SPLIT | {"use_mup": True, "mup_base_hidden_size": 8}, {}),
    "fusion, loss per token": (18, FUSION | {"calculate_per_token_loss": True}, {}),
    "all at once": (18, FUSION | SPLIT | TIED | {"dtype": BF16}, {"overlap": True}),
    "hybrid": (18, {"hybrid": True}, {}),
    "hybrid, all at once": (18, FUSION | SPLIT | TIED | {"hybrid": True}, {"overlap": True}),
    "detached heads": (19, FUSION | {"mtp_detach_heads": True}, {"overlap": True}),
    "early backward": (21, FUSION | SPLIT | TIED | {"mtp_loss_early_backward": True}, {}),
}


def logged_step(model, **step):
    """Returns the step, what it logged, and how often it made logits."""
    models.mtp_logs()
    with models.counting_logits() as made:
        return models.step(model, **step), models.mtp_logs(), len(made)


def against_stock(_, first, settings, step):
    models.start()
    if models.version() < (0, first):  # An earlier release runs the case without the setting that it lacks.
        settings = {name: value for name, value in settings.items() if not name.startswith("mtp_")}
    dtype, model = settings.get("dtype", FP32), models.model(**MTP, **settings)
    stock, stock_logs, stock_made = logged_step(models.model(**MTP, **settings), **step)
    with patched(True, False, strict=True), patched(True, False, strict=True) as patch:
        ours, logs, made = logged_step(model, **step)
    assert_same_step(ours, stock, dtype)
    assert stock_logs
    torch.testing.assert_close(logs, stock_logs, rtol=models.TOLERANCE[dtype], atol=0)
    assert not {"output_layer", "compute_language_model_loss"} & vars(model).keys()
    return stock_made, made, patch.stats.served


@pytest.mark.parametrize("name", SETTINGS)
def test_all_heads_match_stock_and_make_no_logits(ranks, name):
    assert ranks.run(4, against_stock, *SETTINGS[name]) == [(2 * HEADS, 0, 2 * HEADS)] * 4


def accepted(_):
    """Random labels are never the argmax, so two ids, one in each rank's slice, lead and make up the labels."""
    model, inputs, ids = models.model(**MTP), models.batch(), torch.tensor([3, models.VOCAB // 2 + 3])
    model.output_layer.weight.data[3] = 5 * (-1) ** model.tp_group.rank() * torch.eye(32)[0]
    inputs["labels"] = ids.to(inputs["labels"].device)[inputs["input_ids"] % 2]
    inputs["loss_mask"] = (inputs["input_ids"] % 5 > 0).float()
    logs = []
    for patch in (contextlib.nullcontext, patched):
        models.mtp_logs()
        with patch():
            model(**inputs)
        logs.append(models.mtp_logs())
    torch.testing.assert_close(*logs)
    if models.version() >= (0, 19):  # 0.18 logs only the loss.
        assert ((logs[0]["correct_values"] > 0) & (logs[0]["correct_values"] < logs[0]["total_values"])).all()


def test_the_acceptance_rate_is_stock(ranks):
    ranks.run(4, accepted)


def readers_of_logits(_):
    """Returns the logits that each reader's step made. The main head makes none."""
    model, cases = models.model(**MTP), {}
    wrapper = function_wrapper(type(model)._postprocess)
    cases["has wrapped or replaced"] = {}, mock.patch.object(type(model), "_postprocess", wrapper)
    if models.version() >= (0, 20):
        from megatron.core.tensor_observation import capture_tensor_observations as observer

        cases["an observer wants mtp_logits"] = {}, observer(lambda *_, **__: None, frozenset(["mtp_logits"]))
    if models.version() >= (0, 21):
        cases["mtp_kl_loss_weight"] = {"mtp_kl_loss_weight": 0.5}, contextlib.nullcontext()
    for message, (settings, reader) in cases.items():
        with reader:
            stock, _, stock_made = logged_step(models.model(**MTP, **settings))
            with patched(), pytest.warns(FallbackWarning, match=f"multi-token prediction make logits.*{message}"):
                ours, _, made = logged_step(models.model(**MTP, **settings))
        assert_same_step(ours, stock)
        assert made == stock_made - 2


def test_heads_whose_logits_are_read_make_them_and_say_so(ranks):
    ranks.run(4, readers_of_logits)


def refused(_):
    model, inputs = models.model(**MTP), models.batch()

    def own_loss(hidden_states, output_layer, **_):
        return output_layer(hidden_states)[0].float()

    with patched():
        replaced = mock.patch("megatron.core.models.gpt.gpt_model.process_mtp_loss", own_loss)
        with replaced, pytest.raises(LoadError, match=r"other code wants their float.*entropy=False"):
            model(**inputs)
        with model.output_layer.register_forward_hook(print), pytest.raises(LoadError, match="hook print"):
            model(**inputs)
        return model(**inputs).isfinite().all().item()


def test_what_cannot_be_served_is_named_and_leaves_the_model_whole(ranks):
    assert all(ranks.run(4, refused))


def compiled(_):
    """The layers of the heads are left out, since Megatron's own do not compile on the CPU."""
    model, labels = models.model(**MTP), models.batch()["labels"].clamp_min(0)
    hidden = torch.randn(HEADS * models.LENGTH, models.BATCH, 32, device=labels.device, requires_grad=True)

    def results(function):
        losses = function(hidden, None, None, labels, None, None, None)
        return losses, torch.autograd.grad(losses.sum(), [hidden, model.output_layer.weight])

    expected = results(model._postprocess)
    with patched() as patch, mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"), models.counting_logits() as made:
        ours = results(torch.compile(lambda *args: model._postprocess(*args), backend="eager"))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    return made, patch.stats.served


def test_compiled_code_is_served(ranks):
    assert ranks.run(4, compiled) == [([], HEADS)] * 4
