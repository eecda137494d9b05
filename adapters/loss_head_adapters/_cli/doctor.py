"""`loss-head doctor`: reports what a job on this machine would load, and why Triton cannot run if it cannot."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import shutil
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable
from glob import glob
from pathlib import Path
from typing import Any

import torch

from .._common.device import current_device, expects_triton, is_interpreted, why_no_gpu
from .._common.errors import FallbackWarning, describe
from .._loading.loaded import Loaded
from .._run import LIBRARIES, Library
from .._warmup.warm_up import in_plain_torch

_PACKAGES = ("loss-head", "torch", "triton", "kernels", "huggingface_hub")


def _version(package: str) -> str | None:
    # torch's ROCm and XPU builds bring Triton under other names.
    names = importlib.metadata.packages_distributions().get(package, []) if package == "triton" else []
    try:
        return importlib.metadata.version(names[0] if names else package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _release_fault(library: Library) -> str | None:
    # Some libraries print or warn as they are imported, and the standard output may have to be JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return library.integration.fault()


def _trainers() -> dict[str, dict[str, Any]]:
    """Lists the installed libraries that an adapter is meant for. A job may use none, so a refusal is no problem."""
    trainers = {}
    for library in LIBRARIES:
        if (version := _version(library.integration.package)) is not None:
            fault = _release_fault(library)
            trainers[library.integration.package] = {
                "version": version,
                "served": fault is None,
                "adapter": library.integration.adapter,
                "reason": fault or library.gap(),
            }
    return trainers


def _device_name() -> str:
    device = current_device()
    if device.type == "cpu":
        return "cpu, with Triton's interpreter" if is_interpreted() else "cpu"
    return f"{device}, {torch.get_device_module(device).get_device_name(device)}"


def _has_gpu() -> bool:
    """Returns whether the machine has an NVIDIA GPU that the user has not hidden. A login node has none."""
    return bool(glob("/dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _c_compiler() -> str | None:
    """Returns the C compiler that Triton would build its launchers with. Triton searches in the same order."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next((path for name in names if (path := shutil.which(name))), None)


def _python_headers() -> str | None:
    # Debian's posix_local scheme points to a folder without headers.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_paths(scheme)["include"]) / "Python.h"
    return str(header) if header.is_file() else None


def triton_cache() -> str:
    """Returns the absolute path. Triton takes a `~` in its variables literally, and this shows where that leads."""
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return os.path.abspath(os.environ.get("TRITON_CACHE_DIR") or Path(home) / ".triton" / "cache")


def _fault_against_fp64(loaded: Loaded, device: torch.device) -> str | None:
    """Checks the backend in use against FP64, on the CPU too. A job's own check only compares the two backends."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, generator=generator).div(2) for rows in (48, 1040))
    hidden, weight = hidden.to(device, torch.bfloat16), weight.to(device, torch.bfloat16)
    labels, exact = torch.arange(48, device=device), hidden.double().requires_grad_()
    loss = loaded.kernels.linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels).loss
    expected = torch.nn.functional.cross_entropy(exact @ weight.double().T, labels)
    (gradient,), (expected_gradient,) = torch.autograd.grad(loss, hidden), torch.autograd.grad(expected, exact)
    errors = (
        (loss - expected).abs().item(),
        ((gradient - expected_gradient).norm() / expected_gradient.norm()).item(),
    )
    if errors[0] < 1e-4 and errors[1] < 1e-2:
        return None
    return (
        f"the {loaded.backend} backend is off FP64 by {errors[0]:.2g} in the loss and {errors[1]:.2g} in its gradient"
    )


def diagnose(load: Callable[[], Loaded]) -> dict[str, Any]:
    """Returns the report. Its `problems` list is empty if a job would start without a fallback."""
    report: dict[str, Any] = {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "device": None,
        "gpu": why_no_gpu() or "usable",
        "c_compiler": _c_compiler(),
        "python_headers": _python_headers(),
        "triton_cache": triton_cache(),
        **dict.fromkeys(("source", "revision", "backend")),
        "self_check": "not run",
    }
    problems, started = [], time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FallbackWarning)
        try:
            report["device"] = _device_name()
            loaded, device = load(), current_device()
            loaded._check_defaults()
            report |= {"source": loaded.source, "revision": loaded.revision, "backend": loaded.backend}
            report["self_check"] = "failed"
            if fault := in_plain_torch(functools.partial(_fault_against_fp64, loaded, device), device):
                problems.append(fault)
            elif loaded.backend == "triton" or not expects_triton():
                report["self_check"] = "passed"
        except Exception as error:
            problems.append(describe(error))
    problems[:0] = [str(warning.message) for warning in caught if warning.category is FallbackWarning]
    if report["gpu"] != "usable" and _has_gpu():
        problems.insert(0, f"torch {torch.__version__} cannot use this machine's GPU: {report['gpu']}")
    if expects_triton() and report["backend"] == "torch":
        needs = {"c_compiler": "a C compiler: install gcc or set CC", "python_headers": "Python.h: install python3-dev"}
        problems += [f"Triton needs {need}" for name, need in needs.items() if report[name] is None]
    seconds = round(time.perf_counter() - started, 2)
    return report | {"seconds": seconds, "trainers": _trainers(), "problems": problems}


def as_text(report: dict[str, Any]) -> str:
    rows = [*report["versions"].items()]
    for name, trainer in report["trainers"].items():
        verdict = f"served by {trainer['adapter']}" if trainer["served"] else f"not served: {trainer['reason']}"
        verdict += f", but {trainer['reason']}" if trainer["served"] and trainer["reason"] else ""
        rows.append((name, f"{trainer['version']}, {verdict}"))
    lists = ("versions", "trainers", "problems")
    rows += [(name.replace("_", " "), value) for name, value in report.items() if name not in lists]
    rows += [("problem", problem) for problem in report["problems"]]
    return "\n".join(f"{name:16} {'not found' if value is None else value}" for name, value in rows)
