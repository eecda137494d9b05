"""Real Megatron-Core models on four ranks, stock and patched. Functions that take a group run on each."""

import functools
import importlib.util
import math
from unittest import mock

import pytest
import torch

import megatron_models as models
from harness import BF16, DEVICE, FP16, FP32
from hub import REPO, build
from loss_head_adapters import FallbackWarning, LoadError, megatron_output_processor
from loss_head_adapters._megatron.rules import language_module
from megatron_models import assert_same_step, patched
from processes import environment

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

FUSED, ADDING, FROM_LOGITS = ("linear_logprobs", False), ("linear_logprobs", True), ("token_logprobs", False)
FUSION, MTP = {"gradient_accumulation_fusion": True}, {"mtp_num_layers": 1}
MUP = {"use_mup": True, "mup_base_hidden_size": 8}

# The model's settings, the step's, and the kernels' calls in a microbatch.
SETTINGS = {
    "plain": ({}, {}, [FUSED]),
    "bf16": ({"dtype": BF16}, {}, [FUSED]),
    "fp16": ({"dtype": FP16}, {"loss_scale": 1024.0}, [FUSED]),
    "tied": ({"tied": True}, {}, [FUSED]),
    "sequence parallel": ({"sequence_parallel": True}, {}, [FUSED]),
    "fusion": (FUSION, {}, [ADDING]),
    "fusion, tied": (FUSION | {"tied": True}, {}, [ADDING]),
    "fusion, fp16": (FUSION | {"dtype": FP16}, {"loss_scale": 1024.0}, [ADDING]),
    "fusion, bf16 main_grad": (FUSION | MTP | {"dtype": BF16}, {"fp32_grads": False}, [FUSED] * 2),
    "overlap_param_gather": ({}, {"overlap": True}, [FUSED]),
    "fusion, overlap_grad_reduce": (FUSION, {"overlap": True}, [ADDING]),
    "hybrid": ({"hybrid": True}, {}, [FUSED]),
    "MuP": (MUP, {}, [FUSED]),
    "all at once": (
        MTP | FUSION | MUP | {"dtype": BF16, "tied": True, "sequence_parallel": True},
        {"overlap": True},
        [ADDING] * 2,
    ),
}


def against_stock(_, settings, step, flags=(), options=None, stock_settings=None):
    """The model is built before the patch. Returns the kernels' calls."""
    stock = models.step(models.model(**settings if stock_settings is None else stock_settings), **step)
    model = models.model(**settings)
    with patched(*flags, **options or {}) as patch, models.watching(patch.loaded) as calls:
        assert_same_step(models.step(model, **step), stock, settings.get("dtype", FP32))
    assert patch.stats.served == len(calls)
    return calls


@pytest.mark.parametrize("name", SETTINGS)
def test_the_fused_head_matches_stock(ranks, name):
    settings, step, calls = SETTINGS[name]
    assert ranks.run(4, against_stock, settings, step) == [calls * 2] * 4


@pytest.mark.parametrize("options", [{"skip_ignored": True}, {"memory_budget": 0}], ids=str)
def test_options(ranks, options):
    assert ranks.run(4, against_stock, FUSION | {"sequence_parallel": True}, {}, (), options)[0] == [ADDING] * 2


def errors_under_sampling(_):
    stock = models.step(models.model())[1]
    with patched(grad_samples=20):
        ours = models.step(models.model())[1]
    return {name.split(".")[-2]: (torch.dist(ours[name], g) / g.norm()).item() for name, g in stock.items()}


def test_grad_samples_reaches_the_decoder_and_not_the_head(ranks):
    for errors in ranks.run(4, errors_under_sampling):
        assert errors["output_layer"] < 1e-4
        assert 1e-3 < errors["final_layernorm"] < 1


