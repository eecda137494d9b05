"""The handle that an adapter returns, through which it also runs the kernels and declines calls."""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._common.arguments import as_float, check_count, check_fraction
from .._common.compiler import constant_result
from .._common.errors import LoadError, warn_of_fallback
from .._loading.load import load
from .._loading.loaded import Loaded
from .._warmup.first_call import dtype_of_call
from .compiling import eager_unless_fullgraph
from .fsdp_outputs import keep_fp32_outputs
from .replacing import replace

_Self = TypeVar("_Self", bound="Patch")
_serials = itertools.count()
# A compiled graph names a patch by a string, which the compiler never makes symbolic. So each gets graphs of its own.
_patches: weakref.WeakValueDictionary[str, Patch] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class Stats:
    """What a patch has done so far.

    Attributes:
        served: The number of calls that ran on the kernels.
        declined: For each reason, the number of calls that used the library's own head.
    """

    served: int = 0
    declined: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Progress:
    """What has happened since the idle check began to watch a step."""

    is_served: bool = False
    has_gradient: bool = False  # Backward has reached a result of the kernels.
    has_warned: bool = False  # A call was declined, and the program has been told why.
    declined: str | None = None  # The reason for the latest call that was declined.


class Options(NamedTuple):
    """The keywords that a patch gives to every function of the kernels that takes them."""

    memory_budget: float | str | None
    grad_samples: int | None
    grad_tolerance: float | None

    @classmethod
    def checked(cls, memory_budget: Any, grad_samples: Any, grad_tolerance: Any) -> Options:
        samples = None if grad_samples is None else check_count("grad_samples", grad_samples, 1)
        tolerance = None if grad_tolerance is None else check_fraction("grad_tolerance", grad_tolerance)
        return cls(_checked_budget(memory_budget), samples, tolerance)


class Patch:
    """The handle that an adapter returns. A program uses `undo`, `stats` and `loaded`, and the rest is for adapters.

    Patches stack. The latest one that is not undone is in effect, and they can be undone in any order.
    """

    stack: Collection[Patch] = ()  # The same adapter's patches that are not undone, in the order of their making.

    loads_at_once = True

    def __init__(self, repo_id: str | None, options: dict[str, Any]) -> None:
        """`options` are the fields of `Options`, and the keywords of `load`."""
        self.options = Options.checked(**{name: options.get(name) for name in Options._fields})
        self._source = repo_id, {name: value for name, value in options.items() if name not in Options._fields}
        self._loaded = self._load() if self.loads_at_once else None
        self.is_strict, self.is_active = options.get("strict", False), True
        self.step, self._stats = Progress(), Stats()
        self.warned: set[str] = set()
        self.dtypes: set[torch.dtype] = set()  # The GEMMs of the served calls have had these.
        self.backends: set[str] = set()  # The served calls have run on these, except inside a compiled graph.
        self._cleanups: list[Callable[[], object]] = []
        self._register()

    def _load(self) -> Loaded:
        loaded = load(self._source[0], **self._source[1])
        loaded.kernels.understood(self.options._asdict())  # This raises before the job starts.
        return loaded

    def _register(self) -> None:
        self._key = str(next(_serials))
        _patches[self._key] = self
        # Raised while tracing, a `LoadError` would reach the caller inside an error of the compiler's.
        self._decline_aloud = eager_unless_fullgraph(_decline)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_decline_aloud"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    @property
    def loaded(self) -> Loaded:
        """What `load` returned."""
        if self._loaded is None:
            self._loaded = self._load()
        return self._loaded

    @property
    def backend(self) -> str | None:
        """The backend of the kernels, or None if they have not been loaded."""
        return None if self._loaded is None else self._loaded.backend

    @property
    def stats(self) -> Stats:
        """The counts of served and declined calls, which grow as the program runs."""
        return self._stats

    @property
    def is_latest(self) -> bool:
        return [*self.stack][-1:] == [self]

    def undo(self) -> None:
        """Restores the original code. A second call does nothing."""
        self.is_active = False
        while self._cleanups:
            self._cleanups.pop()()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def on_undo(self, cleanup: Callable[[], object]) -> None:
        self._cleanups.append(cleanup)

    def replace(self, owner: Any, name: str, ours: Callable[..., Any]) -> None:
        """Sends calls of a library's function to `ours(theirs, ...)`, until the patch is undone."""
        self.on_undo(replace(owner, name, ours, lambda: self.is_active))

    def run(self, function: str, /, *args: Any, is_head: bool = True, **keywords: Any) -> Any:
        """Calls one of the kernels' functions with the patch's options, and counts the call as served.

        Its gradient satisfies the idle check, unless `is_head` is False because the caller has made logits anyway.
        Inside a compiled graph, `labels` or `mask` must be given as a keyword.
        """
        if function != "token_logprobs":
            keywords.setdefault("memory_budget", self.options.memory_budget)
        if function in ("linear_logprobs", "linear_cross_entropy"):
            keywords.setdefault("grad_samples", self.options.grad_samples)
            keywords.setdefault("grad_tolerance", self.options.grad_tolerance)
        if is_compiling():
            # An op counts each run of the graph. The kernels read its result, or it would be removed as dead code.
            name = "mask" if function == "linear_jsd" else "labels"
            keywords[name] = _count_served(keywords[name], self._key, is_head and torch.is_grad_enabled())
            return getattr(self.loaded.kernels, function)(*args, **keywords)
        result = getattr(self.loaded.kernels, function)(*args, **keywords)
        self._stats.served, self.step.is_served = self._stats.served + 1, True
        self.dtypes.add(dtype_of_call(args[0]))
        self.backends.add(self.loaded.backend_for(args[0]))
        if is_head:
            keep_fp32_outputs()
        # Only backward shows whether the model learns from these results, or from another loss of full logits.
        for value in vars(result).values() if is_head and not self.step.has_gradient else ():
            if isinstance(value, Tensor) and value.requires_grad:
                value.register_hook(self._note_gradient)
        return result

    def _note_gradient(self, gradient: Tensor | None) -> None:
        self.step.has_gradient = True

    def decline(self, why: str, *, warn: bool = True, may_raise: bool = True) -> None:
        """Counts a call that uses the library's own head. A compiled graph counts it when it is traced.

        It warns once for each reason, and with `may_raise` a strict patch raises instead.
        """
        (self._decline_aloud if warn else _decline)(self._key, why, warn, may_raise)

    def report(self, message: str) -> None:
        """Warns once that a program has gone past the kernels. A strict patch raises."""
        if self.is_strict:
            raise strict_error(message)
        if message not in self.warned:
            self.warned.add(message)
            warn_of_fallback(message)


