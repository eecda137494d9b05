"""What `torchtitan_runs.py` must do in the way of torchtitan 0.3. `torchtitan_0_4.py` has the same functions."""

import dataclasses

from torchtitan.components.lora import LoRAConverter
from torchtitan.components.optimizer import default_adamw
from torchtitan.models import llama3
from torchtitan.protocols.module import Module

from torchtitan_job_0_3 import small_llama
from torchtitan_runs import LENGTH, ROWS, WIDTH, narrowed


class Elementwise(Module):
    """torchtitan has no attention for context parallelism on the CPU, so this stands in for it."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_BLNH, k_BLNH, v_BLNH, **_):
        return v_BLNH[:, : q_BLNH.shape[1]] + q_BLNH * k_BLNH[:, : q_BLNH.shape[1]]


def config_of(job):
    """The weights stay as they are, and nothing is clipped, so that the gradients of two steps can be compared."""
    config = small_llama()
    attention = config.model_spec.model.layers[0].attention
    rope = dataclasses.replace(attention.rope, dim=WIDTH // 4)
    layers = llama3._build_llama3_layers(
        n_layers=job.pp, dim=WIDTH, n_heads=4, hidden_dim=48, rope=rope, attn_backend="flex"
    )
    for layer in layers:
        own = Elementwise.Config() if job.cp > 1 else dataclasses.replace(attention.inner_attention)
        layer.attention.inner_attention = own
    config.model_spec.model = narrowed(job, config.model_spec.model, layers)
    config.optimizer, config.training.max_norm, config.activation_checkpoint = default_adamw(lr=0.0), 1e9, None
    config.training.seq_len, config.training.local_batch_size = LENGTH, ROWS
    config.training.global_batch_size = ROWS * job.accumulation * job.dp
    config.parallelism.spmd_backend = job.spmd_backend
    return config


def engine_of(trainer):
    return trainer


def spmd_context(trainer):
    return trainer.train_context()


def dp_rank(trainer):
    return trainer.parallel_dims.get_mesh("batch").get_local_rank() if trainer.parallel_dims.dp_enabled else 0


def microbatch(trainer, tokens, labels, positions):
    return {"input": tokens, "positions": positions}, labels


def train_step(trainer, batches):
    trainer.step += 1
    trainer.train_step(batches)


def compile_the_loss(config):
    config.compile.enable, config.compile.components = True, ["loss"]


def lora_head(config):
    LoRAConverter.Config(rank=4, target_modules=["lm_head"]).build().convert(config.model_spec.model)
