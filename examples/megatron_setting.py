"""What a small Megatron-Core model needs in order to run without Transformer Engine or Apex, and without a GPU."""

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


def allow_sequence_parallel_norms() -> None:
    """Megatron refuses torch's LayerNorm under sequence parallelism. Marked as below, its gradients are summed."""
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def layer_norm(_: type, config: Any, hidden_size: int, eps: float = 1e-5, **__: Any) -> torch.nn.Module:
        norm = torch.nn.LayerNorm(hidden_size, eps, dtype=config.params_dtype)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        return norm

    WrappedTorchNorm.__new__ = layer_norm
