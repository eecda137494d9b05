"""The record of a library that an adapter serves, and the check of its installed release."""

from __future__ import annotations

import dataclasses
import importlib
import re
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from .._common.errors import LoadError, describe, warn_at_caller
from .patch import Patch
from .seams import Seam, first_difference


@dataclasses.dataclass(frozen=True, eq=False)
class Integration:
    """A library that an adapter serves. The adapter, `loss-head run` and `loss-head doctor` all read this record.

    Attributes:
        name: What the library calls itself.
        package: The name by which pip knows it.
        module: The module that has its `__version__`.
        adapter: The name of the function that patches it.
        tested: The releases that the tests cover, such as "0.24 to 1.14 and 1.21". None means any.
        seams: Returns the functions that the adapter replaces or relies on. It may import the library, and may
            raise a `LoadError` that says what is wrong with the release, such as "is older".
    """

    name: str
    package: str
    module: str
    adapter: str
    tested: str | None
    seams: Callable[[], Iterable[Seam]]
    _patches: weakref.WeakKeyDictionary[Patch, None] = dataclasses.field(default_factory=weakref.WeakKeyDictionary)

    @property
    def version(self) -> str:
        return importlib.import_module(self.module).__version__

    @property
    def patches(self) -> list[Patch]:
        """The adapter's patches that are not undone. The last one is in effect."""
        return list(self._patches)

    def fault(self) -> str | None:
        """Says why the adapter cannot serve the installed release, or returns None. It loads no kernels."""
        release = self.name
        # A release that we have never seen may fail in any way, as it is imported or inspected.
        try:
            release += f" {self.version}"
            difference = first_difference(list(self.seams()))
        except LoadError as error:
            return f"{self._known}, and {release} {error}"
        except Exception as error:
            return f"{self._known}, and {release} does not import ({describe(error)})"
        return None if difference is None else f"{self._known}, and {release} differs: {difference}"

    def check_release(self) -> None:
        """Raises if the adapter cannot serve the installed release, and warns if it can but that is untested."""
        if (fault := self.fault()) is not None:
            raise LoadError(f"{fault}. Nothing was patched")
        if self.tested is not None and not _is_among(self.version, self.tested):
            same = "the patch replaces only functions that take the same parameters"
            warn_at_caller(f"{self._known}. {self.name} {self.version} is untested, but {same}", UserWarning)

    def new_patch(self, *arguments: Any) -> Patch:
        """Checks the release, and returns `Patch(*arguments)` as one of `patches`."""
        self.check_release()
        self.add(patch := Patch(*arguments))
        return patch

    def add(self, patch: Patch) -> None:
        self._patches[patch], patch.stack = None, self._patches
        patch.on_undo(lambda: self._patches.pop(patch))

    @property
    def _known(self) -> str:
        return f"{self.adapter} knows {self.name} {self.tested or 'in any release'}"


def release_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _is_among(version: str, releases: str) -> bool:
    own, spans = (
        release_numbers(version),
        ([*map(release_numbers, span.split(" to "))] for span in releases.split(" and ")),
    )
    return any(span[0] <= own and own[: len(span[-1])] <= span[-1] for span in spans)
