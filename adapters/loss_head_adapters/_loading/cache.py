"""Reads one repository's folder in the Hub's local cache, without contacting the Hub."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from .._common.errors import LoadError
from .builds import Build, DamagedBuildError, abbreviates, is_commit, variant_in


@dataclasses.dataclass(frozen=True)
class Cache:
    root: Path
    repo_id: str

    @classmethod
    def of(cls, repo_id: str) -> Cache:
        from huggingface_hub import constants

        root = os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE
        return cls(Path(os.path.expanduser(root)).absolute(), repo_id)

    @property
    def folder(self) -> Path:
        return self.root / f"kernels--{self.repo_id.replace('/', '--')}"

    def repo(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def remember(self, ref: str, commit: str) -> None:
        """Records the commit of `ref` that has loaded, unless the cache is read-only."""
        if not abbreviates(ref, commit):
            with contextlib.suppress(OSError):
                path = self._last_loaded(ref)
                path.parent.mkdir(parents=True, exist_ok=True)
                staged = self.folder / f".{uuid.uuid4().hex}"
                staged.write_text(commit)
                staged.replace(path)

    def _last_loaded(self, ref: str) -> Path:
        """We keep a ref of our own, because `get_kernel` moves the client's ref before its download is complete."""
        return self.folder / "refs" / "loss-head" / ref

    def _candidates(self, ref: str) -> list[str]:
        """Returns the commit that `ref` abbreviates, or else the commits that it has pointed to, latest first."""
        seen = []
        for path in (self.folder / "refs" / ref, self._last_loaded(ref)):
            with contextlib.suppress(OSError, ValueError):
                seen.append((path.stat().st_mtime_ns, path.read_text().strip()))
        named = []
        with contextlib.suppress(OSError):
            named = [commit for commit in os.listdir(self.folder / "snapshots") if abbreviates(ref, commit)]
        commits = named if len(named) == 1 else [commit for _, commit in sorted(seen, reverse=True)]
        return [commit for commit in commits if is_commit(commit)]

    def whole(self, ref: str, version: int) -> Iterator[tuple[str, Build]]:
        """Yields the commits of `ref` whose builds are complete and unaltered on the disk, latest first."""
        for commit in self._candidates(ref):
            with contextlib.suppress(LoadError):
                yield commit, Build.checked(variant_in(self.repo(commit)), version)

    def downloaded(self, commit: str, variant: str, version: int) -> Build:
        """Checks a variant after its download. The client keeps any file that it has, even one that was altered."""
        try:
            return Build.checked(self.repo(commit) / "build" / variant, version)
        except DamagedBuildError as error:
            raise LoadError(f"{error}. Delete {self.folder} to download it again") from error
