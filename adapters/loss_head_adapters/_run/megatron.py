"""When `loss-head run` patches Megatron-Core."""

from __future__ import annotations

import functools
from typing import Any

import torch

from .. import _megatron
from .._patch import replace
from .patcher import Patcher

_fault = functools.cache(_megatron.release_fault)


def hook_models(module: Any, patcher: Patcher) -> None:
    """Patches when a model is built, and looks again at each forward, since the program may patch after building."""

    def patched(theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _patch(patcher)
        return theirs(*args, **kwargs)

    if not hasattr(module, "LanguageModule"):
        patcher.refused("patch_megatron does not know the models of this Megatron-Core", has_substitute=False)
        return
    for method in ("__init__", "_call_impl"):
        replace(module.LanguageModule, method, patched, lambda: True)


def _patch(patcher: Patcher) -> None:
    patcher.ensure_unless(_fault(), _megatron.patch_megatron, _megatron.active_patches())
