"""What a small Megatron-Core model needs in order to run without a GPU."""

from __future__ import annotations

import contextlib
import os
from typing import Any
from unittest import mock

import torch


def run_without_a_gpu() -> None:
    """Megatron names CUDA's device, streams and generator outright. Call this before importing it."""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    replacements: dict[str, Any] = {
        "current_device": lambda: torch.device("cpu"),
        "synchronize": lambda *_: None,
        "stream": lambda _: contextlib.nullcontext(),
        **{name: mock.MagicMock() for name in ("Stream", "Event", "current_stream", "default_stream")},
    }
    vars(torch.cuda).update(replacements)
    torch.Tensor.cuda = lambda self, *_, **__: self  # type: ignore[method-assign]
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()
