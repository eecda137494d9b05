"""A patched model under the Trainer and its subclasses."""

import gc

import pytest

import tiny
from harness import FP32
from loss_head_adapters import FallbackWarning
from patching import is_deferred, patched
from tiny import assert_same_training, train, transformers, watching

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")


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
    assert len(calls) == 3 * options.get("gradient_accumulation_steps", 1)


@quickly
@pytest.mark.parametrize("patch_first", [False, True])
def test_beside_accelerates_autocast(patch_first, tmp_path):
    trainer = tiny.trainer("plain", model := tiny.model(), tmp_path, bf16=True)
    patch = patched(model) if patch_first else None
    trainer.train()
    with patch or patched(model):
        assert is_deferred(model(**tiny.batch()).logits)
        if patch_first:
            assert is_deferred(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**tiny.batch()).logits)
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
        with pytest.warns(FallbackWarning, match="only patch_trl can serve"):
            assert_same_training(train(trainer), expected)
        assert is_deferred(model(**tiny.batch()).logits)
