"""Tiny Megatron-Core models at TP=2 and DP=2, in the processes of `ranks`, and a step of one."""

import contextlib
import functools
import os
import sys
import types
from unittest import mock

import torch

import megatron_setting
from harness import BF16, DEVICE, FP16, FP32, relative_error
from loss_head_adapters import patch_megatron

VOCAB, LENGTH, BATCH = 320, 12, 2
# Stock rounds its logits and their gradient to 16 bits.
TOLERANCE = {FP32: 2e-4, BF16: 4e-2, FP16: 6e-3}


def add_product(inputs, grad_outputs, main_grad):
    main_grad += grad_outputs.float().T @ inputs.float()


def allow_sequence_parallel_norms():
    """Megatron refuses torch's LayerNorm under sequence parallelism. Marked as below, its gradients are summed."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def layer_norm(_, config, hidden_size, eps=1e-5, **__):
        norm = torch.nn.LayerNorm(hidden_size, eps, dtype=config.params_dtype)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    WrappedTorchNorm.__new__ = layer_norm


def gather_only_when_awaited():
    """A tiny gather would finish in time for a head that did not wait."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    gather = buffers.dist_all_gather_func

    @contextlib.contextmanager
    def collected(*_, **__):
        calls = []
        with mock.patch.object(buffers, "dist_all_gather_func", lambda *args, group, **_: calls.append((*args, group))):
            yield types.SimpleNamespace(wait=lambda: [gather(*call) for call in calls])

    buffers._coalescing_manager = collected


@functools.cache
def start():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    # Stock gradient-accumulation fusion is one GEMM of Apex's, which pip cannot install.
    apex = sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("fused_weight_gradient_mlp_cuda")
    apex.wgrad_gemm_accum_fp32 = apex.wgrad_gemm_accum_fp16 = add_product
    if DEVICE.type == "cpu":
        megatron_setting.run_without_a_gpu()
    from megatron.core import parallel_state, tensor_parallel

    allow_sequence_parallel_norms()
    from megatron.core.transformer import multi_token_prediction

    # In 0.21 this check raises without Transformer Engine.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    parallel_state.initialize_model_parallel(2)
    if DEVICE.type != "cpu":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    gather_only_when_awaited()


def version():
    from megatron.core import __version__

    return tuple(map(int, __version__.split(".")[:2]))


def hybrid_mtp_spec():
    """Megatron's own spec for these heads names Transformer Engine's layers."""
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import multi_token_prediction as mtp
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    norms = dict.fromkeys(("enorm", "hnorm", "layer_norm"), WrappedTorchNorm)
    parts = mtp.MultiTokenPredictionLayerSubmodules(eh_proj=ColumnParallelLinear, **norms)
    layers = [ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=parts)]
    return ModuleSpec(mtp.MultiTokenPredictionBlock, submodules=mtp.MultiTokenPredictionBlockSubmodules(layers))


def hybrid_model(config, layer, **options):
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    norm = {"final_norm": WrappedTorchNorm} if version() >= (0, 21) else {}
    depths = config.mtp_num_layers or 0
    mtp = {"mtp_block_spec": hybrid_mtp_spec()} if depths else {}
    spec = ModuleSpec(HybridStack, submodules=HybridStackSubmodules(attention_layer=layer, **norm, **mtp))
    with mock.patch("megatron.core.models.hybrid.hybrid_block.TENorm", WrappedTorchNorm):
        return HybridModel(config, spec, VOCAB, LENGTH, hybrid_layer_pattern="*" + "/*" * depths, **options)


def configuration(dtype=FP32, **settings):
    start()
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": 1, "hidden_size": 32, "num_attention_heads": 4, "tensor_model_parallel_size": 2}
    precision = {"params_dtype": dtype, "bf16": dtype == BF16, "fp16": dtype == FP16, "init_method_std": 0.2}
    plain = {"use_cpu_initialization": True, "hidden_dropout": 0.0, "attention_dropout": 0.0}
    return TransformerConfig(**sizes | settings, **precision, **plain, transformer_impl="local")


