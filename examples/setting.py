"""What the examples share: their options, a device, pretrained models and batches of real text."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from loss_head_adapters._common.device import why_no_gpu

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def count(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text}")
    return int(text)


def expanded_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def add_training_options(parser: argparse.ArgumentParser, steps: int) -> None:
    parser.add_argument(
        "--text", type=expanded_path, help="a UTF-8 file (default: the language reference inside Python)"
    )
    parser.add_argument("--steps", type=count, default=steps)
    parser.add_argument("--batch-size", type=count, default=2)
    parser.add_argument("--length", type=count, default=128, help="tokens in a sequence")


def trainer_options(folder: str, steps: int, batch_size: int, device: torch.device) -> dict[str, Any]:
    """For a short run that logs every step and saves nothing."""
    options = {"output_dir": folder, "max_steps": steps, "per_device_train_batch_size": batch_size}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return options | {"use_cpu": device.type == "cpu", "bf16": device.type != "cpu", "gradient_checkpointing": False}


def choose_device() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is not None and device.type in ("cuda", "xpu"):
        return device
    if why := why_no_gpu():
        print(f"This runs on the CPU, because torch can use no GPU ({why}).", file=sys.stderr)
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    return "the CPU (torch backend)" if device.type == "cpu" else torch.get_device_module(device).get_device_name()


def read_text(path: Path | None) -> str:
    try:
        return path.read_text(encoding="utf-8") if path else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        fail(f"cannot read --text {path}: {error}")


def has_plain_head(model: Any, ids: Tensor) -> bool:
    """Some families scale or cap their logits, and would need `logit_scale` or `softcap`."""
    with torch.no_grad():
        projected = model.get_output_embeddings()(model.base_model(ids).last_hidden_state)
        return torch.allclose(projected, model(ids).logits, atol=1e-3)


def load_pretrained(option: str, name: str, length: int, device: torch.device) -> tuple[Any, Any]:
    """The FP32 model that `option` names, and its tokenizer."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name))
        model = AutoModelForCausalLM.from_pretrained(os.path.expanduser(name), dtype=torch.float32).to(device)
    except (OSError, ValueError) as error:
        fail(f"cannot load {option} {name}: {error}")
    if length > getattr(model.config, "max_position_embeddings", length):
        fail(f"--length is over the {model.config.max_position_embeddings} positions of {name}")
    return model, tokenizer


def load_model(option: str, name: str, length: int, device: torch.device) -> tuple[Any, Any]:
    """The same, for the examples that call the head themselves."""
    model, tokenizer = load_pretrained(option, name, length, device)
    if not has_plain_head(model, torch.arange(1, 9, device=device)[None]):
        fail(f"{name} scales or caps its logits; this example takes a plain linear head")
    return model, tokenizer


def make_batches(text: str, tokenizer: Any, shape: tuple[int, int, int], device: torch.device) -> Tensor:
    """The start of `text` as `[batches, batch size, length]`."""
    ids, needed = tokenizer(text, verbose=False)["input_ids"], shape[0] * shape[1] * shape[2]
    if len(ids) < needed:
        fail(f"these steps need {needed} tokens, and the text has {len(ids)}")
    return torch.tensor(ids[:needed], device=device).view(shape)
