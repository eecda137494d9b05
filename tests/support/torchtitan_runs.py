"""Steps of torchtitan's own Trainer on a tiny Llama. These functions run on the four ranks of `ranks.py`."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional

import torchtitan_setting
from loss_head_adapters import FallbackWarning, LoadError, _torchtitan, patch_torchtitan
from loss_head_adapters._patching.replacing import stock

OVERRIDE = "loss_head_adapters.torchtitan.fused_loss"
WIDTH, LENGTH, ROWS = 32, 16, 2
_groups = {}


@dataclasses.dataclass
class Job:
    """`head` has the fields of a `SoftCappedLinear.Config`. `edit` names a function that gets the config.

    That function is in this file, or in the release's own. Only 0.3 has another `spmd_backend`.
    """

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

    @property
    def dp(self):
        return dist.get_world_size() // (self.tp * self.pp * self.cp)


@dataclasses.dataclass
class Step:
    loss: float
    highest_loss: float  # Of the data-parallel ranks.
    gradients: dict
    made_logits: bool
    warnings: list


def is_0_3():
    return importlib.metadata.version("torchtitan").startswith("0.3.")


@functools.cache
def release():
    """Returns the module that has the installed release's ways."""
    torchtitan_setting.run_without_a_gpu()
    return importlib.import_module("torchtitan_0_3" if is_0_3() else "torchtitan_0_4")


def loss_of(trainer):
    return release().engine_of(trainer).loss_fn


def _shared_group(ranks, backend=None, **options):
    """The Trainers share their process groups, because the threads of hundreds of them would slow every test."""
    if (key := (*ranks, backend)) not in _groups:
        _groups[key] = dist.new_group(ranks, backend=backend, **options)
    return _groups[key]


def narrowed(job, model, layers):
    """Returns the config of the debug Llama with these layers, and with the job's vocabulary and head."""
    from torchtitan.models.muse_glimmer.model import SoftCappedLinear

    head = {"in_features": WIDTH, "out_features": job.vocab, "sharding_config": model.lm_head.sharding_config}
    head["param_init"] = {"weight": functools.partial(torch.nn.init.normal_, std=WIDTH**-0.5)}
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
    config = release().config_of(job)
    config.loss.loss_fn.global_vocab_size, config.loss.num_chunks, config.dump_folder = job.vocab, 2, folder
    config.training.mixed_precision_param, config.training.disable_cuda_graphs = job.dtype, True
    parallelism = config.parallelism
    parallelism.tensor_parallel_degree, parallelism.enable_sequence_parallel = job.tp, job.sp
    parallelism.pipeline_parallel_degree, parallelism.pipeline_parallel_schedule = job.pp, "1F1B"
    parallelism.data_parallel_replicate_degree, parallelism.context_parallel_degree = job.replicas, job.cp
    if job.options is not None:
        config.override.imports = [(OVERRIDE, {"warm_up": False} | job.options)]
    if job.edit is not None:
        (globals() | vars(release()))[job.edit](config)
    return config


def check_types(config):
    config.debug.spmd_typechecking = True


def always_reshard(config):
    config.parallelism.fsdp_reshard_after_forward = "always"


def unchunked(config):
    config.loss = config.loss.loss_fn


@contextlib.contextmanager
def trainer_of(job):
    """Undoes every patch afterwards, since the ranks go on to other tests."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    release()
    _clear_sharding_prop_cache()  # It would hand this Trainer the equal meshes of an earlier one, which FSDP refuses.
    interpreted = mock.patch("loss_head_adapters._common.device.is_interpreted", return_value=job.kernels == "triton")
    groups = mock.patch("torch.distributed.device_mesh.new_group", _shared_group)
    uncompiled = torch.compiler.set_stance(force_backend="eager")  # This traces as usual, but builds no C++.
    with tempfile.TemporaryDirectory() as folder, interpreted, groups, uncompiled:
        try:
            yield _config(job, folder).build()
        finally:
            for patch in _torchtitan.TORCHTITAN.patches:
                patch.undo()


def _rows(trainer):
    """The same ones at each call. They have ignored labels, and the last data-parallel rank's first has no others."""
    rank, vocab = release().dp_rank(trainer), release().engine_of(trainer).model_config.vocab_size
    generator, rows = torch.Generator().manual_seed(rank), ROWS // trainer.config.parallelism.pipeline_parallel_degree
    is_empty = rank == 3
    while True:
        tokens, labels = torch.randint(vocab, (2, rows, LENGTH), generator=generator)
        labels[0, : 3 + rank], labels[-1, -1] = -100, vocab - 1
        yield tokens, labels.fill_(-100) if is_empty else labels, torch.arange(LENGTH).repeat(rows, 1)
        is_empty = False


