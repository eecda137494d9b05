"""The handle that an adapter returns, and how it replaces another library's functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from ._common.arguments import as_float, check_count
from ._common.errors import LoadError, warn_of_fallback
from ._loading.load import load
from ._loading.loaded import Loaded

_Self = TypeVar("_Self", bound="Patch")


@dataclasses.dataclass
class Stats:
    """What a patch has done so far.

    Attributes:
        served: The number of calls that ran on the kernels.
        declined: For each reason, the number of calls that used the library's own head.
    """

    served: int = 0
    declined: dict[str, int] = dataclasses.field(default_factory=dict)


class Patch:
    """The handle that an adapter returns.

    Patches stack. The latest one that is not undone is in effect, and they can be undone in any order.
    """

    _served_gradient = False

    def __init__(
        self,
        repo_id: str | None,
        memory_budget: float | str | None,
        load_options: dict[str, Any],
        grad_samples: int | None = None,
    ) -> None:
        self._memory_budget = _checked_budget(memory_budget)
        self._grad_samples = None if grad_samples is None else check_count("grad_samples", grad_samples, 1)
        self._loaded = load(repo_id, **load_options)
        self._loaded.kernels._understood({"grad_samples": self._grad_samples})  # This raises before the job starts.
        self._strict = load_options.get("strict", False)
        self._active = True
        self._cleanups: list[Callable[[], None]] = []
        self._warned: set[str] = set()
        self._stats = Stats()

    @property
    def loaded(self) -> Loaded:
        """What `load` returned."""
        return self._loaded

    @property
    def stats(self) -> Stats:
        """The counts of served and declined calls, which grow as the program runs."""
        return self._stats

    def undo(self) -> None:
        """Restores the original code. A second call does nothing."""
        self._active = False
        while self._cleanups:
            self._cleanups.pop()()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _count_served(self) -> None:
        self._stats.served += 1

    def _await_gradient(self, *scores: Tensor | None) -> None:
        """Tells the idle check once backward reaches one of these results of the kernels.

        Only backward shows whether the model learns from them, or its trainer takes another loss from full logits.
        """
        for score in () if self._served_gradient else scores:
            if score is not None and score.requires_grad:
                score.register_hook(self._note_gradient)

    def _note_gradient(self, gradient: Tensor | None) -> None:
        self._served_gradient = True

    def _count_declined(self, why: str) -> None:
        self._stats.declined[why] = self._stats.declined.get(why, 0) + 1

    def _report_idle(self, message: str) -> None:
        """Warns once that a trainer went past the kernels. Raises under `strict=True`."""
        if self._strict:
            raise LoadError(f"{message}. strict=True does not allow the stock path")
        if message not in self._warned:
            self._warned.add(message)
            warn_of_fallback(message)

    def _decline(self, why: str) -> None:
        """Warns, once for each reason, that a call uses the library's own head. Raises under `strict=True`."""
        self._count_declined(why)
        if self._strict:
            raise LoadError(f"loss-head cannot serve this head: {why}. strict=True does not allow the stock path")
        if why not in self._warned:
            self._warned.add(why)
            warn_of_fallback(f"loss-head leaves this head on its stock path: {why}")


def _checked_budget(budget: Any) -> float | str | None:
    """Returns a number as one of Python's own, which the kernels of every revision take."""
    if budget is None or (isinstance(budget, str) and budget == "auto"):
        return budget
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"memory_budget must be a number of bytes, math.inf, 'auto' or None, got {budget!r}")
    size = as_float(budget)
    if not size >= 0:
        raise ValueError(f"memory_budget must not be negative, got {size}")
    return math.inf if size > sys.maxsize else int(size)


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


class SharedReplacements:
    """Replacements that several patches need. They go in with the first of those, and come out with the last."""

    def __init__(self) -> None:
        self._patches: weakref.WeakSet[Patch] = weakref.WeakSet()
        self._cleanups: list[Callable[[], None]] = []

    def join(self, patch: Patch, replacements: Iterable[tuple[Any, str, Callable[..., Any]]]) -> None:
        """Each replacement holds the first three arguments of `replace`. Only the first patch's are used."""

        def leave() -> None:
            self._patches.discard(patch)
            while self._cleanups and not self._patches:
                self._cleanups.pop()()

        self._patches.add(patch)
        patch._cleanups.append(leave)
        if not self._cleanups:
            self._cleanups += [replace(*replacement, lambda: bool(self._patches)) for replacement in replacements]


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
