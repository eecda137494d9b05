"""verl's real FSDP engine: tiny models, batches, and a step with and without `patch_verl`."""

import contextlib
import functools
import warnings
from unittest import mock

import torch

if not torch.cuda.is_available():
    import verl_setting  # noqa: F401

import torch.distributed as dist
from peft.tuners import lora
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.tensor import DTensor
from verl.trainer.config import CheckpointConfig
from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils
from verl.workers import config
from verl.workers.engine import EngineRegistry
from verl.workers.utils.losses import ppo_loss

import tiny
from loss_head_adapters import FallbackWarning, patch_verl
from patching import no_logits

ROWS, TOP_K, MICRO_BATCHES = 4, 5, 2
FAMILIES = {
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "cohere": {"logit_scale": 0.5},
}


# To shard an untied LoRA head, verl makes a class that Python 3.12 refuses. FSDP2's usual class works.
_fully_shard.cls_to_fsdp_cls[lora.Linear] = type("FSDPLinear", (FSDPModule, lora.Linear), {})


def vision_model():
    torch.manual_seed(0)
    text = tiny.SIZES | {"head_dim": 8, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": tiny.WIDTH}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    sizes = tiny.transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return tiny.transformers.Qwen3VLForConditionalGeneration(sizes)


@contextlib.contextmanager
def built(
    folder, family="llama", tied=False, strategy="fsdp2", dtype="fp32", model=(), kind="language_model", **options
):
    """Yields an engine. verl replaces the forward of the model's class, which is put back afterwards."""
    source = (
        vision_model()
        if family == "qwen3_vl"
        else tiny.model(family, tie_word_embeddings=tied, **FAMILIES.get(family, {}))
    )
    if dist.get_rank() == 0:
        source.save_pretrained(folder)
    dist.barrier()
    model = {"override_config": {"attn_implementation": "sdpa"}, "load_tokenizer": False, **dict(model)}
    engine = EngineRegistry.new(
        kind,
        strategy,
        config.HFModelConfig(path=str(folder), model_type=kind, **model),
        config.FSDPEngineConfig(
            strategy=strategy, use_torch_compile=False, mixed_precision={"param_dtype": dtype}, **options
        ),
        config.FSDPOptimizerConfig(lr=0.0, total_training_steps=9, clip_grad=1e9),
        CheckpointConfig(),
    )
    with mock.patch.object(type(source), "forward", type(source).forward):
        engine.initialize()
        torch.manual_seed(dist.get_rank())
        for parameter in engine.module.parameters() if model.get("lora_rank") else ():
            if parameter.requires_grad:  # LoRA starts at zero, where half of its gradients are zero too.
                local(parameter.data).normal_(std=0.1)
        yield engine


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def batch(engine, temperature=0.7, **settings):
    """Rows of unequal lengths, which differ between the data-parallel ranks."""
    torch.manual_seed(engine.get_data_parallel_rank())
    prompts = [torch.randint(2, tiny.VOCAB, (2 + row,)) for row in range(ROWS)]
    responses = [torch.randint(2, tiny.VOCAB, (int(torch.randint(3, 9, ())),)) for _ in range(ROWS)]
    tokens = [torch.cat(pair) for pair in zip(prompts, responses)]
    rows = {
        "prompts": prompts,
        "responses": responses,
        "input_ids": tokens,
        "position_ids": [torch.arange(len(row)) for row in tokens],
        "response_mask": [torch.ones_like(row) for row in responses],
        "loss_mask": [torch.ones_like(row) for row in responses],
        "old_log_probs": [torch.randn(len(row)) - 5 for row in responses],
        "advantages": [torch.randn(len(row)) for row in responses],
    }
    if settings.get("distillation_use_topk"):
        tops = [torch.randn(len(row), tiny.VOCAB).mul(3).log_softmax(-1).topk(TOP_K) for row in tokens]
        rows |= {"teacher_logprobs": [top.values for top in tops], "teacher_ids": [top.indices for top in tops]}
    tensors = {name: jagged(value) for name, value in rows.items()}
    if isinstance(temperature, list):
        tensors["temperature"] = torch.tensor(temperature)
    else:
        settings["temperature"] = temperature
    defaults = {
        "use_remove_padding": engine.model_config.use_remove_padding,
        "use_fused_kernels": engine.model_config.use_fused_kernels,
        "use_dynamic_bsz": False,
        "micro_batch_size_per_gpu": ROWS // MICRO_BATCHES,
        "global_batch_size": ROWS * engine.get_data_parallel_size(),
        "calculate_entropy": True,
        "return_model_output": True,
    }
    return tensordict_utils.get_tensordict(tensors, defaults | settings)


def actor():
    return config.ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, entropy_coeff=0.3)