def strict_error(message: str) -> LoadError:
    return LoadError(f"{message}. strict=True does not allow the stock path")


@constant_result
def _decline(key: str, why: str, warn: bool, may_raise: bool) -> None:
    patch = _patches[key]
    patch.stats.declined[why] = patch.stats.declined.get(why, 0) + 1
    patch.step.declined = why
    if warn and may_raise and patch.is_strict:
        raise strict_error(f"loss-head cannot serve this head: {why}")
    patch.step.has_warned |= warn and not patch.is_strict
    if warn and why not in patch.warned:
        patch.warned.add(why)
        warn_of_fallback(f"loss-head leaves this head on its stock path: {why}")


@torch.library.custom_op("loss_head_adapters::count_served", mutates_args=())
def _count_served(labels: Tensor, key: str, gradient: bool) -> Tensor:
    if (patch := _patches.get(key)) is not None:  # An exported graph may outlive its patch.
        patch.stats.served, patch.step.is_served = patch.stats.served + 1, True
        patch.step.has_gradient |= gradient
    return labels.clone()


_count_served.register_fake(lambda labels, key, gradient: torch.empty_like(labels))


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


class SharedReplacements:
    """Replacements that several patches need. They go in with the first of those, and come out with the last."""

    def __init__(self) -> None:
        self._patches: weakref.WeakSet[Patch] = weakref.WeakSet()
        self._cleanups: dict[tuple[Any, str], Callable[[], None]] = {}
        self._is_on = False  # The compiler of torch 2.11 cannot test whether a `WeakSet` is empty.

    def join(self, patch: Patch, replacements: Iterable[tuple[Any, str, Callable[..., Any]]]) -> None:
        """Each replacement holds the arguments of `Patch.replace`. One that is in already stays as it is."""

        def leave() -> None:
            self._patches.discard(patch)
            self._is_on = bool(self._patches)
            while self._cleanups and not self._is_on:
                self._cleanups.popitem()[1]()

        if patch not in self._patches:
            self._patches.add(patch)
            self._is_on = True
            patch.on_undo(leave)
        for owner, name, ours in replacements:
            if (owner, name) not in self._cleanups:
                self._cleanups[owner, name] = replace(owner, name, ours, lambda: self._is_on)
