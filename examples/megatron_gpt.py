"""Trains a small Megatron-Core GPT on the bytes of this file, with its vocabulary split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/megatron_gpt.py

It takes a GPU for each rank over NCCL, shares too few of them over gloo, and runs on the CPU without any.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import megatron_setting
from loss_head_adapters import patch_megatron
from loss_head_adapters._common.device import why_no_gpu

VOCAB, LENGTH, BATCH = 256, 64, 8


def start() -> torch.device:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("error: start this with torchrun, as in `torchrun --standalone --nproc-per-node 2 ...`")
    if why := why_no_gpu():
        print(f"This runs on the CPU, because torch can use no GPU ({why}).", file=sys.stderr)
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    else:
        megatron_setting.run_without_a_gpu()
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return torch.device("cuda" if gpus else "cpu")


def new_model(device: torch.device) -> Any:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(dist.get_world_size())
    torch.manual_seed(0)
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        num_attention_heads=8,
        tensor_model_parallel_size=dist.get_world_size(),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        transformer_impl="local",
    )
    return GPTModel(config, get_gpt_layer_local_spec(), VOCAB, LENGTH).to(device)


def loss_of(model: Any, step: int, device: torch.device) -> torch.Tensor:
    """Every rank of a tensor-parallel group gets the same batch."""
    text = torch.tensor(list(Path(__file__).read_bytes()))
    starts = torch.randint(len(text) - LENGTH, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    ids = text[starts + torch.arange(LENGTH + 1)].to(device)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=device).triu(1)
    return model(ids[:, :-1], torch.arange(LENGTH, device=device)[None], future, labels=ids[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=30)
    steps, device = parser.parse_args().steps, start()
    model, say = new_model(device), print if dist.get_rank() == 0 else lambda *_: None
    say(f"step 0 with Megatron's head: loss {loss_of(model, 0, device).item():.4f}")

    say(patch_megatron().loaded)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        loss = loss_of(model, step, device)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == steps - 1:
            say(f"step {step}: loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
