"""A patched model among PEFT, Accelerate, the Trainer and the compiler; its copies, and its handle."""

import copy
import gc
import inspect
import io
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import tiny
from harness import BF16, DEVICE, FP32, relative_error
from loss_head_adapters import patch_transformers
from patching import compare, custom, patched, plain_loss, step
from tiny import assert_same_tensors, assert_same_training, train, transformers, watching

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")


@quickly
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "saved"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(options, patch_first):
    _, expected = step(tiny.with_lora(tiny.model(), **options))
    base = tiny.model()
    patch = patched(base) if patch_first else None
    model = tiny.with_lora(base, **options)
    with patch or patched(model):
        outputs, gradients = step(model)
    assert outputs.logits is None
    assert any("lm_head" in name for name in gradients) == bool(options)
    assert_same_tensors(gradients, expected)


@quickly
def test_the_head_is_the_one_in_place_now_and_its_hooks_fire_once():
    model, seen = tiny.model(), []
    with patched(model):
        model.resize_token_embeddings(200, mean_resizing=False)
        nn.init.zeros_(model.lm_head.weight)
        model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape))
        outputs, gradients = step(model)
    assert (outputs.logits, seen) == (None, [(2, 9, tiny.WIDTH)])
    assert outputs.loss.item() == pytest.approx(torch.tensor(200.0).log().item())
    assert gradients["lm_head.weight"].any()


@quickly
def test_a_head_that_accelerate_offloads():
    import accelerate

    model = tiny.model()
    with torch.no_grad():
        expected = model(**tiny.batch()).loss
        accelerate.cpu_offload(model, DEVICE)
        with patched(model):
            outputs = model(**tiny.batch())
    assert (model.lm_head.weight.is_meta, outputs.logits) == (True, None)
    torch.testing.assert_close(outputs.loss, expected)


@quickly
def test_autocast_with_an_fp32_head():
    model, seen = tiny.model(), []
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with patched(model), torch.autocast(DEVICE.type, BF16):
        outputs, gradients = step(model)
    hidden, weight = (value.detach().bfloat16().double() for value in (seen[0][:, :-1], model.lm_head.weight))
    expected = plain_loss(hidden @ weight.requires_grad_().T, tiny.batch()["labels"][:, 1:])
    assert outputs.loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert gradients["lm_head.weight"].dtype == FP32
    assert relative_error(gradients["lm_head.weight"], torch.autograd.grad(expected * 3, weight)[0]) < 6e-3


@quickly
def test_generation_and_calls_without_labels_are_untouched():
    model, ids = tiny.model().eval(), tiny.batch()["input_ids"]

    def results():
        return model(ids).logits, model.generate(ids, max_new_tokens=4, do_sample=False)

    expected, signature = results(), inspect.signature(model.forward)
    with watching(patch := patched(model)) as calls:
        torch.testing.assert_close(results(), expected, atol=0, rtol=0)
        whole = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(whole(ids, use_cache=False).logits, expected[0])
        assert inspect.signature(model.forward) == signature
        with patch.logits():
            assert torch.equal(model(**tiny.batch()).logits, expected[0])
        assert not calls
        assert model(**tiny.batch()).logits is None


@quickly
def test_another_thread_gets_logits_meanwhile():
    seen = []

    def finish(logits, labels):
        if labels is not None:
            thread = threading.Thread(target=lambda: seen.append(model(tiny.batch()["input_ids"]).logits))
            thread.start()
            thread.join()
            return plain_loss(logits, labels)
        return None

    model = custom(finish)
    assert compare(model)[1].logits is None
    assert torch.equal(*seen)


@quickly
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}, {"label_smoothing_factor": 0.1}],
    ids=["plain", "accumulated", "smoothed"],
)
def test_the_trainer(options, tmp_path):
    expected = train(tiny.trainer("plain", tiny.model(), tmp_path, **options))
    with watching(patched(model := tiny.model())) as calls:
        assert_same_training(train(tiny.trainer("plain", model, tmp_path, **options)), expected)
    # The Trainer smooths by itself, and gives the model no labels.
    assert len(calls) == 3 * options.get("gradient_accumulation_steps", "label_smoothing_factor" not in options)


