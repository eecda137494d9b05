"""One repository's part of the Hub's cache on the disk, read without the Hub."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

from ._builds import Build, abbreviates, altered_files, is_commit, torch_backend, variant_in
from ._errors import LoadError
from ._sharing import replace_text


@dataclasses.dataclass(frozen=True)
class Cache:
    root: Path
    repo_id: str
    endpoint: str

    @classmethod
    def of(cls, repo_id: str) -> Cache:
        from huggingface_hub import constants

        root = os.environ.get("KERNELS_CACHE") or constants.HF_HUB_CACHE
        return cls(Path(root).expanduser().absolute(), repo_id, constants.ENDPOINT)

    @property
    def folder(self) -> Path:
        return self.root / f"kernels--{self.repo_id.replace('/', '--')}"

    def repo(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def build(self, commit: str, version: int) -> Build:
        return Build.checked(variant_in(self.repo(commit)), version)

    def shared_record(self, ref: str) -> Path:
        """Where the processes of this node that want the same build meet."""
        key = hashlib.sha256(repr((socket.gethostname(), self.endpoint, ref, torch_backend())).encode()).hexdigest()
        return self.root / ".locks" / self.folder.name / f"loss-head-{key[:16]}.json"

    def _last_whole(self, ref: str) -> Path:
        """A ref of our own. The client moves its ref before it downloads, so a cut download would hide the last."""
        return self.folder / "refs" / "loss-head" / ref

    def remember(self, ref: str, commit: str, *, replace: bool = True) -> None:
        if not abbreviates(ref, commit) and (replace or not self._last_whole(ref).exists()):
            replace_text(self._last_whole(ref), commit)

    def _candidates(self, ref: str) -> list[str]:
        """The commit that `ref` spells, or else those that it has been seen at, the latest first."""
        seen = []
        for path in (self.folder / "refs" / ref, self._last_whole(ref)):
            with contextlib.suppress(OSError, ValueError):
                seen.append((path.stat().st_mtime_ns, path.read_text().strip()))
        named = []
        with contextlib.suppress(OSError):
            named = [commit for commit in os.listdir(self.folder / "snapshots") if abbreviates(ref, commit)]
        commits = named if len(named) == 1 else [commit for _, commit in sorted(seen, reverse=True)]
        return [commit for commit in commits if is_commit(commit)]

    def set_damage_aside(self, ref: str) -> None:
        """The client checks a file only once, and downloads it again only if it is gone."""
        for commit in self._candidates(ref):
            with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
                for path in altered_files(variant_in(self.repo(commit))):
                    if path.resolve().is_relative_to(self.root.resolve()):
                        (self.folder / "altered").mkdir(exist_ok=True)
                        path.resolve().replace(self.folder / "altered" / f"{uuid.uuid4().hex[:8]}-{path.name}")

    def whole(self, ref: str, version: int) -> Iterator[tuple[str, Build]]:
        """The commits of `ref` that are whole on the disk, the latest first."""
        for commit in self._candidates(ref):
            with contextlib.suppress(LoadError):
                yield commit, self.build(commit, version)
