"""The part of a call that the functions on hidden states share: checks, casts and the op's settings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks as check
from ._linear_op import LinearSettings


def linear_settings(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None,
    transform: tuple[Any, Any, Any],
    *,
    outputs: Any,
    ignore_index: Any,
    vocab_size: Any,
    memory_budget: Any,
    skip_ignored: Any,
    backend: Any,
    loss: str = "",
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
) -> LinearSettings:
    check.rows_with_labels("hidden", hidden, "H", labels)
    check.head(hidden, weight, bias)
    grad_enabled = torch.is_grad_enabled()
    return LinearSettings(
        *check.transform(*transform),
        ignore_index=check.integer("ignore_index", ignore_index),
        vocab=check.vocab_size(vocab_size, weight.shape[0]),
        outputs=check.outputs(outputs),
        backend=check.backend(backend),
        skip_ignored=check.flag("skip_ignored", skip_ignored),
        budget=check.memory_budget(memory_budget),
        fp32_head=weight.dtype == torch.float32,
        hidden_grad=grad_enabled and hidden.requires_grad,
        weight_grad=grad_enabled and weight.requires_grad,
        bias_grad=grad_enabled and bias is not None and bias.requires_grad,
        loss=loss,
        label_smoothing=check.not_negative("label_smoothing", label_smoothing, at_most=1.0),
        z_loss=check.not_negative("z_loss", z_loss),
    )


def gemm_operands(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`[tokens, H]` and `[V, H]` in one dtype. The bias needs no cast: it is added to the FP32 accumulator."""
    device_type = hidden.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    else:
        dtype = torch.promote_types(hidden.dtype, weight.dtype)
    return hidden.to(dtype).reshape(-1, hidden.shape[-1]), weight.to(dtype)
