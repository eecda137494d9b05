"""Parameters that TRL has added to its functions, and those that its next release may add."""

import inspect
import re

import pytest
import torch

import next_release
import oracle
import tiny
import trl_runs
from harness import DEVICE, FP32, head, logits, pair
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from loss_head_adapters._trl import unknown_head
from next_release import WHY, add_parameter
from trl_functions import distillation, utils
from trl_runs import CE, JSD, LOGPROBS, serving, train

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]
pads = pytest.mark.skipif(
    "vocab_size" not in inspect.signature(utils._ChunkedLogProbFunction.forward).parameters,
    reason="TRL scores a padded vocabulary from 1.21 on",
)
UNPADDED = tiny.VOCAB
PADDED = {"vocab_size": UNPADDED + 40, "unpadded_vocab_size": UNPADDED}


@pads
@pytest.mark.parametrize(
    ("kind", "student", "options", "function"),
    [
        ("SFT", {"family": "phi"}, {}, CE),
        ("SFT", trl_runs.HEAD_LORA, {}, CE),
        ("DPO", {}, {"use_weighting": True}, LOGPROBS),
        ("GRPO", {}, {"entropy_coef": 0.1}, LOGPROBS),
        ("Distillation", {}, {"beta": 0.5}, JSD),
    ],
)
def test_a_trainer_with_a_padded_vocabulary(kind, student, options, function, tmp_path):
    if kind in ("GRPO", "Distillation"):  # A model that has such a head never samples from its padding.
        options = options | {"generation_kwargs": {"suppress_tokens": list(range(UNPADDED, PADDED["vocab_size"]))}}

    def trained(prepare=lambda model: model):
        teacher = tiny.model(seed=1, **PADDED) if kind in ("DPO", "Distillation") else None
        model = prepare(trl_runs.student(**student, **PADDED))
        return train(tiny.trainer(kind, model, tmp_path, teacher=teacher, max_steps=2, **options))

    expected = trained(trl_runs.with_summed_weight) if "lora" in student else trained()
    with serving({function}, makes_logits=True) as calls:
        tiny.assert_same_training(trained(), expected)
    assert {keywords["vocab_size"] for _, keywords in calls} == {UNPADDED}


@pads
def test_every_output_of_a_padded_head():
    inputs = head(12, dtype=FP32, bias=True)
    leaves, labels = [inputs[name] for name in ("hidden", "weight", "bias")], inputs["labels"] % 300
    ids = torch.stack([labels, (labels + 7) % 300], 1)
    support = torch.cat([ids, torch.full_like(ids, 350)], 1)  # The last two name a column of the padding.
    outputs = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")

    def results():
        options = 0.7, 128, None, 1.0, outputs, support, ids, 300
        scores = utils._ChunkedLogProbFunction.apply(*leaves, labels, *options)
        return scores, torch.autograd.grad(scores[0].sum() + scores[1].sum() + scores[5][:, 1].sum(), leaves)

    expected = results()
    with serving({LOGPROBS}, makes_logits=True):
        torch.testing.assert_close(results(), expected, atol=2e-4, rtol=1e-4)


def positional(function, **given):
    """Every argument of the call, defaults included, as TRL passes them to an autograd Function."""
    is_function = hasattr(function, "forward")
    bound = inspect.signature(function.forward if is_function else function).bind(*[None] * is_function, **given)
    bound.apply_defaults()
    return bound.args[is_function:]


def head_call(sharpness):
    inputs = head(6, dtype=FP32)
    given = {"hidden": inputs["hidden"], "weight": inputs["weight"], "bias": None, "targets": inputs["labels"]}
    given |= {"temperature": 0.7, "chunk_size": len(inputs["weight"]), "logit_scale": 1.5, "sharpness": sharpness}
    exact = [inputs[name].double() for name in ("hidden", "weight")]
    expected = oracle.linear_logprobs(*exact, inputs["labels"], logit_scale=1.5, temperature=0.7 * sharpness).logprobs
    arguments = positional(utils._ChunkedLogProbFunction, **given)
    return lambda: utils._ChunkedLogProbFunction.apply(*arguments)[0], expected.float()


def loss_call(sharpness):
    inputs = pair((1, 6), dtype=FP32)
    operands = [inputs[name] for name in ("hidden", "teacher_hidden", "weight", "teacher_weight")]
    arguments = *operands, torch.ones(1, 6, device=DEVICE), 0.5
    expected = distillation._chunked_divergence_loss(*arguments, temperature=0.7 * sharpness)[0]
    return lambda: distillation._chunked_divergence_loss(*arguments, temperature=0.7, sharpness=sharpness)[0], expected


@pytest.mark.parametrize(
    ("owner", "name", "before", "make"),
    [
        (utils, "_ChunkedLogProbFunction", None, head_call),
        (utils, "_ChunkedLogProbFunction", "logit_scale", head_call),
        (distillation, "_chunked_divergence_loss", None, loss_call),
        (distillation, "_chunked_divergence_loss", "num_items_in_batch", loss_call),
    ],
)
def test_a_new_parameter_declines_only_the_calls_that_set_it(owner, name, before, make, monkeypatch):
    add_parameter(monkeypatch, owner, name, before=before, scales="temperature")
    (unset, plain), (changed, sharper) = make(1), make(2.0)
    with patch_trl(warm_up=False) as patch:
        torch.testing.assert_close(unset(), plain, atol=1e-4, rtol=1e-4)
        assert (patch.stats.served, patch.stats.declined) == (1, {})
        with pytest.warns(FallbackWarning, match=WHY) as caught:
            torch.testing.assert_close([changed(), changed()], [sharper] * 2, atol=1e-4, rtol=1e-4)
    assert (len(caught), patch.stats.served, list(patch.stats.declined.values())) == (1, 1, [2])
    with patch_trl(warm_up=False, strict=True), pytest.raises(LoadError, match=WHY):
        changed()


