"""Both adapters on two ranks, under the real trainers, against one stock process."""

import importlib.util
import subprocess
import sys

import pytest
import torch

import tiny
from hub import closed_port
from processes import HANG_SECONDS, SUPPORT, environment
from ranks import sharing_one_gpu

pytest.importorskip("trl")
sharded = pytest.importorskip("sharded")


def run_ranks(strategy, folder):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": closed_port().rpartition(":")[2]}
    variables = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1, "TRITON_INTERPRET": None, **meeting}
    shares_gpu = tiny.DEVICE.type == "cuda" and strategy != "zero3"  # On a GPU, DeepSpeed compiles with nvcc.
    variables |= {"LOCAL_WORLD_SIZE": 1} if shares_gpu else {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    command, ranks = [sys.executable, SUPPORT / "sharded.py", strategy, folder], []
    try:
        for rank in range(2):
            own = environment(
                folder, RANK=rank, LOCAL_RANK=0 if shares_gpu else rank, **variables | sharing_one_gpu(rank)
            )
            with (folder / f"{rank}.log").open("w") as log:  # A full pipe would stop one rank, and so both.
                ranks.append(subprocess.Popen(command, env=own, stdout=log, stderr=log))
        for rank, process in enumerate(ranks):
            assert process.wait(timeout=HANG_SECONDS) == 0, (folder / f"{rank}.log").read_text()[-4000:]
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / f"rank-{rank}.pt", map_location=tiny.DEVICE) for rank in range(2)]


@pytest.mark.parametrize(
    ("strategy", "wrapper"), [("ddp", "DistributedDataParallel"), ("fsdp2", "FSDP"), ("zero3", "DeepSpeedEngine")]
)
def test_two_ranks_learn_what_one_process_learns(strategy, wrapper, tmp_path, subtests):
    if strategy == "zero3" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")
    ranks = run_ranks(strategy, tmp_path)
    for name in sharded.JOBS:
        with subtests.test(name):
            expected = sharded.run_job(name, tmp_path, ranks=1)
            for result in (rank[name] for rank in ranks):
                assert result["wrapper"].startswith(wrapper)
                assert result["head is sharded"] == (strategy != "ddp")
                assert result["backend"] == ("nccl" if tiny.DEVICE.type == "cuda" and strategy != "zero3" else "gloo")
                assert result["calls"] > 0
                assert result["declined"] == (2 if name.endswith("-read") else 0)
                tiny.assert_same_training(
                    result["training"], expected["training"], 5e-2 if "autocast" in name else 2e-4
                )
