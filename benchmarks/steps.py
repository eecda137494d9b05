"""Whole training steps of a Qwen3-0.6B-shaped model, with and without the adapters.

One trainer takes stock and patched steps in turns, so that both meet the same card in the same state.
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import command_line
import results
from loss_head_adapters import Patch, patch_transformers, patch_trl

_WORDS = 1000
_UNTIMED_STEPS = 4
_SHAPE = {"vocab_size": 151936, "intermediate_size": 3072, "head_dim": 128}


class Job(NamedTuple):
    title: str
    trainer: str
    dtype: torch.dtype = torch.bfloat16  # of the weights. Autocast is on.
    checkpointing: bool = True
    lora_targets: tuple[str, ...] = ()
    offloading: bool = False  # TRL's `activation_offloading`


JOBS = {
    "sft": Job("TRL's SFT", "SFT", checkpointing=False),
    "sft-offloaded": Job("TRL's SFT, offloaded", "SFT", offloading=True),
    "sft-fp32": Job("TRL's SFT in FP32", "SFT", torch.float32),
    "dpo-lora": Job("TRL's DPO with LoRA", "DPO"),
    "grpo": Job("TRL's GRPO", "GRPO"),
    "distillation": Job("TRL's distillation", "Distillation"),
    "gkd": Job("TRL's GKD", "GKD"),
    "trainer": Job("transformers' Trainer", "plain", checkpointing=False),
    "loop": Job("a plain loop", "loop", checkpointing=False),
    "trainer-lora-head": Job("Trainer with LoRA", "plain", lora_targets=("q_proj", "v_proj", "lm_head")),
}


class Turns(transformers.TrainerCallback):
    """Patches every other step, and keeps each side's seconds and peak bytes."""

    def __init__(self, patch: Callable[[], Patch]) -> None:
        self.steps: dict[bool, list[tuple[float, int]]] = {False: [], True: []}
        self._make, self._started = patch, 0.0
        self._patch: Patch | None = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._patch = self._make() if state.global_step % 2 else None
        gc.freeze()  # A full collection takes as long as half a step, and would fall on either side by chance.
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.cuda.synchronize()
        if state.global_step > _UNTIMED_STEPS:
            measured = time.perf_counter() - self._started, torch.cuda.max_memory_allocated()
            self.steps[self._patch is not None].append(measured)
        if self._patch is not None:
            self._patch.undo()


