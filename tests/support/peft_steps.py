"""Warms up as docs/transformers.md says, takes steps with PEFT on the head, and prints what Triton had to compile."""

import json

import torch

import first_steps
import tiny
from loss_head_adapters import patch_transformers, score

# PEFT keeps LoRA in FP32 beside a 16-bit model, and the term of trainable tokens has the head's dtype.
HEADS = [
    ({"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.1}, torch.float32),
    ({"trainable_token_indices": {"lm_head": [3, 9, 27, 81]}}, torch.bfloat16),
]


def main():
    asked, report = first_steps.watch_the_compiler(), {"steps": [], "served": 0}
    for options, dtype in HEADS:
        model = tiny.with_lora(tiny.model(num_hidden_layers=1).bfloat16(), **options)
        patch = patch_transformers(model, strict=True, warm_up=False)
        functions = ["linear_cross_entropy", "linear_logprobs"]
        patch.loaded.warm_up(tiny.WIDTH, tiny.VOCAB, functions=functions, frozen=True, low_rank=4, low_rank_dtype=dtype)
        report["warm-up"] = len(asked)
        for batch in (tiny.batch(), tiny.batch(rows=3, length=100)):
            model(**batch).loss.backward()
            score(model, batch).logprobs.sum().backward()
            with torch.no_grad():
                model(**batch)
                score(model, batch)
        report["steps"] += list(asked)[report["warm-up"] :]
        report["served"] += patch.stats.served
    print(json.dumps(report))


if __name__ == "__main__":
    main()
