"""Runs a framework's own command on a tiny model, stock and under `loss-head run`, and compares the two runs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from processes import HANG_SECONDS, RUN, SUPPORT, environment, reports

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }} {{ message['content'] }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def save_model(folder):
    """Writes a Llama and its tokenizer, which has ChatML's special tokens."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"], "eos_token": "<|im_end|>"})
    tokenizer.chat_template, tokenizer.model_input_names = TEMPLATE, ["input_ids", "attention_mask"]
    tokenizer.save_pretrained(folder)
    tiny.model(vocab_size=tiny.VOCAB + 32, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
    return str(folder)


def texts(seed, rows=16):
    ids = tiny.batch(rows, 9, seed)["input_ids"].tolist()
    return [" ".join(f"w{word}" for word in row[: 9 - index % 4]) for index, row in enumerate(ids)]


def write_rows(path, **columns):
    path.write_text("".join(json.dumps(dict(zip(columns, row))) + "\n" for row in zip(*columns.values())))
    return str(path)


def program(name):
    return str(Path(sys.executable).with_name(name))


def stock_and_served(folder, command, adapter, **variables):
    """Runs `command(out)` both ways, and returns the two folders `out`. The second run must be served throughout."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = environment(folder, PATH=path, HF_HUB_OFFLINE=1, TRITON_INTERPRET=None, **variables)
    variables["PYTHONPATH"] += f"{os.pathsep}{SUPPORT}"
    for name, start in (("stock", []), ("served", [*RUN, "--strict", "--"])):
        words = [*start, *map(str, command(folder / name))]
        process = subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
        assert process.returncode == 0, (process.stdout + process.stderr)[-6000:]
    (line,) = reports(process.stdout + process.stderr)
    assert re.search(rf"loss-head( \(rank 0\))?: served [1-9]\d* with {adapter} on \w+$", line), line
    return folder / "stock", folder / "served"


def assert_same_trainers(model, stock, served):
    """Compares what two runs of a transformers Trainer have logged, and how far they have moved the weights."""
    start = load_file(f"{model}/model.safetensors")

    def outcome(folder):
        (checkpoint,) = folder.glob("**/checkpoint-*")
        logs = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
        clocks = "time", "per_sec", "speed", "memory", "flos", "s/it", "eta"
        logs = [{name: value for name, value in log.items() if not any(c in name for c in clocks)} for log in logs]
        moves = {name: value - start[name] for name, value in load_file(checkpoint / "model.safetensors").items()}
        assert {move.dtype for move in moves.values()} == {torch.float32}
        return logs, moves

    tiny.assert_same_training(outcome(served), outcome(stock), error=1e-3)


def assert_same_results(stock, served):
    """Compares two files of tensors."""
    ours, expected = torch.load(served), torch.load(stock)
    assert expected["values"]
    assert ours["values"] == pytest.approx(expected["values"], rel=1e-4, abs=1e-5)
    tiny.assert_same_tensors(ours["gradients"], expected["gradients"])
