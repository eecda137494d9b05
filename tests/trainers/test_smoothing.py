"""The Trainer's `label_smoothing_factor` on a patched model, against the stock run."""

import contextlib

import pytest
import torch

import tiny
from loss_head_adapters import FallbackWarning
from patching import no_logits, patched
from tiny import assert_same_training, train, transformers

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]
SMOOTHED = {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2}


def seq2seq_data():
    return tiny.dataset("tokens").map(lambda row: {"decoder_input_ids": [2, *row["input_ids"][:-1]]})


MODELS = {
    "softcap": lambda: tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0),
    "lora": lambda: tiny.with_lora(tiny.model(), target_modules=["lm_head"], lora_dropout=0.2),
    "unshifted": tiny.bart,
}


@pytest.mark.parametrize("name", MODELS)
def test_training_and_evaluation_are_served(name, tmp_path):
    build, data = MODELS[name], seq2seq_data() if name == "unshifted" else tiny.dataset("tokens")
    expected = train(stock := tiny.trainer("plain", build(), tmp_path, data, **SMOOTHED))
    loss = stock.evaluate(data)["eval_loss"]
    ours = tiny.trainer("plain", build(), tmp_path, data, **SMOOTHED)  # This seeds the dropout again.
    smoother, original = ours.label_smoother, type(ours.label_smoother).__call__
    with patched(ours.model) as patch, no_logits():
        assert_same_training(train(ours), expected)
        assert ours.evaluate(data)["eval_loss"] == pytest.approx(loss, rel=1e-4)
    assert (patch.stats.served, patch.stats.declined) == (8, {})
    assert (ours.label_smoother, type(ours.label_smoother).__call__) == (smoother, original)


def test_predictions_get_logits_and_an_unpatched_model_is_left_alone(tmp_path):
    trainer, data = tiny.trainer("plain", tiny.model(), tmp_path, **SMOOTHED), tiny.dataset("tokens", rows=4)
    expected = trainer.predict(data)
    with patched(tiny.model()) as other:
        trainer.evaluate(data)
    with patched(trainer.model) as patch:
        assert (trainer.predict(data).predictions == expected.predictions).all()
    assert (other.stats.served, patch.stats.served, patch.stats.declined) == (0, 0, {"the caller asks for logits": 1})


@pytest.mark.parametrize("reads", [False, True])
def test_a_subclass_gets_logits_on_demand(reads, tmp_path):
    class Penalised(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model=model, inputs=inputs, return_outputs=True, **options)
            assert not reads or isinstance(outputs.logits, torch.Tensor)
            return loss + outputs.logits.square().mean() if reads else loss

    stock, ours = (tiny.trainer("plain", tiny.model(), tmp_path, **SMOOTHED) for _ in range(2))
    stock.__class__ = ours.__class__ = Penalised
    expected = train(stock)
    warned = pytest.warns(FallbackWarning, match="pow needs dense") if reads else contextlib.nullcontext()
    with patched(ours.model) as patch, no_logits(expected=not reads), warned:
        assert_same_training(train(ours), expected)
    assert (patch.stats.served, sum(patch.stats.declined.values())) == ((1, 6) if reads else (6, 0))


def test_a_head_that_cannot_be_served_is_smoothed_by_the_trainer(tmp_path):
    stock, ours = (tiny.trainer("plain", tiny.model().double(), tmp_path, **SMOOTHED) for _ in range(2))
    with patched(ours.model), pytest.warns(FallbackWarning, match="float64") as caught:
        actual = train(ours)
    assert_same_training(actual, train(stock))
    assert [warning.category for warning in caught].count(FallbackWarning) == 1


def test_a_keyword_that_a_later_trainer_gives_its_smoother_declines_the_call(tmp_path, monkeypatch):
    from transformers.trainer_pt_utils import LabelSmoother

    def smooth(*args, factor=1, theirs=LabelSmoother.__call__, **kwargs):
        return factor * theirs(*args, **kwargs)

    def compute_loss(trainer, model, inputs, **_):
        return trainer.label_smoother(model(input_ids=inputs["input_ids"]), inputs["labels"], True, factor=3)

    monkeypatch.setattr(LabelSmoother, "__call__", smooth)
    monkeypatch.setattr(transformers.Trainer, "compute_loss", compute_loss)
    stock, ours = (tiny.trainer("plain", tiny.model(), tmp_path, max_steps=1, **SMOOTHED) for _ in range(2))
    expected = train(stock)
    with patched(ours.model), pytest.warns(FallbackWarning, match="stock path"):
        assert_same_training(train(ours), expected)
