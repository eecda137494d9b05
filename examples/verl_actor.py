"""Trains verl's actor on two Ray workers on the CPU. One line of verl's config gives them loss-head.

verl's rollout servers need a GPU, so the responses here are random tokens, of which the even ones are rewarded.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import verl_setting

# isort: split
import hydra
import ray
import torch
import transformers
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils import tensordict_utils
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.utils.padding import no_padding_2_padding

THE_ONE_SETTING = "actor_rollout_ref.model.external_lib=loss_head_adapters.verl"

WORKERS, ROWS, PROMPT, RESPONSE, VOCAB = 2, 16, 4, 28, 256
SMALL_RUN = (
    "actor.strategy=fsdp2",
    "actor.ppo_micro_batch_size_per_gpu=4",
    "actor.entropy_coeff=0.01",
    "actor.optim.lr=0.01",
    "actor.optim.total_training_steps=1000",
    "actor.fsdp_config.use_torch_compile=False",
    "rollout.log_prob_micro_batch_size_per_gpu=4",
)
ADDED = (
    "model.load_tokenizer=False",
    "model.override_config.attn_implementation=sdpa",
    "actor.fsdp_config.mixed_precision.param_dtype=fp32",
)


def save_model(folder: str) -> None:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, **sizes)).save_pretrained(folder)


def start_workers(folder: str, overrides: list[str]) -> Any:
    """Builds the actor from verl's own config, as verl's trainer does."""
    settings = [f"actor_rollout_ref.{setting}" for setting in (*SMALL_RUN, f"model.path='{folder}'")]
    settings += [f"++actor_rollout_ref.{setting}" for setting in ADDED]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", [*settings, THE_ONE_SETTING, *overrides])
    worker = RayClassWithInitArgs(ray.remote(ActorRolloutRefWorker), config=config.actor_rollout_ref, role="actor")
    return RayWorkerGroup(RayResourcePool([WORKERS], use_gpu=False, max_colocate_count=1), worker, device_name="cpu")


def random_batch() -> Any:
    tokens = torch.randint(VOCAB, (ROWS, PROMPT + RESPONSE))
    responses = tokens[:, PROMPT:]
    rows = {"input_ids": tokens, "position_ids": torch.arange(PROMPT + RESPONSE).expand_as(tokens)}
    rows |= {"prompts": tokens[:, :PROMPT], "responses": responses, "advantages": 1.0 - 2 * (responses % 2)}
    rows |= dict.fromkeys(("response_mask", "loss_mask"), torch.ones_like(responses))
    jagged = {name: torch.nested.as_nested_tensor(list(value), layout=torch.jagged) for name, value in rows.items()}
    settings = {"temperature": 0.8, "calculate_entropy": True, "compute_loss": False}
    return tensordict_utils.get_tensordict(jagged, settings | {"global_batch_size": ROWS, "mini_batch_size": ROWS})


def train(workers: Any, steps: int) -> None:
    for step in range(1, steps + 1):
        batch = random_batch()
        logprobs = no_padding_2_padding(workers.compute_log_prob(batch)["log_probs"], batch)
        batch["old_log_probs"] = logprobs
        metrics = tensordict_utils.get(workers.update_actor(batch), "metrics")
        is_even = batch["advantages"].to_padded_tensor(0) > 0
        even, odd = logprobs[is_even].mean(), logprobs[~is_even].mean()
        print(f"step {step}: even logprob {even:.4f}, odd {odd:.4f}, gradient norm {metrics['grad_norm'][0]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, choices=range(1, 1001), metavar="1..1000", default=8)
    parser.add_argument("overrides", nargs="*", help="further settings of verl's, as NAME=VALUE")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, verl_setting.local_ray(WORKERS):
        save_model(folder)
        workers = start_workers(folder, arguments.overrides)
        workers.init_model()
        train(workers, arguments.steps)


if __name__ == "__main__":
    main()
