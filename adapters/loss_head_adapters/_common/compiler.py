"""Runs ordinary Python while `torch.compile` traces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_result(function: _Function) -> _Function:
    """Makes the compiler call `function` while it traces, and put only the result in the graph.

    This is all that `torch.compiler.assume_constant_result` does, but that imports the compiler, which takes seconds.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