@pytest.mark.parametrize("route", ["unfused", "native", "te"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_every_route_from_logits(ranks, route, dtype):
    """Transformer Engine is not installed, so its route would raise if it were taken."""
    fusion = {} if route == "unfused" else {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": route}
    calls = ranks.run(4, against_stock, fusion | {"dtype": dtype}, {}, (False, True), None, {"dtype": dtype})
    assert calls == [[FROM_LOGITS] * 2] * 4


@pytest.mark.parametrize("flags", [(True, True), (False, True)])
def test_gathered_logits_are_not_taken_for_a_slice(ranks, flags):
    """Stock takes them for one, and counts every token twice."""
    assert ranks.run(4, against_stock, {"parallel_output": False}, {}, flags, None, {})[0]


def hybrid_with_a_hook_on_its_head(_):
    """Before 0.21 such a model falls back, since it has no `output_processor`."""
    model = models.model(hybrid=True)
    model.output_layer.register_forward_hook(lambda *_: None)
    is_old, message = models.version() < (0, 21), "which may need its logits"
    report = pytest.warns(FallbackWarning, match=message) if is_old else pytest.raises(LoadError, match=message)
    with patched() as patch, models.watching(patch.loaded) as calls, report:
        model(**models.batch())
    return calls == [FROM_LOGITS] * is_old


def test_a_hybrid_model_that_cannot_be_served_says_why(ranks):
    assert all(ranks.run(4, hybrid_with_a_hook_on_its_head))


def wired_by_hand(_):
    stock, model = models.step(models.model(**FUSION)), models.model(**FUSION)
    processor = megatron_output_processor(warm_up=False)
    with models.watching(processor.loaded) as calls:
        assert_same_step(models.step(model, output_processor=processor), stock)
        model(**models.batch())
    with pytest.raises(ValueError, match="needs labels"):
        model(**models.batch() | {"labels": None}, output_processor=processor)
    return calls


def test_the_output_processor_alone(ranks):
    assert ranks.run(4, wired_by_hand)[0] == [ADDING] * 2


def untouched(_):
    model, inputs = models.model(), models.batch()
    from megatron.core.inference.utils import InferenceMode

    def others():
        results = [model(**inputs | {"labels": None}), model(**inputs, output_processor=lambda **kw: kw["labels"])]
        with mock.patch.object(InferenceMode, "is_active", return_value=True), torch.no_grad():
            return [*results, model(**inputs, runtime_gather_output=True)]

    before, methods = others(), (type(model)._postprocess, type(model).compute_language_model_loss)
    with patched() as patch, models.watching(patch.loaded) as calls:
        torch.testing.assert_close(others(), before, rtol=0, atol=0)
        patch.undo()
        model(**inputs)
    assert (type(model)._postprocess, type(model).compute_language_model_loss) == methods
    reasons = "the call has no labels", "the call has an output_processor of its own", "the call is for inference"
    reasons += ("the loss from logits is for inference",)
    assert (patch.stats.served, patch.stats.declined) == (0, dict.fromkeys(reasons, 1))
    return calls


def test_inference_other_processors_and_an_undone_patch_are_stock(ranks):
    assert ranks.run(4, untouched) == [[]] * 4


def frozen_and_evaluated(_):
    stock, model = (models.model(**FUSION) for _ in range(2))
    for module in (stock, model):
        module.output_layer.weight.requires_grad_(False)
    expected = models.step(stock)
    with patched() as patch, models.watching(patch.loaded) as calls:
        assert_same_step(models.step(model), expected)
        with torch.no_grad():
            torch.testing.assert_close(model(**models.batch())[:, 2:], expected[0][0, :, 2:])
    return calls


def test_a_frozen_head_and_evaluation(ranks):
    assert ranks.run(4, frozen_and_evaluated)[0] == [FUSED] * 3


def unrounded(_):
    model = models.model(BF16, **FUSION)
    ddp = models.wrapped(model)
    with patched(), ddp.no_sync():
        ddp(**models.batch()).sum().backward()
    grad = model.output_layer.weight.main_grad
    return (grad != grad.bfloat16()).float().mean().item()


def test_fusion_adds_an_unrounded_gradient(ranks):
    assert min(ranks.run(4, unrounded)) > 0.99


def confident(group, flags):
    """Returns the worst error of the target's gradient, over 512 rows from p = 0.99 to 1 - 1e-7."""
    model = models.model(BF16)
    layer, rank = model.output_layer, model.tp_group.rank()
    lead = (-torch.logspace(-2, -7, 512).log() + math.log(models.VOCAB - 1)).to(DEVICE, BF16)
    # The first feature is the target's logit. The target's row of the head alone reads it, so dX is that gradient.
    hidden = torch.nn.functional.pad(lead[:, None, None], (0, 31)).requires_grad_()
    layer.weight.data.zero_()[7, 0] = float(rank == 1)
    labels = torch.full((1, 512), models.VOCAB // 2 + 7, device=DEVICE)
    with patched(*flags), mock.patch.object(model.decoder, "forward", return_value=hidden):
        model(**models.batch() | {"labels": labels}).sum().backward()
    others = (models.VOCAB - 1) * (-lead.double()).exp()
    assert others.max() > 0.009
    assert others.min() < 1.1e-7
    return (hidden.grad[:, 0, 0] / (-others / (1 + others)) - 1).abs().max().item()


@pytest.mark.parametrize("flags", [(True, False), (False, True)])
def test_no_confident_token_loses_its_gradient(ranks, flags):
    assert max(ranks.run(4, confident, flags)) < 0.01


def wrapper_of(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def refused(_):
    model, inputs = models.model(), models.batch()
    layer, config, base = model.output_layer, model.config, language_module()
    parallel = importlib.import_module("megatron.core.tensor_parallel")
    loss, holder = parallel.vocab_parallel_cross_entropy, model if models.version() >= (0, 20) else parallel
    of_the_head = [
        (config, "defer_embedding_wgrad_compute", True, "defer_embedding_wgrad_compute=True"),
        (config, "fp8_output_proj", True, "fp8_output_proj=True"),
        (layer, "gtp_remat_size", 2, "gtp_remat_size=2"),
        (layer, "disable_grad_reduce", True, "disable_grad_reduce=True"),
        (layer, "forward", functools.partial(layer.forward), "ColumnParallelLinear with a forward of its own"),
        (type(layer), "forward", wrapper_of(type(layer).forward), "ColumnParallelLinear with a forward of its own"),
        (layer, "_forward_hooks", {0: print}, "hook print, which may need its logits"),
        (torch.nn.modules.module, "_global_forward_hooks", {0: lambda *_: None}, "which may need its logits"),
        (model, "compute_language_model_loss", max, "overrides compute_language_model_loss"),
        (base, "compute_language_model_loss", wrapper_of(base.compute_language_model_loss), "overrides compute_"),
        (model, "_scale_logits", abs, "overrides _scale_logits"),
    ]
    of_the_loss = [
        (config, "batch_invariant_mode", True, "batch_invariant_mode=True"),
        (config, "cross_entropy_mxfp8_grad", True, "cross_entropy_mxfp8_grad=True"),
        (holder, "vocab_parallel_cross_entropy", wrapper_of(loss), "cross_entropy that has been replaced"),
        (holder, "vocab_parallel_cross_entropy", functools.partial(loss, label_smoothing=0.1), "label_smoothing"),
    ]

    def fused():
        return model(**inputs)

    def from_logits():
        return model.compute_language_model_loss(inputs["labels"], torch.zeros(12, 2, 160, device=DEVICE))

    own_loss = "keep Megatron's own loss"
    routes = [
        (fused, of_the_head, "entropy=False"),
        (fused, of_the_loss, own_loss),
        (from_logits, of_the_loss, own_loss),
    ]
    # The decoder would object to some of these first.
    with mock.patch.object(model.decoder, "forward", return_value=torch.ones(12, 2, 32, device=DEVICE)):
        with patched():
            for call, cases, advice in routes:
                for owner, name, value, message in cases:
                    refusal = pytest.raises(LoadError, match=f"{message}.*{advice}")
                    with mock.patch.object(owner, name, value, create=True), refusal:
                        call()
        earlier = mock.patch.object(base, "compute_language_model_loss", wrapper_of(base.compute_language_model_loss))
        with earlier, patched(False), pytest.raises(LoadError, match="compute_language_model_loss that has been"):
            fused()
        with patched():
            return fused().isfinite().all().item()


def test_what_cannot_be_served_is_named(ranks):
    assert all(ranks.run(4, refused))


def observed(_):
    """Returns the kernels' calls. Observers are from 0.20."""
    model, seen = models.model(), []
    with patched() as patch, models.watching(patch.loaded) as calls:
        if models.version() >= (0, 20):
            from megatron.core.tensor_observation import capture_tensor_observations

            with capture_tensor_observations(lambda *args, **_: seen.append(args), frozenset(["output_logits"])):
                with pytest.warns(FallbackWarning, match="an observer wants output_logits"):
                    model(**models.batch())
                with pytest.raises(LoadError, match="an observer of output_logits"):
                    model(**models.batch(), output_processor=megatron_output_processor(warm_up=False))
            assert (len(seen), calls.pop()) == (1, FROM_LOGITS)
        model(**models.batch())
    return calls


def test_a_step_whose_logits_are_observed_makes_them(ranks):
    assert ranks.run(4, observed) == [[FUSED]] * 4


def other_signatures(_):
    model = models.model()
    stock = type(model)._postprocess

    def without_the_hook(self, labels, inference_context):
        pass

    changed = mock.patch.object(type(model), "_postprocess", without_the_hook)
    with changed, pytest.raises(LoadError, match=r"differs: .*GPTModel\._postprocess does not use output_processor"):
        patched()
    with mock.patch("megatron.core.__version__", "0.30.0"), pytest.warns(UserWarning, match="0.30.0 is untested, but"):
        patched().undo()
    with pytest.raises(TypeError, match="fused_linear_cross_entropy must be True or False, got 'org/loss-head'"):
        patched(REPO)
    return type(model)._postprocess is stock


def test_other_signatures_and_bad_arguments_patch_nothing(ranks):
    assert all(ranks.run(4, other_signatures))


def from_the_hub(group, older):
    models.start()
    options = {"repo_id": REPO, "timeout": float("inf"), "strict": True}
    with pytest.raises(LoadError, match=f"revision {older} are too old for vocab_group"):
        against_stock(group, SETTINGS["all at once"][0], {}, (), options | {"revision": older})
    with patched(**options) as patch:
        revision = patch.loaded.source, patch.loaded.revision
    return revision, against_stock(group, SETTINGS["all at once"][0], {}, (), options)


def test_kernels_from_the_hub(ranks, hub, tmp_path):
    pytest.importorskip("kernels")
    functions = "token_logprobs, linear_logprobs, linear_cross_entropy, linear_jsd"
    others = "[_p for _p in inspect.signature(_f).parameters.values() if _p.name != 'vocab_group']"
    older = f"_f.__signature__ = inspect.Signature({others})"
    older = hub.publish(build(f"\nimport inspect\nfor _f in ({functions}):\n    {older}\n"))
    commit = hub.publish()
    ranks.close()  # The Hub's client reads its settings once, so the ranks start with them.
    with mock.patch.dict("os.environ", environment(tmp_path, HF_ENDPOINT=hub.url), clear=True):
        ranks.start()
    assert ranks.run(4, from_the_hub, older) == [(("hub", commit), [ADDING] * 4)] * 4
