"""Distils one pretrained language model into another of the same vocabulary, through `divergence`."""

from __future__ import annotations

import argparse
from typing import Any

import torch
from torch import Tensor

import setting
from loss_head_adapters import divergence


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--beta", type=float, default=0.5, help="0 is forward KL and 1 is reverse KL (default: 0.5)")
    parser.add_argument("--temperature", type=float, default=1.0)
    setting.add_training_options(parser, steps=8)
    arguments = parser.parse_args()
    if not 0 <= arguments.beta <= 1:
        parser.error(f"--beta must be between 0 and 1, got {arguments.beta}")
    if not 0.01 <= arguments.temperature <= 100:
        parser.error(f"--temperature must be between 0.01 and 100, got {arguments.temperature}")

    device, text = setting.choose_device(), setting.read_text(arguments.text)
    student, tokenizer = setting.load_pretrained("--student", arguments.student, arguments.length, device)
    teacher, teacher_tokenizer = setting.load_pretrained("--teacher", arguments.teacher, arguments.length, device)
    if tokenizer.get_vocab() != teacher_tokenizer.get_vocab():
        setting.fail(f"{arguments.student} and {arguments.teacher} have different vocabularies")
    shape = arguments.steps + 1, arguments.batch_size, arguments.length
    *batches, held_out = setting.make_batches(text, tokenizer, shape, device)
    options = {"beta": arguments.beta, "temperature": arguments.temperature}

    def distance(ids: Tensor) -> Any:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            return divergence(student, teacher, {"input_ids": ids}, vocab_size=len(tokenizer), **options)

    print(f"{arguments.teacher} teaches {arguments.student} on {setting.describe(device)}, beta {arguments.beta}.\n")
    with torch.no_grad():
        before = distance(held_out).loss
    optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
    print(f"step{'divergence':>12}{'entropy':>9}")
    for step, batch in enumerate(batches, start=1):
        result = distance(batch)
        result.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{step:4}{result.loss:12.4f}{result.entropy:9.4f}", flush=True)
    with torch.no_grad():
        after = distance(held_out).loss
    print(f"\nOn a held-out batch the divergence went from {before:.4f} to {after:.4f}.")


if __name__ == "__main__":
    main()
