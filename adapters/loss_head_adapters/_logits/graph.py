"""Looks at autograd's graph and hooks. A served read gives its gradient straight to the head, past all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

# The Functions and hooks of these modules only start their own work in backward, and leave the gradient as it is.
_SHARDERS = ("torch.distributed.", "torch.nn.parallel.distributed", "deepspeed.", "lightning.fabric.wrappers")
# The search for the head stops after this many nodes, since a sharder's node also leads into the decoder.
_MOST_NODES = 32
_autograd: Any = torch._C._autograd


def is_sharders_hook(hook: Any) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return (getattr(hook, "__module__", None) or "").startswith(_SHARDERS)


def reaches_head_unchanged(logits: Tensor, name: object) -> bool:
    """Returns whether only torch's own operations lie between the head's call of that `name` and these logits.

    Those were all recorded, or the logits would be dense. A Function of the program's may change the gradient, and a
    leaf would keep it.
    """
    return _is_unchanged(logits.grad_fn, name, {}) is True


def _is_unchanged(node: Any, name: object, seen: dict[Any, bool | None], depth: int = 0) -> bool | None:
    """Returns None for a node that does not lead to the head, or does so only through a read."""
    if node is None or hasattr(node, "call_name") or depth > _MOST_NODES:
        return True if getattr(node, "call_name", None) is name else None
    if node not in seen:
        earlier = {_is_unchanged(edge, name, seen, depth + 1) for edge, _ in node.next_functions if edge is not None}
        if earlier <= {None}:
            seen[node] = None
        elif not isinstance(node, BackwardCFunction):
            seen[node] = earlier == {True}
        elif is_sharders_hook(type(node)._forward_cls):  # type: ignore[attr-defined]
            # A sharder passes all of a model's outputs through one node, which must not be sent zeros for the logits.
            node.set_materialize_grads(False)
            seen[node] = False not in earlier
        else:
            seen[node] = False
    return seen[node]


def saved_tensor_hooks() -> Any:
    return _autograd._top_saved_tensors_default_hooks(True)


def is_checkpointed(outer: Any) -> bool:
    """Returns whether a checkpoint has begun since the hooks were `outer`. Backward would rerun only its part."""
    hooks = saved_tensor_hooks()
    return hooks not in (None, outer) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def without_saved_tensor_hooks(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` with all such hooks taken off. An offloader's would ask deferred logits for their memory."""
    hooks = saved_tensor_hooks()
    if hooks is None:
        return function(*args)
    _autograd._pop_saved_tensors_default_hooks()
    try:
        return without_saved_tensor_hooks(function, *args)
    finally:
        _autograd._push_saved_tensors_default_hooks(*hooks)
