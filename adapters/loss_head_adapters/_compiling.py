"""Lets a patch serve, decline and count inside a graph of `torch.compile`."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._common.compiler import constant_result
from ._patch import Patch

_serials = itertools.count()
_patches: weakref.WeakValueDictionary[str, Patch] = weakref.WeakValueDictionary()


@constant_result
def _may_break_graph() -> bool:
    """Asks the compiler's tracer, because torch has no public way to learn of `fullgraph=True`.

    Without an answer, as under `torch.export`, we keep the graph whole, which is always correct.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        tracer = InstructionTranslator.current_tx()
        return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except AttributeError:
        return False


def needs_whole_graph() -> bool:
    """Returns whether the caller is being traced by a compiler that allows no graph break."""
    return is_compiling() and not _may_break_graph()


def eager_unless_fullgraph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `function` out of compiled graphs, wherever they may break.

    The compiler has nothing to fuse in a head, and an eager head can look at values to choose a cheaper plan.
    """
    eager = torch.compiler.disable(function)

    def choose(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if needs_whole_graph() else eager(*args, **kwargs)

    return choose


@torch.library.custom_op("loss_head_adapters::count_served", mutates_args=())
def _count_served(labels: Tensor, key: str, gradient: bool) -> Tensor:
    if (patch := _patches.get(key)) is not None:  # An exported graph may outlive its patch.
        patch._count_served()
        patch._served_gradient |= gradient
    return labels.clone()


_count_served.register_fake(lambda labels, key, gradient: torch.empty_like(labels))


@constant_result
def _count_declined(key: str, why: str) -> None:
    _patches[key]._count_declined(why)


@constant_result
def _decline(key: str, why: str) -> None:
    _patches[key]._decline(why)


class CallCounter:
    """Keeps a patch's `stats`, in eager and in compiled code.

    Traced code must not read a count, or the graph would hold for that one value and every call would compile again.
    """

    def __init__(self, patch: Patch) -> None:
        # The key is a string, which the compiler never makes symbolic. So each patch gets graphs of its own.
        self._patch, self._key = patch, str(next(_serials))
        _patches[self._key] = patch
        # Raised while tracing, a `LoadError` would reach the caller inside an error of the compiler's.
        self._decline = eager_unless_fullgraph(_decline)

    def served(self, labels: Tensor, *, is_head: bool = True) -> Tensor:
        """Counts a call that is about to run on the kernels, and returns the labels or the mask to give them.

        In a graph an op counts each run. The kernels read its result, or the compiler would remove it as dead code.
        That op also satisfies the idle check, unless `is_head` is False because the caller made logits anyway.
        """
        if is_compiling():
            return _count_served(labels, self._key, is_head and torch.is_grad_enabled())
        self._patch._count_served()
        return labels

    def await_gradient(self, *scores: Tensor | None) -> None:
        """Satisfies the idle check once backward reaches these scores. In a graph `served` has done that already."""
        if not is_compiling():
            self._patch._await_gradient(*scores)

    def declined(self, why: str, *, warn: bool) -> None:
        """Counts a call that runs the stock code. A graph of that code has no op of ours, and counts when traced."""
        (self._decline if warn else _count_declined)(self._key, why)
