"""Inside a program under `loss-head compare`: seeds it, records its optimizer steps, and stops it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import random
import resource
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._patching.patch import Patch
from .._patching.replacing import replace
from .patcher import Patcher
from .saving import SaveGuard

VARIABLE = "LOSS_HEAD_COMPARE"
_Stock = Callable[..., Any]


class Settings(NamedTuple):
    folder: str  # Each process that trains writes its `Record` to a file in it.
    steps: int
    is_patched: bool
    parent: int  # This is the process of `loss-head compare`.
    started: float  # Files from before this time are the user's.


class Record(NamedTuple):
    """One process's steps. A loss is the sum of all that backward was called on, or None if it never was."""

    rank: int
    losses: list[float | None]
    grad_norms: list[float]
    seconds: list[float]
    peak_bytes: int
    device: str
    served: list[int]  # This has the count so far after each step.
    declined: dict[str, int]
    is_fp32: bool
    summary: str
    is_stopped: bool  # The process waits to be ended.
    action: str | None  # It has stopped because it was about to do this, such as "save weights.pt".


class Recorder:
    def __init__(self, settings: Settings, patcher: Patcher) -> None:
        self.settings, self._patcher = settings, patcher
        self._steps: list[tuple[Any, ...]] = []  # Each has a loss, a gradient norm, a time and a count.
        self._roots: list[Tensor] = []
        self._norm: Tensor | None = None
        self._loss_scale, self._peak, self._since = 1.0, 0, time.perf_counter()
        self._first_optimizer: Any = None
        self._trainer_pid: int | None = None  # This process has begun to train. Its forked workers have not.
        self._guard = SaveGuard(settings.started, lambda: self._trainer_pid == os.getpid(), self._stop)

    def watch(self, module: ModuleType) -> None:
        """Takes a module that the program has just imported."""
        self._guard.watch(module)
        if module is not torch:
            return
        random.seed(0)
        torch.manual_seed(0)
        with contextlib.suppress(ImportError):
            __import__("numpy").random.seed(0)
        replace(torch.autograd, "backward", self._backward, lambda: True)
        replace(torch.amp.GradScaler, "scale", self._scale, lambda: True)
        # Clipping comes before the optimizer's step, and would hide the gradient's norm.
        replace(torch.nn.utils, "clip_grad_norm_", self._clip, lambda: True)
        replace(torch.nn.utils, "get_total_norm", self._clip, lambda: True)
        if self._patcher.options.get("grad_samples") or self._patcher.options.get("grad_tolerance"):
            replace(Patch, "run", _keeping_random_state, lambda: True)
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def _backward(self, theirs: _Stock, tensors: Any, *args: Any, **kwargs: Any) -> None:
        is_outermost = torch._C._current_graph_task_id() == -1
        theirs(tensors, *args, **kwargs)
        roots = [tensors] if isinstance(tensors, Tensor) else tensors
        losses = [root for root in roots if is_outermost and isinstance(root, Tensor) and root.numel() == 1]
        self._roots += [_local(loss.detach()).float().sum() / self._loss_scale for loss in losses]
        self._trainer_pid = os.getpid()

    def _scale(self, theirs: _Stock, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss_scale = scaler.get_scale()
        return theirs(scaler, *args, **kwargs)

    def _clip(self, theirs: _Stock, *args: Any, **kwargs: Any) -> Any:
        norm = theirs(*args, **kwargs)
        self._norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm.clone()
        return norm

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """A program may have several optimizers, and then the steps are those of the first."""
        self._first_optimizer = self._first_optimizer or optimizer
        if optimizer is not self._first_optimizer:
            return
        if self._norm is None:
            grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            grads = [grad.coalesce().values() if grad.is_sparse else _local(grad) for grad in grads]
            norms = [
                torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32)) for grad in grads
            ]
            self._norm = torch.tensor(list(map(float, norms)), device="cpu").norm()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        loss = sum(map(float, self._roots)) if self._roots else None
        self._steps.append((loss, float(self._norm), time.perf_counter() - self._since, self._patcher.summary().served))
        self._roots, self._norm, self._trainer_pid = [], None, os.getpid()
        if len(self._steps) >= self.settings.steps:
            self._stop(None)
        self._write(False, None)
        self._since = time.perf_counter()

    def _write(self, is_stopped: bool, action: str | None) -> None:
        if torch.cuda.is_initialized():
            peak, device = torch.cuda.max_memory_allocated(), torch.cuda.get_device_name()
        else:
            peak, device = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, "the CPU"
            peak *= 1 if sys.platform == "darwin" else 1024
        self._peak, summary = max(self._peak, peak), self._patcher.summary()
        losses, norms, seconds, counts = ([step[field] for step in self._steps] for field in range(4))
        served = counts, summary.declined, summary.is_fp32, summary.text
        record = Record(
            int(os.environ.get("RANK", 0)), losses, norms, seconds, self._peak, device, *served, is_stopped, action
        )
        path = os.path.join(self.settings.folder, str(os.getpid()))
        with contextlib.suppress(FileNotFoundError):  # A rank on another machine has no such folder.
            with open(path, "w") as file:
                json.dump(record, file)
            os.replace(path, f"{path}.json")

    def _stop(self, action: str | None) -> NoReturn:
        """Waits to be killed, because the other ranks may still need this one's connections to end their step."""
        self._write(True, action)
        with contextlib.suppress(OSError):
            while True:
                time.sleep(1)
                os.kill(self.settings.parent, 0)
        os._exit(1)


def _keeping_random_state(theirs: _Stock, *args: Any, **kwargs: Any) -> Any:
    """Sampled gradients draw from torch's generator, which would give the two runs different data and dropout."""
    if torch.compiler.is_compiling():
        return theirs(*args, **kwargs)
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        return theirs(*args, **kwargs)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@functools.cache
def recorder_of(patcher: Patcher) -> Recorder | None:
    settings = os.environ.get(VARIABLE)
    return Recorder(Settings(*json.loads(settings)), patcher) if settings else None