def step(trainer):
    """Returns the losses that the Trainer logs, and this rank's shard of each gradient."""
    widest, linear = [0], functional.linear

    def watched(hidden, weight, bias=None):
        widest.append(weight.shape[0])
        return linear(hidden, weight, bias)

    with (
        mock.patch.object(functional, "linear", watched),
        mock.patch.object(trainer.metrics_processor, "log") as log,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", FallbackWarning)
        release().train_step(trainer, (release().microbatch(trainer, *rows) for rows in _rows(trainer)))
    parts = release().engine_of(trainer).model_parts
    parameters = [item for part in parts for item in part.named_parameters() if item[1].requires_grad]
    gradients = {name: parameter.grad.to_local().clone() for name, parameter in parameters}
    ours = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    # A quarter of the vocabulary is wider than any other layer.
    return Step(*log.call_args.args[1:3], gradients, max(widest) > 3 * WIDTH, ours)


def ours_and_stock(group, job):
    """Returns the second of two steps under the override, the handle's stats, and a step of the stock loss."""
    with trainer_of(job) as trainer:
        first, ours, patch = step(trainer), step(trainer), loss_of(trainer).patch
        assert patch.loaded.backend == job.kernels or torch.cuda.is_available()
        ours.warnings += first.warnings
        patch.undo()
        if job.spmd_backend == "spmd_types" and job.vocab % job.tp:
            _hide_padding(trainer, job)
        return ours, patch.stats, step(trainer)


def _hide_padding(trainer, job):
    """0.3 pads this back end's last slice. The stock loss refuses that, so it gets no padding's logits."""
    own = torch.arange(job.vocab).chunk(job.tp)[trainer.parallel_dims.get_mesh("tp").get_local_rank()]
    loss_of(trainer).lm_head.register_forward_hook(lambda layer, inputs, logits: logits[..., : len(own)])


def with_and_without_an_output_dtype(group):
    """Returns two bf16 steps. In the first FSDP casts every output to bf16, which only our loss is not already."""
    release()
    steps = []
    for dtype in (torch.bfloat16, None):
        policy = functools.partial(MixedPrecisionPolicy, output_dtype=dtype)
        policies = mock.patch("torchtitan.distributed.fsdp.MixedPrecisionPolicy", policy)
        with policies, trainer_of(Job(dtype="bfloat16")) as trainer:
            steps.append(step(trainer))
            assert loss_of(trainer).lm_head._get_fsdp_state()._mp_policy.output_dtype is dtype
    return steps


def short_slice_alone(group):
    """Returns our results and the stock ones for a head outside a model, whose last slice is not padded."""
    with trainer_of(Job(tp=4)) as trainer, release().spmd_context(trainer):
        from torchtitan.models.common.linear import Linear

        torch.manual_seed(0)
        head, loss = Linear.Config(in_features=WIDTH, out_features=601, bias=True).build(), loss_of(trainer)
        head.weight, head.bias = (
            torch.nn.Parameter(whole.detach().chunk(4)[group.rank()]) for whole in head.parameters()
        )
        labels = next(_rows(trainer))[1] if is_0_3() else next(_rows(trainer))[1].flatten()
        labels.view(-1)[-1], loss.loss_fn.global_vocab_size = 600, 601
        hidden = torch.randn(*labels.shape, WIDTH, requires_grad=True)
        loss.set_lm_head(head)

        def results():
            hidden.grad = head.weight.grad = head.bias.grad = None
            (trained := loss(hidden, labels, torch.tensor(7))[0]).backward()
            with torch.no_grad():  # Validation passes no count of tokens.
                validated = loss(hidden.detach(), labels)[0]
            loss(hidden.detach(), labels, torch.tensor(3))  # On a frozen decoder, 0.4 adds to the head's gradients.
            return trained.detach(), validated, hidden.grad, head.weight.grad, head.bias.grad

        given = hidden.detach().clone(), labels.clone()
        ours = results()
        assert all(map(torch.equal, (hidden, labels), given)), "the call has overwritten its inputs"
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
    plain = loss_of(trainer).loss_fn.fn
    loss_of(trainer).loss_fn.fn = functools.wraps(plain)(lambda *args, **kwargs: 2 * plain(*args, **kwargs))


def other_loss(trainer):
    loss = loss_of(trainer).loss_fn
    loss.__class__ = type("OtherLoss", (type(loss),), {})


def hooked_head(trainer):
    loss_of(trainer).lm_head.register_forward_hook(lambda layer, inputs, logits: logits * 2)


def negated_logits(trainer):
    loss_of(trainer).lm_head.output_multiplier = -1.0


def bypassed(trainer):
    from torchtitan.components.loss import ChunkedLossWrapper

    loss_of(trainer).__class__ = type("Own", (ChunkedLossWrapper,), {"__call__": stock(ChunkedLossWrapper.__call__)})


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
