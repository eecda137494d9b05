"""A model whose head is on another device than its decoder, as under `device_map`, against the stock model.

Each test runs on two stand-in devices, and beside a GPU also with the decoder on the CPU and the head on the GPU.
"""

import contextlib
import types

import pytest
import torch

import tiny
import trl_runs
from loss_head_adapters import FallbackWarning, patch_trl, score
from patching import gradients_of, no_logits, patched
from stand_in_devices import FIRST, SECOND, StandInDevices

hooks = pytest.importorskip("accelerate.hooks")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


@pytest.fixture(params=["stand-ins", pytest.param("cpu and gpu", marks=pytest.mark.gpu)])
def devices(request):
    if request.param == "stand-ins":
        return types.SimpleNamespace(decoder=FIRST, head=SECOND, mode=StandInDevices)
    return types.SimpleNamespace(decoder=torch.device("cpu"), head=torch.device("cuda", 0), mode=contextlib.nullcontext)


def split(model, devices, returns_to_inputs=True):
    """Adds the hooks that `dispatch_model` adds. That function would offload a decoder that is mapped to the CPU."""
    model.cpu().lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())  # Unties the head.
    model.to(devices.decoder).lm_head.to(devices.head)
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook(devices.head))
    return hooks.add_hook_to_module(model, hooks.AlignDevicesHook(io_same_device=returns_to_inputs))


def on(device, batch):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}


def cpu_batch():
    return on("cpu", tiny.batch())


def outcome(model, loss, *others):
    """Returns the results, their devices, and the model's gradients."""
    model.zero_grad()
    loss.backward()
    return [value.detach().cpu() for value in (loss, *others)], [v.device for v in (loss, *others)], gradients_of(model)


def assert_same(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=2e-5, rtol=1e-5)
    assert actual[1] == expected[1]
    tiny.assert_same_tensors(on("cpu", actual[2]), on("cpu", expected[2]))


def test_the_stand_ins_refuse_what_two_gpus_refuse():
    with StandInDevices():
        first, second = torch.ones(2, device=FIRST), torch.ones(2).to(SECOND)
        assert ((first * torch.tensor(2)).device, (second[:1] + first.to(second)).device) == (FIRST, SECOND)
        with pytest.raises(RuntimeError, match="same device"):
            first * second.sum()


@pytest.mark.parametrize("returns_to_inputs", [False, True])
@pytest.mark.parametrize("build", [tiny.model, tiny.bart])
def test_the_models_loss_and_its_logits_on_demand(build, returns_to_inputs, devices):
    model, batch = build().eval(), cpu_batch()
    batch["num_items_in_batch"] = torch.tensor(7) if build is tiny.model else None

    def step():
        outputs = model(**on(devices.decoder, batch))
        return outcome(model, outputs.loss, outputs.logits.square())

    with patched(model, logits="on_demand") as patch, devices.mode():
        split(model, devices, returns_to_inputs)
        with patch.logits():
            expected = step()
        with pytest.warns(FallbackWarning, match="pow needs dense logits"):
            assert_same(step(), expected)
    assert patch.stats.served == 1


@pytest.mark.parametrize("returns_to_inputs", [False, True])
@pytest.mark.parametrize("is_served", [False, True])
def test_score(is_served, returns_to_inputs, devices):
    model, batch = tiny.model(), {"input_ids": cpu_batch()["input_ids"]}
    if not is_served:
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.square())
    with patched(model) as patch, devices.mode():
        split(model, devices, returns_to_inputs)
        ids = (batch := on(devices.decoder, batch))["input_ids"][:, 1:, None]
        temperature = ids[..., 0] % 3 + 0.5
        with patch.logits():
            logits = model(**batch).logits[:, :-1]
        logprobs = (logits / temperature[..., None].to(logits.device)).log_softmax(-1).gather(-1, ids.to(logits.device))
        expected = outcome(model, logprobs.mean(), logprobs)
        with no_logits() if is_served else pytest.warns(FallbackWarning, match="pow needs dense"):
            scores = score(model, batch, ids=ids, temperature=temperature)
        assert_same(outcome(model, scores.logprobs.mean(), scores.id_logprobs), expected)


def test_a_hook_of_the_programs_own_that_moves_the_heads_input(devices):
    model, batch = tiny.model().cpu(), cpu_batch()
    model.lm_head.register_forward_pre_hook(lambda module, inputs: inputs[0].to(devices.head))
    with patched(model), devices.mode(), no_logits():
        model.to(devices.decoder).lm_head.to(devices.head)
        loss, logprobs = model(**on(devices.decoder, batch)).loss, score(model, on(devices.decoder, batch)).logprobs
        assert (loss.device, logprobs.device) == (devices.head, devices.head)
    torch.testing.assert_close(loss.cpu(), -logprobs.sum().cpu() / (batch["labels"][:, 1:] != -100).sum())


@pytest.mark.parametrize("kind", ["smoothed", "GKD", "ORPO", "CPO"])
def test_a_trainers_loss(kind, devices, tmp_path):
    model = tiny.model().cpu()
    if kind == "smoothed":
        trainer, patch = tiny.trainer("plain", model, tmp_path, label_smoothing_factor=0.2), lambda: patched(model)
    else:
        pytest.importorskip("trl")
        trainer, patch = trl_runs.trainer(kind, model, tmp_path), lambda: patch_trl(warm_up=False)
    batch = on("cpu", trainer.data_collator([trainer.train_dataset[row] for row in range(2)]))

    def step():
        count = torch.tensor(7).to(devices.decoder)
        return outcome(model, trainer.compute_loss(model, on(devices.decoder, batch), num_items_in_batch=count))

    with pytest.MonkeyPatch.context() as edits:
        edits.setattr(type(trainer.accelerator), "device", devices.decoder)  # ORPO and CPO move their batch there.
        with devices.mode():
            for each in (model, *([trainer.teacher_model] if kind == "GKD" else [])):
                split(each, devices)
            expected = step()
        with patch() as handle, devices.mode(), no_logits():
            assert_same(step(), expected)
    assert (handle.stats.served > 0, handle.stats.declined) == (True, {})
