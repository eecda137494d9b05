"""`patch_torchtitan`, and the handle that it shares with the override."""

from __future__ import annotations

import importlib
from typing import Any

from .._common.errors import check_flags
from .._patching.integration import Integration
from .._patching.patch import Patch
from .._patching.seams import Seam
from . import idle
from .head import SEAMS, Head


def _seams() -> list[Seam]:
    importlib.import_module("torchtitan.trainer")  # This fails beside a torch that does not suit the release.
    return [*SEAMS, *idle.SEAMS]


TORCHTITAN = Integration("torchtitan", "torchtitan", "torchtitan", "patch_torchtitan", "0.3 and 0.4", _seams)


def patch_torchtitan(
    repo_id: str | None = None,
    *,
    skip_ignored: bool = False,
    **options: Any,
) -> Patch:
    """Gives every `ChunkedLossWrapper` of torchtitan's this head, whether it is built already or not.

    Args:
        skip_ignored: Ignored tokens cost no GEMM time, for one host sync in each call outside a CUDA graph.
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.

    Raises:
        LoadError: torchtitan is missing, or its methods differ from those we know. Nothing is patched then.
    """
    head = new_head(repo_id, skip_ignored=skip_ignored, **options)
    from torchtitan.components.loss import ChunkedLossWrapper

    head.patch.replace(ChunkedLossWrapper, "__call__", head.call)
    return head.patch


def new_head(
    repo_id: str | None = None,
    *,
    skip_ignored: bool = False,
    **options: Any,
) -> Head:
    """Loads the kernels and starts the idle check, but changes no loss. It takes `patch_torchtitan`'s arguments."""
    check_flags(skip_ignored=skip_ignored)
    patch = TORCHTITAN.new_patch(repo_id, options)
    idle.watch(patch)
    return Head(patch, skip_ignored)
