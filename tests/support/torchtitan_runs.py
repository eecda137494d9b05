"""Steps of torchtitan's own Trainer on a tiny Llama. These functions run on the four ranks of `ranks.py`."""

import contextlib
import dataclasses
import functools
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional

import torchtitan_setting
from loss_head_adapters import FallbackWarning, LoadError, _torchtitan, patch_torchtitan
from loss_head_adapters._patch import stock

OVERRIDE = "loss_head_adapters.torchtitan.fused_loss"
WIDTH, LENGTH, ROWS = 32, 16, 2
_groups = {}


@dataclasses.dataclass
class Job:
    """`head` has the fields of a `SoftCappedLinear.Config`. `edit` names a function below, which gets the config."""

    spmd_backend: str = "spmd_types"
    tp: int = 2
    sp: bool = True
    pp: int = 1
    cp: int = 1
    replicas: int = 1
    vocab: int = 600
    tied: bool = False
    head: dict | None = None
    dtype: str = "float32"
    accumulation: int = 1
    kernels: str = "torch"
    edit: str | None = None
    options: dict | None = dataclasses.field(default_factory=dict)  # The override's. None leaves it out.


@dataclasses.dataclass
class Step:
    loss: float
    gradients: dict
    made_logits: bool
    warnings: list


@functools.cache
def _use_the_cpu():
    torchtitan_setting.run_without_a_gpu()


def _shared_group(ranks, backend=None, **options):
    """The Trainers share their process groups, because the threads of hundreds of them would slow every test."""
    if (key := (*ranks, backend)) not in _groups:
        _groups[key] = dist.new_group(ranks, backend=backend, **options)
    return _groups[key]


