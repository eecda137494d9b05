"""What kernels from before `top_k` lack. Their own errors would blame the caller, and some would not come at all."""

from __future__ import annotations

from typing import Any

import torch

_NEWER_KEYWORDS = "top_k", "use_support", "low_rank", "vocab_start"


def newer_feature(args: tuple[Any, ...], options: dict[str, Any], labels_at: int | None) -> str | None:
    """Names a feature of this call that they lack. `labels_at` is the place of labels that may be None."""
    for name in _NEWER_KEYWORDS:
        if options.get(name) is not None:
            return name
    if not options.get("reduce_hidden_grad", True):
        return "reduce_hidden_grad=False"
    if torch.is_tensor(options.get("temperature")):
        return "a tensor as temperature"
    if any(hasattr(type(value), "device_mesh") for value in (*args, *options.values())):
        return "DTensors"
    if labels_at is not None and options.get("ids") is None:
        labels = args[labels_at] if len(args) > labels_at else options.get("labels")
        return "labels=None without ids" if labels is None else None
    return None


def for_older_kernels(options: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the newer keywords, which must have their defaults, and makes an integer mask boolean."""
    options = {name: value for name, value in options.items() if name not in (*_NEWER_KEYWORDS, "reduce_hidden_grad")}
    if torch.is_tensor(mask := options.get("mask")) and not (mask.is_floating_point() or mask.is_complex()):
        options["mask"] = mask.bool()
    return options
