"""Chooses the backend for a device."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch

from . import _torch
from ._primitives import Backend

BACKENDS = ("auto", "triton", "torch")
_GPU_TYPES = ("cuda", "xpu")


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot serve `device`, if it cannot."""
    try:
        from . import _triton
    except ImportError as error:
        return f"Triton 3.4 or later could not be imported ({error})"
    if device.type == "cpu":
        return None if _triton.INTERPRETED else "it runs on the CPU only if TRITON_INTERPRET=1 is set before its import"
    if device.type not in _GPU_TYPES:
        return f"Triton has no {device.type} backend"
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or higher"
    return None


def choose_backend(name: str, device: torch.device) -> Backend:
    if name == "torch" or (name == "auto" and device.type not in _GPU_TYPES):
        return _torch
    obstacle = _triton_obstacle(device)
    if obstacle is None:
        from . import _triton

        return _triton
    if name == "triton":
        raise ValueError(f"backend='triton' cannot serve tensors on {device}: {obstacle}. Use 'torch' or 'auto'")
    warnings.warn(
        f"loss_head is using its slower torch backend on {device}: {obstacle}. Pass backend='torch' to accept this",
        RuntimeWarning,
        stacklevel=1,
    )
    return _torch


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    """Makes `device` current, since Triton launches on the current one, and keeps autocast off our FP32 arithmetic."""
    with contextlib.ExitStack() as stack:
        if device.type in _GPU_TYPES:
            stack.enter_context(torch.get_device_module(device).device(device))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
