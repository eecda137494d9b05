"""When `loss-head run` patches torchtitan."""

from __future__ import annotations

from typing import Any

from .._patching.replacing import replace
from .._torchtitan import TORCHTITAN, patch_torchtitan
from .patcher import Patcher


def hook_trainers(module: Any, patcher: Patcher) -> None:
    """Patches once a Trainer is built, since it has then chosen its device and applied its overrides.

    It looks again when training starts, because a subclass may skip `__init__`, or the program may patch after it.
    """

    def build(theirs: Any, /, *args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        patcher.ensure_library(TORCHTITAN, patch_torchtitan)

    def train(theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        patcher.ensure_library(TORCHTITAN, patch_torchtitan)
        return theirs(*args, **kwargs)

    replace(module.Trainer, "__init__", build, lambda: True)
    replace(module.Trainer, "train", train, lambda: True)
