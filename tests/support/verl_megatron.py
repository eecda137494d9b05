"""verl's Megatron engine around a tiny model, in the processes of `ranks`, and a batch for it.

The engine's `initialize` builds its model with Megatron-Bridge, which needs Transformer Engine. So the model is built
here. Everything from `train_batch` down is verl's and Megatron's own, but for attention over packed sequences.
"""

import functools
from types import SimpleNamespace
from unittest import mock

import torch

import megatron_layouts as layouts
import megatron_models as models
from harness import FP32

PROMPTS, RESPONSES, TOP_K = (3, 2, 4, 2), (4, 9, 1, 6), 24


@functools.cache
def start():
    models.start()
    import verl_setting  # noqa: F401


class Optimizer:
    """Leaves the weights as they are, so that one engine can take a stock step and then a patched one."""

    def zero_grad(self):
        pass

    def step(self):
        return True, 0.0, 0


def engine(sizes, *, packed=True, fused=False, tied=False, critic=False, dtype=FP32, **settings):
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer.module import Float16Module
    from verl.utils.megatron_utils import patch_engine_mtp
    from verl.workers.config import McoreEngineConfig, MtpConfig
    from verl.workers.engine.megatron import transformer_impl as engines

    layers, has_mtp = sizes["pipeline_model_parallel_size"], "mtp_num_layers" in settings
    settings |= {"variable_seq_lengths": True, "moe_token_dispatcher_type": "alltoall", "pipeline_dtype": dtype}
    config = models.configuration(dtype, **sizes, **settings, num_layers=layers)
    config.finalize_model_grads_func = finalize_model_grads

    def wrap(model):
        if critic:
            model.output_layer = models.ValueHead(config.hidden_size, 1)
        return models.wrapped(model if dtype == FP32 else Float16Module(config, model))

    model_config = SimpleNamespace(
        model_type="value_model" if critic else "language_model",
        hf_config=SimpleNamespace(architectures=["LlamaForCausalLM"]),
        tokenizer=SimpleNamespace(pad_token_id=0),
        mtp=MtpConfig(enable=has_mtp, enable_train=has_mtp),
    )
    # With padding to the longest sequence of the whole batch, verl's own top-k distillation fails.
    options = {"use_remove_padding": packed, "use_fused_kernels": fused, "pad_bshd_to_minibatch_max": False}
    engine_config = McoreEngineConfig(**sizes, **options)
    engine_class = engines.MegatronEngineWithValueHead if critic else engines.MegatronEngineWithLMHead
    with mock.patch.object(engines, "set_random_seed"):  # It seeds CUDA's generator.
        built = engine_class(model_config, engine_config, None, None)
    built.module = layouts.stages(
        config, wrap, share_embeddings_and_output_weights=tied, position_embedding_type="none"
    )
    built.tf_config, built.optimizer, built.is_value_model = config, Optimizer(), critic
    built._maybe_enable_fused_kernels()
    if has_mtp:
        patch_engine_mtp(built.module, model_config)
    return built


def batch(temperature=0.7, **flags):
    """Four sequences in two micro-batches. Data-parallel ranks get different ones. A list is a temperature for each."""
    from megatron.core import parallel_state
    from verl.utils import tensordict_utils

    generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())

    def jagged(parts):
        return torch.nested.as_nested_tensor(list(parts), layout=torch.jagged)

    lengths = [prompt + response for prompt, response in zip(PROMPTS, RESPONSES)]
    ids = [torch.randint(models.VOCAB, (length,), generator=generator) for length in lengths]
    teacher = [
        (2 * torch.randn(length, models.VOCAB, generator=generator)).log_softmax(-1).topk(TOP_K) for length in lengths
    ]
    tensors = {
        "input_ids": jagged(ids),
        "prompts": jagged(row[:prompt] for row, prompt in zip(ids, PROMPTS)),
        "responses": jagged(row[prompt:] for row, prompt in zip(ids, PROMPTS)),
        **{name: jagged(map(torch.ones, RESPONSES)) for name in ("loss_mask", "response_mask")},
        "old_log_probs": jagged(torch.full((length,), -7.0) for length in RESPONSES),
        "advantages": jagged(torch.randn(length, generator=generator) for length in RESPONSES),
        "teacher_logprobs": jagged(top.values for top in teacher),
        "teacher_ids": jagged(top.indices.int() for top in teacher),
    }
    settings = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "global_batch_size": len(lengths), **flags}
    if isinstance(temperature, list):
        tensors["temperature"] = torch.tensor(temperature)
    else:
        settings["temperature"] = temperature
    return tensordict_utils.get_tensordict(tensors, settings)


def loss_function(distils=False, clamp=-7.0):
    """verl's own losses: PPO with an entropy bonus, and top-k distillation beside it unless `distils` is "only"."""
    from verl.trainer.distillation import distillation_ppo_loss
    from verl.workers.config import ActorConfig, DistillationConfig, DistillationLossConfig
    from verl.workers.utils.losses import ppo_loss

    actor = ActorConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=2, entropy_coeff=0.5)
    if not distils:
        return functools.partial(ppo_loss, config=actor)
    options = {"use_policy_gradient": False, "use_task_rewards": distils != "only", "log_prob_min_clamp": clamp}
    config = DistillationConfig(
        distillation_loss=DistillationLossConfig(loss_mode="forward_kl_topk", topk=TOP_K, **options)
    )
    return functools.partial(distillation_ppo_loss, config=actor, distillation_config=config)


def step(built, data, loss):
    """Returns a training step's losses and outputs, its gradients, and how often it made logits."""
    with models.counting_logits() as made:
        result = built.train_batch(data, loss)
    outputs = {name: value.values() for name, value in result.get("model_output", {}).items()}
    outputs |= {name: torch.tensor(value) for name, value in result.get("metrics", {}).items() if "mtp" in name}
    outputs["loss"] = torch.tensor(result.get("loss", 0.0))
    return outputs, layouts.main_grads(built.module), len(made)
