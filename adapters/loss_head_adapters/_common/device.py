"""The device that this process will compute on, and whether Triton is meant to serve it."""

from __future__ import annotations

import os

import torch

from .errors import describe

# Each launcher names the local rank in one of these. torchrun and mpirun come before srun, which may have started them.
_LOCAL_RANKS = (
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)


def device_type() -> str:
    """Returns "cuda", "xpu" or "cpu" without initialising a GPU. ROCm counts as "cuda"."""
    return next((name for name in ("cuda", "xpu") if getattr(torch, name).device_count() > 0), "cpu")


def current_device() -> torch.device:
    """Returns the device that this process will train on.

    A rank that is on GPU 0 and has allocated nothing there gets the GPU of its local rank, because its trainer has not
    set the device yet.
    """
    kind = device_type()
    if kind == "cpu":
        return torch.device("cpu")
    gpus, rank = getattr(torch, kind), next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "")
    index = gpus.current_device()
    if index == 0 and rank.isdecimal() and gpus.memory_reserved(0) == 0:
        index = int(rank) % gpus.device_count()
    return torch.device(kind, index)


def gpu_fault() -> str | None:
    """Returns why Triton can serve none of the GPUs, if that shows without taking memory on any of them."""
    if device_type() != "cuda" or torch.version.hip:
        return None
    try:
        newest = max(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))
    except (AssertionError, RuntimeError) as error:  # For example, the driver may be too old for this torch.
        return f"Triton could not be checked on this device ({describe(error)})"
    return None if newest >= (8, 0) else f"Triton needs compute capability 8.0 or higher, and this GPU has {newest}"


def why_no_gpu() -> str | None:
    """Returns torch's own reason if it can use no GPU, such as a driver that is too old or a build without CUDA."""
    if torch.cuda.is_available() or torch.xpu.is_available():
        return None
    try:
        torch.cuda.init()
    except Exception as error:
        return describe(error).removeprefix(f"{type(error).__name__}: ")
    return None


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def expects_triton() -> bool:
    """Returns whether Triton should be used. On the CPU torch is the normal backend, and causes no warning."""
    return device_type() != "cpu" or is_interpreted()
