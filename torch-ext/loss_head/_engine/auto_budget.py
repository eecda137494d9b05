"""Turns `memory_budget="auto"` into a number of bytes, from the memory that the device has free."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.offloading import is_checkpointed
from .._common.options import Options
from .._common.records import Inputs
from .plan import Planner, Strategy
from .selected import token_ids
from .shard import Shard

# Outside the budget, a call holds at most this many bytes for each entry of the hidden states, and for each id.
_BYTES_PER_STATE, _BYTES_PER_ID = 16, 40


def auto_budget(options: Options, inputs: Inputs, planner: Planner) -> int | None:
    """Returns None for the default. `options` must have no budget."""
    device, total = inputs.hidden.device, inputs.hidden.shape[0] * options.sharding.token_slices
    default, fastest = planner.budget_range(options, total)
    # A short call ends here, because asking for the free memory would take a good part of its time.
    if fastest <= default or not _may_vary(inputs.hidden):
        return None
    shard = Shard(options.sharding)
    budget = shard.least(min(fastest, _rounded_down(_allocatable(device) // 2)), device)
    if budget <= default:
        return None
    fits = _can_allocate(_allocations(options._replace(budget=budget), inputs, total, planner), device)
    return budget if shard.least(int(fits), device) else None


def _may_vary(hidden: Tensor) -> bool:
    """Whether this call's plan may follow the free memory.

    A captured graph would hold that memory for good, and a checkpoint runs forward again and expects the same plan.
    """
    if type(hidden) not in (Tensor, torch.nn.Parameter) or hidden.device.type not in ("cuda", "xpu"):
        return False
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return not is_checkpointed()


def _allocatable(device: torch.device) -> int:
    """Returns the bytes that are free in the driver or in torch's cache, within any limit on this process."""
    module = torch.get_device_module(device)
    (free, capacity), stats = module.mem_get_info(device), module.memory_stats_as_nested_dict(device)
    usable = free + stats["reserved_bytes"]["all"]["current"]
    if device.type == "cuda":
        usable = min(usable, int(capacity * module.get_per_process_memory_fraction(device)))
    return max(usable - stats["allocated_bytes"]["all"]["current"], 0)


def _rounded_down(size: int) -> int:
    """Keeps four bits, so that small changes in the free memory give the same plan, and so reuse the same blocks."""
    shift = max(size.bit_length() - 4, 0)
    return size >> shift << shift


def _allocations(options: Options, inputs: Inputs, total: int, planner: Planner) -> list[int]:
    """Returns sizes whose sum bounds the peak of forward and backward. The largest are the call's own tensors."""
    assert options.budget is not None
    assert inputs.weight is not None
    chosen = planner.plan_of_all(options, total)
    scratch = max(options.budget - (chosen.saved_bytes if chosen.strategy is Strategy.KEEP else 0), 0)
    width = options.width + options.low_width + (0 if inputs.teacher_hidden is None else inputs.teacher_hidden.shape[1])
    ids = sum(values.numel() for values in token_ids(inputs).values()) + 2 * total * options.top_k
    sizes = [chosen.saved_bytes, scratch, total * width * _BYTES_PER_STATE + ids * _BYTES_PER_ID]
    if options.low_weight_grad:  # Its FP32 sum stands beside the result, which may be FP32 too.
        sizes.append(inputs.weight.shape[0] * options.low_width * 8)
    if options.weight_grad and inputs.grad_buffer is None:
        sizes.append(inputs.weight.numel() * options.itemsize)
        if chosen.rows < total and not chosen.early_gradients:  # Each block of columns has an FP32 sum of dW.
            sizes.append(4 * chosen.cols * options.width)
    return sizes


def _can_allocate(sizes: list[int], device: torch.device) -> bool:
    """Tries, since free memory may be in pieces or in another pool. Torch keeps these blocks for the call to use."""
    try:
        [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    except torch.OutOfMemoryError:
        return False
    return True
