"""Warms up as docs/transformers.md says, takes steps with PEFT on the head, and prints what Triton had to compile."""

import json

import torch

import first_steps
import tiny
from loss_head_adapters import patch_transformers, score

# PEFT keeps LoRA in FP32 beside a 16-bit model, and the term of trainable tokens has the head's dtype.
# Each head has its adapter, whether it runs under autocast, and the keywords of its warm-up.
LORA = {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.1}
HEADS = [
    (LORA, False, {"low_rank": 4, "low_rank_dtype": torch.float32}),
    (LORA | {"r": 12}, True, {"low_rank": 2 * 12}),
    ({"trainable_token_indices": {"lm_head": [3, 9, 27, 81, 2, 4, 8]}}, False, {"low_rank": 3 * 7}),
]


def main():
    asked, report = first_steps.watch_the_compiler(), {"steps": [], "served": 0}
    for options, autocast, factors in HEADS:
        model = tiny.with_lora(tiny.model(num_hidden_layers=1).bfloat16(), **options)
        patch = patch_transformers(model, strict=True, warm_up=False)
        functions = ["linear_cross_entropy", "linear_logprobs"]
        patch.loaded.warm_up(tiny.WIDTH, tiny.VOCAB, functions=functions, frozen=True, **factors)
        report["warm-up"] = len(asked)
        for batch in (tiny.batch(), tiny.batch(rows=3, length=100)):
            with torch.autocast(tiny.DEVICE.type, torch.bfloat16, enabled=autocast):
                losses = model(**batch).loss, score(model, batch).logprobs.sum()
                with torch.no_grad():
                    model(**batch)
                    score(model, batch)
            torch.autograd.backward(losses)
        report["steps"] += list(asked)[report["warm-up"] :]
        report["served"] += patch.stats.served
    print(json.dumps(report))


if __name__ == "__main__":
    main()
