"""Keeps what the head saves for backward out of activation offloading.

The head's backward follows its forward at once, so moving gigabytes of scratch to the host and back would cost time and
lower no peak. Trainers offload through saved-tensor hooks. Checkpointing uses such hooks too, and stays in effect.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_autograd: Any = torch._C._autograd
# The hooks of checkpointing and of `allow_mutation_on_saved_tensors` offload nothing, so they stay on.
_KEPT = ("torch.utils.checkpoint.", "torch.autograd.graph._swap_with_cloned.")


def _name(hook: Any) -> str:
    return f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"


def without_offloading(function: Callable[..., _Result], *args: Any, kept: tuple[str, ...] = _KEPT) -> _Result:
    """Calls `function` with the innermost saved-tensor hooks taken off, down to those of any checkpoint."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or _name(hooks[0]).startswith(kept):
        return function(*args)
    _autograd._pop_saved_tensors_default_hooks()
    try:
        return without_offloading(function, *args, kept=kept)
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)


def without_saved_tensor_hooks(function: Callable[..., _Result], *args: Any) -> _Result:
    """Calls `function` with all such hooks taken off, a checkpoint's too."""
    return without_offloading(function, *args, kept=())


def is_checkpointed() -> bool:
    """Returns whether this call is inside a checkpoint, which will run it again, or under other hooks that stay."""
    return without_offloading(_autograd._top_saved_tensors_default_hooks, True) is not None
