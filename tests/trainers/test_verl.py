"""`patch_verl` against verl's stock FSDP engine, on four ranks. Only the ranks import verl."""

import contextlib
import functools
import importlib.util
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import processes
from loss_head_adapters import LoadError, patch_verl
from next_release import WHY, add_parameter
from old_gpu import WHY_SLOWER, on_an_old_gpu
from ranks import RANKS

if importlib.util.find_spec("verl") is None:
    pytest.skip("verl is not installed", allow_module_level=True)

STRATEGIES = ("fsdp", "fsdp2")
PADDED = {"use_remove_padding": False}
EVERYTHING = {"temperature": [0.5, 1.0, 1.7, 0.8], "calculate_sum_pi_squared": True}
SCORES = {"log_probs", "entropy", "sum_pi_squared"}
TOP_K = {"distillation_use_topk": True}
DISTILLED = {"distillation_losses", "student_mass", "teacher_mass", "overlap_count", "overlap_token_advantage"}


def _on_rank(group, function, folder, options):
    import verl_engines

    return function(verl_engines, folder, **options)


@pytest.fixture
def run(ranks, tmp_path):
    """Returns the first rank's result of `function(verl_engines, folder, **options)`."""
    return lambda function, **options: ranks.run(RANKS, _on_rank, function, tmp_path, options)[0]


def compare(verl, folder, **options):
    return verl.compare(folder, **options)


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_score_and_gradient_is_the_stock_one(run, strategy, tied, packed):
    model = {"use_remove_padding": packed}
    assert run(compare, strategy=strategy, tied=tied, model=model, settings=EVERYTHING) == SCORES


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "fsdp", "ulysses_sequence_parallel_size": 2},
        {"strategy": "fsdp2", "ulysses_sequence_parallel_size": 4},
        {"pad_to_length": True, "pad_to_length_bucket": 16, "ulysses_sequence_parallel_size": 2},
        {"strategy": "fsdp", "use_orig_params": True, "tied": True},
        {"strategy": "fsdp", "wrap_policy": {"min_num_params": 4000}},  # This wraps the head by itself.
        {"strategy": "fsdp2", "reshard_after_forward": False, "fsdp_size": 2},
        {"family": "gemma2", "tied": True, "strategy": "fsdp"},
        {"family": "gemma2", "model": PADDED},
        {"family": "cohere", "tied": True},
        {"family": "phi"},  # Its head has a bias.
    ],
    ids=str,
)
def test_other_layouts_and_heads(run, options):
    assert run(compare, settings=EVERYTHING, **options) == SCORES


@pytest.mark.parametrize("temperature", [1, numpy.float32(0.5)], ids=repr)
def test_logprobs_alone_at_one_temperature(run, temperature):
    assert run(compare, settings={"temperature": temperature, "calculate_entropy": False}) == {"log_probs"}


def bf16_errors(verl, folder, strategy):
    """Returns how far the logprobs and the gradients are from FP32's, stock and patched."""
    steps = []
    for dtype in ("fp32", "bf16"):
        with verl.built(folder, strategy=strategy, dtype=dtype) as engine:
            steps.append(verl.step(engine, verl.batch(engine), verl.smooth_loss))
    with verl.serving():
        steps.append(verl.step(engine, verl.batch(engine), verl.smooth_loss))
    exact, *rounded = (
        (outputs["log_probs"], torch.cat([*map(torch.flatten, grads.values())])) for outputs, grads in steps
    )
    return [[float((a - b).norm() / b.norm()) for a, b in zip(step, exact)] for step in rounded]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_bf16_is_as_exact_as_the_stock_engine(run, strategy):
    for stock, ours in zip(*run(bf16_errors, strategy=strategy)):
        assert 0 < ours < 1.2 * stock < 0.1