def _model(job, model):
    from torchtitan.models import llama3
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear

    attention = model.layers[0].attention
    rope = dataclasses.replace(attention.rope, dim=WIDTH // 4)
    layers = llama3._build_llama3_layers(
        n_layers=job.pp, dim=WIDTH, n_heads=4, hidden_dim=48, rope=rope, attn_backend="flex"
    )
    for layer in layers:
        layer.attention.inner_attention = dataclasses.replace(attention.inner_attention)
    head = {"in_features": WIDTH, "out_features": job.vocab, "param_init": llama3._output_linear_init(WIDTH)}
    return dataclasses.replace(
        model,
        dim=WIDTH,
        vocab_size=job.vocab,
        enable_weight_tying=job.tied,
        tok_embeddings=dataclasses.replace(model.tok_embeddings, num_embeddings=job.vocab, embedding_dim=WIDTH),
        norm=dataclasses.replace(model.norm, normalized_shape=WIDTH),
        lm_head=type(model.lm_head)(**head) if job.head is None else SoftCappedLinear.Config(**head, **job.head),
        layers=layers,
    )


def _config(job, folder):
    from torchtitan.components.optimizer import default_adamw

    from torchtitan_job import small_llama

    config = small_llama()
    config.model_spec.model = _model(job, config.model_spec.model)
    config.loss.loss_fn.global_vocab_size, config.loss.num_chunks = job.vocab, 2
    # The weights stay as they are, and nothing is clipped, so that the gradients of two steps can be compared.
    config.optimizer, config.dump_folder, config.activation_checkpoint = default_adamw(lr=0.0), folder, None
    training, parallelism = config.training, config.parallelism
    training.max_norm, training.mixed_precision_param, training.disable_cuda_graphs = 1e9, job.dtype, True
    training.seq_len, training.local_batch_size = LENGTH, ROWS
    training.global_batch_size = ROWS * job.accumulation * dist.get_world_size() // (job.tp * job.pp * job.cp)
    parallelism.spmd_backend, parallelism.enable_sequence_parallel = job.spmd_backend, job.sp
    parallelism.tensor_parallel_degree, parallelism.pipeline_parallel_degree = job.tp, job.pp
    parallelism.data_parallel_replicate_degree, parallelism.pipeline_parallel_schedule = job.replicas, "1F1B"
    if job.cp > 1:
        parallelism.context_parallel_degree = job.cp
        _replace_attention(config.model_spec.model)
    if job.options is not None:
        config.override.imports = [(OVERRIDE, {"warm_up": False} | job.options)]
    if job.edit is not None:
        globals()[job.edit](config)
    return config


def _replace_attention(model):
    """torchtitan has no attention for context parallelism on the CPU, so this stands in for it."""
    from torchtitan.protocols.module import Module

    class Elementwise(Module):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(Module.Config):
            pass

        def __init__(self, config):
            super().__init__()

        def forward(self, q_BLNH, k_BLNH, v_BLNH, **_):
            return v_BLNH[:, : q_BLNH.shape[1]] + q_BLNH * k_BLNH[:, : q_BLNH.shape[1]]

    for layer in model.layers:
        layer.attention.inner_attention = Elementwise.Config()


def check_types(config):
    config.debug.spmd_typechecking = True


def compile_the_loss(config):
    config.compile.enable, config.compile.components, config.compile.backend = True, ["loss"], "eager"


def always_reshard(config):
    config.parallelism.fsdp_reshard_after_forward = "always"


def unchunked(config):
    config.loss = config.loss.loss_fn


def lora_head(config):
    from torchtitan.components.lora import LoRAConverter

    LoRAConverter.Config(rank=4, target_modules=["lm_head"]).build().convert(config.model_spec.model)


@contextlib.contextmanager
def trainer_of(job):
    """Undoes every patch afterwards, since the ranks go on to other tests."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    _use_the_cpu()
    _clear_sharding_prop_cache()  # It would hand this Trainer the equal meshes of an earlier one, which FSDP refuses.
    interpreted = mock.patch("loss_head_adapters._common.device.is_interpreted", return_value=job.kernels == "triton")
    groups = mock.patch("torch.distributed.device_mesh.new_group", _shared_group)
    with tempfile.TemporaryDirectory() as folder, interpreted, groups:
        try:
            yield _config(job, folder).build()
        finally:
            for patch in _torchtitan.active_patches():
                patch.undo()


def _batches(trainer):
    """The same ones at each call. They have ignored labels, and the last data-parallel rank's first has no others."""
    dims, vocab = trainer.parallel_dims, trainer.model_config.vocab_size
    rank = dims.get_mesh("batch").get_local_rank() if dims.dp_enabled else 0
    generator, rows = torch.Generator().manual_seed(rank), ROWS // trainer.num_pipeline_parallel_microbatches
    is_empty = rank == 3
    while True:
        tokens, labels = torch.randint(vocab, (2, rows, LENGTH), generator=generator)
        labels[0, : 3 + rank], labels[-1, -1] = -100, vocab - 1
        yield (
            {"input": tokens, "positions": torch.arange(LENGTH).repeat(rows, 1)},
            labels.fill_(-100) if is_empty else labels,
        )
        is_empty = False


def step(trainer):
    """Returns the loss that the Trainer logs, and this rank's shard of each gradient."""
    widest, linear = [0], functional.linear

    def watched(hidden, weight, bias=None):
        widest.append(weight.shape[0])
        return linear(hidden, weight, bias)

    trainer.step += 1
    with (
        mock.patch.object(functional, "linear", watched),
        mock.patch.object(trainer.metrics_processor, "log") as log,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", FallbackWarning)
        trainer.train_step(_batches(trainer))
    parameters = [item for part in trainer.model_parts for item in part.named_parameters() if item[1].requires_grad]
    gradients = {name: parameter.grad.to_local().clone() for name, parameter in parameters}
    ours = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    # A quarter of the vocabulary is wider than any other layer.
    return Step(log.call_args.args[1], gradients, max(widest) > 3 * WIDTH, ours)


def ours_and_stock(group, job):
    """Returns the second of two steps under the override, the handle's stats, and a step of the stock loss."""
    with trainer_of(job) as trainer:
        first, ours, patch = step(trainer), step(trainer), trainer.loss_fn.patch
        assert patch.loaded.backend == job.kernels or torch.cuda.is_available()
        ours.warnings += first.warnings
        patch.undo()
        if job.spmd_backend == "spmd_types" and job.vocab % job.tp:
            _hide_padding(trainer, job)
        return ours, patch.stats, step(trainer)


def _hide_padding(trainer, job):
    """The Trainer pads this back end's last slice. The stock loss refuses that, so it gets no padding's logits."""
    own = torch.arange(job.vocab).chunk(job.tp)[trainer.parallel_dims.get_mesh("tp").get_local_rank()]
    trainer.loss_fn.lm_head.register_forward_hook(lambda layer, inputs, logits: logits[..., : len(own)])


def short_slice_alone(group):
    """Returns our results and the stock ones for a head outside a model, whose last slice is not padded."""
    with trainer_of(Job(tp=4, vocab=601)) as trainer, trainer.train_context():
        from torchtitan.models.common.linear import Linear

        torch.manual_seed(0)
        head, loss = Linear.Config(in_features=WIDTH, out_features=601, bias=True).build(), trainer.loss_fn
        head.weight, head.bias = (
            torch.nn.Parameter(whole.detach().chunk(4)[group.rank()]) for whole in head.parameters()
        )
        hidden, labels = torch.randn(ROWS, LENGTH, WIDTH, requires_grad=True), next(_batches(trainer))[1]
        loss.set_lm_head(head)

        def results():
            hidden.grad = head.weight.grad = head.bias.grad = None
            (trained := loss(hidden, labels, torch.tensor(7))[0]).backward()
            with torch.no_grad():  # Validation passes no count of tokens.
                validated = loss(hidden.detach(), labels)[0]
            return trained.detach(), validated, hidden.grad, head.weight.grad, head.bias.grad

        ours = results()
        loss.patch.undo()
        return ours, results(), loss.patch.stats.served


def stacked_patches(group):
    """Returns each step, and the calls that two patches have served after it. The Trainer is built before them."""
    with trainer_of(Job(options=None)) as trainer:
        from torchtitan.components.loss import ChunkedLossWrapper

        before, history = (ChunkedLossWrapper.__call__, type(trainer).train_step), []
        first, second = patch_torchtitan(warm_up=False), patch_torchtitan(warm_up=False, memory_budget=2**20)
        for undo in (second.undo, first.undo, lambda: None):
            history.append((step(trainer), first.stats.served, second.stats.served))
            undo()
        assert (ChunkedLossWrapper.__call__, type(trainer).train_step) == before
        return history


def doubled_loss(trainer):
    plain = trainer.loss_fn.loss_fn.fn
    trainer.loss_fn.loss_fn.fn = functools.wraps(plain)(lambda *args, **kwargs: 2 * plain(*args, **kwargs))


def other_loss(trainer):
    loss = trainer.loss_fn.loss_fn
    loss.__class__ = type("OtherLoss", (type(loss),), {})


def hooked_head(trainer):
    trainer.loss_fn.lm_head.register_forward_hook(lambda layer, inputs, logits: logits * 2)


def negated_logits(trainer):
    trainer.loss_fn.lm_head.output_multiplier = -1.0


def bypassed(trainer):
    from torchtitan.components.loss import ChunkedLossWrapper

    trainer.loss_fn.__class__ = type("Own", (ChunkedLossWrapper,), {"__call__": stock(ChunkedLossWrapper.__call__)})


def unserved_steps(group, job, change, options):
    """Returns two steps under `patch_torchtitan(**options)`, its stats and a stock step. Or returns the refusal."""
    with trainer_of(job) as trainer:
        if change is not None:
            change(trainer)
        try:
            with patch_torchtitan(warm_up=False, **options) as patch:
                steps = step(trainer), step(trainer)
        except LoadError as error:
            return str(error)
        return steps, patch.stats, step(trainer)
