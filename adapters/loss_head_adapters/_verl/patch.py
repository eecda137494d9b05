"""`patch_verl`: checks that verl's engines are as we know them, and replaces their functions.

These functions import the rest of this folder late, because that imports torch's compiler, which takes seconds.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

from .._patching.integration import Integration
from .._patching.patch import Patch
from .._patching.seams import Seam, with_real_logits
from . import idle


def _replaced_seams() -> list[Seam]:
    from . import fsdp

    seams = [*fsdp.SEAMS, *idle.SEAMS]
    # verl sets this to None where Megatron-Core does not import.
    if getattr(importlib.import_module("verl.workers.engine"), "MegatronEngine", None) is not None:
        from . import megatron

        seams += megatron.SEAMS
    return seams


def _seams() -> list[Seam]:
    from .fsdp import CHECKED_SEAMS

    return [*_replaced_seams(), *CHECKED_SEAMS]


VERL = Integration("verl", "verl", "verl", "patch_verl", "0.9.1", _seams)


def patch_verl(
    repo_id: str | None = None,
    **options: Any,
) -> Patch:
    """Gives this head to the FSDP and Megatron engines of this process, whether they are built already or not.

    Args:
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.

    Raises:
        LoadError: verl is missing, or its functions differ from those we know. Nothing is patched then.
    """
    patch = VERL.new_patch(repo_id, options)
    for seam in _replaced_seams():
        if seam.ours is not None:
            is_step = seam.path.endswith(".forward_step")  # The other functions run inside it.
            seam.install(patch, patch, functools.partial(idle.run_stock_step, patch) if is_step else with_real_logits)
    return patch
