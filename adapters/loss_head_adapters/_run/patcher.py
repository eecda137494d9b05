"""The patches of one process under `loss-head run`, and the line that it prints at exit."""

from __future__ import annotations

import collections
import contextlib
import functools
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .._common.errors import LoadError, warn_of_fallback
from .._loading.load import SharedLoad
from .._loading.loaded import Loaded
from .._patching.integration import Integration
from .._patching.patch import Patch, Stats


class _Record(NamedTuple):
    """What we keep of a patch. The patch itself is not kept, so that a model's patch is collected with the model."""

    name: str
    loaded: Loaded
    stats: Stats
    warned: set[str]


class Patcher:
    """Makes each patch that the program needs, with the command's options and one `load`."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self._load = options, SharedLoad()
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
                    self._count(patch, f"the program's own {adapter.__name__}")
                else:
                    self._withdraw(patch)
        elif not present:
            with self._load.in_effect():
                patch = adapter(*args, **self._options, **keywords)
            self._ours.add(patch)
            self._count(patch, adapter.__name__)

    def ensure_library(self, integration: Integration, adapter: Callable[..., Patch]) -> None:
        """Patches a library that no other adapter can serve, or reports that this one refuses its release."""
        if (fault := self.fault_of(integration)) is None:
            self.ensure(adapter, integration.patches)
        else:
            self.refused(fault, has_substitute=False)

    def refused(self, fault: str, *, has_substitute: bool) -> None:
        """Notes that an adapter refuses the installed release. Without another adapter to try, that is a fallback."""
        if not has_substitute and self._options["strict"]:
            raise LoadError(f"{fault}. --strict does not allow the stock path")
        if fault not in self._refusals:
            self._refusals.append(fault)
            self._report_at_exit()
            if not has_substitute:
                warn_of_fallback(f"loss-head leaves this library unpatched: {fault}")

    def _withdraw(self, patch: Patch) -> None:
        patch.undo()
        if patch.stats == Stats():
            del self._records[id(patch.stats)]

    def _count(self, patch: Patch, name: str) -> None:
        self._records[id(patch.stats)] = _Record(name, patch.loaded, patch.stats, patch.warned)
        self._report_at_exit()

    def _report_at_exit(self) -> None:
        if self._reporting_pid != os.getpid():
            self._reporting_pid = os.getpid()
            # Unlike `atexit`, this also runs in a rank that multiprocessing has forked, and only in this process.
            multiprocessing.util.Finalize(None, self.report, exitpriority=0)

    def report(self) -> None:
        rank = os.environ.get("RANK")
        line = f"loss-head{'' if rank is None else f' (rank {rank})'}: {self._summary()}\n"
        with contextlib.suppress(AttributeError, OSError, ValueError):  # The program may have closed the stream.
            sys.stderr.flush()
        with contextlib.suppress(OSError):
            os.write(2, line.encode(errors="replace"))  # One write keeps the lines of several ranks apart.

    def _summary(self) -> str:
        records = self._records.values()
        declined: collections.Counter[str] = collections.Counter()
        for record in records:
            declined.update(record.stats.declined)
        names = " and ".join(dict.fromkeys(f"{record.name} on {record.loaded.backend}" for record in records))
        parts = [f"served {sum(record.stats.served for record in records)}" + (f" with {names}" if names else "")]
        parts += [f"declined {count}: {why}" for why, count in declined.items()]
        # Some trainers turn off all warnings, so the idle check's are repeated here.
        parts += sorted({message for record in records for message in record.warned} - declined.keys())
        return " ".join("; ".join([*parts, *self._refusals]).split())
