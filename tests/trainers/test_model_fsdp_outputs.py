"""FSDP2 with a 16-bit `output_dtype`, which Accelerate before 1.16 sets under `bf16=True`, must not round our results.

One rank is enough, because the cast does not depend on the sharding.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import tiny
from harness import BF16, DEVICE, FP32
from loss_head_adapters import patch_trl, score
from patching import gradients_of, patched

pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


@contextlib.contextmanager
def one_rank():
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield init_device_mesh(DEVICE.type, (1,))
    finally:
        dist.destroy_process_group()


def shard(model, mesh, output_dtype):
    """Makes the units that Accelerate makes."""
    policy = MixedPrecisionPolicy(param_dtype=BF16, output_dtype=output_dtype)
    for unit in (*model.model.layers, model.model.embed_tokens, [model.model.norm, model.lm_head], model):
        fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model


def results(model, compute_loss):
    """Returns the losses of two passes, and the model's gradients."""
    losses = []
    for _ in range(2):
        losses.append(compute_loss())
        losses[-1].backward()
    return losses, {name: gradient.to_local() for name, gradient in gradients_of(model).items()}


def assert_unrounded(actual, expected):
    """`expected` comes from a policy with no `output_dtype`."""
    torch.testing.assert_close(actual[0], expected[0], atol=1e-5, rtol=1e-6)
    assert [loss.dtype for loss in actual[0]] == [FP32, FP32]
    tiny.assert_same_tensors(actual[1], expected[1], error=2e-2)


@pytest.mark.parametrize("name", ["loss", "score"])
def test_a_patched_model(name):
    def run(output_dtype):
        model, batch = shard(tiny.model(), mesh, output_dtype), tiny.batch()
        with patched(model):
            return results(model, lambda: model(**batch).loss if name == "loss" else score(model, batch).logprobs.sum())

    with one_rank() as mesh:
        assert_unrounded(run(BF16), run(None))


def test_a_later_call_that_returns_logits_keeps_its_cast():
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    with one_rank() as mesh, patched(model), torch.no_grad():
        fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(output_dtype=BF16))
        assert (model(ids, labels=ids).loss.dtype, model(ids).logits.dtype) == (FP32, BF16)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "Distillation"])
def test_a_trainer_of_trl(kind, tmp_path):
    pytest.importorskip("trl")
    # The trainers are built first, so that Accelerate does not take the process group for its own.
    teacher = None if kind == "SFT" else tiny.model(seed=1)
    trainers = [tiny.trainer(kind, tiny.model(), tmp_path, teacher=teacher) for _ in range(2)]
    trainers[0].model.train()
    batch = trainers[0]._prepare_inputs(next(iter(trainers[0].get_train_dataloader())))

    def run(trainer, output_dtype):
        model = shard(trainer.model, mesh, output_dtype)
        return results(model, lambda: trainer.compute_loss(model, dict(batch)))

    with one_rank() as mesh, patch_trl(warm_up=False) as patch:
        assert_unrounded(run(trainers[0], BF16), run(trainers[1], None))
    assert patch.stats.served > 0
