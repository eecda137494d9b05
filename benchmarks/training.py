"""Trains small models with exact gradients and with the options of `--fast`, from several seeds.

`rl` teaches a model to translate word by word, from examples that often get some words wrong, and then improves it
with GRPO.
`pretraining` trains a model from scratch on the Python sources of torch.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch import Tensor

import command_line
import loss_head

SIDES: dict[str, dict[str, Any]] = {
    "exact": {},
    "fast": {"grad_tolerance": 0.003, "grad_samples": 3000, "memory_budget": "auto"},
}
_VOCAB, _WORDS, _HARD_WORDS, _LENGTH, _GROUP = 32768, 64, 8, 12, 8


class Learner:
    """A Llama with its optimizer. `kept` has the share of rows that each backward has kept."""

    def __init__(self, model: Any, rate: float, schedule: Callable[[int], float], options: dict[str, Any]) -> None:
        self.model, self.options, self.kept = model, options, list[Tensor]()
        self._optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.95), fused=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimizer, schedule)

    def states(self, ids: Tensor) -> Tensor:
        return self.model.model(ids).last_hidden_state

    def step(self, ids: Tensor, first: int, weights: Tensor) -> None:
        """Raises the logprobs of the tokens from `first` on, in proportion to their sequence's weight."""
        with torch.autocast(ids.device.type, torch.bfloat16):
            states = self.states(ids[:, :-1])[:, first - 1 :]
            scores: Any = loss_head.linear_logprobs(states, self.model.lm_head.weight, ids[:, first:], **self.options)
        learns = (weights != 0)[:, None].expand(states.shape[:2])
        states.register_hook(lambda grad: self.kept.append(grad.any(-1).sum() / learns.sum().clamp_min(1)))
        (-weights[:, None] * scores.logprobs).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._schedule.step()
        self._optimizer.zero_grad()


def new_model(width: int, layers: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=_VOCAB, num_attention_heads=8, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def linear_decay(steps: int) -> Callable[[int], float]:
    return lambda step: min((step + 1) / 100, 1 - step / steps)


def translations(count: int, mistakes: float, generator: torch.Generator) -> Tensor:
    """Each row has some words and then their translations. A hard word is left as it is with the chance `mistakes`."""
    words = torch.randint(_WORDS, (count, _LENGTH), generator=generator)
    is_wrong = (words < _HARD_WORDS) & (torch.rand(words.shape, generator=generator) < mistakes)
    return torch.cat((words, torch.where(is_wrong, words, words + _WORDS)), 1)


@torch.no_grad()
def attempts(learner: Learner, problems: Tensor, noise: torch.Generator) -> tuple[Tensor, Tensor]:
    """Returns each problem with a sampled answer, and whether all of that is right."""
    ids = problems[:, :_LENGTH]
    for _ in range(_LENGTH):
        with torch.autocast(ids.device.type, torch.bfloat16):
            probs = learner.model.lm_head(learner.states(ids)[:, -1]).float().softmax(1)
        ids = torch.cat((ids, torch.multinomial(probs, 1, generator=noise)), 1)
    return ids, (ids == problems).all(1).float()


def reinforcement(device: torch.device, steps: int) -> Callable[[int, dict[str, Any]], tuple[float, Learner]]:
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(0)
    taught = Learner(new_model(256, 2).to(device), 2e-3, linear_decay(steps // 2), {})
    for _ in range(steps // 2):
        taught.step(translations(512, 0.6, data).to(device), _LENGTH, torch.ones(512, device=device))
    held_out = translations(8192, 0.0, data).to(device)

    def accuracy(learner: Learner) -> float:
        return attempts(learner, held_out, torch.Generator(device).manual_seed(0))[1].mean().item()

    def run(seed: int, options: dict[str, Any]) -> tuple[float, Learner]:
        learner = Learner(copy.deepcopy(taught.model), 5e-5, lambda _: 1.0, options)
        data, noise = torch.Generator().manual_seed(1 + seed), torch.Generator(device).manual_seed(1 + seed)
        for _ in range(max(steps // 16, 1)):
            ids, rewards = attempts(learner, translations(64, 0.0, data).repeat_interleave(_GROUP, 0).to(device), noise)
            groups = rewards.view(-1, _GROUP)
            learner.step(ids, _LENGTH, (groups - groups.mean(1, keepdim=True)).flatten())
        return accuracy(learner), learner

    print(f"The result is the share of right answers, which is {accuracy(taught):.4f} before RL.")
    return run


def pretraining(device: torch.device, steps: int) -> Callable[[int, dict[str, Any]], tuple[float, Learner]]:
    texts = [path.read_text(errors="ignore")[:20_000] for path in sorted(Path(torch.__file__).parent.rglob("*.py"))]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::4], _VOCAB, show_progress=False)
    ids = torch.cat([torch.tensor(each.ids, dtype=torch.int64) for each in tokenizer.encode_batch(texts)])
    rows = ids[: len(ids) // 257 * 257].view(-1, 257)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(device)
    held_out, rows = rows[:512], rows[512:]

    def run(seed: int, options: dict[str, Any]) -> tuple[float, Learner]:
        torch.manual_seed(seed)
        learner = Learner(new_model(512, 4).to(device), 2e-3, linear_decay(steps), options)
        order = torch.randperm(len(rows)).repeat(1 + 32 * steps // len(rows)).to(device)
        for batch in order.split(32)[:steps]:
            learner.step(rows[batch], 1, torch.ones(32, device=device))
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            states, head = learner.states(held_out[:, :-1]), learner.model.lm_head.weight
            return loss_head.linear_cross_entropy(states, head, held_out[:, 1:]).loss.item(), learner

    print(f"The result is the held-out loss, after {steps * 32 * 256:,} tokens.")
    return run


TASKS = {"rl": reinforcement, "pretraining": pretraining}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument(
        "--steps", type=int, default=1000, help="of pre-training. `rl` takes half as many, and then a 16th"
    )
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.steps - 1, arguments.seeds) < 1:
        parser.error("--steps must be at least 2, and --seeds 1")
    command_line.require_gpu(parser)
    for name in arguments.tasks:
        print(f"\n{name}, on {torch.cuda.get_device_name()}")
        run = TASKS[name](torch.device("cuda"), arguments.steps)
        for side, options in SIDES.items():
            results, learners = zip(*(run(seed, options) for seed in range(arguments.seeds)))
            kept = torch.stack([share for learner in learners for share in learner.kept]).mean()
            each = ", ".join(f"{result:.4f}" for result in results)
            print(f"{side}: {each}; mean {statistics.mean(results):.4f}; {kept:.0%} of the rows kept", flush=True)


if __name__ == "__main__":
    main()
