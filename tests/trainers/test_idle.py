"""The idle check: a trainer whose loss does not come from the kernels gets one warning, and a served one gets none."""

import contextlib
import copy
import gc
import warnings
import weakref

import pytest

import tiny
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from patching import patched, plain_loss
from tiny import transformers

trl = pytest.importorskip("trl")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


def fallbacks(*trainers):
    """Trains each, and returns the messages of the FallbackWarnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for trainer in trainers:
            trainer.train()
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


def built(kind="plain", **options):
    return lambda model, folder: tiny.trainer(kind, model, folder, **{"max_steps": 2, **options})


def plain(folder, cls=transformers.Trainer, **others):
    arguments = transformers.TrainingArguments(**tiny.arguments(folder, max_steps=2))
    return cls(args=arguments, train_dataset=tiny.dataset("tokens"), **others)


def loss_from_logits(outputs, labels, **_):
    """Under `patch_transformers` this is served."""
    return plain_loss(outputs.logits, labels)


def loss_from_hidden_states(model, inputs):
    hidden = model(**inputs, output_hidden_states=True).hidden_states[-1]
    return plain_loss(hidden @ model.get_output_embeddings().weight.T, inputs["labels"])


class OwnLoss(transformers.Trainer):
    """The model computes its loss too, so the kernels run, but the gradient comes from other logits."""

    def compute_loss(self, model, inputs, **_):
        return loss_from_hidden_states(model, inputs)


def sft_with_own_loss(model, folder):
    class OwnSft(trl.SFTTrainer):
        def compute_loss(self, model, inputs, **options):
            ids = inputs["input_ids"]
            super().compute_loss(model, inputs, **options)  # This logs TRL's metrics.
            return plain_loss(model.lm_head(model.model(ids).last_hidden_state), ids)

    trainer = built("SFT")(model, folder)
    trainer.__class__ = OwnSft
    return trainer


def with_loss_function(model, folder, kind="plain"):
    trainer = built(kind)(model, folder)
    trainer.compute_loss_func = loss_from_logits
    return trainer


def with_own_loss(model, folder):
    return plain(folder, OwnLoss, model=model)


def on_trl(model, **options):
    return patch_trl(warm_up=False, **options)


SMOOTHED = {"label_smoothing_factor": 0.1}
# The patch, the trainer, and the cause and the remedy that the warning must name.
IDLE = {
    "trl-plain": (on_trl, built(), "of Trainer: patch_trl serves only.*Use patch_transformers"),
    "trl-only-metrics": (on_trl, built("SFT", **SMOOTHED), "label_smoothing_factor.*patch_trl can"),
    "trl-own-loss": (on_trl, sft_with_own_loss, "of OwnSft: .*outside the methods that patch_trl knows"),
    "trl-loss-function": (on_trl, lambda *args: with_loss_function(*args, "SFT"), "compute_loss_func.*patch_trl can"),
    "model-sft": (patched, built("SFT"), "of SFTTrainer: .*only patch_trl can serve"),
    "model-own-loss": (patched, with_own_loss, "of OwnLoss: .*no gradient from the model's logits"),
}


@pytest.mark.parametrize("name", IDLE)
def test_an_idle_patch_warns_once_and_a_strict_one_raises(name, tmp_path):
    patch, build, message = IDLE[name]
    with patch(model := tiny.model()):
        trainer = build(model, tmp_path)
        [warning] = fallbacks(trainer, trainer)
    with patch(model, strict=True), pytest.raises(LoadError, match=f"{message}.*strict=True") as raised:
        trainer.train()
    assert str(raised.value).startswith(warning)
    assert trainer.state.global_step == 1


@pytest.mark.parametrize("kind", ["plain", "SFT"])
def test_two_patches_are_silent_if_one_serves_and_warn_once_if_neither_does(kind, tmp_path):
    model = tiny.model()
    with on_trl(model, strict=True) as first, patched(model, strict=True) as second:
        built(kind, gradient_accumulation_steps=2)(model, tmp_path).train()
    assert (first.stats.served, second.stats.served) == ((0, 4) if kind == "plain" else (4, 0))
    with on_trl(model), patched(model):
        [warning] = fallbacks(with_own_loss(model, tmp_path))
    assert "patch_trl serves only" in warning
    assert "no gradient from the model's logits" in warning


@pytest.mark.parametrize("kind", ["plain", "SFT"])
def test_a_loss_function_of_the_programs_own_is_served(kind, tmp_path):
    expected = tiny.train(with_loss_function(tiny.model(), tmp_path, kind))
    with patched(model := tiny.model(), strict=True, logits="never") as patch:
        tiny.assert_same_training(tiny.train(with_loss_function(model, tmp_path, kind)), expected)
    assert patch.stats.served == 2


def test_a_loss_of_dense_logits_warns_once_and_fails_a_strict_patch(tmp_path):
    trainer = built()(model := tiny.model(), tmp_path)
    trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits.square().mean()
    with patched(model):
        [warning] = fallbacks(trainer)
    assert "pow needs dense logits" in warning
    with patched(model, strict=True), pytest.raises(LoadError, match=r"first step of Trainer: pow needs dense.*strict"):
        fallbacks(trainer)


def test_a_head_that_was_declined_with_a_warning_gets_no_second_one(tmp_path):
    with patched(model := tiny.with_lora(tiny.model(), target_modules=["lm_head"], use_dora=True)):
        [warning] = fallbacks(built()(model, tmp_path), built()(model, tmp_path))
    assert "DoRA" in warning


def test_an_evaluation_that_is_served_does_not_hide_an_idle_step(tmp_path):
    class EvaluatesStock(OwnLoss):
        def compute_loss(self, model, inputs, **options):
            return (OwnLoss if model.training else transformers.Trainer).compute_loss(self, model, inputs, **options)

    trainer = plain(tmp_path, EvaluatesStock, model=tiny.model())
    with patched(trainer.model) as patch:
        trainer.model(**tiny.batch()).loss.backward()
        trainer.evaluate(tiny.dataset("tokens", rows=2))
        assert patch.stats.served == 2
        assert len(fallbacks(trainer)) == 1


def test_a_model_that_is_built_late(tmp_path):
    stock, trainer = transformers.Trainer.prediction_step, plain(tmp_path, model_init=lambda: tiny.model())
    patched(trainer.model)  # Neither the handle nor this model is kept.
    [warning] = fallbacks(trainer)
    assert "Call patch_transformers inside model_init" in warning
    del trainer
    gc.collect()  # This frees the first patch, so that undoing the next ones leaves the Trainer as it was.

    with contextlib.ExitStack() as patches:

        def patched_model():
            patches.enter_context(patched(model := tiny.model(), strict=True))
            return model

        plain(tmp_path, model_init=patched_model).train()
    assert transformers.Trainer.prediction_step is stock


def test_a_model_that_is_loaded_again(tmp_path):
    with patched(model := tiny.model()):
        built()(model, tmp_path).train()
        model.save_pretrained(tmp_path)
        [warning] = fallbacks(built()(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path))
    assert "its model is not the one that was patched" in warning


def test_a_patch_that_is_lost_between_two_runs(tmp_path):
    model = tiny.model()
    trainer, stock = built()(model, tmp_path), model.forward
    with patched(model):
        trainer.train()
        model.forward = stock
        [warning] = fallbacks(trainer)
    assert "no call reached the patch. If other code has replaced the model's forward" in warning


@pytest.mark.parametrize("wrap", [tiny.with_lora, copy.deepcopy], ids=["peft", "copy"])
def test_a_model_that_is_wrapped_or_copied_after_the_patch(wrap, tmp_path):
    with patched(model := tiny.model()):
        other = wrap(model)
        assert not fallbacks(built()(other, tmp_path))
        [warning] = fallbacks(with_own_loss(other, tmp_path))
    assert "no gradient from the model's logits" in warning


def test_a_patch_that_is_made_while_the_trainer_runs(tmp_path):
    class Patching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 1:
                patches.enter_context(on_trl(None))

    with contextlib.ExitStack() as patches:
        assert len(fallbacks(plain(tmp_path, model=tiny.model(), callbacks=[Patching()]))) == 1


def test_trainers_that_are_not_the_patchs_concern(tmp_path):
    scorer = transformers.AutoModelForSequenceClassification.from_config(tiny.model(num_labels=1).config)
    with patched(model := tiny.model(), strict=True) as patch:
        with on_trl(model, strict=True):
            config, data = trl.RewardConfig(**tiny.arguments(tmp_path, max_steps=1)), tiny.dataset("preferences")
            trl.RewardTrainer(scorer, config, train_dataset=data, processing_class=tiny.tokenizer()).train()
        built()(model, tmp_path).train()
        built()(tiny.model("gpt2"), tmp_path).train()
    assert patch.stats.served == 2


@pytest.mark.parametrize("undone_first", [0, 1])
def test_undo_removes_the_check(undone_first, tmp_path):
    stock, model = dict(vars(transformers.trainer_callback.CallbackHandler)), tiny.model()
    patches = [on_trl(model), patched(model)]
    references = [weakref.ref(patch) for patch in patches]
    patches.pop(undone_first).undo()
    assert len(fallbacks(with_own_loss(model, tmp_path))) == 1
    patches.pop().undo()
    assert dict(vars(transformers.trainer_callback.CallbackHandler)) == stock
    assert not fallbacks(with_own_loss(model, tmp_path))
    gc.collect()
    assert [reference() for reference in references] == [None, None]
