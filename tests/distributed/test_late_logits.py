"""Logits that are read or scored after a forward under DDP or FSDP2, on two ranks, against the stock model."""

import contextlib
import itertools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tiny
from loss_head_adapters import score
from patching import patched, plain_loss


def sharded(model, group, parts=()):
    mesh = DeviceMesh.from_group(group, tiny.DEVICE.type)
    for part in (*parts, model):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    return model


def with_lora_on_the_head(model, group):
    wrapped = tiny.with_lora(model, target_modules=["q_proj", "lm_head"], lora_dropout=0.2)
    return sharded(wrapped, group, [model.lm_head.lora_A["default"], model.lm_head.lora_B["default"], model.lm_head])


WRAPPERS = {
    "static-graph": lambda model, group: DistributedDataParallel(model, process_group=group, static_graph=True),
    "find-unused": lambda model, group: DistributedDataParallel(
        model, process_group=group, find_unused_parameters=True
    ),
    "root-only": sharded,
    "head": lambda model, group: sharded(model, group, [*model.model.layers, model.lm_head]),
    "norm-and-head": lambda model, group: sharded(model, group, [[model.model.norm, model.lm_head]]),
    "peft-as-root": lambda model, group: sharded(tiny.with_lora(model), group),
    "lora-on-the-head": with_lora_on_the_head,
}


def backward_from_scores(model, ids, on_kernels):
    if on_kernels:
        logprobs = score(model, {"input_ids": ids}).logprobs
    else:
        logits = model(input_ids=ids, use_cache=False).logits
        logprobs = logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    (-logprobs.mean()).backward()
    return logprobs.detach()


def two_steps(group, wrapper, use, is_patched):
    """Returns the logits, the parameters afterwards, and the patch's count of declined calls."""
    base = tiny.model()
    model, seen = WRAPPERS[wrapper](base, group), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with patched(base, logits="on_demand") if is_patched else contextlib.nullcontext() as patch:
        for seed in range(2):
            batch = tiny.batch(seed=2 * seed + group.rank())
            if use == "scored":
                seen.append(backward_from_scores(model, batch["input_ids"], is_patched))
            else:
                outputs = model(**batch, use_cache=False)
                (plain_loss(outputs.logits, batch["labels"]) if use == "as the loss" else outputs.loss).backward()
                seen += [] if use == "never" else [outputs.logits.detach().square()]
            optimizer.step()
            optimizer.zero_grad()
    whole = [value.full_tensor() if hasattr(value, "full_tensor") else value for value in model.parameters()]
    return seen, [value.detach() for value in whole], patch and sum(patch.stats.declined.values())


def compare(group, wrapper, use):
    with pytest.MonkeyPatch.context() as edits:  # On the CPU, the torch backend is quicker than the interpreter.
        edits.setattr("loss_head_adapters._common.device.is_interpreted", lambda: False)
        *expected, _ = two_steps(group, wrapper, use, is_patched=False)
        *actual, declined = two_steps(group, wrapper, use, is_patched=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return declined


def test_the_ranks_learn_what_they_learn_unpatched(ranks, subtests):
    for wrapper, use in itertools.product(WRAPPERS, ("as the loss", "after backward", "never", "scored")):
        with subtests.test(f"{wrapper}, {use}"):
            assert ranks.run(2, compare, wrapper, use) == [0 if use in ("never", "scored") else 2] * 2
