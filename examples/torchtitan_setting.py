"""What torchtitan's Trainer needs in order to run without a GPU."""

from __future__ import annotations

import types

import torch
from torch.distributed.fsdp import FSDPModule


def run_without_a_gpu() -> None:
    """torchtitan takes CUDA for granted. Call this before importing the rest of it, which copies these names."""
    from torchtitan.tools import utils

    utils.device_type = "cpu"
    utils.device_module = types.SimpleNamespace(
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {"active_bytes.all.peak": 0, "reserved_bytes.all.peak": 0},
    )
    utils.get_local_device = lambda: torch.device("cpu")
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(module: FSDPModule, factor: float) -> None:
        """FSDP would apply the factor inside its collectives, which gloo cannot do."""
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    FSDPModule.set_gradient_divide_factor = set_factor_for_gloo  # type: ignore[method-assign, assignment]
