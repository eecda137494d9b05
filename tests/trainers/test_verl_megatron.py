"""verl's Megatron engine on four CPU ranks, stock and patched. Functions that take a group run on each rank."""

import contextlib
import functools
import importlib.util
from unittest import mock

import pytest
import torch

import megatron_layouts as layouts
import megatron_models as models
import verl_megatron as verl
from harness import BF16, FP32, relative_error
from loss_head_adapters import FallbackWarning, LoadError, patch_verl
from next_release import WHY, add_parameter
from old_gpu import WHY_SLOWER, on_an_old_gpu
from ranks import on_the_cpu

if any(importlib.util.find_spec(name) is None for name in ("verl", "megatron")):
    pytest.skip("verl or Megatron-Core is not installed", allow_module_level=True)

TENSOR, PIPELINE, CONTEXT = {"tensor": 2}, {"tensor": 2, "pipeline": 2}, {"tensor": 2, "context": 2}
SPLIT, FUSION = {"sequence_parallel": True}, {"gradient_accumulation_fusion": True}
ENTROPY, TOP_K = {"calculate_entropy": True}, {"distillation_use_topk": True}
EVERYTHING = ENTROPY | TOP_K | {"calculate_sum_pi_squared": True, "temperature": [0.5, 1.0, 1.3, 0.8]}
# The layout, the engine's settings, the batch's, and the loss function's.
CASES = {
    "logprobs": (TENSOR, {}, {}, {}),
    "packed": (TENSOR, {"tied": True}, EVERYTHING, {"distils": True}),
    "packed, sequence parallel": (TENSOR, SPLIT | FUSION, EVERYTHING, {"distils": True}),
    "padded": (TENSOR, {"packed": False}, EVERYTHING, {"distils": True}),
    "padded, sequence parallel": (TENSOR, SPLIT | {"packed": False}, EVERYTHING, {"distils": True}),
    "distillation only": (TENSOR, SPLIT, TOP_K | {"distillation_only": True}, {"distils": "only", "clamp": None}),
    "use_fused_kernels": (TENSOR, {"fused": True}, ENTROPY | {"use_fused_kernels": True}, {}),
    "use_fused_kernels, sequence parallel": (TENSOR, SPLIT | {"fused": True}, EVERYTHING, {"distils": True}),
    "bf16": (TENSOR, SPLIT | FUSION | {"dtype": BF16, "tied": True}, ENTROPY | {"temperature": [1, 0.5, 2, 1]}, {}),
    "multi-token prediction": (TENSOR, SPLIT | FUSION | {"mtp_num_layers": 1}, ENTROPY, {}),
    "pipeline": (PIPELINE, SPLIT | {"fused": True, "tied": True}, EVERYTHING, {"distils": True}),
    "context": (CONTEXT, SPLIT, EVERYTHING, {"distils": True}),
}


@pytest.fixture(scope="module")
def cpu_ranks(ranks):
    with on_the_cpu(ranks) as chosen:
        yield chosen


def patched(**options):
    return patch_verl(warm_up=False, **options)


def assert_same(ours, stock, dtype=FP32):
    for found, expected in zip(ours[:2], stock[:2]):
        assert found.keys() == expected.keys()
        for name, value in expected.items():
            assert value.any() or name == "loss", name  # An earlier pipeline stage has no loss.
            assert relative_error(found[name], value.double()) < models.TOLERANCE[dtype], name


def against_stock(_, layout, settings, flags, loss):
    """verl's own fused head needs a GPU, so the stock engine always makes logits."""
    verl.start()
    with layouts.layout(**layout) as sizes:
        stock_batch = verl.batch(**flags | {"use_fused_kernels": False})
        stock = verl.step(verl.engine(sizes, **settings | {"fused": False}), stock_batch, verl.loss_function(**loss))
        engine = verl.engine(sizes, **settings)
        with patched(strict=True) as patch:
            ours = verl.step(engine, verl.batch(**flags), verl.loss_function(**loss))
    assert_same(ours, stock, settings.get("dtype", FP32))
    assert engine.engine_config.use_fused_kernels == settings.get("fused", False)
    return stock[2], ours[2], patch.stats.served


