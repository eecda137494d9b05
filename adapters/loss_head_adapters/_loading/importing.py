"""Imports a build from its source files.

The digests cover the source alone. Python would prefer the bytecode in `__pycache__`, which nothing has checked.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from . import packing


class _SourceLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _SubmoduleFinder:
    """Finds the submodules of our builds and nothing else. It stays installed, since a build imports Triton late."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not (path and name.startswith(packing.ID_PREFIX)):
            return None
        return FileFinder(path[0], (_SourceLoader, [".py"])).find_spec(name)


def import_build(name: str, folder: Path) -> ModuleType:
    """Imports the folder as the package `name`, through `kernels` if possible, and otherwise by its path.

    `kernels` comes first because its `get_kernel` refuses a build that other code has imported.
    """
    if _SubmoduleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _SubmoduleFinder)
    loader = _SourceLoader(name, str(folder / "__init__.py"))
    with contextlib.suppress(Exception):
        # A release without `get_loaded_kernels` ignores the build's id, so this import must fail there.
        from kernels import get_loaded_kernels, get_local_kernel  # noqa: F401

        # `kernels` gives `__init__.py` Python's usual loader, so that loader must arrive at the code of the source.
        if SourceFileLoader(name, loader.path).get_code(name) == loader.get_code(name):
            return get_local_kernel(folder)
    forget(name)
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def forget(package: str) -> None:
    """Removes what a failed import has left, so that the next attempt starts afresh."""
    for name in [name for name in list(sys.modules) if name.partition(".")[0] == package]:
        del sys.modules[name]
