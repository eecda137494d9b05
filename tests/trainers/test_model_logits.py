"""Code in and around a patched model takes its logits for the tensor that they are, and gets the stock results."""

import contextlib
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import loss_head
import tiny
from harness import BF16, DEVICE, FP32
from loss_head_adapters import FallbackWarning, LoadError, patch_transformers, score
from patching import compare, custom, gradients_of, no_logits, patched, plain_loss, step
from tiny import assert_same_tensors, assert_same_training, train, transformers, watching

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]
IDS = tiny.batch()["input_ids"]


@contextlib.contextmanager
def ignoring_fallbacks():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield


def test_the_outputs_keep_their_places():
    model = tiny.bart().eval()
    expected = model(IDS, labels=IDS).logits.logsumexp(-1)
    with patched(model):
        _, logits = model(IDS, labels=IDS)[:2]
    torch.testing.assert_close(logits.logsumexp(-1), expected)


@pytest.mark.parametrize("how", ["swap", "copy"])
def test_average_weights_that_are_taken_out_before_the_read(how):
    model, average = tiny.model(), tiny.model(seed=1).lm_head.weight.data
    own, head = model.lm_head.weight.data.clone(), model.lm_head.weight

    def put(values):
        head.data = values.clone() if how == "swap" else head.data.copy_(values)

    put(average)
    expected = model(**tiny.batch()).logits.logsumexp(-1)
    with patched(model, logits="on_demand", strict=True):
        outputs = model(**tiny.batch())
        put(own)
        with pytest.raises(LoadError, match="has changed") if how == "copy" else contextlib.nullcontext():
            torch.testing.assert_close(outputs.logits.logsumexp(-1), expected)


def test_hidden_states_that_the_model_overwrites_before_its_loss():
    class Overwriting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None):
            logits = self.lm_head(hidden := self.model(input_ids).last_hidden_state * 1)
            hidden.masked_fill_(labels[..., None] > 80, 0)
            return (plain_loss(logits, labels),)

    model = tiny.model()
    model.__class__ = Overwriting
    model.lm_head.requires_grad_(False)
    with patched(model), pytest.raises(LoadError, match="has changed"):
        step(model)


class Damped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits)
    backward = staticmethod(lambda ctx, gradient: 0.1 * gradient)


def cooled(logits):
    logits /= 4


