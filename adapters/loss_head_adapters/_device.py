"""The device that this process will compute on, and whether Triton is meant to serve it."""

from __future__ import annotations

import os

import torch


def device_type() -> str:
    """Initialises no GPU. ROCm counts as "cuda"."""
    return next((name for name in ("cuda", "xpu") if getattr(torch, name).device_count() > 0), "cpu")


def current_device() -> torch.device:
    """A rank that is on GPU 0 and has not used it gets that of LOCAL_RANK: its trainer has yet to choose."""
    kind = device_type()
    if kind == "cpu":
        return torch.device("cpu")
    gpus, rank = getattr(torch, kind), os.environ.get("LOCAL_RANK", "")
    index = gpus.current_device()
    if index == 0 and rank.isdecimal() and int(rank) < gpus.device_count() and gpus.memory_reserved(0) == 0:
        index = int(rank)
    return torch.device(kind, index)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def expects_triton() -> bool:
    """On the CPU the torch backend is no fallback."""
    return device_type() != "cpu" or is_interpreted()
