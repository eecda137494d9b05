"""A program that trains the real model wrapper of OpenRLHF or SkyRL. Their trainers need vLLM and several GPUs.

Usage: actors.py FRAMEWORK MODEL OUT
"""

import importlib.util
import os
import sys

import torch

import tiny
from harness import DEVICE


def import_flash_attn():
    """Imports its Python files without its compiled attention.

    The kernel of its cross entropy needs a GPU. On the CPU only the served run, which replaces it, takes that branch.
    """
    sys.modules["flash_attn"] = importlib.util.module_from_spec(importlib.util.find_spec("flash_attn"))
    if DEVICE.type == "cpu" and "LOSS_HEAD_RUN" not in os.environ:
        sys.modules["flash_attn.ops.triton.cross_entropy"] = None


def openrlhf(model, ids, mask):
    from openrlhf.models.actor import Actor

    for packs in (False, True):
        actor = Actor(model, "sdpa", packing_samples=packs, temperature=0.7).to(DEVICE, torch.float32)

        def scores(actor=actor):
            logprobs, output = actor(ids, mask[:, -4:], mask, return_output=True, return_entropy=True)
            return logprobs, output.entropy

        yield actor, scores


def skyrl(model, ids, mask):
    from skyrl.backends.skyrl_train.workers.model_wrapper import HFModelWrapper

    actor = HFModelWrapper(model, bf16=False, logprobs_chunk_size=4).to(DEVICE)

    def scores():
        logprobs, output = actor(ids, 4, mask, temperature=0.7, return_output=True, compute_entropy=True)
        return logprobs, output["entropy"]

    yield actor, scores


def main(framework, model, out):
    import_flash_attn()
    ids, values, gradients = tiny.batch(4)["input_ids"], [], {}
    mask = (torch.arange(9) >= torch.arange(4)[:, None]).long().to(DEVICE)
    for number, (actor, scores) in enumerate({"openrlhf": openrlhf, "skyrl": skyrl}[framework](model, ids, mask)):
        optimizer = torch.optim.SGD(actor.parameters(), lr=0.05)
        for _ in range(3):
            with torch.no_grad():
                old, _ = scores()
            for _ in range(2):
                logprobs, entropy = scores()
                (-(logprobs - old + 0.1).exp().mean() - 0.1 * entropy.mean()).backward()
                values += [*logprobs.flatten().tolist(), entropy.mean().item()]
            gradients |= {f"{number} {name}": value.grad.clone() for name, value in actor.named_parameters()}
            optimizer.step()
            optimizer.zero_grad()
    torch.save({"values": values, "gradients": gradients}, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
