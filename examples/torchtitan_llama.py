"""Trains a small Llama with torchtitan's own Trainer, whose loss an override replaces.

    torchrun --standalone --nproc-per-node 2 examples/torchtitan_llama.py

Further arguments are torchtitan's, such as `--training.steps 30` or `--parallelism.tensor_parallel_degree 2`. It takes
a GPU for each rank, and runs on the CPU if there is none.
"""

from __future__ import annotations

import os
import sys
import tempfile

import torch
import torch.distributed as dist

import torchtitan_setting
from loss_head_adapters._common.device import why_no_gpu

JOB = ["--module", "torchtitan_job", "--config", "small_llama"]
OVERRIDE = ["--override.imports", "loss_head_adapters.torchtitan.fused_loss"]


def main() -> None:
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit("error: start this with torchrun, as in `torchrun --standalone --nproc-per-node 2 ...`")
    if why := why_no_gpu():
        print(f"This runs on the CPU, because torch can use no GPU ({why}).", file=sys.stderr)
    if not torch.cuda.is_available():
        torchtitan_setting.run_without_a_gpu()
    from torchtitan.config import ConfigManager
    from torchtitan.tools.logging import init_logger

    if os.environ["RANK"] == "0":
        init_logger()
    with tempfile.TemporaryDirectory() as folder:
        trainer = ConfigManager().parse_args([*JOB, "--dump_folder", folder, *OVERRIDE, *sys.argv[1:]]).build()
        trainer.train()
        trainer.close()
    print(f"rank {dist.get_rank()}: {trainer.loss_fn.patch.loaded}, {trainer.loss_fn.patch.stats}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
