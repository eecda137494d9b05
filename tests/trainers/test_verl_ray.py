"""One setting, or `loss-head run`, reaches verl's real Ray workers. Each test starts a Ray of its own on loopback."""

import importlib.util
import re
import subprocess
import sys

import pytest

from build_variants import ROOT
from processes import HANG_SECONDS, environment

if importlib.util.find_spec("verl") is None:
    pytest.skip("verl is not installed", allow_module_level=True)

START = f"""
import os, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
import verl_setting, verl_actor, ray, torch
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.workers import config
from verl.workers.engine_workers import TrainingWorker

def ask(workers, function):
    return ray.get([worker.__ray_call__.remote(function) for worker in workers.workers])

def patches(_):
    adapters = sys.modules.get("loss_head_adapters")
    return adapters and [(patch.stats.served, patch.options.memory_budget) for patch in adapters._verl.VERL.patches]

def sft_worker(**model):
    # As in verl's SFT trainer, the driver makes the config and the worker gets a pickle of it.
    model |= dict(path="model", load_tokenizer=False, override_config=dict(attn_implementation="sdpa"))
    engine = config.FSDPEngineConfig(strategy="fsdp2", use_dynamic_bsz=False, infer_micro_batch_size_per_gpu=8)
    optimizer = config.FSDPOptimizerConfig(total_training_steps=1)
    parts = dict(model_config=config.HFModelConfig(**model), engine_config=engine, optimizer_config=optimizer)
    own = config.TrainingWorkerConfig(model_type="language_model", **parts)
    worker = RayClassWithInitArgs(ray.remote(TrainingWorker), config=own)
    return RayWorkerGroup(RayResourcePool([1], use_gpu=False, max_colocate_count=1), worker, device_name="cpu")

torch.manual_seed(0)
verl_actor.save_model("model")
"""
ONE_SETTING = """
with verl_setting.local_ray(5):
    stock = verl_actor.start_workers("model", ["actor_rollout_ref.model.external_lib=null"])
    ours, sft = verl_actor.start_workers("model", []), sft_worker(external_lib="loss_head_adapters.verl")
    for workers in (stock, ours):
        workers.init_model()
        torch.manual_seed(0)
        verl_actor.train(workers, 3)
    print("patches:", ask(stock, patches), ask(ours, patches), patches(None))

    def pass_by(worker):
        worker.engine.forward_step = type(worker.engine).forward_step.__wrapped__.__get__(worker.engine)

    sft.reset()
    ask(sft, pass_by)
    sft.infer_batch(verl_actor.random_batch()).get()
    wait_for("did not serve", "(rank 0): served 0")
"""
UNDER_THE_COMMAND = """
# The workers of a cluster that was started earlier inherit neither of the command's variables.
del os.environ["LOSS_HEAD_RUN"]
os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]
with verl_setting.local_ray(1):
    workers = sft_worker()
    workers.reset()
    workers.infer_batch(verl_actor.random_batch()).get()
    print("patches:", ask(workers, patches))
    wait_for("(rank 0): served")
"""
# Ray sends a worker's output to the driver's a little later.
WAIT = """
import pathlib, time
def wait_for(*texts):
    while not all(text in pathlib.Path("errors").read_text() for text in texts):
        time.sleep(0.1)
"""


def run(code, folder, *command):
    """Returns the driver's two streams, which hold the workers' too."""
    variables = environment(folder, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None, RAY_DEDUP_LOGS=0)
    with (folder / "errors").open("w") as errors:
        command = [*command, sys.executable, "-c", START + WAIT + code]
        done = subprocess.run(
            command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=errors, text=True, timeout=HANG_SECONDS
        )
    errors = (folder / "errors").read_text()
    assert done.returncode == 0, errors[-4000:]
    return done.stdout, errors


def test_one_setting_reaches_the_workers_and_an_idle_one_says_so(tmp_path):
    output, errors = run(ONE_SETTING, tmp_path)
    steps = [
        [float(number) for number in re.findall(r"-?\d+\.\d+", line)] for line in re.findall(r"step \d: .*", output)
    ]
    assert len(steps) == 6
    for stock, ours in zip(steps[:3], steps[3:]):
        assert ours == pytest.approx(stock, abs=5e-4)
    assert steps[-1][0] > steps[-1][1] + 0.05  # The rewarded tokens have become likelier.
    # Without the setting a worker imports nothing of ours, and with it the driver patches nothing.
    assert "patches: [None, None] [[(12, None)], [(12, None)]] []" in output
    for rank in range(2):
        assert f"loss-head (rank {rank}): served 4 with patch_verl on torch" in errors
    assert "loss-head did not serve the head in the first batch of FSDPEngineWithLMHead" in errors
    assert "loss-head (rank 0): served 0 with patch_verl" in errors


def test_the_commands_options_reach_workers_that_inherit_nothing(tmp_path):
    command = (sys.executable, "-m", "loss_head_adapters", "run", "--strict", "--memory-budget", "1MiB", "--")
    output, errors = run(UNDER_THE_COMMAND, tmp_path, *command)
    assert f"patches: [[(2, {2**20})]]" in output
    assert "loss-head (rank 0): served 2 with patch_verl on torch" in errors