def policy_loss():
    return functools.partial(ppo_loss, config=actor())


def smooth_loss(model_output, **_):
    """PPO's clipping would turn a small rounding into a large change of the gradient."""
    return (model_output["log_probs"].values() + model_output["entropy"].values()).float().mean(), {}


def distillation_loss(**options):
    loss = config.DistillationLossConfig(loss_mode="forward_kl_topk", topk=TOP_K, use_policy_gradient=False, **options)
    distillation = config.DistillationConfig(distillation_loss=loss)
    return functools.partial(distillation_ppo_loss, config=actor(), distillation_config=distillation)


def values(result):
    return {name: value.values().float() for name, value in result["model_output"].items()}


def step(engine, data, loss):
    """Returns the outputs of a batch without gradients and of one with them, and this rank's part of each gradient."""
    with engine.eval_mode():
        outputs = {f"inferred {name}": value for name, value in values(engine.infer_batch(data.copy(), loss)).items()}
    with engine.train_mode():
        outputs |= values(engine.train_batch(data.copy(), loss))
        learning = ((name, value) for name, value in engine.module.named_parameters() if value.requires_grad)
        return outputs, {name: local(value.grad).clone() for name, value in learning if value.numel()}


def assert_same_step(actual, expected, error=2e-5):
    assert actual[0].keys() == expected[0].keys()
    for name, value in expected[0].items():
        torch.testing.assert_close(
            actual[0][name], value, rtol=error * 5, atol=error * 5, msg=lambda m, n=name: f"{n}: {m}"
        )
    tiny.assert_same_tensors(actual[1], expected[1], error)


@contextlib.contextmanager
def serving(calls=2 * MICRO_BATCHES, **options):
    """Inside this block each call must run on the kernels, and make no logits."""
    patch = patch_verl(warm_up=False, strict=True, **options)
    with tiny.watching(patch) as made, no_logits():
        yield made
    assert (patch.stats.served, patch.stats.declined) == (calls, {})


@contextlib.contextmanager
def warned(**options):
    """Yields a patch and a list, which gets the messages of its warnings at the end of the block."""
    messages = []
    with warnings.catch_warnings(record=True) as caught, patch_verl(warm_up=False, **options) as patch:
        warnings.simplefilter("always")
        yield patch, messages
    messages += [str(warning.message) for warning in caught if warning.category is FallbackWarning]


def compare(folder, settings=(), distillation=None, error=2e-5, fused=None, **options):
    """Compares a patched step with a stock one without `use_fused_kernels`. Returns the outputs' names."""
    settings = dict(settings)
    loss = policy_loss() if distillation is None else distillation_loss(**distillation)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(built(folder, **options))
        expected = step(engine, batch(engine, **settings), loss)
        if fused is not None:
            flags = {"use_fused_kernels": True, "fused_kernel_options": {"impl_backend": fused}}
            engine = stack.enter_context(built(folder, **options | {"model": options.get("model", {}) | flags}))
        with serving():
            actual = step(engine, batch(engine, **settings), loss)
    assert_same_step(actual, expected, error)
    return {name for name in actual[0] if not name.startswith("inferred")}
