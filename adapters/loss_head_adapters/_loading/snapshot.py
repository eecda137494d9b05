"""Snapshots: a folder with every variant of one revision, and a manifest of their digests."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._common.errors import LoadError, describe
from . import packing
from .builds import Build, Found, abbreviates, bundled_revision, bundled_sources, require_bundled_version, variant_in

FORMAT = 1
MANIFEST = "snapshot.json"
_FAULTS_NAMED = 5
_TEMPORARY_PREFIX = ".loss-head-"


@dataclasses.dataclass(frozen=True)
class Origin:
    version: int
    revision: str  # a Hub commit, or the bundled copy's revision
    repo_id: str | None = None
    ref: str | None = None  # the branch or tag that led to the commit

    def __str__(self) -> str:
        return f"version {self.version}, revision {self.revision}" + (f" of {self.repo_id}" if self.repo_id else "")


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(manifest: Mapping[str, Any]) -> str:
    rest = {name: value for name, value in manifest.items() if name != "checksum"}
    return _sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def built_files(repo: Path) -> dict[str, Path]:
    """Returns every file under `build/`, except the bytecode in `__pycache__`, which Python may write there."""
    paths = {path.relative_to(repo).as_posix(): path for path in sorted((repo / "build").rglob("*"))}
    files = {name: path for name, path in paths.items() if path.is_symlink() or not path.is_dir()}
    return {name: path for name, path in files.items() if "__pycache__" not in name.split("/")}


def bundled_files(version: int) -> tuple[Origin, dict[str, bytes]]:
    require_bundled_version(version)
    sources = bundled_sources()
    files = {
        f"build/torch-{backend}/{name}": data
        for backend in packing.BACKENDS
        for name, data in packing.variant_files(sources, backend).items()
    }
    return Origin(version, bundled_revision()), files


def _manifest_of(origin: Origin, files: Mapping[str, bytes]) -> dict[str, Any]:
    manifest = {"format": FORMAT, **dataclasses.asdict(origin)}
    manifest["files"] = {name: _sha256(data) for name, data in sorted(files.items())}
    return manifest | {"checksum": _checksum(manifest)}


def _read_manifest(path: Path) -> tuple[Origin, dict[str, str]]:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise LoadError(f"{path} has format {manifest['format']!r}, and this loss-head reads format {FORMAT}")
        origin = Origin(*(manifest[field.name] for field in dataclasses.fields(Origin)))
        if manifest["checksum"] != _checksum(manifest):
            raise LoadError(f"{path} was altered: it says {origin}, but does not match its checksum")
        return origin, dict(manifest["files"])
    except (FileNotFoundError, NotADirectoryError) as error:
        raise LoadError(f"{path} is missing. `loss-head snapshot DIR` makes a snapshot") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LoadError(f"{path} cannot be read ({describe(error)})") from error


def _fault(path: Path | None, digest: str | None) -> str | None:
    if path is None:
        return "is missing"
    if digest is None:
        return "was added"
    try:
        return None if _sha256(path.read_bytes()) == digest else "was altered"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def verify_snapshot(folder: Path, version: int | None) -> Origin:
    """Checks a snapshot against its manifest without running any of its code."""
    origin, digests = _read_manifest(folder / MANIFEST)
    if version is not None and origin.version != version:
        raise LoadError(f"the snapshot {folder} is version {origin.version} of the kernels, not version {version}")
    paths = built_files(folder)
    names = sorted(digests.keys() | paths.keys())
    faults = [f"{name} {fault}" for name in names if (fault := _fault(paths.get(name), digests.get(name)))]
    if faults:
        more = f", and {len(faults) - _FAULTS_NAMED} more" if len(faults) > _FAULTS_NAMED else ""
        raise LoadError(f"the snapshot {folder} is damaged: {', '.join(faults[:_FAULTS_NAMED])}{more}")
    return origin


def require_vacant(folder: Path) -> None:
    """Jobs may be running from an older snapshot, so none is ever replaced. A killed attempt's files do not count."""
    if folder.is_dir() and all(path.name.startswith(_TEMPORARY_PREFIX) for path in folder.iterdir()):
        return
    if folder.exists():
        raise LoadError(f"{folder} exists and is not an empty folder; name a new one")


def write_snapshot(folder: Path, origin: Origin, files: Mapping[str, bytes]) -> None:
    """Writes and verifies the snapshot in a temporary folder, then renames it, so no job sees a partial one."""
    manifest = json.dumps(_manifest_of(origin, files), indent=2) + "\n"
    folder.parent.mkdir(parents=True, exist_ok=True)
    exists = folder.is_dir()  # An existing folder is kept, because it may be a mount point or the working folder.
    with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=folder if exists else folder.parent) as temporary:
        staged = Path(temporary) / "snapshot"  # Other users could not read the temporary folder itself.
        packing.write_files(staged, {**files, MANIFEST: manifest.encode()})
        verify_snapshot(staged, origin.version)
        require_vacant(folder)
        if exists:
            for name in ("build", MANIFEST):  # The manifest goes last, because it is what makes the folder a snapshot.
                (staged / name).rename(folder / name)
        else:
            staged.rename(folder)


def require_revision(folder: Path, origin: Origin, revision: str | None) -> None:
    if revision is not None and revision != origin.ref and not abbreviates(revision, origin.revision):
        raise LoadError(f"the snapshot {folder} is revision {origin.revision}, not revision {revision}")


def open_snapshot(folder: Path, version: int, revision: str | None) -> Found:
    origin = verify_snapshot(folder, version)
    require_revision(folder, origin, revision)
    return Found(Build.checked(variant_in(folder), version).imported(), "snapshot", origin.revision)
