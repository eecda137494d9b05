"""Gives torch's `FlopCounterMode` the FLOPs of the registered ops.

They are those of a dense head of the same shapes, which is what model FLOPs utilisation counts. So ignored rows count,
and a projection that a plan repeats counts once.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._common.options import Options
from .._common.records import Inputs


def forward(options: Options, inputs: Inputs) -> int:
    if inputs.weight is None:
        return 0
    weights = inputs.weight.shape[0] * (options.width + options.low_rank)
    weights += 0 if inputs.teacher_weight is None else inputs.teacher_weight.numel()
    return 2 * inputs.hidden.shape[0] * options.sharding.token_slices * weights


def backward(options: Options, inputs: Inputs, *_: Any) -> int:
    """Backward's hidden states are those of all ranks already."""
    if inputs.weight is None:
        return 0
    widths = options.width * (options.hidden_grad + options.weight_grad)
    widths += options.low_rank * (options.low_hidden_grad + options.low_weight_grad)
    return 2 * inputs.hidden.shape[0] * inputs.weight.shape[0] * widths


def tell_counters(formulas: dict[Any, Callable[..., int]]) -> None:
    """Gives each active counter the ops' formulas, unless its user has given it others.

    Torch's own registration needs its counter's module, whose import would bring Triton's along with this package's.
    """
    if torch.compiler.is_compiling() or (module := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
            counter.flop_registry = {**formulas, **counter.flop_registry}
