"""Trains a small Llama with torchtitan's own Trainer, whose loss an override replaces.

    torchrun --standalone --nproc-per-node 2 examples/torchtitan_llama.py

It runs on torchtitan 0.4 and 0.3, and further arguments are torchtitan's. It takes a GPU for each rank, and runs on the
CPU if there is none.
"""

from __future__ import annotations

import logging
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torchtitan

import torchtitan_setting
from loss_head_adapters._common.device import why_no_gpu

OVERRIDE = "loss_head_adapters.torchtitan.fused_loss"


def config_of(folder: str) -> Any:
    """Reads the job from a command line, as `python -m torchtitan.train` does."""
    from torchtitan import config

    if torchtitan.__version__.startswith("0.3."):
        job = ["--module", "torchtitan_job_0_3", "--config", "small_llama", "--dump_folder", folder]
        return config.ConfigManager().parse_args([*job, "--override.imports", OVERRIDE, *sys.argv[1:]])
    job = ["--module", "torchtitan_job", "--config", "small_llama", "--output-dir", folder]
    return config.ConfigLoader().load([*job, "--override", OVERRIDE, *sys.argv[1:]])


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("error: start this with torchrun, as in `torchrun --standalone --nproc-per-node 2 ...`")
    if why := why_no_gpu():
        print(f"This runs on the CPU, because torch can use no GPU ({why}).", file=sys.stderr)
    if not torch.cuda.is_available():
        torchtitan_setting.run_without_a_gpu()
    if os.environ["RANK"] == "0":
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as folder:
        trainer = config_of(folder).build()
        trainer.train()
        trainer.close()
    patch = getattr(trainer, "engine", trainer).loss_fn.patch  # In 0.3 the Trainer itself holds the loss.
    print(f"rank {dist.get_rank()}: {patch.loaded}, {patch.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