@pytest.mark.parametrize(
    ("targets", "tied"), [("all-linear", True), (["q_proj", "lm_head"], False), (["lm_head"], True)], ids=str
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_lora(run, strategy, targets, tied):
    model = {"lora_rank": 4, "target_modules": targets}
    assert run(compare, strategy=strategy, tied=tied, model=model, settings=EVERYTHING) == SCORES


@pytest.mark.parametrize(
    "options",
    [
        {"fused": "torch", "strategy": "fsdp2"},
        {"fused": "torch", "family": "qwen3_vl"},
        {"fused": "triton", "strategy": "fsdp", "family": "gemma2", "tied": True, "model": PADDED},
        {
            "fused": "torch",
            "ulysses_sequence_parallel_size": 2,
            "model": {"lora_rank": 4, "target_modules": ["lm_head"]},
        },
    ],
    ids=str,
)
def test_use_fused_kernels_changes_no_result(run, options):
    """verl's own fused head refuses these settings, and would drop the softcap and the LoRA."""
    assert run(compare, settings=EVERYTHING, **options) == SCORES


@pytest.mark.parametrize(
    ("options", "only"),
    [
        ({"strategy": "fsdp", "tied": True}, False),
        ({"model": PADDED, "family": "gemma2"}, False),
        ({"ulysses_sequence_parallel_size": 2, "distillation": {"use_chunked_topk": True}}, False),
        ({"fused": "torch", "distillation": {"use_task_rewards": False}}, True),
    ],
    ids=str,
)
def test_top_k_distillation(run, options, only):
    settings = EVERYTHING | TOP_K | {"distillation_only": only}
    expected = DISTILLED | SCORES - ({"log_probs"} if only else set())
    assert run(compare, settings=settings, **{"distillation": {}} | options) == expected


def own_distillation_loss(verl, folder):
    def loss(student_logits=None, data=None, model_output=None, **_):
        if student_logits is None:
            return model_output["spread"].values().mean() + verl.smooth_loss(model_output)[0], {}
        at_ids = student_logits.gather(-1, data["teacher_ids"].values()[None])  # The kernels have these.
        return {"spread": (student_logits * 2).std(-1) + at_ids.sum(-1) + student_logits.topk(2).values[..., 1]}

    with verl.built(folder) as engine:
        data = verl.batch(engine, **EVERYTHING, **TOP_K)
        expected = verl.step(engine, data, loss)
        with verl.warned() as (patch, messages):
            verl.assert_same_step(verl.step(engine, data, loss), expected)
    return patch.stats.declined, messages


def test_a_distillation_loss_that_reads_its_logits_gets_them(run):
    declined, (message,) = run(own_distillation_loss)
    assert declined == {"std needs dense logits": 4}
    assert "std needs dense" in message


def declined_step(verl, folder, obstacle):
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    options = {"tied": True, "strategy": "fsdp", "model": fused} if obstacle == "fused" else {}
    options |= {"model": {"enable_activation_offload": True}} if obstacle == "offload" else {}
    idle = contextlib.nullcontext(), lambda tensor: tensor  # verl's offloader needs CUDA streams.
    no_streams = mock.patch("verl.utils.activation_offload.get_activation_offload_context", return_value=idle)
    with no_streams, verl.built(folder, **options) as engine:
        head = engine.module.lm_head
        if obstacle == "subclass":
            stock = type(engine).prepare_model_outputs
            own = {"prepare_model_outputs": lambda *args, **kwargs: stock(*args, **kwargs)}
            engine.__class__ = type("Own", (type(engine),), own)
        elif obstacle == "operation":
            stock = engine.module.forward
            engine.module.forward = lambda **inputs: (out := stock(**inputs)).__class__(logits=out.logits.clamp(max=1))
        elif obstacle != "offload":
            head.forward = lambda hidden, theirs=head.forward: theirs(hidden)
        data = verl.batch(engine)
        expected = verl.step(engine, data, verl.policy_loss())
        with verl.warned() as (patch, messages), verl.no_logits(obstacle == "fused"):
            verl.assert_same_step(verl.step(engine, data, verl.policy_loss()), expected)
        with patch_verl(warm_up=False, strict=True), pytest.raises(LoadError, match="strict=True"):
            engine.infer_batch(data)
    return patch.stats, messages


@pytest.mark.parametrize(
    ("obstacle", "why"),
    [
        ("forward", "a forward of its own"),
        ("fused", "a forward of its own"),  # verl's fused head stays, so that no logits appear.
        ("offload", "enable_activation_offload has wrapped the head"),
        ("subclass", "Own has a prepare_model_outputs of its own"),
        ("operation", "clamp needs dense logits"),
    ],
)
def test_what_cannot_be_served_is_declined_by_name(run, obstacle, why):
    stats, (message,) = run(declined_step, obstacle=obstacle)
    assert why in message
    assert (stats.served, list(stats.declined.values())) == (0, [4])


def critic(verl, folder):
    def loss(model_output, **_):
        return model_output["values"].values().square().mean(), {}

    classifier = verl.tiny.transformers.AutoModelForTokenClassification
    load = classifier.from_pretrained  # verl asks it for FlashAttention, whatever the config says.
    with_sdpa = mock.patch.object(classifier, "from_pretrained", lambda attn_implementation, **options: load(**options))
    with with_sdpa, verl.built(folder, kind="value_model") as engine:
        expected = verl.step(engine, verl.batch(engine), loss)
        with verl.warned(strict=True) as (patch, messages):
            verl.assert_same_step(verl.step(engine, verl.batch(engine), loss), expected, error=0)
    return patch.stats.served, patch.stats.declined, messages


def test_the_critic_stays_stock(run):
    assert run(critic) == (0, {}, [])


def handles(verl, folder):
    with verl.built(folder) as engine:
        data, before = verl.batch(engine, temperature=0.0), dict(vars(type(engine)))
        with verl.serving(memory_budget=numpy.int64(2**20), grad_samples=numpy.int64(9)) as calls:
            verl.step(engine, data, verl.smooth_loss)
        first, second = patch_verl(warm_up=False), patch_verl(warm_up=False)
        for patch in (first, second):
            engine.infer_batch(data)
            patch.undo()
        engine.infer_batch(data)
        assert dict(vars(type(engine))) == before
        assert not {"forward", "prepare_model_inputs"} & {*vars(engine), *vars(engine.module)}
    return [options for _, options in calls], first.stats.served, second.stats.served


def test_the_latest_patch_serves_with_its_budget_until_it_is_undone(run):
    calls, first, second = run(handles)
    assert (first, second) == (0, 4)
    assert {(call["memory_budget"], call["temperature"], call["skip_ignored"]) for call in calls} == {
        (2**20, 1e-8, False)
    }
    assert {call["grad_samples"] for call in calls} == {9}
    assert [call.get("differentiate") for call in calls] == [None, None, ("entropy",), ("entropy",)]


def idle_steps(verl, folder, cause):
    with verl.built(folder) as engine:
        if cause == "bypassed":
            engine.forward_step = engine.forward_step  # This keeps the stock method.

        def loss(model_output, **_):
            value = verl.smooth_loss(model_output)[0]
            return value if cause == "bypassed" else value.detach().requires_grad_(), {}

        with verl.warned() as (_, messages):
            for _ in range(2):
                engine.infer_batch(verl.batch(engine))
                engine.train_batch(verl.batch(engine), loss)
        with patch_verl(warm_up=False, strict=True), pytest.raises(LoadError, match=r"first step.*strict=True"):
            engine.train_batch(verl.batch(engine), loss)
    return messages


def test_an_engine_that_passes_the_patch_by_is_reported_once(run):
    batch, step = run(idle_steps, cause="bypassed")
    assert "first batch of FSDPEngineWithLMHead: it never reaches the patched functions" in batch
    assert "first step of FSDPEngineWithLMHead: it never reaches the patched functions" in step


def test_a_step_that_takes_no_gradient_from_the_head_is_reported(run):
    (message,) = run(idle_steps, cause="other loss")
    assert "its loss function takes no gradient from the head's outputs" in message


def other_engine(verl, folder):
    class OtherEngine(importlib.import_module("verl.workers.engine").BaseEngine):
        def forward_backward_batch(self, *_, **__):
            return {}

    with verl.warned() as (_, messages):
        OtherEngine().infer_batch(verl.tensordict_utils.get_tensordict({"input_ids": torch.zeros(1)}))
    return messages


def test_an_engine_of_another_strategy_is_reported(run):
    (message,) = run(other_engine)
    assert "OtherEngine: patch_verl serves only the strategies fsdp, fsdp2 and megatron" in message


def lost_forward(verl, folder):
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    with verl.built(folder, tied=True, strategy="fsdp", model=fused) as engine:
        model, data = engine.module.module, verl.batch(engine)
        expected = verl.step(engine, data, verl.policy_loss())
        with verl.serving():  # Where verl's fused head is right, ours agrees with it.
            verl.assert_same_step(verl.step(engine, data, verl.policy_loss()), expected)
        # No module has this class, as with one that a function has made.
        model.__class__ = type("Local", (type(model),), {"forward": type(model).forward, "__module__": "json"})
        with verl.warned() as (_, messages):
            verl.assert_same_step(verl.step(engine, data, verl.policy_loss()), expected, error=0)
    return messages


def test_verls_fused_head_stays_if_the_models_own_forward_is_lost(run):
    (message,) = run(lost_forward)
    assert "use_fused_kernels has replaced the model's own forward" in message


def loss_of_sum_pi_squared(verl, folder):
    def loss(model_output, **_):
        return model_output["sum_pi_squared"].values().sum(), {}

    with verl.built(folder) as engine, patch_verl(warm_up=False), pytest.raises(LoadError) as error:
        engine.train_batch(verl.batch(engine, **EVERYTHING), loss)
    return str(error.value)


def test_a_gradient_of_sum_pi_squared_is_refused(run):
    assert "gives sum_pi_squared no gradient" in run(loss_of_sum_pi_squared)


def older_kernels(verl, folder, snapshot):
    with verl.built(folder) as engine:
        data = verl.batch(engine, 0.7, calculate_sum_pi_squared=True)
        expected = verl.step(engine, data, verl.policy_loss())
        with verl.warned(snapshot=snapshot) as (patch, messages):
            verl.assert_same_step(verl.step(engine, data, verl.policy_loss()), expected)
        return patch.stats.served, messages


def listed(verl, folder, generator, **options):
    return list(generator(verl, folder, **options))


def test_older_kernels_train(run, tmp_path_factory):
    snapshot = tmp_path_factory.mktemp("released") / "snapshot"
    shutil.unpack_archive(Path(__file__).parents[1] / "loading/snapshot_53c4088.tar.xz", snapshot, filter="data")
    assert run(older_kernels, snapshot=snapshot) == (4, [])


def other_releases(verl, folder):
    engines = importlib.import_module("verl.workers.engine")
    with mock.patch("verl.__version__", "0.10.0"), pytest.warns(UserWarning, match="0.10.0 is untested"):
        patch_verl(warm_up=False).undo()
    for name, other in {
        "forward_step": lambda self, batch, loss_function: None,
        "prepare_model_outputs": lambda self, output, output_args, micro_batch, logits_processor_func, more: None,
    }.items():
        before = vars(engines.BaseEngine)["train_batch"]
        with mock.patch.object(engines.FSDPEngineWithLMHead, name, other), pytest.raises(LoadError) as error:
            patch_verl(warm_up=False)
        assert vars(engines.BaseEngine)["train_batch"] is before
        yield str(error.value)


def test_a_release_that_differs_is_refused(run):
    step, outputs = run(listed, generator=other_releases)
    assert "forward_step takes (engine, batch, loss_function), not" in step
    assert (
        "prepare_model_outputs takes (engine, output, output_args, micro_batch, logits_processor_func, more)" in outputs
    )


def new_parameter(verl, folder, method):
    """A stock step, then a patched one that leaves the new parameter at its default, and one that sets it."""
    engine_class = importlib.import_module("verl.workers.engine").FSDPEngineWithLMHead
    with pytest.MonkeyPatch.context() as edits, verl.built(folder) as engine:
        add_parameter(edits, engine_class, method)
        data, counts = verl.batch(engine), []
        expected = verl.step(engine, data, verl.smooth_loss)
        for sharpness in (1.0, 2.0):
            with verl.warned() as (patch, messages), passing(engine, method, sharpness):
                verl.assert_same_step(verl.step(engine, data, verl.smooth_loss), expected)
            counts.append((list(patch.stats.declined.values()), len(messages)))
            assert patch.stats.served == 4 or sharpness != 1
    return counts, messages[0]


@contextlib.contextmanager
def passing(engine, method, sharpness):
    """Makes verl's own code pass the new parameter to the method, whatever stands in its place by then."""

    class Passing(type(engine)):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            is_verls_call = name == method and sys._getframe(1).f_globals["__name__"].startswith("verl.")
            return functools.partial(value, sharpness=sharpness) if is_verls_call else value

    engine.__class__ = Passing
    try:
        yield
    finally:
        engine.__class__ = Passing.__base__


@pytest.mark.parametrize("method", ["forward_step", "prepare_model_inputs", "prepare_model_outputs"])
def test_a_new_parameter_declines_only_the_steps_that_set_it(run, method):
    counts, message = run(new_parameter, method=method)
    assert counts == [([], 0), ([4], 1)]
    assert re.search(WHY, message)


def on_the_torch_backend(verl, folder, family, kernels):
    """Without Liger installed, verl runs its torch head under that name."""
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    with verl.built(folder, family, tied=True, strategy="fsdp") as engine:
        expected = verl.step(engine, verl.batch(engine), verl.smooth_loss)
    with verl.built(folder, family, tied=True, strategy="fsdp", model=fused) as engine:
        engine.module.module._verl_fused_kernels_backend = kernels
        with on_an_old_gpu(), verl.warned() as (patch, messages):
            verl.assert_same_step(verl.step(engine, verl.batch(engine), verl.smooth_loss), expected)
    return patch.stats.served, [WHY_SLOWER in message for message in messages]


@pytest.mark.parametrize(
    ("family", "kernels", "expected"),
    [("llama", "liger", (1, [True])), ("llama", "torch", (4, [])), ("gemma2", "liger", (4, []))],
)
def test_an_old_gpu_leaves_verls_kernels_the_heads_that_they_get_right(run, family, kernels, expected):
    assert run(on_the_torch_backend, family=family, kernels=kernels) == expected


def reference_first(verl, folder):
    lora = {"lora_rank": 4, "target_modules": ["q_proj", "lm_head"]}
    fused = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": "torch"}}
    with verl.built(folder, model=lora | fused) as engine, on_an_old_gpu(), verl.warned() as (patch, _):
        engine.module.get_base_model()._verl_fused_kernels_backend = "liger"
        with engine.eval_mode():
            with engine.disable_adapter():
                reference = verl.values(engine.infer_batch(verl.batch(engine), verl.smooth_loss))
            actor = verl.values(engine.infer_batch(verl.batch(engine), verl.smooth_loss))
    return patch.stats.served, patch.stats.declined, torch.allclose(actor["log_probs"], reference["log_probs"])


def test_an_old_gpu_keeps_a_head_whose_lora_was_off_for_the_reference(run):
    assert run(reference_first) == (4, {}, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise RuntimeError('no such transformers')", "needs verl, which does not import"),
        ("__version__ = '0.3'", "does not know this verl, which has no workers.engine.base"),
    ],
)
def test_a_verl_that_is_not_served_gets_a_load_error(source, message, tmp_path):
    (tmp_path / "verl").mkdir()
    (tmp_path / "verl/__init__.py").write_text(source)
    code = f"""
sys.path.insert(0, {str(tmp_path)!r})
import os, loss_head_adapters, pytest
os.environ["LOSS_HEAD_RUN"] = '{{"options": {{"strict": true}}}}'
with pytest.raises(loss_head_adapters.LoadError):
    loss_head_adapters.patch_verl()
with pytest.raises(loss_head_adapters.LoadError, match={message!r}):
    import loss_head_adapters.verl
"""
    processes.run(code, tmp_path)


def without_megatron(verl, folder):
    with (
        mock.patch("verl.workers.engine.MegatronEngine", None),
        mock.patch.dict(
            "sys.modules", dict.fromkeys(["megatron.core", "verl.workers.engine.megatron.transformer_impl"])
        ),
    ):
        return verl.compare(folder)


def test_megatron_is_not_needed(run):
    assert run(without_megatron) == {"log_probs", "entropy"}
