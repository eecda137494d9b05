"""The libraries that `loss-head run` patches and `loss-head doctor` lists. A new library is one more entry here."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from .._megatron import MEGATRON
from .._patching.integration import Integration
from .._torchtitan import TORCHTITAN
from .._transformers import TRANSFORMERS
from .._trl import TRL, unknown_head
from .._verl import VERL
from . import megatron, models, torchtitan, trainers, verl
from .patcher import Patcher
from .recorder import recorder_of


class Library(NamedTuple):
    """A library that an adapter serves, and when `loss-head run` patches it.

    Attributes:
        module: A module that the program imports before it can use the library.
        hook: Gets that module, and makes the library's first use call `Patcher.ensure`. It must load no kernels,
            because launchers and dataloader workers import the same modules as the ranks that train.
        gap: Says what the adapter cannot serve in a release that it takes, if anything.
    """

    integration: Integration
    module: str
    hook: Callable[[Any, Patcher], None]
    gap: Callable[[], str | None] = lambda: None


LIBRARIES = (
    Library(TRANSFORMERS, "transformers.trainer", trainers.hook_runs),
    Library(TRL, "transformers.trainer", trainers.hook_construction, unknown_head),
    Library(MEGATRON, "megatron.core.models.common.language_module.language_module", megatron.hook_models),
    Library(TORCHTITAN, "torchtitan.trainer", torchtitan.hook_trainers),
    Library(VERL, "verl", verl.hook_engines),
)
# Each module that `loss-head run` waits for, with its hook. The first two serve models outside any trainer.
HOOKS = (
    ("torch", models.hook_torch),
    ("transformers.modeling_utils", models.hook_transformers),
    *((library.module, library.hook) for library in LIBRARIES),
)
_patchers: list[Patcher] = []


def on_import(module: ModuleType, options: dict[str, Any]) -> None:
    """Hooks the libraries of a module that the program has just imported. `sitecustomize` calls it."""
    if not _patchers:
        _patchers.append(Patcher(options))
    if (recorder := recorder_of(_patchers[0])) is not None:
        recorder.watch(module)
    for name, hook in HOOKS if recorder is None or recorder.settings.is_patched else ():
        if name == module.__name__:
            hook(module, _patchers[0])
