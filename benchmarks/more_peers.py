"""Contestants whose packages need a whole training stack. Each is installed with `--no-deps` and loaded in part."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from jobs import Entries, Inputs, Job


@functools.cache
def _module_alone(name: str) -> Any:
    """Imports a module without running the `__init__.py` of the packages above it."""
    package, *folders, _ = name.split(".")
    if package not in sys.modules and (spec := importlib.util.find_spec(package)) is not None:
        sys.modules[package] = importlib.util.module_from_spec(spec)
    path = Path(importlib.import_module(package).__path__[0])
    for folder in folders:
        package, path = f"{package}.{folder}", path / folder
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [str(path)]
    return importlib.import_module(name)


def _is_plain(job: Job, inputs: Inputs, *tasks: str) -> bool:
    return job.task in tasks and not (job.ids or job.support or job.softcap) and inputs.weight is not None


def unsloth(job: Job, inputs: Inputs) -> Entries:
    if not _is_plain(job, inputs, "cross_entropy", "logprobs", "divergence"):
        return {}
    head, (rows, weight, labels) = _module_alone("unsloth_zoo.fused_losses.fused_linear"), inputs[:3]

    def forward(chunk: int | None) -> tuple[Tensor, ...]:
        if inputs.teacher is not None:
            return (head.fused_linear_jsd(rows, weight, *inputs.teacher, beta=job.beta, rows_per_chunk=chunk),)
        if job.task == "cross_entropy":
            count = (labels != -100).sum()
            return (head.fused_linear_cross_entropy(rows, weight, None, labels, divisor=count, rows_per_chunk=chunk),)
        entropy = {"return_entropy": True, "entropy_requires_grad": job.entropy_gradient}
        return head.fused_linear_logprobs(rows, weight, labels, **entropy, rows_per_chunk=chunk)

    return {"Unsloth": functools.partial(forward, None), "Unsloth, 8192 rows": functools.partial(forward, 8192)}


def verl(job: Job, inputs: Inputs) -> Entries:
    if not _is_plain(job, inputs, "logprobs") or job.fp32_head:  # Neither of its heads casts the weight.
        return {}
    in_torch = _module_alone("verl.utils.experimental.torch_functional").FusedLinearForPPO()
    # Its own module of this name imports the rest of verl, to learn that the device is a CUDA one.
    device: Any = sys.modules.setdefault("verl.utils.device", types.ModuleType("verl.utils.device"))
    device.is_cuda_available, device.get_device_capability = True, torch.cuda.get_device_capability
    device.get_device_name, device.get_torch_device = lambda: "cuda", lambda: torch.cuda
    in_triton = _module_alone("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy
    return {"verl, Triton": lambda: in_triton(*inputs[:3], 1.0, "none"), "verl, torch": lambda: in_torch(*inputs[:3])}


def flash_linear_attention(job: Job, inputs: Inputs) -> Entries:
    if not _is_plain(job, inputs, "cross_entropy"):
        return {}
    loss = importlib.import_module("fla.modules").FusedLinearCrossEntropyLoss()
    return {"flash-linear-attention": lambda: (loss(inputs.rows, inputs.labels, inputs.weight),)}