LOSSES = {
    "a Function that scales the gradient": lambda z, y: plain_loss(Damped.apply(z), y),
    "a write in a helper": lambda z, y: (cooled(z), plain_loss(z, y))[1],
    "a branch on the type": lambda z, y: plain_loss(z if torch.is_tensor(z) else z * 2, y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_models_own_code(name):
    with ignoring_fallbacks():
        compare(custom(LOSSES[name]))


def test_a_branch_on_the_heads_class():
    model = custom(lambda z, y: plain_loss(z if isinstance(model.lm_head, nn.Linear) else z * 2, y))
    assert len(compare(model)[2]) == 1


def test_a_parametrization_with_state_runs_once():
    class Counting(nn.Module):
        calls = 0

        def forward(self, weight):
            self.calls += 1
            return weight * self.calls

    def loss(patch):
        parametrize.register_parametrization((model := tiny.model()).lm_head, "weight", Counting(), unsafe=True)
        with patch(model):
            return [model(**tiny.batch()).loss for _ in range(2)]

    torch.testing.assert_close(loss(patched), loss(contextlib.nullcontext))


def test_a_trainer_that_logs_its_accuracy_takes_one_pass(tmp_path):
    class Accurate(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            self.log({"accuracy": (outputs.logits.argmax(-1) % 2 == inputs["labels"] % 2).float().mean().item()})
            return loss

    stock, ours = (tiny.trainer("plain", tiny.model(), tmp_path) for _ in range(2))
    stock.__class__ = ours.__class__ = Accurate
    expected = train(stock)
    with patched(ours.model, strict=True) as patch, no_logits():
        assert_same_training(train(ours), expected)
    assert (patch.stats.served, patch.stats.declined) == (1 + 3, {})  # The first step takes a second pass.


def test_a_head_in_a_nested_model_is_served():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BlipConfig(text_config=dict(tiny.SIZES), vision_config=vision | {"image_size": 32})
    model = transformers.BlipForConditionalGeneration(config).to(DEVICE)
    assert len(compare(model, pixel_values=torch.randn(2, 3, 32, 32, device=DEVICE))[2]) == 1


def test_a_model_that_cannot_be_served_is_told_the_true_cause():
    sizes = {"vocab_size": tiny.VOCAB, "num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2}
    mobile = transformers.MobileBertConfig(**sizes, embedding_size=16, intra_bottleneck_size=16)
    with pytest.warns(FallbackWarning, match="computes its logits without calling it") as caught:
        compare(transformers.MobileBertForMaskedLM(mobile).to(DEVICE))
    assert "patch_trl" not in str(caught.pop(FallbackWarning).message)
    music = transformers.MusicgenDecoderConfig(**sizes, ffn_dim=16, num_codebooks=2, pad_token_id=0, bos_token_id=0)
    model = transformers.MusicgenForCausalLM(music).to(DEVICE)
    with patched(model), pytest.warns(FallbackWarning, match="has several heads"):
        model(IDS)


def test_the_models_loss_is_fp32_and_a_callers_has_the_stock_dtype():
    with patched(model := tiny.bart().to(BF16), logits="never"):
        outputs = model(IDS, labels=IDS)
        own = plain_loss(model(IDS).logits, IDS)
    assert (outputs.loss.dtype, outputs.logits.dtype, own.dtype) == (FP32, BF16, BF16)


def test_dense_logits_between_a_checkpoints_forward_and_its_backward():
    model = tiny.model()

    def gradients():
        model.zero_grad()
        loss, logits = checkpoint(lambda: model(**tiny.batch(), use_cache=False)[:2], use_reentrant=False)
        logits.detach().abs()
        loss.backward()
        return gradients_of(model)

    expected = gradients()
    with patched(model), ignoring_fallbacks():
        assert_same_tensors(gradients(), expected)


@pytest.mark.parametrize("trains", [False, True])
def test_a_kept_position_of_a_call_with_labels_does_not_keep_its_hidden_states(trains):
    def run(model):
        kept, memories, optimizer = [], [], torch.optim.SGD(model.parameters(), lr=0.1)
        model.model.norm.register_forward_hook(lambda *call: memories.append(weakref.ref(call[2].untyped_storage())))
        for _ in range(6):
            with torch.set_grad_enabled(trains):
                outputs = model(**tiny.batch())
            kept.append(outputs.logits[:, -2].detach().clone())
            if trains:
                outputs.loss.backward()
                optimizer.step()
        gc.collect()
        return kept, [memory() for memory in memories[:3]]

    with patch_transformers(model := tiny.model(), warm_up=False), pytest.warns(FallbackWarning, match="keeping"):
        kept, alive = run(model)
    assert alive == [None] * 3
    torch.testing.assert_close(kept, run(tiny.model())[0], atol=1e-4, rtol=1e-4)


def test_never_refuses_dense_logits():
    with patched(model := tiny.model(), logits="never"), pytest.raises(LoadError, match="pow needs dense logits"):
        model(**tiny.batch()).logits.square()


def gemma():
    return tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0)


CHOSEN = torch.stack([IDS, IDS // 2, torch.full_like(IDS, -1)], -1)
# The model, the keywords of `token_logprobs`, and whether they are served.
CALLS = {
    "plain": (tiny.model, {"inplace_backward": True}, True),
    "transform": (tiny.bart, {"logit_scale": 1.5, "softcap": 3.0, "temperature": 0.7}, True),
    "after a cap": (gemma, {"logit_scale": 1.5, "temperature": IDS % 3 + 0.5, "vocab_size": tiny.VOCAB}, True),
    "selections": (gemma, {"ids": CHOSEN, "support": CHOSEN, "top_k": 3, "outputs": ["logsumexp"]}, True),
    "adapted": (
        lambda: tiny.with_lora(tiny.model(), target_modules=["lm_head"]),
        {"ignore_index": IDS[0, 0].item()},
        True,
    ),
    "two caps": (gemma, {"softcap": 1.0}, False),
}


@pytest.mark.parametrize("name", CALLS)
def test_token_logprobs_of_the_outputs(name):
    build, options, is_served = CALLS[name]
    model = build().eval()

    def results():
        model.zero_grad()
        scores = vars(loss_head.token_logprobs(model(input_ids=IDS).logits, IDS, backend="torch", **options))
        scores = {name: value for name, value in scores.items() if value is not None}
        sum(value.nan_to_num(neginf=0).sum() for value in scores.values() if value.requires_grad).backward()
        return scores, gradients_of(model)

    expected, gradients = results()
    with watching(patched(model)) as calls, no_logits() if is_served else pytest.warns(FallbackWarning):
        scores, ours = results()
    torch.testing.assert_close(scores, expected, atol=2e-5, rtol=1e-5)
    assert_same_tensors(ours, gradients)
    assert [function for function, _ in calls] == ["linear_logprobs"] * is_served


@pytest.mark.parametrize("options", [{"logit_scale": -1.0}, {"vocab_size": 999}, {"softcap": "2"}, {"top": 2}], ids=str)
def test_token_logprobs_refuses_what_it_refuses_of_dense_logits(options):
    with pytest.raises((TypeError, ValueError)) as expected:
        loss_head.token_logprobs(tiny.model()(IDS).logits, IDS, **options)
    with patched(model := tiny.model()), ignoring_fallbacks(), pytest.raises(expected.type, match=next(iter(options))):
        loss_head.token_logprobs(model(IDS).logits, IDS, **options)


def test_two_uses_of_score_add_their_gradients():
    model = tiny.with_lora(tiny.model(), target_modules=["lm_head"])
    (-2 * plain_loss(model(IDS).logits[:, :-1], IDS[:, 1:])).backward()
    expected = gradients_of(model)
    model.zero_grad()
    sum(score(model, {"input_ids": IDS}, warm_up=False).logprobs.mean() for _ in range(2)).backward()
    assert_same_tensors(gradients_of(model), expected)
