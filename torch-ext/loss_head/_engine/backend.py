"""Chooses the backend for a device."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from .. import _torch
from .._common.backend import Backend

BACKENDS = ("auto", "triton", "torch")
_GPU_TYPES = ("cuda", "xpu")
_Result = TypeVar("_Result")


@functools.cache
def _triton_backend() -> Any:
    """Imports it on first use, so that the package works without Triton."""
    from .. import _triton

    return _triton


@functools.cache
def _triton_obstacle(device: torch.device) -> str | None:
    """Returns why Triton cannot serve `device`, if it cannot."""
    try:
        interpreted = _triton_backend().INTERPRETED
    except ImportError as error:
        return f"Triton 3.4 or later could not be imported ({error})"
    if device.type == "cpu":
        return None if interpreted else "it runs on the CPU only if TRITON_INTERPRET=1 is set before its import"
    if device.type not in _GPU_TYPES:
        return f"Triton has no {device.type} backend"
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or higher"
    return None


def compile_only() -> AbstractContextManager[None]:
    """In this block, calls on the Triton backend compile their kernels side by side and run none of them."""
    return _triton_backend().compile_only()


def choose_backend(name: str, device: torch.device) -> Backend:
    if name == "torch" or (name == "auto" and device.type not in _GPU_TYPES):
        return _torch
    obstacle = _triton_obstacle(device)
    if obstacle is None:
        return _triton_backend()
    if name == "triton":
        raise ValueError(f"backend='triton' cannot serve tensors on {device}: {obstacle}. Use 'torch' or 'auto'")
    warnings.warn(
        f"loss_head is using its slower torch backend on {device}: {obstacle}. Pass backend='torch' to accept this",
        RuntimeWarning,
        stacklevel=1,
    )
    return _torch


def run_on(device: torch.device, function: Callable[..., _Result], *args: Any) -> _Result:
    """Makes `device` current, since Triton launches on the current one, and keeps autocast off our FP32 arithmetic."""
    kind = device.type
    if torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return run_on(device, function, *args)
    if kind not in _GPU_TYPES or device.index == torch.accelerator.current_device_index():
        return function(*args)
    with torch.accelerator.device_index(device.index):
        return function(*args)
