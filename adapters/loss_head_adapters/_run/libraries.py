"""The libraries that `loss-head run` patches and `loss-head doctor` lists. A new library is one more entry here."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .. import _megatron, _torchtitan, _trl, _verl
from .._common.errors import describe
from . import megatron, torchtitan, trainers, verl
from .patcher import Patcher


class Library(NamedTuple):
    """A library that an adapter serves.

    Attributes:
        distribution: The name by which pip knows it.
        adapter: The name of the function that serves it.
        release_fault: Imports the library, and says why the adapter refuses this release, if it does.
        module: A module that the program imports before it can use the library.
        hook: Gets that module, and makes the library's first use call `Patcher.ensure`. It must load no kernels,
            because launchers and dataloader workers import the same modules as the ranks that train.
        served_trainers: Names them, where the adapter serves only some of a release's trainers.
    """

    distribution: str
    adapter: str
    release_fault: Callable[[], str | None]
    module: str
    hook: Callable[[Any, Patcher], None]
    served_trainers: Callable[[], list[str]] = list


def _trainer_fault() -> str | None:
    try:
        importlib.import_module("transformers.trainer")
    except ImportError as error:
        return f"its Trainer does not import ({describe(error)})"
    return None


_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
LIBRARIES = (
    Library("transformers", "patch_transformers", _trainer_fault, "transformers.trainer", trainers.hook_runs),
    Library(
        "trl", "patch_trl", _trl.release_fault, "transformers.trainer", trainers.hook_construction, _trl.served_trainers
    ),
    Library("megatron-core", "patch_megatron", _megatron.release_fault, _LANGUAGE_MODULE, megatron.hook_models),
    Library(
        "torchtitan", "patch_torchtitan", _torchtitan.release_fault, "torchtitan.trainer", torchtitan.hook_trainers
    ),
    Library("verl", "patch_verl", _verl.release_fault, "verl", verl.hook_engines),
)
_patchers: list[Patcher] = []


def on_import(module: ModuleType, options: dict[str, Any]) -> None:
    """Hooks the libraries of a module that the program has just imported. `sitecustomize` calls it."""
    if not _patchers:
        _patchers.append(Patcher(options))
    for library in LIBRARIES:
        if library.module == module.__name__:
            library.hook(module, _patchers[0])
