"""Code that reads `outputs.logits` of a patched model gets the stock values and gradient."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import json
import pickle
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch

import tiny
from harness import BF16, DEVICE
from loss_head_adapters import LoadError
from patching import is_deferred, patched, plain_loss
from processes import SUPPORT, run
from tiny import assert_same_tensors, assert_same_training, train, transformers

accelerate = pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:.*needs dense logits:loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]

MODELS = {
    "llama": tiny.model,
    "softcap": lambda: tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0),
    "bias": lambda: tiny.model("phi"),
    "saved-head": lambda: tiny.with_lora(tiny.model(), modules_to_save=["lm_head"]),
}


def on_demand(model):
    return patched(model, logits="on_demand", strict=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("first_read", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_the_stock_values_and_gradient(name, first_read):
    model = MODELS[name]()

    def results():
        model.zero_grad()
        outputs = model(**tiny.batch())
        with first_read():
            (logits := outputs.logits).square()
        assert outputs.logits is logits
        (outputs.loss + logits.square().mean()).backward()
        return logits, {key: value.grad for key, value in model.named_parameters() if value.grad is not None}

    stock, expected = results()
    with on_demand(model) as patch:
        logits, gradients = results()
    assert torch.equal(logits, stock)
    assert_same_tensors(gradients, expected)
    assert (patch.stats.served, patch.stats.declined) == (1, {"pow needs dense logits": 1})


READERS = {
    "key": lambda outputs: outputs["logits"],
    "position": lambda outputs: outputs[1],
    "slice": lambda outputs: outputs[:2][1],
    "get": lambda outputs: outputs.get("logits"),
    "tuple": lambda outputs: outputs.to_tuple()[1],
    "values": lambda outputs: list(outputs.values())[1],
    "items": lambda outputs: dict(outputs.items())["logits"],
    "unpacked": lambda outputs: {**outputs}["logits"],
    "copy": lambda outputs: copy.deepcopy(outputs).logits,
    "pickle": lambda outputs: pickle.loads(pickle.dumps(outputs)).logits,
    "accelerate": lambda outputs: dict.get(accelerate.utils.recursively_apply(torch.clone, outputs), "logits"),
    "pytree": lambda outputs: torch.utils._pytree.tree_leaves(outputs)[1],
}


@pytest.mark.parametrize("name", READERS)
@torch.no_grad()
def test_each_way_to_read_them(name):
    model = tiny.model()
    stock = model(**tiny.batch())
    with on_demand(model) as patch:
        outputs = model(**tiny.batch())
    assert isinstance(outputs, type(stock))
    assert list(outputs) == list(stock)
    assert outputs[0] is outputs["loss"] is outputs.loss
    assert not patch.stats.declined
    torch.testing.assert_close(READERS[name](outputs), stock.logits, atol=0, rtol=0)
    assert sum(patch.stats.declined.values()) == 1


def test_a_tuple_has_them_too():
    model = tiny.model()
    with on_demand(model):
        _, logits = model(**tiny.batch(), return_dict=False, use_cache=False)
    assert torch.equal(logits, model(**tiny.batch()).logits)


def test_they_keep_the_autocast_of_the_call():
    model = tiny.model()
    with torch.autocast(DEVICE.type, BF16):
        expected = model(**tiny.batch()).logits
        with on_demand(model):
            outputs = model(**tiny.batch())
    torch.testing.assert_close(outputs.logits, expected, atol=0, rtol=0)


def test_unread_logits_cost_nothing_and_go_with_the_outputs():
    model, seen = tiny.model(), []
    model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(weakref.ref(inputs[0])))
    with on_demand(model) as patch:
        gc.disable()
        try:
            model(**tiny.batch()).loss.backward()
            assert [reference() for reference in seen] == [None]
        finally:
            gc.enable()
    assert (patch.stats.served, patch.stats.declined) == (1, {})


@pytest.mark.parametrize("change", ["step", "fused step", "merge"])
def test_a_head_that_has_changed_gives_an_error_and_not_other_logits(change):
    model = tiny.with_lora(tiny.model(), target_modules=["lm_head"])
    with on_demand(model):
        outputs = model(**tiny.batch())
    outputs.loss.backward()
    if change == "merge":
        model.merge_adapter()
    else:
        torch.optim.SGD(model.parameters(), lr=1.0, fused=change == "fused step").step()
    with pytest.raises(LoadError, match="has changed since the model's call"):
        outputs.logits.square()


def test_a_switch_of_adapters_does_not_change_them():
    model = MODELS["saved-head"]()
    torch.nn.init.normal_(model.lm_head.modules_to_save["default"].weight)
    expected = model(**tiny.batch()).logits
    with on_demand(model):
        outputs = model(**tiny.batch())
    with model.disable_adapter():
        assert torch.equal(outputs.logits, expected)


@pytest.mark.parametrize("fused", [False, True])
def test_those_of_a_call_without_labels_outlive_the_optimizers_step(fused):
    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=1.0, fused=fused), []
        for number in range(3):
            logits = model(ids := tiny.batch(seed=number)["input_ids"]).logits
            plain_loss(logits, ids).backward()
            optimizer.step()
            seen.append(logits.logsumexp(-1).detach() if number < 2 else logits.detach().square())
        return seen

    with on_demand(model := tiny.model()) as patch:
        torch.testing.assert_close(train(model), train(tiny.model()), atol=1e-3, rtol=1e-3)
    assert patch.stats.declined == {"pow needs dense logits": 1}


def test_a_compiled_model():
    model = tiny.model()
    expected = model(**tiny.batch()).logits
    torch.compiler.reset()
    with on_demand(model) as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        outputs = torch.compile(model, backend="eager")(**tiny.batch(), use_cache=False)
    assert not patch.stats.declined
    torch.testing.assert_close(outputs.logits, expected)


class ReadsLogits(transformers.Trainer):
    @functools.wraps(transformers.Trainer.compute_loss)
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


class DoublesTheLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        return (loss * 2, outputs) if return_outputs else loss * 2


def subclassed(cls, folder, **options):
    arguments = transformers.TrainingArguments(**tiny.arguments(folder, **options))
    return cls(tiny.model(), arguments, train_dataset=tiny.dataset("tokens"))


@pytest.mark.parametrize(
    ("cls", "served", "declined"), [(ReadsLogits, 1, {"pow needs dense logits": 3}), (DoublesTheLoss, 3, {})]
)
@pytest.mark.parametrize("bf16", [False, True])
def test_a_trainer_that_overrides_compute_loss(cls, served, declined, bf16, tmp_path):
    expected, trainer = train(subclassed(cls, tmp_path, bf16=bf16)), subclassed(cls, tmp_path, bf16=bf16)
    with patched(trainer.model, strict=True) as patch:
        assert_same_training(train(trainer), expected, 8e-2 if bf16 else 2e-4)
        assert (patch.stats.served, patch.stats.declined) == (served, declined)
        trainer.evaluate(tiny.dataset("tokens", rows=2))
        assert sum(patch.stats.declined.values()) == 4 * len(declined)
        assert is_deferred(trainer.model(**tiny.batch()).logits) == (not declined)


@pytest.mark.parametrize("read", [lambda outputs: outputs.logits, READERS["position"]], ids=["name", "position"])
def test_a_trainer_that_overrides_prediction_step(read, tmp_path):
    class Predicting(transformers.Trainer):
        @torch.no_grad()
        def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
            outputs = model(**self._prepare_inputs(inputs))
            return outputs.loss, read(outputs), inputs["labels"]

    trainer, data = subclassed(Predicting, tmp_path), tiny.dataset("tokens", rows=6)
    trainer.compute_metrics = lambda result: {"top": result.predictions.max()}
    expected = trainer.evaluate(data)
    with patched(trainer.model):
        metrics = trainer.evaluate(data)
    assert metrics["eval_top"] == expected["eval_top"]
    assert metrics["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


def test_a_step_that_is_set_on_the_instance_and_runs_a_replica_in_a_thread(tmp_path):
    def with_replica(model, inputs, **_):
        replica = model._replicate_for_data_parallel()
        replica._parameters, replica._buffers = model._parameters, model._buffers
        with concurrent.futures.ThreadPoolExecutor(1) as pool:  # DataParallel does this, but only on GPUs.
            outputs = pool.submit(replica, **inputs).result()
        return outputs.loss + outputs.logits.square().mean()

    def trained(patch):
        trainer = subclassed(transformers.Trainer, tmp_path)
        trainer.compute_loss = with_replica
        with patch(trainer.model):
            return train(trainer)

    assert_same_training(trained(patched), trained(contextlib.nullcontext))


EARLIER_SFT = """
sys.path[:0] = [{folder!r}, {support!r}]
import loss_head_adapters, tiny, trl