def gpt_model(config, attention=None, **options):
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    layer, stage = gpt_layer_specs.get_gpt_layer_local_spec(), options.get("vp_stage")
    if attention is not None:
        layer.submodules.self_attention.submodules.core_attention = attention
    if config.mtp_num_layers:
        options["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(config, layer, False, vp_stage=stage)
    return GPTModel(config, layer, VOCAB, LENGTH, **options).to(DEVICE, config.params_dtype)


def model(dtype=FP32, tied=False, hybrid=False, parallel_output=True, post_process=True, **settings):
    config = configuration(dtype, **settings)
    from megatron.core.models.gpt import gpt_layer_specs

    torch.manual_seed(0)
    options = {"share_embeddings_and_output_weights": tied, "parallel_output": parallel_output}
    options["post_process"] = post_process
    if hybrid:
        return hybrid_model(config, gpt_layer_specs.get_gpt_layer_local_spec(), **options).to(DEVICE, dtype)
    return gpt_model(config, **options)


class ValueHead(torch.nn.Linear):
    gather_output = False

    def forward(self, hidden, **_):
        return super().forward(hidden), None


def wrapped(module, fp32_grads=True, overlap=False):
    """In Megatron's DDP, which gives each parameter its `main_grad`."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    overlaps = dict.fromkeys(("use_distributed_optimizer", "overlap_grad_reduce", "overlap_param_gather"), overlap)
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=fp32_grads, bucket_size=1, **overlaps)
    return DistributedDataParallel(module.config, config, module)


def batch(seed=0):
    """The first two tokens are masked, with the labels that Megatron's datasets give such tokens."""
    ids = torch.randint(VOCAB, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    labels = ids[:, 1:].clone()
    labels[:, 0], labels[:, 1] = -100, -1
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=DEVICE).triu(1)
    positions = torch.arange(LENGTH, device=DEVICE).expand(BATCH, -1)
    return {"input_ids": ids[:, :-1], "position_ids": positions, "attention_mask": future, "labels": labels}


def spoil_other_shards(ddp):
    """As after an optimiser step: a rank has its own shard of each bucket, and the rest is stale until gathered."""
    from megatron.core import parallel_state

    for buffer in ddp.buffers:
        for bucket in buffer.buckets:
            bucket.param_data.view(2, -1)[1 - parallel_state.get_data_parallel_rank()] = torch.nan


def step(module, fp32_grads=True, overlap=False, loss_scale=1.0, **arguments):
    """Two microbatches. Returns their masked losses, and every `main_grad` before the data-parallel reduction."""
    ddp, losses = wrapped(module, fp32_grads, overlap), []
    ddp.zero_grad_buffer()
    if overlap:
        spoil_other_shards(ddp)
    with ddp.no_sync():
        for seed in range(2):
            inputs = batch(seed)
            mask = (inputs["labels"] >= 0).float()
            extra = {"loss_mask": mask} if module.config.mtp_num_layers else {}
            loss = ddp(**inputs, **extra, **arguments)
            assert (loss.shape, loss.dtype) == ((BATCH, LENGTH), FP32)
            weights = mask * torch.linspace(0.5, 1.5, LENGTH, device=DEVICE)
            ((loss * weights).mean() * loss_scale).backward()
            losses.append(loss.detach() * mask)
    grads = {name: value.main_grad.clone() for name, value in module.named_parameters() if value.requires_grad}
    return torch.stack(losses), grads


def patched(*flags, **options):
    patch = patch_megatron(*flags, warm_up=False, **options)
    if DEVICE.type != "cpu":
        assert patch.loaded.backend == "triton"
    return patch


def assert_same_step(ours, stock, dtype=FP32):
    assert relative_error(ours[0], stock[0].double()) < TOLERANCE[dtype]
    assert ours[1].keys() == stock[1].keys()
    for name, expected in stock[1].items():
        assert expected.any(), name
        assert relative_error(ours[1][name], expected.double()) < TOLERANCE[dtype], name


@contextlib.contextmanager
def watching(loaded):
    """Yields a list of the kernels' calls: each one's name, and whether it had a `weight_grad`."""
    calls, kernels = [], loaded.kernels

    def watched(name, real):
        return lambda *args, **kw: (calls.append((name, kw.get("weight_grad") is not None)), real(*args, **kw))[1]

    names = ("linear_logprobs", "token_logprobs")
    with mock.patch.multiple(kernels, **{name: watched(name, getattr(kernels, name)) for name in names}):
        yield calls


@contextlib.contextmanager
def counting_logits():
    """Yields a list that gets an entry whenever one of Megatron's layers projects to the vocabulary."""
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import layers

    made = []

    def counted(real):
        def linear(input, weight, *args, **kwargs):
            if len(weight) * parallel_state.get_tensor_model_parallel_world_size() == VOCAB:
                made.append(input.shape)
            return real(input, weight, *args, **kwargs)

        return functools.wraps(real)(linear)

    names = ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight")
    with mock.patch.multiple(layers, **{name: counted(getattr(layers, name)) for name in names}):
        yield made


def mtp_logs():
    """Returns what multi-token prediction has logged since the last call."""
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    logs = {name: value for name, value in MTPLossLoggingHelper.tracker.items() if torch.is_tensor(value)}
    MTPLossLoggingHelper.tracker.clear()
    return logs
