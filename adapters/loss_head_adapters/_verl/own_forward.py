"""Finds the forward that a model has without `use_fused_kernels`.

That setting gives the model's class a forward of verl's, which reads the head's weight without calling the head. So it
passes by FSDP's hooks, LoRA and a bias, and by the model's own scale and softcap.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

_FUSED = ("forward_with_torch_backend", "forward_with_triton_backend")


def own_forward(model: Any) -> Callable[..., Any] | None:
    """Returns the forward that calls the model's head, or None if verl has replaced it and it cannot be recovered."""
    function: Any = getattr(model.forward, "__func__", None)
    if getattr(function, "__name__", None) not in _FUSED:
        return model.forward
    # A vision model runs a forward of verl's in either case.
    unfused = function.__globals__.get("forward_with_normal_backend")
    unfused = unfused or _as_written(next(base for base in type(model).__mro__ if "forward" in vars(base)))
    return None if unfused is None else MethodType(unfused, model)


@functools.cache
def _as_written(owner: type) -> Callable[..., Any] | None:
    """verl keeps no reference to the forward that it replaces, so we take it from a second copy of its module."""
    spec: Any = sys.modules[owner.__module__].__spec__
    if spec is None or owner.__module__ == "__main__":
        return None
    copy = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(copy)
        forward = getattr(copy, owner.__qualname__).forward
    except Exception:  # A model's own code may refuse a second import, as when it registers its classes.
        return None
    # `super()` would refer to the copy's class, of which the model is no instance.
    is_usable = forward.__name__ not in _FUSED and "__class__" not in inspect.unwrap(forward).__code__.co_freevars
    return forward if is_usable else None