def trained(patch_first, **options):
    model = tiny.model()
    patch = loss_head_adapters.patch_transformers(model, warm_up=False) if patch_first else None
    trainer = tiny.trainer("SFT", model, ".", max_steps=2, **options)
    with patch or loss_head_adapters.patch_transformers(model, warm_up=False) as patch:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = tiny.train(trainer)
    tiny.assert_same_training(result, tiny.train(tiny.trainer("SFT", tiny.model(), ".", max_steps=2, **options)))
    fallbacks = [str(each.message) for each in caught if each.category is loss_head_adapters.FallbackWarning]
    return patch.stats.served, fallbacks

results = {{name: [trained(first, loss_type=name) for first in (False, True)] for name in {losses!r}}}
print(json.dumps([trl.__version__, results]))
"""


@pytest.mark.parametrize(("version", "losses"), [("0.24.0", ["nll"]), ("1.14.1", ["nll", "chunked_nll"])])
def test_the_sft_trainer_of_an_earlier_trl(version, losses, tmp_path):
    """Its "nll" reads the logits for two metrics. Its "chunked_nll" replaces the model's forward."""
    folder = Path(sys.prefix, f"trl-{version}")
    if not folder.is_dir():
        pytest.skip(f"`make test` installs TRL {version} for this")
    code = EARLIER_SFT.format(folder=str(folder), support=str(SUPPORT), losses=losses)
    found, results = json.loads(run(code, tmp_path, TRITON_INTERPRET=None).splitlines()[-1])
    assert (found, results["nll"]) == (version, [[4, []]] * 2)  # The first step takes a pass for each metric.
    for served, [warning] in results.get("chunked_nll", []):
        assert served == 0
        assert "only patch_trl can serve" in warning
