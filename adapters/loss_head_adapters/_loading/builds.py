"""Checks and imports one built variant on the disk, or the copy that pip installed. Nothing here makes a request."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import re
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

import torch
from torch.utils._pytree import SUPPORTED_NODES

from .._common.errors import LoadError, describe
from .._common.functions import FUNCTIONS
from . import packing
from .importing import forget, import_build

Source = Literal["snapshot", "hub", "cache", "bundled"]

# Without this lock, a thread could find in `sys.modules` a build that another thread is still importing.
_importing = threading.Lock()


class DamagedBuildError(LoadError):
    """A build's files are not those that its metadata lists."""


class Found(NamedTuple):
    module: ModuleType
    source: Source
    revision: str


def is_commit(revision: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision) is not None


def abbreviates(revision: str, commit: str) -> bool:
    return revision == commit or (len(revision) >= 7 and is_commit(commit) and commit.startswith(revision))


def torch_backend() -> str:
    """Returns the backend that this torch was built for, whether or not such a GPU is present."""
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip, "xpu": getattr(torch.version, "xpu", None)}
    return next((name for name, version in builds.items() if version), "cpu")


def variant_name() -> str:
    return f"torch-{torch_backend()}"


def variant_in(repo: Path) -> Path:
    return repo / "build" / variant_name()


def _check_files(variant: Path, digests: dict[str, str], algorithm: str) -> None:
    for name, digest in digests.items():
        if packing.digest_of((variant / name).read_bytes(), algorithm) != digest:
            raise DamagedBuildError(f"{variant / name} was altered")
    # Python could import a file that has no digest in place of one that has.
    suffixes = tuple(importlib.machinery.all_suffixes())
    for path in sorted(variant.rglob("*")):
        is_module = path.name.endswith(suffixes) and path.parent.name != "__pycache__"
        if is_module and path.relative_to(variant).as_posix() not in digests:
            raise DamagedBuildError(f"{path} was added")


@dataclasses.dataclass(frozen=True)
class Build:
    """A variant whose files match its metadata."""

    folder: Path
    id: str
    digests: dict[str, str]

    @classmethod
    def checked(cls, folder: Path, version: int) -> Build:
        path = folder / "metadata.json"
        try:
            metadata = json.loads(path.read_bytes())
            build = cls(folder, metadata["id"], dict(metadata["digest"]["files"]))
            if metadata["name"] != packing.NAME:
                raise LoadError(f"{folder} holds the kernel {metadata['name']!r}, not {packing.NAME}")
            if metadata["version"] != version:
                raise LoadError(f"{folder} holds version {metadata['version']} of the kernels, not version {version}")
            if metadata.get("kernel-depends"):
                raise LoadError(f"{folder} would fetch code from other repositories")
            _check_files(folder, build.digests, metadata["digest"]["algorithm"])
        except FileNotFoundError as error:
            raise DamagedBuildError(f"{error.filename} is missing") from error
        except OSError as error:
            raise LoadError(f"{error.filename} cannot be read: {error.strerror}") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedBuildError(f"{path} is not a build's metadata with digests ({describe(error)})") from error
        return build

    def imported(self) -> ModuleType:
        """Imports the build only once in a process, because a second import would replace the ops of the first."""
        with _importing:
            try:
                module = sys.modules.get(self.id) or import_build(self.id, self.folder)
            except Exception as error:
                forget(self.id)
                raise LoadError(f"{self.folder} could not be imported ({describe(error)})") from error
            if vars(module).setdefault("_loaded_digests", self._digests_of(module)) != self.digests:
                raise LoadError(f"{self.folder} differs from {module.__file__}, which is loaded under the same id")
            _register_results(module)
        if lacking := [name for name in FUNCTIONS if not hasattr(module, name)]:
            raise LoadError(f"{self.folder} lacks {', '.join(lacking)}")
        return module

    def _digests_of(self, module: ModuleType) -> dict[str, str] | None:
        try:
            metadata = Path(str(module.__file__)).with_name("metadata.json")
            return dict(json.loads(metadata.read_bytes())["digest"]["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _register_results(module: ModuleType) -> None:
    """Makes pytrees of the results of a build that does not do so itself.

    Otherwise DDP with a static graph would miss their tensors, and would not average the gradients.
    """
    for name in ("TokenScores", "CrossEntropy", "Divergence"):
        cls = getattr(module, name, None)
        if cls is not None and cls not in SUPPORTED_NODES:
            torch.export.register_dataclass(cls, serialized_type_name=f"{module.__name__}.{name}")


def bundled_sources() -> dict[str, bytes]:
    spec = importlib.util.find_spec("loss_head")
    if spec is None or spec.origin is None:
        raise LoadError("the package loss_head is not installed beside loss_head_adapters; install loss-head again")
    return packing.read_sources(Path(spec.origin).parent)


@functools.cache
def bundled_revision() -> str:
    return f"bundled-{packing.fingerprint(bundled_sources())}"


def require_bundled_version(version: int) -> None:
    if version != packing.VERSION:
        raise LoadError(f"the bundled copy is version {packing.VERSION} of the kernels, not version {version}")


def open_bundled(version: int) -> Found:
    require_bundled_version(version)
    revision = bundled_revision()
    return Found(importlib.import_module("loss_head"), "bundled", revision)
