"""Casts a head to the GEMMs' dtype, and its gradient back.

Torch widens 16 bits to FP32 at about 60% of the memory's speed, so the backend widens dW.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._engine.backend import choose_backend, run_on
from .eager import is_plain, records_graph, refuse_tangents


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
        ctx.backend = backend
        ctx.set_materialize_grads(False)
        return weight.to(dtype, memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None or not is_plain([grad]) or records_graph():
            return grad, None, None  # Autograd casts this gradient to the head's own dtype.
        return run_on(grad.device, choose_backend(ctx.backend, grad.device).widen, grad), None, None


def cast_head(weight: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    if weight.dtype == torch.float32 and weight.requires_grad and is_plain([weight]) and records_graph():
        refuse_tangents([weight])
        return _Narrow.apply(weight, dtype, backend)
    return weight.to(dtype, memory_format=torch.contiguous_format)
