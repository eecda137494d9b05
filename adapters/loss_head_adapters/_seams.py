"""A seam is another library's function that we replace or call. This file checks that one is as we know it."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

from ._common.errors import describe
from ._patch import stock


class Seam(NamedTuple):
    module: str
    path: str
    # Our replacement, or None if we only call it. It takes one argument of ours, their function and its arguments.
    ours: Callable[..., Any] | None
    caller: str | None = None  # A function of theirs that must use this name, or replacing it has no effect.
    uses: tuple[str, ...] = ()  # The names that this function must mention, because we rely on what it does with them.

    def owner_and_name(self) -> tuple[Any, str]:
        owner, _, name = self.path.rpartition(".")
        module = importlib.import_module(self.module)
        return getattr(module, owner) if owner else module, name


def first_difference(seams: Iterable[Seam]) -> str | None:
    """Says how the installed library differs from these seams, or returns None."""
    try:
        return next(filter(None, map(_difference, seams)), None)
    except (ImportError, AttributeError, RuntimeError) as error:  # TRL's lazy imports raise the last.
        return describe(error)


def _difference(seam: Seam) -> str | None:
    owner, name = seam.owner_and_name()
    theirs = stock(getattr(owner, name))
    if seam.ours is not None:
        # An autograd Function's `ctx`, and the first two arguments of ours, are not the caller's.
        found = _parameters(theirs.forward)[1:] if hasattr(theirs, "forward") else _parameters(theirs)
        expected = _parameters(seam.ours)[2:]
        is_method = "." in seam.path
        if expected[-2:] == ["args", "kwargs"]:  # These pass on whatever follows the named parameters.
            expected[-2:] = found[len(expected) - 2 :]
        if found[is_method:] != expected[is_method:]:
            return f"{seam.module}.{seam.path} takes ({', '.join(found)}), not ({', '.join(expected)})"
    if seam.caller is not None:
        caller = getattr(*seam._replace(path=seam.caller).owner_and_name())
        if not _mentions(inspect.unwrap(caller).__code__, name):
            return f"{seam.module}.{seam.caller} does not use {name}"
    for used in seam.uses:
        if not _mentions(inspect.unwrap(theirs).__code__, used):
            return f"{seam.module}.{seam.path} does not use {used}"
    return None


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _mentions(code: CodeType, name: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_mentions(nested, name) for nested in inner)