@pytest.mark.parametrize("name", CASES)
def test_a_step_matches_stock_and_makes_no_logits(cpu_ranks, name):
    layout, settings, *_ = CASES[name]
    calls, last_stage = 2 * (1 + settings.get("mtp_num_layers", 0)), 4 // layout.get("pipeline", 1)
    expected = [(0, 0, 0)] * (4 - last_stage) + [(calls, 0, calls)] * last_stage
    assert cpu_ranks.run(4, against_stock, *CASES[name]) == expected


def evaluated(_):
    """verl frees the gradients' buffers while it computes the old logprobs. A greedy sample has temperature 0."""
    verl.start()
    with layouts.layout(**TENSOR) as sizes:
        engine, flags = verl.engine(sizes, **SPLIT, **FUSION), ENTROPY | {"temperature": [0.0, 1.0, 0.6, 1.0]}
        for buffer in engine.module[0].buffers:
            buffer.grad_data.untyped_storage().resize_(0)
        stock = engine.infer_batch(verl.batch(**flags))["model_output"]
        with patched(strict=True) as patch, models.counting_logits() as made:
            ours = engine.infer_batch(verl.batch(**flags))["model_output"]
    assert ours.keys() == stock.keys() == {"log_probs", "entropy"}
    torch.testing.assert_close(ours["log_probs"].values(), stock["log_probs"].values(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours["entropy"].unbind()[1:], stock["entropy"].unbind()[1:], atol=1e-4, rtol=1e-4)
    assert not ours["entropy"][0].any()
    return made, patch.stats.served


def test_inference_is_served(cpu_ranks):
    assert cpu_ranks.run(4, evaluated) == [([], 2)] * 4


def critic(_):
    def loss(model_output, **_):
        return model_output["values"].values().square().mean(), {}

    verl.start()
    with layouts.layout(**TENSOR) as sizes:
        engine = verl.engine(sizes, critic=True)
        stock = verl.step(engine, verl.batch(), loss)
        with patched(strict=True) as patch:
            torch.testing.assert_close(verl.step(engine, verl.batch(), loss), stock, rtol=0, atol=0)
    return patch.stats.served, patch.stats.declined


def test_the_critic_stays_stock(cpu_ranks):
    assert cpu_ranks.run(4, critic) == [(0, {})] * 4


def declined(_):
    verl.start()
    with layouts.layout(**TENSOR) as sizes:
        engine, loss = verl.engine(sizes), verl.loss_function(distils=True)
        model, stock = engine.module[0].module, verl.step(engine, verl.batch(**TOP_K), loss)
        processor = engine._lm_head_logits_processor
        cases = {
            "use_megatron_fsdp": mock.patch.dict(vars(engine.engine_config), use_megatron_fsdp=True),
            "has replaced the model's own forward": mock.patch.object(model, "forward_backup", create=True),
            "processor of its own": mock.patch.object(engine, "_lm_head_logits_processor", side_effect=processor),
        }
        for message, setting in cases.items():
            with setting, patched() as patch, pytest.warns(FallbackWarning, match=message) as caught:
                assert_same(verl.step(engine, verl.batch(**TOP_K), loss), stock)
            assert [warning.category for warning in caught].count(FallbackWarning) == 1
            assert (patch.stats.served, sum(patch.stats.declined.values())) == (0, 2)
        with patched(strict=True), pytest.raises(LoadError, match="not verl's distillation_ppo_loss"):
            verl.step(engine, verl.batch(**TOP_K), lambda **arguments: loss(**arguments))


def test_what_cannot_be_served_is_declined_by_name(cpu_ranks):
    cpu_ranks.run(4, declined)


def new_parameter(_, name):
    verl.start()
    losses = importlib.import_module("verl.trainer.distillation.megatron.losses")
    with layouts.layout(**TENSOR) as sizes, pytest.MonkeyPatch.context() as edits:
        engine, loss, counts = verl.engine(sizes), verl.loss_function(distils=True), []
        owner = losses if name == "_VocabParallelKLDivergence" else type(engine)
        stock = verl.step(engine, verl.batch(**EVERYTHING), loss)
        add_parameter(edits, owner, name)
        for sharpness in (1.0, 2.0):
            report = contextlib.nullcontext() if sharpness == 1 else pytest.warns(FallbackWarning, match=WHY)
            with patched() as patch, pytest.MonkeyPatch.context() as caller, report:
                if owner is losses:
                    apply = getattr(owner, name).apply
                    caller.setattr(getattr(owner, name), "apply", lambda *args, f=apply, s=sharpness: f(*args, s))
                else:  # This runs inside the patch's own `forward_step`, as verl's code would.
                    caller.setattr(engine_module(), "partial", passing(name, sharpness))
                ours = verl.step(engine, verl.batch(**EVERYTHING), loss)
            assert_same(ours, stock)
            counts.append((ours[2], sum(patch.stats.declined.values())))
    return counts


def engine_module():
    return importlib.import_module("verl.workers.engine.megatron.transformer_impl")


def passing(name, sharpness):
    """verl binds the arguments of its methods with `partial`, and this one adds the new parameter."""

    def partial(function, *args, **kwargs):
        more = {"sharpness": sharpness} if getattr(function, "__name__", None) == name else {}
        return functools.partial(function, *args, **kwargs, **more)

    return partial


@pytest.mark.parametrize("name", ["forward_step", "_lm_head_logits_processor", "_VocabParallelKLDivergence"])
def test_only_a_call_that_sets_a_new_parameter_makes_logits(cpu_ranks, name):
    assert cpu_ranks.run(4, new_parameter, name) == [[(0, 0), (2, 2)]] * 4


def on_the_torch_backend(_):
    """verl's own fused head needs a GPU, so only `strict=True` can show that it would have run."""
    verl.start()
    with layouts.layout(**TENSOR) as sizes, on_an_old_gpu(), patched(strict=True) as patch:
        engine = verl.engine(sizes, fused=True)
        engine.infer_batch(verl.batch(calculate_sum_pi_squared=True))  # verl's fused head refuses this.
        with pytest.raises(LoadError, match=WHY_SLOWER):
            engine.infer_batch(verl.batch())
    return patch.stats.served


def test_an_old_gpu_leaves_verls_triton_head_in_place(cpu_ranks):
    assert cpu_ranks.run(4, on_the_torch_backend) == [2] * 4


def hooked(_):
    verl.start()
    with layouts.layout(**TENSOR) as sizes, patched():
        engine = verl.engine(sizes)
        engine.module[0].module.output_layer.register_forward_hook(lambda *_: None)
        with pytest.raises(LoadError, match=r"hook .*, which may need its logits.* train without patch_verl"):
            engine.infer_batch(verl.batch())
    with layouts.layout(tensor=1) as sizes:
        engine = verl.engine(sizes)
        engine.module[0].module.output_layer.register_forward_hook(lambda *_: None)
        stock = verl.step(engine, verl.batch(), verl.loss_function())
        with patched() as patch, pytest.warns(FallbackWarning, match="hook .*, which may need its logits"):
            assert_same(verl.step(engine, verl.batch(), verl.loss_function()), stock)
    return patch.stats.served


def test_a_hook_is_declined_unless_other_ranks_share_the_head(cpu_ranks):
    """It may be on one rank alone, whose partners would then wait in other collectives."""
    assert cpu_ranks.run(4, hooked) == [0] * 4


def with_other_patches(_):
    """`loss-head run` patches both libraries. Megatron's idle check runs in the step of a torch optimizer."""
    verl.start()
    megatron, older, patch = models.patched(strict=True), patched(), patched(strict=True)
    with layouts.layout(**TENSOR) as sizes, megatron, older, patch:
        for settings in ({}, {"mtp_num_layers": 1}):
            engine = verl.engine(sizes, **settings)
            assert verl.step(engine, verl.batch(), verl.loss_function())[2] == 0
            torch.optim.SGD(engine.module[0].parameters()).step()
    return megatron.stats.served, megatron.stats.declined, older.stats.served, patch.stats.served


def test_the_latest_patch_serves_and_patch_megatron_stays_quiet(cpu_ranks):
    assert cpu_ranks.run(4, with_other_patches) == [(0, {}, 0, 6)] * 4
