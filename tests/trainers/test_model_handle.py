"""The arguments and the handle of `patch_transformers`: what it counts, and what it leaves in copies and in memory."""

import contextlib
import copy
import gc
import inspect
import io
import math
import weakref
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import tiny
from harness import DEVICE
from loss_head_adapters import FallbackWarning, patch_head, patch_transformers
from patching import custom, is_deferred, patched, plain_loss, step
from tiny import transformers, watching

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")


@quickly
def test_saving_and_copying(tmp_path):
    model = tiny.model("gpt2").eval()
    stock, keys, file = step(model)[0].loss, list(model.state_dict()), io.BytesIO()
    with patched(model):
        assert list(model.state_dict()) == keys
        model.save_pretrained(tmp_path)
        torch.save(model, file)
        twin = copy.deepcopy(model)
        nn.init.zeros_(model.lm_head.weight)
        assert is_deferred(twin(**tiny.batch()).logits)
        torch.testing.assert_close(twin(**tiny.batch()).loss, stock)
    assert b"loss_head" not in file.getvalue()
    file.seek(0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for opened in (saved, torch.load(file, weights_only=False), twin):
        outputs = opened(**tiny.batch())
        assert type(outputs.logits) is torch.Tensor
        torch.testing.assert_close(outputs.loss, stock)


@quickly
def test_a_replica_for_data_parallel_runs_on_its_own_modules():
    with patched(model := tiny.model()):
        replica = model._replicate_for_data_parallel()
        replica._modules["lm_head"] = nn.Linear(tiny.WIDTH, tiny.VOCAB, bias=False, device=DEVICE)
        nn.init.zeros_(replica.lm_head.weight)
        outputs = replica(**tiny.batch())
    assert (is_deferred(outputs.logits), outputs.loss.item()) == (True, pytest.approx(torch.tensor(160.0).log().item()))


@quickly
@pytest.mark.parametrize("undone_first", [0, 1])
def test_two_patches_in_either_order(undone_first):
    model, budgets = tiny.model(), [1000, 2000]
    attributes = set(vars(model))
    patches = [patched(model, memory_budget=budget) for budget in budgets]
    with watching(patches[0]) as first, watching(patches[1]) as second:
        step(model)
        patches[undone_first].undo()
        patches[undone_first].undo()
        step(model)
    assert [options["memory_budget"] for _, options in second + first] == [2000, budgets[1 - undone_first]]
    assert set(vars(model)) == attributes


@quickly
def test_neither_a_step_nor_a_handle_keeps_memory():
    model, seen = tiny.model(), []
    model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(weakref.ref(inputs[0])))
    patch = patched(model)
    gc.disable()
    try:
        model(**tiny.batch())
        assert seen[0]() is None
    finally:
        gc.enable()
    patch.undo()


@quickly
@pytest.mark.parametrize(
    "patch", [patched, lambda model: patch_head(model.lm_head, warm_up=False)], ids=["model", "head"]
)
def test_a_patched_model_is_freed_at_once(patch):
    handle = patch(model := tiny.model())
    step(model)
    references = [weakref.ref(value) for value in (model, model.lm_head.weight)]
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    handle.undo()


@quickly
@pytest.mark.parametrize("place", ["before the loss", "in the kernels", "after the loss", "in the logits"])
def test_an_error_frees_the_hidden_states_at_once(place):
    def fail_at(here):
        if here == place:
            raise torch.OutOfMemoryError

    def finish(logits, labels):
        logits = logits.float() * 2
        fail_at("before the loss")
        loss = plain_loss(logits if place != "in the logits" else logits + 1, labels)
        fail_at("after the loss")
        return loss

    model, seen = custom(finish), []
    model.model.norm.register_forward_hook(lambda module, inputs, hidden: seen.append(weakref.ref(hidden)))
    model.lm_head.register_forward_pre_hook(lambda *_: fail_at("in the kernels") or fail_at("in the logits"))
    with patched(model):
        gc.disable()
        try:
            with contextlib.suppress(torch.OutOfMemoryError):
                model(**tiny.batch())
                pytest.fail("the model raised no error")
            assert seen[0]() is None
        finally:
            gc.enable()
        assert isinstance(model.lm_head, nn.Linear)


@quickly
def test_the_stats_count_every_call_whose_logits_are_used():
    model = tiny.model()
    with patched(model) as patch:
        step(model)
        with torch.no_grad():
            model(**tiny.batch())
        model(tiny.batch()["input_ids"])
        with patch.logits():
            step(model)
        model.double()
        with pytest.warns(FallbackWarning):
            step(model), step(model)
    step(model)
    assert patch.stats.served == 2
    assert patch.stats.declined == {"the caller asks for logits": 1, "it computes with a Tensor of torch.float64": 2}


@quickly
def test_calls_are_still_counted_once_the_patch_has_stopped_trying():
    model = custom(lambda logits, labels: plain_loss(logits, labels) + logits.sigmoid().mean())
    with patched(model) as patch, pytest.warns(FallbackWarning):
        step(model), step(model), step(model)
    assert (patch.stats.served, patch.stats.declined) == (1, {"sigmoid needs dense logits": 3})


@quickly
@pytest.mark.parametrize(
    ("budget", "given"),
    [(10**400, math.inf), (Fraction(2001, 2), 1000), (np.float16(1000), 1000), (np.uint8(9), 9)],
    ids=["huge", "fraction", "float16", "uint8"],
)
def test_a_budget_of_another_number_type(budget, given):
    with watching(patched(model := tiny.model(), memory_budget=budget)) as calls:
        step(model)
    assert [(type(options["memory_budget"]), options["memory_budget"]) for _, options in calls] == [
        (type(given), given)
    ]


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("memory_budget", -(10**5000), ValueError),
        ("memory_budget", np.float32("nan"), ValueError),
        ("memory_budget", np.True_, TypeError),
        ("logits", "lazy", ValueError),
        ("logits", True, TypeError),
    ],
    ids=["negative", "nan", "flag", "unknown", "no string"],
)
def test_a_bad_option_is_named_and_patches_nothing(name, value, error):
    model = tiny.model()
    with pytest.raises(error, match=f"{name} must"):
        patched(model, **{name: value})
    assert "forward" not in vars(model)


@quickly
def test_a_wrapper_whose_first_model_has_no_head():
    wrapper = nn.ModuleList([tiny.model().model, tiny.model()])
    with patched(wrapper):
        assert is_deferred(wrapper[1](**tiny.batch()).logits)


@pytest.mark.parametrize("model", ["gpt2", nn.Linear(2, 2), lambda: tiny.model().model], ids=["name", "module", "base"])
def test_what_has_no_head_is_refused(model):
    with pytest.raises(TypeError, match="model must be a transformers model with a language-model head"):
        patch_transformers(model() if inspect.isfunction(model) else model)