def test_a_call_that_is_declined_for_another_reason_reaches_trl_in_its_own_order(monkeypatch):
    add_parameter(monkeypatch, utils, "_ChunkedLogProbFunction", before="logit_scale", scales="temperature")
    inputs = head(6, dtype=FP32)
    arguments = inputs["hidden"], inputs["weight"], None, inputs["labels"], 0.7, 128, 9.0, 1.0, -1.5
    expected = utils._ChunkedLogProbFunction.apply(*arguments)
    with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="scaled or capped by -1.5"):
        torch.testing.assert_close(utils._ChunkedLogProbFunction.apply(*arguments), expected)


def test_a_default_that_trl_has_changed_holds(monkeypatch):
    stock, inputs = utils._fused_logprob_entropy, logits((2, 5), dtype=FP32)

    def changed(logits, index, temperature=0.5, row_mask=None):
        return stock(logits, index, temperature, row_mask)

    monkeypatch.setattr(utils, "_fused_logprob_entropy", changed)
    with serving({"token_logprobs"}, makes_logits=True):
        logprobs = utils._fused_logprob_entropy(inputs["logits"], inputs["labels"])[0]
    expected = (inputs["logits"].double() / 0.5).log_softmax(-1).gather(-1, inputs["labels"][..., None])[..., 0]
    torch.testing.assert_close(logprobs.double(), expected, atol=1e-4, rtol=1e-4)


def test_a_new_parameter_without_a_default_leaves_that_head_to_trl(monkeypatch):
    add_parameter(monkeypatch, utils, "_ChunkedLogProbFunction", before="temperature", default=inspect.Parameter.empty)
    theirs = utils._ChunkedLogProbFunction
    with patch_trl(warm_up=False):
        assert utils._ChunkedLogProbFunction is theirs
        assert re.search(rf"_ChunkedLogProbFunction takes \(.*{next_release.NAME}", unknown_head())


def test_a_new_parameter_never_drops_an_adapter(monkeypatch, tmp_path):
    add_parameter(monkeypatch, utils, "_ChunkedLogProbFunction")
    with patch_trl(warm_up=False) as patch:
        trainer = trl_runs.build("nll-head-lora", tmp_path, max_steps=1, gradient_accumulation_steps=1)
        trainer.train()
        assert (patch.stats.served, patch.stats.declined) == (1, {})
        function = utils._ChunkedLogProbFunction
        with pytest.MonkeyPatch.context() as edits:
            edits.setattr(function, "apply", lambda *args, apply=function.apply: apply(*args, 2.0))
            with pytest.raises(LoadError, match=f"would drop the adapter: .*{WHY}"):
                trainer.train()


@pytest.mark.parametrize("sharpness", [1.0, 2.0])
def test_a_new_parameter_of_a_trainer_that_reads_logits(sharpness, monkeypatch, tmp_path):
    gkd, one_step = trl_runs.classes("GKD")[0], {"max_steps": 1, "gradient_accumulation_steps": 1}
    add_parameter(monkeypatch, gkd, "generalized_jsd_loss", scales="beta")

    def trained():
        trainer = trl_runs.build("gkd", tmp_path, **one_step)
        trainer.generalized_jsd_loss = lambda **given: gkd.generalized_jsd_loss(**given, sharpness=sharpness)
        return train(trainer)

    expected = trained()
    if sharpness == 1:
        with serving({JSD}):
            tiny.assert_same_training(trained(), expected)
    else:
        with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match=WHY) as caught:
            tiny.assert_same_training(trained(), expected)
        assert [warning.category for warning in caught].count(FallbackWarning) == 1


def test_a_new_parameter_in_a_whole_graph(monkeypatch):
    add_parameter(monkeypatch, distillation, "_chunked_divergence_loss", before="temperature", scales="temperature")
    add_parameter(monkeypatch, utils, "_ChunkedLogProbFunction", before="logit_scale", scales="temperature")
    calls, (changed, sharper) = [make(1.0) for make in (head_call, loss_call)], head_call(2.0)
    torch.compiler.reset()
    with patch_trl(warm_up=False) as patch:
        for call, expected in calls:
            compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="eager")
            torch.testing.assert_close(compiled(), expected, atol=1e-4, rtol=1e-4)
    assert (patch.stats.served, patch.stats.declined) == (2, {})
    with patch_trl(warm_up=False), torch.no_grad(), pytest.MonkeyPatch.context() as edits:
        edits.setattr("trl.kernels.chunked_logprob._use_triton", lambda _: False)  # Its Triton kernels break a graph.
        with pytest.warns(FallbackWarning, match=WHY):
            result = torch.compile(changed, fullgraph=True, backend="eager")()
    torch.testing.assert_close(result, sharper, atol=1e-4, rtol=1e-4)
    torch.compiler.reset()
