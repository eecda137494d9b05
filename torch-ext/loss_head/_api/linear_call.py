"""What the functions on hidden states share: their options, their casts and a mean's divisor."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._autograd.cast import cast_head
from .._autograd.eager import is_plain
from .._autograd.op import Op
from .._common.offloading import is_checkpointed
from .._common.options import Options, Sharding
from .._common.records import Inputs
from .._common.sampling import SEEDS
from .._engine.auto_budget import auto_budget
from . import checks as check
from .low_rank import low_rank_operands


class SeededSamples(NamedTuple):
    """Takes the place of `grad_samples` in a call on DTensors' shards, whose ranks have agreed on a seed."""

    samples: Any
    seed: Tensor


def new_seed(like: Tensor) -> Tensor:
    return torch.randint(SEEDS, (), device=like.device)


def linear_call(
    op: Op,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tensors: dict[str, Tensor | None],
    *,
    low_rank: Any,
    weight_grad: Any,
    memory_budget: Any,
    skip_ignored: Any,
    backend: Any,
    divisor: float | Tensor | None = None,
    grad_samples: Any = None,
    grad_tolerance: Any = None,
    **checked: Any,
) -> tuple[Options, Inputs]:
    """Checks the keywords that are named here. `tensors` and `checked` are further fields of the two records."""
    grad_enabled, (rows, head) = torch.is_grad_enabled(), gemm_operands(hidden, weight, check.backend(backend))
    budget, learns = check.memory_budget(memory_budget), grad_enabled and weight.requires_grad
    grad_samples, seed = grad_samples if isinstance(grad_samples, SeededSamples) else (grad_samples, None)
    if low_rank is not None:
        left, right = low_rank_operands(low_rank, hidden, weight, head.dtype)
        tensors = {**tensors, "low_hidden": left, "low_weight": right}
        checked["low_rank"], checked["low_width"] = low_rank[1].shape[1], right.shape[1]
        checked["low_hidden_grad"] = grad_enabled and low_rank[0].requires_grad
        checked["low_weight_grad"] = grad_enabled and low_rank[1].requires_grad
    options = Options(
        backend=backend,
        hidden_grad=grad_enabled and hidden.requires_grad,
        weight_grad=learns,
        bias_grad=grad_enabled and bias is not None and bias.requires_grad,
        width=head.shape[1],
        itemsize=head.element_size(),
        fp32_head=weight.dtype == torch.float32,
        donates=learns and weight_grad is None and _may_donate(weight, head, checked["sharding"]),
        skip_ignored=check.flag("skip_ignored", skip_ignored),
        grad_samples=check.grad_samples(grad_samples),
        grad_tolerance=check.grad_tolerance(grad_tolerance),
        budget=None if isinstance(budget, str) else budget,
        **checked,
    )
    if divisor is not None and options.sharding.ranks > 1:
        # `new_full` would make a number a constant of the compiler's graph.
        compared = divisor.detach() if isinstance(divisor, Tensor) else rows.new_ones((), dtype=torch.float32) * divisor
        tensors = {**tensors, "divisor": compared}
    buffer = check.weight_grad(weight_grad, weight, options.weight_grad)
    if options.grad_samples or options.grad_tolerance:
        # A call without a gradient draws too. Reentrant checkpointing runs it both ways, and any dropout that follows
        # must find the generator in the same state.
        tensors = {**tensors, "seed": new_seed(rows) if seed is None else seed}
    inputs = Inputs(rows, head, bias, grad_buffer=buffer if options.weight_grad else None, **tensors)
    if isinstance(budget, str) and not torch.compiler.is_compiling():
        assert op.scorer is not None
        options = options._replace(budget=auto_budget(options, inputs, op.scorer.planner))
    return options, inputs


def _may_donate(weight: Tensor, head: Tensor, sharding: Sharding) -> bool:
    """Whether forward can save a tensor that dW fits: our 16-bit copy of an FP32 head, or an early FP32 dW.

    In a compiled graph, an op's result may not share an input's memory. An early dW has no rows for a head's padding.
    It also becomes the caller's gradient, so it must not come from a checkpoint, which may keep it.
    """
    if torch.compiler.is_compiling():
        return False
    if head.dtype != torch.float32:
        return weight.dtype == torch.float32
    return head.shape[0] <= sharding.room and not is_checkpointed()


def gemm_operands(hidden: Tensor, weight: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Returns `[tokens, H]` and `[V, H]` in one dtype. The bias needs no cast: it is added to the FP32 accumulator."""
    dtype = hidden.dtype
    if check.is_autocast(hidden):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    elif dtype != weight.dtype:
        dtype = torch.promote_types(dtype, weight.dtype)
    hidden = hidden if hidden.dtype == dtype else hidden.to(dtype)
    weight = weight if weight.dtype == dtype else cast_head(weight, dtype, backend)
    return hidden if hidden.ndim == 2 else hidden.reshape(-1, hidden.shape[-1]), weight


def given_divisor(count: float | Tensor | None, reduction: str, device: torch.device) -> float | Tensor | None:
    """Checks `num_items_in_batch`. A count of 0 means that the whole batch is ignored, and divides by 1."""
    if count is None:
        return None
    if reduction != "mean":
        raise ValueError(f"num_items_in_batch needs reduction='mean', got reduction={reduction!r}")
    if not isinstance(count, Tensor):
        check.not_negative("num_items_in_batch", count)
        return 1 if count == 0 else check.real("num_items_in_batch", count)
    check.tensor("num_items_in_batch", count, None, None if count.is_cpu else device)
    if count.numel() != 1:
        raise ValueError(f"num_items_in_batch must hold one number, got shape {list(count.shape)}")
    if count.is_cpu and is_plain([count]):  # A tensor that is traced or fake has no value to read.
        check.not_negative("num_items_in_batch", float(count.detach()))
    count = count.float().reshape(())
    return torch.where(count == 0, 1, count)