@quickly
@pytest.mark.parametrize("patch_first", [False, True])
def test_beside_accelerates_autocast(patch_first, tmp_path):
    trainer = tiny.trainer("plain", model := tiny.model(), tmp_path, bf16=True)
    patch = patched(model) if patch_first else None
    trainer.train()
    with patch or patched(model):
        assert model(**tiny.batch()).logits is None
        if patch_first:
            assert trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**tiny.batch()).logits is None
    assert model(**tiny.batch()).logits.dtype == FP32


@quickly
def test_the_trainer_gets_logits_only_where_it_needs_them(tmp_path):
    trainer, data = tiny.trainer("plain", tiny.model(), tmp_path), tiny.dataset("tokens", rows=6)
    expected, stock = trainer.predict(data), transformers.Trainer.prediction_step
    with watching(patched(trainer.model)) as calls:
        assert (trainer.predict(data).predictions == expected.predictions).all()
        assert not calls
        assert trainer.evaluate(data)["eval_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)
        assert calls
        trainer.compute_metrics = lambda result: {"top": result.predictions.max()}
        assert trainer.evaluate(data)["eval_top"] == expected.predictions.max()
    gc.collect()
    assert transformers.Trainer.prediction_step is stock


@quickly
def test_the_seq2seq_trainer_gets_logits_to_smooth(tmp_path):
    options = tiny.arguments(tmp_path, predict_with_generate=True, label_smoothing_factor=0.1, generation_max_length=12)
    trainer = transformers.Seq2SeqTrainer(tiny.model(), transformers.Seq2SeqTrainingArguments(**options))
    expected = trainer.predict(data := tiny.dataset("tokens", rows=2))
    with patched(trainer.model):
        assert trainer.predict(data).metrics["test_loss"] == expected.metrics["test_loss"]


@quickly
@pytest.mark.parametrize("patch_first", [False, True])
def test_beside_trls_own_head(patch_first, tmp_path):
    pytest.importorskip("trl")
    expected, model = train(tiny.trainer("SFT", tiny.model(), tmp_path)), tiny.model()
    patch = patched(model) if patch_first else None
    trainer = tiny.trainer("SFT", model, tmp_path)
    with patch or patched(model):
        assert_same_training(train(trainer), expected)
        assert model(**tiny.batch()).logits is None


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
        assert twin(**tiny.batch()).logits is None
        torch.testing.assert_close(twin(**tiny.batch()).loss, stock)
    assert b"loss_head" not in file.getvalue()
    file.seek(0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    for opened in (saved, torch.load(file, weights_only=False), twin):
        outputs = opened(**tiny.batch())
        assert outputs.logits is not None
        torch.testing.assert_close(outputs.loss, stock)


@quickly
def test_a_replica_for_data_parallel_runs_on_its_own_modules():
    with patched(model := tiny.model()):
        replica = model._replicate_for_data_parallel()
        replica._modules["lm_head"] = nn.Linear(tiny.WIDTH, tiny.VOCAB, bias=False, device=DEVICE)
        nn.init.zeros_(replica.lm_head.weight)
        outputs = replica(**tiny.batch())
    assert (outputs.logits, outputs.loss.item()) == (None, pytest.approx(torch.tensor(160.0).log().item()))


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
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    patch.undo()


@quickly
@pytest.mark.parametrize("ran_unpatched", [False, True])
def test_a_compiled_model(ran_unpatched):
    model, graphs = tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0), []
    _, expected = step(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: (graphs.append(graph), graph.forward)[1])
    if ran_unpatched:
        step(compiled, use_cache=False)
        graphs.clear()
    with patched(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        outputs, gradients = step(compiled, use_cache=False)
        count = len(graphs)
        step(compiled, use_cache=False)
    assert outputs.logits is None
    assert_same_tensors({name.removeprefix("_orig_mod."): value for name, value in gradients.items()}, expected)
    assert len(graphs) == count
    assert max(len(graph.graph.nodes) for graph in graphs) > 100  # The decoder is one graph still.


@quickly
def test_a_wrapper_whose_first_model_has_no_head():
    wrapper = nn.ModuleList([tiny.model().model, tiny.model()])
    with patched(wrapper):
        assert wrapper[1](**tiny.batch()).logits is None


@pytest.mark.parametrize("model", ["gpt2", nn.Linear(2, 2), lambda: tiny.model().model], ids=["name", "module", "base"])
def test_what_has_no_head_is_refused(model):
    with pytest.raises(TypeError, match="model must be a transformers model with a language-model head"):
        patch_transformers(model() if inspect.isfunction(model) else model)
