"""The part of a call that the functions on hidden states share: checks, casts and the op's settings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks as check
from ._linear_op import LinearSettings
from ._plan import are_many
from ._shard import Sharding


def linear_settings(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transform: tuple[Any, Any, Any],
    *,
    sharding: Sharding,
    outputs: str,
    ignore_index: int,
    memory_budget: Any,
    skip_ignored: Any,
    backend: Any,
    loss: str = "",
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
    weighted: bool = False,
    support: Tensor | None = None,
    ids: Tensor | None = None,
) -> LinearSettings:
    """Checks the arguments that are typed Any."""
    grad_enabled, widths = torch.is_grad_enabled(), [given.shape[1] for given in (support, ids) if given is not None]
    return LinearSettings(
        *sharding,
        *check.transform(*transform),
        ignore_index=ignore_index,
        outputs=outputs,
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
        weighted=weighted,
        picked=len(widths) > 0,
        supported=support is not None,
        many_picks=True if are_many(sum(widths), sharding.widest) else False,  # noqa: SIM210  The widths may be symbolic.
    )


def gemm_operands(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`[tokens, H]` and `[V, H]` in one dtype. The bias needs no cast: it is added to the FP32 accumulator."""
    device_type = hidden.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
    else:
        dtype = torch.promote_types(hidden.dtype, weight.dtype)
    hidden, weight = (operand if operand.dtype == dtype else operand.to(dtype) for operand in (hidden, weight))
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1]), weight


def given_divisor(count: float | Tensor | None, reduction: str, device: torch.device) -> float | Tensor | None:
    """A count of 0 means that the whole batch is ignored, and divides by 1."""
    if count is None:
        return None
    if reduction != "mean":
        raise ValueError(f"num_items_in_batch needs reduction='mean', got reduction={reduction!r}")
    if not isinstance(count, Tensor):
        check.not_negative("num_items_in_batch", count)
        return 1 if count == 0 else count
    check.tensor("num_items_in_batch", count, None, None if count.is_cpu else device)
    if count.numel() != 1:
        raise ValueError(f"num_items_in_batch must hold one number, got shape {list(count.shape)}")
    if count.is_cpu and not torch.compiler.is_compiling():
        check.not_negative("num_items_in_batch", float(count.detach()))
    count = count.float().reshape(())
    return torch.where(count == 0, 1, count)
