"""Rewards a pretrained chat model for short, right sums with TRL's GRPOTrainer, through `patch_trl`."""

from __future__ import annotations

import argparse
import random
import re
import tempfile
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import setting
from loss_head_adapters import patch_trl

ANSWERS_PER_QUESTION = 4
LONGEST_ANSWER = 16


def questions(count: int) -> Dataset:
    draw = random.Random(0)
    pairs = [(draw.randrange(20), draw.randrange(20)) for _ in range(count)]
    prompts = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in pairs]
    return Dataset.from_dict({"prompt": prompts, "total": [a + b for a, b in pairs]})


def right(completions: list[Any], total: list[int], **_: Any) -> list[float]:
    last_numbers = (re.findall(r"\d+", messages[0]["content"])[-1:] for messages in completions)
    return [float(found == [str(expected)]) for found, expected in zip(last_numbers, total)]


def short(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [1 - len(ids) / LONGEST_ANSWER for ids in completion_ids]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=setting.SMALL_MODEL, help="a Hub name or a folder")
    parser.add_argument("--steps", type=setting.count, default=8)
    parser.add_argument("--questions", type=setting.count, default=2, help="in a step")
    arguments = parser.parse_args()

    device = setting.choose_device()
    model, tokenizer = setting.load_pretrained("--model", arguments.model, LONGEST_ANSWER, device)
    if tokenizer.chat_template is None:
        setting.fail(f"--model must be a chat model, and {arguments.model} has no chat template")

    patch = patch_trl()  # The one line.

    print(f"Training {arguments.model} on {setting.describe(device)}, with {patch.loaded}.")
    with tempfile.TemporaryDirectory() as folder:
        options = setting.trainer_options(folder, arguments.steps, arguments.questions * ANSWERS_PER_QUESTION, device)
        options |= {"num_generations": ANSWERS_PER_QUESTION, "max_completion_length": LONGEST_ANSWER}
        config, data = GRPOConfig(**options, learning_rate=1e-5), questions(arguments.steps * arguments.questions)
        trainer = GRPOTrainer(model, [right, short], config, train_dataset=data, processing_class=tokenizer)
        trainer.train()
    print("\nMean reward by step:", *(f"{entry['reward']:.2f}" for entry in trainer.state.log_history[:-1]))


if __name__ == "__main__":
    main()
