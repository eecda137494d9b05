"""The handle that an adapter returns, and how it replaces another library's functions."""

from __future__ import annotations

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ._errors import LoadError, warn_of_fallback
from ._load import load
from ._loaded import Loaded

_Self = TypeVar("_Self", bound="Patch")


class Patch:
    """Made by an adapter. Patches stack: the latest one that is not undone serves, and any order of undoing works."""

    def __init__(self, repo_id: str | None, memory_budget: float | None, load_options: dict[str, Any]) -> None:
        if isinstance(memory_budget, bool) or not isinstance(memory_budget, (numbers.Real, type(None))):
            raise TypeError(f"memory_budget must be a number of bytes, math.inf or None, got {memory_budget!r}")
        if memory_budget is not None and not float(memory_budget) >= 0:
            raise ValueError(f"memory_budget must not be negative, got {memory_budget}")
        self._loaded = load(repo_id, **load_options)
        self._memory_budget, self._strict = memory_budget, load_options.get("strict", False)
        self._active = True
        self._cleanups: list[Callable[[], None]] = []
        self._warned: set[str] = set()

    @property
    def loaded(self) -> Loaded:
        """What `load` returned."""
        return self._loaded

    def undo(self) -> None:
        """Calling it again does nothing."""
        self._active = False
        while self._cleanups:
            self._cleanups.pop()()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _decline(self, why: str) -> None:
        """Says, once for each reason, that the stock head serves a call."""
        if self._strict:
            raise LoadError(f"loss-head cannot serve this head: {why}. strict=True does not allow the stock path")
        if why not in self._warned:
            self._warned.add(why)
            warn_of_fallback(f"loss-head leaves this head on its stock path: {why}")


class _Replaced(NamedTuple):
    is_active: Callable[[], bool]
    previous: Any


# An attribute would not do as the mark: `functools.wraps` copies it to other people's wrappers.
_replaced: weakref.WeakKeyDictionary[Any, _Replaced] = weakref.WeakKeyDictionary()


def _record_of(value: Any) -> _Replaced | None:
    return _replaced.get(value) if callable(value) else None


def stock(value: Any) -> Any:
    """What stood in the place of `value` before any patch."""
    while (record := _record_of(value)) is not None:
        value = record.previous
    return value


def replace(owner: Any, name: str, ours: Callable[..., Any], is_active: Callable[[], bool]) -> Callable[[], None]:
    """Sends calls of a function, or of an autograd Function's `apply`, to `ours(previous, ...)` while `is_active()`.

    Returns what takes it out again. If it has been wrapped since, it stays, and passes its calls on.
    """
    previous = getattr(owner, name)
    is_class = isinstance(previous, type)
    theirs = previous.apply if is_class else previous  # type: ignore[attr-defined]

    @functools.wraps(theirs)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs) if is_active() else theirs(*args, **kwargs)

    def take_out() -> None:
        while (record := _record_of(getattr(owner, name))) is not None and not record.is_active():
            setattr(owner, name, record.previous)

    value = type(previous.__name__, (), {"apply": staticmethod(dispatch)}) if is_class else dispatch
    _replaced[value] = _Replaced(is_active, previous)
    setattr(owner, name, value)
    return take_out


@contextlib.contextmanager
def shadowed(module: Any, name: str, value: Any) -> Iterator[None]:
    """An attribute of one instance, for the length of a call."""
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
