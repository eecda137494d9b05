"""What `torchtitan_runs.py` must do in the way of torchtitan 0.4, and the settings that only 0.4 has."""

import dataclasses

from torchtitan.config.transform import LMHeadFP32OutputConverter, LoRATransform
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.common.attention.cp_attention import CPInnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.models.deepseek_v3 import mtp
from torchtitan.models.deepseek_v3.flavors import _build_mtp_layers
from torchtitan.models.llama3 import flavors

import torchtitan_job
from torchtitan_runs import LENGTH, ROWS, WIDTH, narrowed


class Elementwise(InnerAttention):
    """torchtitan's kinds of attention have no backward on the CPU, so this stands in for them."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, **_):
        return v_THV + q_THK * k_THK


class SplitElementwise(Elementwise, CPInnerAttention):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config):
        pass

    @staticmethod
    def prepare_cp_metadata(attention_metadata, *, permutation):
        return attention_metadata


class MultiTokenLlama(mtp.MTPDecoder):
    """DeepSeek's multi-token prediction around Llama's layers."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(mtp.MTPDecoder.Config):
        def get_nparams_and_flops(self, model, seq_len):
            return 1, 1


def config_of(job):
    """The weights stay as they are, and nothing is clipped, so that the gradients of two steps can be compared."""
    config = torchtitan_job.small_llama()
    config.parallelism.enable_sequence_parallel, config.parallelism.num_pp_microbatches = job.sp, job.pp
    model = flavors.build_model_config("debugmodel", seq_len=LENGTH, parallelism=config.parallelism)
    rope = dataclasses.replace(model.layers[0].attention.rope, dim=WIDTH // 4)
    layers = flavors._build_llama3_layers(
        n_layers=job.pp, dim=WIDTH, n_heads=4, hidden_dim=48, rope=rope, attn_backend="flex", enable_sp=job.sp
    )
    kind = SplitElementwise if job.cp > 1 else Elementwise
    for attention in (layer.attention for layer in layers):
        attention.inner_attention = kind.Config(sharding_config=attention.inner_attention.sharding_config)
    config.model = narrowed(job, model, layers)
    config.model.local_compile_regions = []
    for _, linear, *_ in config.model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = job.dtype == "float32"  # In bf16 it needs a GEMM that the CPU lacks.
    config.optim.optimizer.optimizers[0].lr, config.optim.max_norm = 0.0, 1e9
    config.training.max_context_length = LENGTH
    config.training.num_tokens_per_microbatch_per_dp_rank = ROWS * LENGTH // job.pp
    config.training.num_tokens_per_train_step = ROWS * LENGTH * job.accumulation * job.dp
    return config


def engine_of(trainer):
    return trainer.engine


def spmd_context(trainer):
    return trainer.engine.parallelism_context.activate_spmd()


def dp_rank(trainer):
    meshes = trainer.engine.parallelism_context
    return meshes.get_mesh("dp").get_local_rank() if meshes.dp_enabled else 0


def microbatch(trainer, tokens, labels, positions):
    batch = torchtitan_job.microbatch(tokens, labels, positions)
    if depth := len(getattr(trainer.config.model, "mtp_layers", ())):
        batch.loss_token_counts, batch.routing_token_counts = mtp.get_mtp_token_counts(
            target_mask=batch.labels != -100,
            positions=batch.positions,
            padding_mask=batch.padding_mask,
            num_mtp_layers=depth,
        )
    return batch


def train_step(trainer, batches):
    trainer.train_step(batches)


def compile_the_loss(config):
    config.model.local_compile_regions = ["loss"]


def lora_head(config):
    config.model = LoRATransform(rank=4, target_modules=["lm_head", "w2"]).transform(config.model)


def fp32_head(config):
    LMHeadFP32OutputConverter.Config().build().convert(config.model)


def defer_the_reduction(config):
    config.parallelism.fsdp_defer_gradient_reduction, config.activation_remat = True, FullActivationRematConfig()


def predict_two_tokens(config):
    fields = {field.name: getattr(config.model, field.name) for field in dataclasses.fields(config.model)}
    layers = _build_mtp_layers(config.model.layers[-1], dim=WIDTH, num_mtp_layers=1, enable_sp=True)
    config.model = MultiTokenLlama.Config(**fields, mtp_layers=layers)
    config.loss.loss_fn = mtp.MTPLoss.Config(global_vocab_size=config.model.vocab_size)
    config.debug.spmd_typechecking = True
