"""The patches of one process under `loss-head run`, and the line that it prints at exit."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch

from .._common.errors import LoadError, warn_of_fallback
from .._loading.load import SharedLoad
from .._patching.integration import Integration
from .._patching.patch import Patch, Stats

_Patch = TypeVar("_Patch", bound=Patch)


class _Record(NamedTuple):
    """What we keep of a patch. The patch itself is not kept, so that a model's patch is collected with the model."""

    name: str
    backend: Callable[[], str | None]  # This gives None for a patch that has not needed the kernels yet.
    stats: Stats
    warned: set[str]
    dtypes: set[torch.dtype]


class Summary(NamedTuple):
    """What a process has served so far. `text` is empty if there is nothing to say."""

    served: int
    declined: dict[str, int]
    is_fp32: bool
    has_missed: bool  # The process has trained or scored without the kernels.
    text: str


class Patcher:
    """Makes each patch that the program needs, with the command's options and one `load`.

    Attributes:
        options: The keywords of every adapter.
        head: The value of `--head`.
        why_idle: Says why a process that trains or scores has served nothing. It returns None for any other process.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.shared_load = dict(options), SharedLoad()
        self.head: str | None = self.options.pop("head", None)
        self.why_idle: Callable[[], str | None] = lambda: None
        self._ours: weakref.WeakSet[Patch] = weakref.WeakSet()
        self._records: dict[int, _Record] = {}
        self._refusals: list[str] = []
        self.fault_of = functools.cache(Integration.fault)
        self._reporting_pid: int | None = None

    def ensure(self, adapter: Callable[..., Patch], present: Iterable[Patch], *args: Any, **keywords: Any) -> None:
        """Calls the adapter, unless its work is done already by the patches in `present`.

        A patch that the program has made takes the place of ours, because the program may have chosen other options.
        """
        present = [patch for patch in present if patch.is_active]
        if theirs := [patch for patch in present if patch not in self._ours]:
            for patch in present:
                if patch in theirs:
                    self.count(patch, f"the program's own {adapter.__name__}")
                else:
                    self._withdraw(patch)
        elif not present:
            with self.shared_load.in_effect():
                patch = adapter(*args, **self.options, **keywords)
            self._ours.add(patch)
            self.count(patch, adapter.__name__)

    def ensure_library(self, integration: Integration, adapter: Callable[..., Patch]) -> None:
        """Patches a library that no other adapter can serve, or reports that this one refuses its release."""
        if (fault := self.fault_of(integration)) is None:
            self.ensure(adapter, integration.patches)
        else:
            self.refused(fault, has_substitute=False)

    def refused(self, fault: str, *, has_substitute: bool) -> None:
        """Notes that an adapter refuses the installed release. Without another adapter to try, that is a fallback."""
        if not has_substitute and self.options["strict"]:
            raise LoadError(f"{fault}. --strict does not allow the stock path")
        if fault not in self._refusals:
            self._refusals.append(fault)
            self.report_at_exit()
            if not has_substitute:
                warn_of_fallback(f"loss-head leaves this library unpatched: {fault}")

    def _withdraw(self, patch: Patch) -> None:
        patch.undo()
        if patch.stats == Stats():
            del self._records[id(patch.stats)]

    def count(self, patch: _Patch, name: str, is_lazy: bool = False) -> _Patch:
        """Adds the patch's counts to the line at exit."""
        source, used = patch if is_lazy else patch.loaded, patch.backends

        def backend() -> str | None:
            return " and ".join(sorted(used)) or source.backend

        self._records[id(patch.stats)] = _Record(name, backend, patch.stats, patch.warned, patch.dtypes)
        self.report_at_exit()
        return patch

    def report_at_exit(self) -> None:
        if self._reporting_pid != os.getpid():
            self._reporting_pid = os.getpid()
            # Unlike `atexit`, this also runs in a rank that multiprocessing has forked, and only in this process.
            multiprocessing.util.Finalize(None, self._exit, exitpriority=0)

    def _exit(self) -> None:
        if self.report() and self.options["strict"]:
            _fail_at_exit()

    def report(self) -> bool:
        """Writes the line, if there is anything to say. Returns whether the process has missed the kernels."""
        summary, rank = self.summary(), os.environ.get("RANK")
        if summary.text:
            _write(f"loss-head{'' if rank is None else f' (rank {rank})'}: {summary.text}\n")
        return summary.has_missed

    def summary(self) -> Summary:
        records = [record for record in self._records.values() if record.backend() or record.stats != Stats()]
        served = sum(record.stats.served for record in records)
        declined = sum((collections.Counter(record.stats.declined) for record in records), collections.Counter[str]())
        warned = {message for record in records for message in record.warned}
        # A program that has imported the kernels by itself calls them without us.
        has_own_kernels = "loss_head" in sys.modules and not any(record.backend() for record in records)
        cause = None if served or warned or has_own_kernels else self.why_idle()
        if not (records or self._refusals or cause):
            return Summary(0, {}, False, False, "")
        has_missed = not served and bool(warned or cause) and not has_own_kernels
        names = (f"{record.name} on {backend}" if (backend := record.backend()) else record.name for record in records)
        parts = [f"served {served}" + (f" with {' and '.join(dict.fromkeys(names))}" if records else "")]
        parts += [f"declined {count}: {why}" for why, count in declined.items()]
        parts += sorted(warned - declined.keys())  # Some trainers turn off all warnings, so these are repeated here.
        parts += [*self._refusals, *([cause] if cause and not declined else [])]
        parts += ["--strict makes this a failure"] if has_missed and self.options["strict"] else []
        is_fp32 = {dtype for record in records for dtype in record.dtypes} == {torch.float32}
        return Summary(served, dict(declined), is_fp32, has_missed, " ".join("; ".join(parts).split()))


def _write(line: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # The program may have closed the stream.
        sys.stderr.flush()
    with contextlib.suppress(OSError):
        os.write(2, line.encode(errors="replace"))  # One write keeps the lines of several ranks apart.


def _fail_at_exit() -> None:
    """Makes the exit status 1, which Python no longer lets us choose. The program's files are still written first."""
    if multiprocessing.parent_process() is not None:  # multiprocessing is about to end this process in the same way.
        multiprocessing.util._flush_std_streams()  # type: ignore[attr-defined]
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], 1, None)