def new_model(dtype: torch.dtype, options: argparse.Namespace) -> Any:
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    sizes = {"hidden_size": options.width, "num_hidden_layers": options.layers}
    config = transformers.Qwen3Config(**_SHAPE, **heads, **sizes, tie_word_embeddings=True)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def new_tokenizer() -> Any:
    words = {"<end>": 0} | {f"w{index}": index for index in range(1, _WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<end>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<end>", eos_token="<end>")


def _random_rewards(completions: list[str], **_: Any) -> list[float]:
    return [random.random() for _ in completions]


def run_loop(model: Any, turns: Turns, options: argparse.Namespace) -> None:
    """A loop with no trainer, which takes its own loss from the model's logits."""
    optimizer, state = torch.optim.AdamW(model.parameters(), fused=True), transformers.TrainerState()
    ids = torch.randint(_SHAPE["vocab_size"], (options.batch_size, options.length), device=model.device)
    for _ in range(_UNTIMED_STEPS + 2 * options.steps):
        turns.on_step_begin(None, state, None)
        logits = model(ids, use_cache=False).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten()).backward()
        del logits
        optimizer.step()
        optimizer.zero_grad()
        state.global_step += 1
        turns.on_step_end(None, state, None)


def new_trainer(job: Job, options: argparse.Namespace, folder: str) -> Any:
    """A step has `batch_size` sequences of `length` tokens. Where there is a prompt, it is an eighth of them.

    GKD gets a quarter of the sequences, because its stock loss holds about a dozen FP32 tensors of the logits' size.
    """
    rows, prompt = max(options.batch_size // {"DPO": 2, "GKD": 4}.get(job.trainer, 1), 1), options.length // 8
    settings = {"output_dir": folder, "max_steps": _UNTIMED_STEPS + 2 * options.steps, "bf16": True}
    settings |= {"per_device_train_batch_size": rows, "gradient_checkpointing": job.checkpointing}
    settings |= {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}

    def ids(length: int) -> list[list[int]]:
        return [random.choices(range(1, _SHAPE["vocab_size"]), k=length) for _ in range(rows)]

    def texts(length: int) -> list[str]:
        return ["".join(f" w{1 + word % (_WORDS - 1)}" for word in row) for row in ids(length)]

    model, table = new_model(job.dtype, options), datasets.Dataset.from_dict
    if job.lora_targets:
        lora = peft.LoraConfig(r=16, target_modules=list(job.lora_targets), task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    if job.trainer == "plain":
        data = table(dict.fromkeys(("input_ids", "labels"), ids(options.length)))
        return transformers.Trainer(model, transformers.TrainingArguments(**settings), train_dataset=data)
    common = {"model": model, "processing_class": new_tokenizer()}
    if job.trainer == "SFT":
        config = trl.SFTConfig(**settings, max_length=None, activation_offloading=job.offloading)
        return trl.SFTTrainer(**common, args=config, train_dataset=table({"input_ids": ids(options.length)}))
    if job.trainer == "DPO":
        answers = {name: texts(options.length - prompt - 1) for name in ("chosen", "rejected")}  # TRL adds the end.
        data, config = table({"prompt": texts(prompt), **answers}), trl.DPOConfig(**settings, max_length=None)
        return trl.DPOTrainer(**common, args=config, train_dataset=data, peft_config=peft.LoraConfig(r=16))
    if job.trainer == "GRPO":
        # Sampling uses no loss head, and its seconds would hide the step's milliseconds.
        sampled = torch.randint(1, _WORDS, (rows, options.length - prompt), device=model.device)
        model.generate = lambda input_ids, **_: torch.cat((input_ids, sampled), 1)
        config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=sampled.shape[1])
        data = table({"prompt": texts(prompt)})
        return trl.GRPOTrainer(**common, args=config, train_dataset=data, reward_funcs=_random_rewards)
    teacher = new_model(torch.bfloat16, options)
    if job.trainer == "GKD":
        from trl.experimental import gkd

        tokens = ids(options.length)
        labels = [[-100] * prompt + row[prompt:] for row in tokens]
        data = table({"input_ids": tokens, "labels": labels, "attention_mask": [[1] * options.length] * rows})
        # With `lmbda=0` the student learns from the data's completions, and samples none.
        config, collator = gkd.GKDConfig(**settings, lmbda=0.0), transformers.default_data_collator
        return gkd.GKDTrainer(**common, teacher_model=teacher, args=config, train_dataset=data, data_collator=collator)
    data = table({"prompt": texts(prompt)})
    config = trl.DistillationConfig(**settings, max_completion_length=options.length)
    trainer = trl.DistillationTrainer(**common, teacher_model=teacher, args=config, train_dataset=data)
    completions = ids(options.length - prompt)
    trainer._generate_single_turn = lambda *_, **__: completions
    return trainer


def patch_for(job: Job, trainer: Any, **settings: Any) -> Patch:
    return patch_transformers(trainer.model, **settings) if job.trainer == "plain" else patch_trl(**settings)


def measure(name: str, options: argparse.Namespace) -> results.Step:
    job, settings = JOBS[name], {"warm_up": False, "strict": True, "memory_budget": options.memory_budget}
    with tempfile.TemporaryDirectory() as folder:
        if job.trainer == "loop":
            model = new_model(job.dtype, options)
            run_loop(model, turns := Turns(lambda: patch_transformers(model, **settings)), options)
        else:
            trainer = new_trainer(job, options, folder)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(turns := Turns(lambda: patch_for(job, trainer, **settings)))
            trainer.train()
    (stock, stock_peaks), (ours, our_peaks) = (zip(*turns.steps[patched]) for patched in (False, True))
    times = (f"{statistics.median(s) * 1e3:.1f} ({min(s) * 1e3:.0f} to {max(s) * 1e3:.0f})" for s in (stock, ours))
    cells = [name, *times, f"{statistics.median(ours) / statistics.median(stock):.3f}"]
    gib = [max(peaks) / 2**30 for peaks in (stock_peaks, our_peaks)]
    print("|", " | ".join([*cells, *(f"{size:.2f}" for size in gib)]), "|", flush=True)
    title = job.title.replace("TRL's", f"TRL {trl.__version__.rpartition('.')[0]}'s")
    return results.Step(name, title, statistics.median(stock) * 1e3, statistics.median(ours) * 1e3, *gib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--steps", type=int, default=8, help="timed steps of each side")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--width", type=int, default=1024, help="the hidden size")
    parser.add_argument("--memory-budget", type=float, help="bytes, or inf")
    parser.add_argument(
        "--save", type=command_line.output_file, help="a JSON file for the results, which chart.py draws"
    )
    options = parser.parse_args()
    if min(options.steps, options.layers, options.width, options.batch_size // 2, options.length // 8) < 1:
        parser.error("--steps, --layers and --width must be at least 1, --batch-size 2 and --length 8")
    command_line.require_gpu(parser)

    datasets.disable_progress_bars()
    versions = ", ".join(f"{module.__name__} {module.__version__}" for module in (torch, transformers, trl))
    print(f"{torch.cuda.get_device_name()}, {versions}")
    print("| job | stock, ms | patched, ms | ratio | stock, GiB | patched, GiB |\n" + "| --- " * 6 + "|")
    rows = []
    for name in options.jobs:
        rows.append(measure(name, options))
        if options.save:
            results.save(options.save, rows)
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
