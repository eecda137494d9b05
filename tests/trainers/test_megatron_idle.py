"""An optimizer step that `patch_megatron` did not serve is reported. Functions that take a group run on each rank."""

import importlib.util
import warnings
from unittest import mock

import pytest
import torch

import megatron_models as models
from harness import DEVICE
from loss_head_adapters import FallbackWarning, LoadError, megatron_output_processor
from loss_head_adapters._megatron.rules import language_module
from megatron_models import patched

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)


def train(model, forward, steps=2):
    """Returns the messages of the `FallbackWarning`s."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(steps):
            forward(model).mean().backward()
            optimizer.step()
    return [str(warning.message) for warning in caught if warning.category is FallbackWarning]


def labelled(model):
    return model(**models.batch())


def unlabelled(model):
    return model(**models.batch() | {"labels": None})


def after_a_reference(model):
    """The kernels serve a call of this step, but the model learns nothing from it."""
    with torch.no_grad():
        labelled(model)
    return unlabelled(model)


def own_processor(model):
    return model(**models.batch(), output_processor=lambda hidden_states, **_: hidden_states)


def new_processor(model):
    return model(**models.batch(), output_processor=megatron_output_processor(warm_up=False))


def loss_after_the_forward(model):
    logits = unlabelled(model).transpose(0, 1).contiguous()
    return model.compute_language_model_loss(models.batch()["labels"], logits)


def with_the_stock_method_put_back(model):
    """The loss from logits is still served."""
    with mock.patch.object(type(model), "_postprocess", type(model)._postprocess.__wrapped__):
        return labelled(model)


def idle(_, forward, flags, cause):
    model = models.model()
    with patched(*flags), patched(*flags):
        messages = train(model, forward)
    with patched(*flags, strict=True), pytest.raises(LoadError, match=f"{cause}.*strict=True"):
        train(model, forward, steps=1)
    assert "_call_impl" not in vars(language_module())
    return messages, train(model, unlabelled)


@pytest.mark.parametrize(
    ("forward", "flags", "cause"),
    [
        (unlabelled, (), "called without labels"),
        (after_a_reference, (), "called without labels"),
        (own_processor, (), "an output_processor that is not loss-head's"),
        (unlabelled, (False, True), "never calls the patched compute_language_model_loss"),
    ],
)
def test_a_step_that_is_not_served_warns_once_or_raises(ranks, forward, flags, cause):
    for (message,), after_undo in ranks.run(4, idle, forward, flags, cause):
        assert "did not serve the head of GPTModel" in message
        assert cause in message
        assert after_undo == []


def lost(_):
    model = models.model()
    with patched() as patch:
        return train(model, labelled), train(model, with_the_stock_method_put_back), patch.stats.served


def test_a_patch_that_is_lost_after_it_has_served_warns(ranks):
    before, (after,), served = ranks.run(4, lost)[0]
    assert (before, served) == ([], 4)
    assert "never reaches the patched _postprocess" in after


def quiet(_):
    model, first_stage, critic = models.model(), models.model(post_process=False), models.model()
    critic.output_layer = models.ValueHead(32, 1, device=DEVICE)
    processor = megatron_output_processor(warm_up=False)
    with patched(strict=True) as older, patched(strict=True) as patch:
        messages = train(first_stage, labelled) + train(first_stage, unlabelled)
        assert (patch.stats.served, patch.stats.declined) == (0, {})
        messages += train(critic, unlabelled) + train(model, labelled) + train(model, loss_after_the_forward)
        messages += train(model, lambda model: model(**models.batch(), output_processor=processor))
        messages += train(model, new_processor)
        with torch.no_grad():
            unlabelled(model)
        messages += train(torch.nn.Linear(2, 2), lambda other: other(torch.ones(2)))
    return messages, older.stats.served, patch.stats.served, processor.stats.served


def test_served_steps_and_models_without_a_head_do_not_warn(ranks):
    assert ranks.run(4, quiet) == [([], 0, 4, 2)] * 4


def hybrid(_):
    model = models.model(hybrid=True)
    with patched():
        return train(model, labelled), train(model, unlabelled)


def test_a_hybrid_model_is_watched_too(ranks):
    served, (message,) = ranks.run(4, hybrid)[0]
    assert served == []
    assert "HybridModel in an optimizer step: it is called without labels" in message


def observed(_):
    model = models.model()
    with (
        patched(True, False),
        mock.patch("loss_head_adapters._megatron.forward.logits_are_observed", return_value=True),
    ):
        return train(model, labelled)


def test_a_step_that_has_warned_of_its_cause_does_not_warn_again(ranks):
    (message,) = ranks.run(4, observed)[0]
    assert "an observer wants output_logits" in message
