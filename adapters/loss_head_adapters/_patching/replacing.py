"""Replaces another library's functions, so that the replacements can come out in any order."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple


class _Replaced(NamedTuple):
    is_active: Callable[[], bool]
    previous: Any
    static: staticmethod | None  # How the class held `previous`, if that is a static method.
    was_inherited: bool


# Maps each of our replacements to what it replaced. We cannot mark them with an attribute, because `functools.wraps`
# would copy it to other libraries' wrappers.
_replaced: weakref.WeakKeyDictionary[Any, _Replaced] = weakref.WeakKeyDictionary()


def _record_of(value: Any) -> _Replaced | None:
    # Another library's wrapper may be unhashable, or be a proxy that compares equal to our replacement.
    return _replaced.get(value) if type(value) in (FunctionType, type) else None


def stock(value: Any) -> Any:
    """Returns the original that `value` replaced, or `value` itself if it is not one of our replacements."""
    while (record := _record_of(value)) is not None:
        value = record.previous
    return value


def module_of(function: Any) -> str:
    """Names the module that a function was written in. `functools.wraps` copies `__module__` to a foreign wrapper."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def replace(owner: Any, name: str, ours: Callable[..., Any], is_active: Callable[[], bool]) -> Callable[[], None]:
    """Sends calls of a function, or of an autograd Function's `apply`, to `ours(previous, ...)` while `is_active()`.

    Returns a function that restores the original. If other code has wrapped our replacement in the meantime, the
    replacement stays in place and passes its calls on.
    """
    previous = getattr(owner, name)
    is_class = isinstance(previous, type)
    theirs = previous.apply if is_class else previous  # type: ignore[attr-defined]
    static = inspect.getattr_static(owner, name, None)
    static = static if isinstance(static, staticmethod) else None

    @functools.wraps(theirs)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs) if is_active() else theirs(*args, **kwargs)

    def take_out() -> None:
        while (record := _record_of(getattr(owner, name))) is not None and not record.is_active():
            setattr(owner, name, record.static or record.previous)
            if record.was_inherited:
                delattr(owner, name)

    value = type(previous.__name__, (), {"apply": staticmethod(dispatch)}) if is_class else dispatch
    _replaced[value] = _Replaced(is_active, previous, static, isinstance(owner, type) and name not in vars(owner))
    setattr(owner, name, value if static is None else staticmethod(value))
    return take_out


@contextlib.contextmanager
def shadowed(module: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on one instance for the length of the block."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
