"""When `loss-head run` patches torchtitan."""

from __future__ import annotations

import functools
from typing import Any

from .. import _torchtitan
from .._patch import replace
from .patcher import Patcher

_fault = functools.cache(_torchtitan.release_fault)


def hook_trainers(module: Any, patcher: Patcher) -> None:
    """Patches once a Trainer is built, since it has then chosen its device and applied its overrides.

    It looks again when training starts, because a subclass may skip `__init__`, or the program may patch after it.
    """

    def build(theirs: Any, /, *args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        _patch(patcher)

    def train(theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        _patch(patcher)
        return theirs(*args, **kwargs)

    replace(module.Trainer, "__init__", build, lambda: True)
    replace(module.Trainer, "train", train, lambda: True)


def _patch(patcher: Patcher) -> None:
    patcher.ensure_unless(_fault(), _torchtitan.patch_torchtitan, _torchtitan.active_patches())
