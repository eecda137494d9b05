"""When `loss-head run` patches Megatron-Core."""

from __future__ import annotations

from typing import Any

import torch

from .._megatron import MEGATRON, patch_megatron
from .._patching.replacing import replace
from .patcher import Patcher


def hook_models(module: Any, patcher: Patcher) -> None:
    """Patches when a model is built, and looks again at each forward, since the program may patch after building."""

    def patched(theirs: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            patcher.ensure_library(MEGATRON, patch_megatron)
        return theirs(*args, **kwargs)

    if not hasattr(module, "LanguageModule"):
        patcher.refused("patch_megatron does not know the models of this Megatron-Core", has_substitute=False)
        return
    for method in ("__init__", "_call_impl"):
        replace(module.LanguageModule, method, patched, lambda: True)
