"""Keeps FSDP2 from rounding the kernels' FP32 results to 16 bits.

FSDP2 casts what a module returns to its policy's `output_dtype`, which Accelerate before 1.16 sets to bf16 under
`bf16=True`. That is meant for activations, but a model whose head we serve returns a loss or per-token scores.
FSDP1, DDP and DeepSpeed cast no outputs.
"""

from __future__ import annotations

import sys
from typing import Any

import torch


def keep_fp32_outputs() -> None:
    """Makes each FSDP2 module whose forward is running return its outputs without a cast to 16 bits, this once."""
    # These modules may be outside the patched model, as PEFT's wrapper is.
    table = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    for module in (module for module in list(table) if hasattr(module, "unshard")):
        state = module._get_fsdp_state()
        is_running = state._training_state.name == "FORWARD" and not isinstance(state._mp_policy, _WithoutNextCast)
        if is_running and state._mp_policy.output_dtype in (torch.bfloat16, torch.float16):
            state._mp_policy = _WithoutNextCast(state)


class _WithoutNextCast:
    """Stands for a module's `MixedPrecisionPolicy` until FSDP2 asks for `output_dtype`, as the forward ends."""

    def __init__(self, state: Any) -> None:
        self._state, self._policy = state, state._mp_policy

    @property
    def output_dtype(self) -> None:
        self._state._mp_policy = self._policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self._policy, name)
