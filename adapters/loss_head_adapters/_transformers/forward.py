"""Runs a model's forward with its head returning `Logits`. Importing this file imports torch's compiler."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._logits import Forward, Head, saved_tensor_hooks
from .._patching.compiling import WHOLE_GRAPH, needs_whole_graph
from .._patching.replacing import module_of, shadowed
from .models import checked_language_model, path_to

_NOT_CALLED = "the model computes its logits without calling it, or passes it more than hidden states"
_TRLS_HEAD = "TRL's loss_type='chunked_nll' has a head of its own, which only patch_trl can serve"
_threads: dict[nn.Module, int] = {}  # For each model that is inside a block of `deferring`, the thread that opened it.


def call_model(head: Head, model: Any, own: Callable[..., Any], args: Any, kwargs: Any, forward: Forward) -> Any:
    """Calls the model's `own` forward. The head is looked up each time, since PEFT or a new vocabulary replaces it."""
    if needs_whole_graph():
        head.patch.decline(WHOLE_GRAPH, warn=forward.may_raise)
        return own(*args, **kwargs)
    if (restore := _begin(head, model, forward)) is None:
        return own(*args, **kwargs)
    try:
        outputs = own(*args, **_without_zero_count(kwargs))
    finally:
        restore()
    _end(head, own, forward)
    return outputs


@torch.compiler.disable
def _begin(head: Head, model: Any, forward: Forward) -> Callable[[], None] | None:
    forward.is_running, forward.saved_tensor_hooks = True, saved_tensor_hooks()
    return head.replace_forward(model.get_output_embeddings(), forward)


@torch.compiler.disable
def _end(head: Head, own: Any, forward: Forward) -> None:
    forward.is_running = False
    if not forward.calls:
        is_trls = module_of(getattr(own, "__func__", own)).startswith("trl.")
        head.patch.decline(_TRLS_HEAD if is_trls else _NOT_CALLED, may_raise=forward.may_raise)


def _without_zero_count(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model divides the summed loss by `num_items_in_batch`. As in the kernels, a count of 0 divides by 1."""
    count = kwargs.get("num_items_in_batch")
    if not isinstance(count, (Tensor, numbers.Real)):
        return kwargs
    return {**kwargs, "num_items_in_batch": count + (count == 0)}  # A branch on a tensor would wait for the GPU.


@contextlib.contextmanager
def deferring(model: nn.Module, head: Head, own: Callable[..., Any] | None = None) -> Iterator[None]:
    """Inside this block a language model, patched or not, or a wrapper of one, returns `Logits`.

    `own` takes the place of the language model's forward.
    """
    inner, thread = checked_language_model(model), threading.get_ident()
    if _threads.get(inner) == thread:  # An outer block serves these calls already.
        yield
    elif any(isinstance(wrapper, nn.DataParallel) for wrapper in path_to(model, inner)):
        head.patch.decline("DataParallel gathers the logits on one GPU")
        yield
    elif _threads.setdefault(inner, thread) != thread:
        head.patch.decline("another thread is calling the model")
        yield
    else:
        block = _Block(head, inner, own or inner.forward)
        try:
            with shadowed(inner, "forward", block.forward):
                yield
        finally:
            del _threads[inner]
            for forward in block.forwards:
                forward.may_raise = False  # Whoever gets the logits from here on may do with them as they like.
        if block.ran_whole_graph:
            head.patch.decline(WHOLE_GRAPH)


def is_deferring(model: nn.Module) -> bool:
    return model in _threads


class _Block:
    def __init__(self, head: Head, model: Any, own: Callable[..., Any]) -> None:
        self._head, self._model, self._own, self._thread = head, model, own, threading.get_ident()
        self.forwards: list[Forward] = []
        self.ran_whole_graph = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("fused_lm_head"):  # TRL's own forward already avoids the logits.
            return self._own(*args, **kwargs)
        if needs_whole_graph():
            self.ran_whole_graph = True  # A graph warns only when it is traced, but it repeats this in each run.
            return self._own(*args, **kwargs)
        if (forward := self._new_forward(kwargs.get("labels") is not None)) is None:
            return self._own(*args, **kwargs)
        return call_model(self._head, self._model, self._own, args, kwargs, forward)

    @torch.compiler.disable
    def _new_forward(self, has_labels: bool) -> Forward | None:
        if threading.get_ident() != self._thread:
            return None
        self.forwards.append(Forward(has_labels))
        return self.forwards[-1]
