"""Keeps a head out of a graph of `torch.compile`, wherever that graph may break."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling

from .._common.compiler import constant_result

WHOLE_GRAPH = "deferring it breaks the graph, which fullgraph=True and torch.export forbid"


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
