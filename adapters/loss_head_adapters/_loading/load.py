"""`load`: checks its arguments and chooses where the kernels come from."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import numbers
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._common.arguments import as_float, check_count, check_folder
from .._common.errors import LoadError, check_flags
from .builds import Found, bundled_revision, open_bundled, require_bundled_version
from .download import Timeout
from .hub import open_repo
from .loaded import Loaded
from .snapshot import open_snapshot, require_revision, verify_snapshot

_shared_results: contextvars.ContextVar[dict[Any, Loaded]] = contextvars.ContextVar("shared_results")


def load(
    repo_id: str | None = None,
    *,
    version: int = 1,
    revision: str | None = None,
    snapshot: str | os.PathLike[str] | None = None,
    timeout: Timeout = "auto",
    warm_up: bool = True,
    strict: bool = False,
) -> Loaded:
    """Loads the kernels from the snapshot if one is named, else from the repository, else from the bundled copy.

    It runs no collective operation, so any subset of a job's ranks may call it.

    Args:
        repo_id: A Hub repository, "org/name", whose code you trust. The default is `LOSS_HEAD_REPO`.
        version: The kernels' API version.
        revision: A commit, branch or tag of the repository, or the `revision` of another `Loaded`.
        snapshot: A folder from `loss-head snapshot`. The default is `LOSS_HEAD_SNAPSHOT`.
        timeout: Seconds to wait for the Hub, before taking its cache or the bundled copy with a warning. "auto"
            waits until no file has arrived for 10 s, and for 120 s at most.
        warm_up: Check each function's Triton kernels just before its first call, and take the torch backend with a
            warning if they fail or are wrong.
        strict: Raise instead of either fallback.

    Raises:
        LoadError: A snapshot is missing, altered or not the one asked for; no copy has `version`; or `strict` forbids
            a fallback.
    """
    check_flags(warm_up=warm_up, strict=strict)
    request = Request(
        repo_or_default("repo_id", repo_id),
        check_version(version),
        check_revision(revision),
        snapshot_folder("snapshot", snapshot),
        check_timeout(timeout),
    )
    results, key = _shared_results.get({}), (request, strict, warm_up)
    if key not in results:
        found = request.find(strict)
        pinned = request._replace(revision=found.revision)
        results[key] = Loaded(found, functools.partial(pinned.find, strict=True), strict, warm_up)
    return results[key]


class SharedLoad:
    """Lets several patches share one exchange with the Hub, one check of the kernels and one revision."""

    def __init__(self) -> None:
        self._results: dict[Any, Loaded] = {}

    @contextlib.contextmanager
    def in_effect(self) -> Iterator[None]:
        """Inside these blocks, equal calls of `load` return the same object."""
        token = _shared_results.set(self._results)
        try:
            yield
        finally:
            _shared_results.reset(token)


class Request(NamedTuple):
    repo_id: str | None
    version: int
    revision: str | None
    snapshot: Path | None
    timeout: Timeout

    def find(self, strict: bool) -> Found:
        if self.snapshot is not None:
            return open_snapshot(self.snapshot, self.version, self.revision)
        if (repo_id := self._repository()) is not None:
            return open_repo(repo_id, self.version, self.revision, self.timeout, strict)
        return open_bundled(self.version)

    def check(self) -> None:
        """Raises what `find` would, as far as that shows with no network and without importing the kernels."""
        if self.snapshot is not None:
            require_revision(self.snapshot, verify_snapshot(self.snapshot, self.version), self.revision)
        elif self._repository() is None:
            require_bundled_version(self.version)

    def _repository(self) -> str | None:
        """Returns the repository to ask, or None for the bundled copy."""
        if self.revision is not None and self.revision.startswith("bundled-"):
            if self.revision != bundled_revision():
                raise LoadError(f"the bundled copy is revision {bundled_revision()}, not revision {self.revision}")
            return None
        if self.repo_id is None and self.revision is not None:
            raise ValueError(f"revision={self.revision!r} needs a repo_id or a snapshot, and neither was given")
        return self.repo_id


def check_repo_id(name: str, repo_id: Any) -> str | None:
    if repo_id is not None and not isinstance(repo_id, str):
        raise TypeError(f"{name} must be a string such as 'org/loss-head', got {repo_id!r}. A folder goes in snapshot=")
    if repo_id is not None and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id, re.ASCII):
        raise ValueError(f"{name} must name a Hub repository, such as 'org/loss-head', got {repo_id!r}")
    return repo_id


def check_version(version: Any) -> int:
    return check_count("version", version, least=0)


def check_revision(revision: Any) -> str | None:
    if revision is not None and not isinstance(revision, str):
        raise TypeError(f"revision must be a string, got {revision!r}")
    if revision is not None and (".." in revision or not re.fullmatch(r"\w[\w./+-]*", revision)):
        raise ValueError(f"revision must be a commit, a branch or a tag, got {revision!r}")
    return revision


def check_timeout(timeout: Any) -> Timeout:
    if isinstance(timeout, str) and timeout == "auto":
        return "auto"
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds or 'auto', got {timeout!r}")
    seconds = as_float(timeout)
    if not seconds > 0:
        raise ValueError(f"timeout must be over 0 seconds, got {seconds:g}")
    return seconds


def repo_or_default(name: str, repo_id: Any) -> str | None:
    """Returns the repository that the argument `name` gives, or else the one in LOSS_HEAD_REPO."""
    return check_repo_id(name, repo_id) or check_repo_id("LOSS_HEAD_REPO", os.environ.get("LOSS_HEAD_REPO") or None)


def snapshot_folder(name: str, snapshot: Any) -> Path | None:
    """Returns the folder that the argument `name` gives, or else the one in LOSS_HEAD_SNAPSHOT."""
    if snapshot is not None:
        return check_folder(name, snapshot)
    default = os.environ.get("LOSS_HEAD_SNAPSHOT")
    return check_folder("LOSS_HEAD_SNAPSHOT", default) if default else None
