"""`patch_head` in real models: alone, under the Trainer, and on two ranks under DDP and FSDP."""

import contextlib
import functools

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.nn.parallel import DistributedDataParallel

import tiny
from harness import DEVICE
from loss_head_adapters import patch_head
from patching import no_logits, step

MODELS = {
    "llama": tiny.model,
    "tied": lambda: tiny.model(tie_word_embeddings=True),
    "capped": lambda: tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0),
    "scaled": lambda: tiny.model("cohere", logit_scale=0.5),
    "with a bias": lambda: tiny.model("phi"),
    "seq2seq": tiny.bart,
}


def patched(model):
    return patch_head(model.get_output_embeddings(), warm_up=False, strict=True, logits="never")


@pytest.mark.usefixtures("default_backend")
@pytest.mark.parametrize("name", MODELS)
def test_a_models_own_loss_and_its_outputs_by_position(name):
    model = MODELS[name]()
    stock, expected = step(model)
    with tiny.watching(patched(model)) as calls, no_logits():
        ours, gradients = step(model)
        assert tiny.called(calls) == {"linear_cross_entropy"}
        loss, logits = ours[:2]
        torch.testing.assert_close((loss, logits.argmax(-1) + 0), (stock.loss, stock.logits.argmax(-1)))
    tiny.assert_same_tensors(gradients, expected)


@pytest.mark.usefixtures("default_backend")
def test_the_trainer_learns_what_it_learns_unpatched(tmp_path):
    expected, trainer = (
        tiny.train(tiny.trainer("plain", tiny.model(), tmp_path)),
        tiny.trainer("plain", tiny.model(), tmp_path),
    )
    with patched(trainer.model), no_logits():
        tiny.assert_same_training(tiny.train(trainer), expected)


def fsdp2(model, group, parts=()):
    for part in (*parts, model):
        fully_shard(part, mesh=DeviceMesh.from_group(group, DEVICE.type), reshard_after_forward=True)
    return model


def fsdp1(model, group):
    policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda module, head=model.lm_head: module is head)
    device = torch.device(DEVICE.type, 0) if DEVICE.type != "cpu" else DEVICE
    return FullyShardedDataParallel(model, group, auto_wrap_policy=policy, device_id=device)


WRAPPERS = {
    "ddp": lambda model, group: DistributedDataParallel(model, process_group=group),
    "static graph": lambda model, group: DistributedDataParallel(model, process_group=group, static_graph=True),
    "find unused": lambda model, group: DistributedDataParallel(
        model, process_group=group, find_unused_parameters=True
    ),
    "fsdp2": fsdp2,
    "fsdp2 with the head apart": lambda model, group: fsdp2(model, group, [*model.model.layers, model.lm_head]),
    "fsdp1": fsdp1,
}


def policy_steps(group, wrapper, is_patched):
    """Returns each step's entropy, the parameters afterwards, and the count of the kernels' passes."""
    base, entropies = tiny.model(), []
    with patched(base) if is_patched else contextlib.nullcontext() as patch:
        model = WRAPPERS[wrapper](base, group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for seed in range(3):
            ids = tiny.batch(seed=2 * seed + group.rank())["input_ids"]
            logprobs = (model(input_ids=ids, use_cache=False).logits[:, :-1] / 0.7).log_softmax(-1)
            picked = logprobs.gather(-1, ids[:, 1:, None])
            entropy = -(logprobs.exp() * logprobs).sum(-1).mean()
            (-picked.mean() - 0.1 * entropy).backward()
            optimizer.step()
            optimizer.zero_grad()
            entropies.append(entropy.item())
    whole = [value.full_tensor() if hasattr(value, "full_tensor") else value for value in model.parameters()]
    return entropies, [value.detach() for value in whole], patch and patch.stats.served


def compare(group, wrapper):
    with pytest.MonkeyPatch.context() as edits:  # On the CPU, the torch backend is quicker than the interpreter.
        edits.setattr("loss_head_adapters._common.device.is_interpreted", lambda: False)
        *expected, _ = policy_steps(group, wrapper, is_patched=False)
        *actual, served = policy_steps(group, wrapper, is_patched=True)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    return served


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_ranks_learn_what_they_learn_unpatched(ranks, wrapper):
    assert ranks.run(2, compare, wrapper) == [4, 4]  # The first step takes a second pass, for the entropy.
