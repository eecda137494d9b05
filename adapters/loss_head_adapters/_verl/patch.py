"""`patch_verl`: checks that verl's engines are as we know them, and replaces their functions.

These functions import the rest of this folder late, because that imports torch's compiler, which takes seconds.
"""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from .._common.errors import LoadError, describe, warn_at_caller
from .._patch import Patch, replace
from .._seams import Seam, first_difference, with_real_logits
from . import idle

_KNOWN, _KNOWN_NUMBERS = "0.9.1", ["0", "9", "1"]


def patch_verl(
    repo_id: str | None = None,
    *,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    **load_options: Any,
) -> Patch:
    """Gives this head to the FSDP and Megatron engines of this process, whether they are built already or not.

    Args:
        memory_budget: Bytes of scratch for each call of the head, or "auto", as in `linear_logprobs`.
        grad_samples: Samples the gradient of the hidden states, as in `linear_logprobs`.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: verl is missing, or its functions differ from those we know. Nothing is patched then.
    """
    if (fault := release_fault()) is not None:
        raise LoadError(f"{fault}. Nothing was patched")
    version = importlib.import_module("verl").__version__
    if re.findall(r"\d+", version)[:3] != _KNOWN_NUMBERS:
        same = "the functions that the patch replaces take the same parameters"
        warn_at_caller(f"patch_verl knows verl {_KNOWN}. verl {version} is untested, but {same}", UserWarning)
    patch = Patch(repo_id, memory_budget, load_options, grad_samples)
    for seam in _seams():
        if seam.ours is not None:
            is_step = seam.path.endswith(".forward_step")  # The other functions run inside it, on stand-ins for logits.
            decline = functools.partial(idle.run_stock_step, patch) if is_step else with_real_logits
            ours = seam.fitted(functools.partial(seam.ours, patch), decline)
            patch._cleanups.append(replace(*seam.owner_and_name(), ours, lambda: patch._active))
    idle.patches.append(patch)
    patch._cleanups.append(lambda: idle.patches.remove(patch))
    return patch


def active_patches() -> list[Patch]:
    """Returns the results of `patch_verl` that are not undone."""
    return list(idle.patches)


def release_fault() -> str | None:
    """Returns why `patch_verl` would refuse the installed verl, or None. It loads no kernels."""
    # A release that we have never seen may fail in any way, as it is imported or inspected.
    try:
        version = importlib.import_module("verl").__version__
    except Exception as error:
        return f"patch_verl needs verl {_KNOWN}, and verl does not import ({describe(error)})"
    try:
        from .fsdp import CHECKED_SEAMS

        difference = first_difference([*_seams(), *CHECKED_SEAMS])
    except Exception as error:
        difference = describe(error)
    return None if difference is None else f"patch_verl knows verl {_KNOWN}, and verl {version} differs: {difference}"


def _seams() -> list[Seam]:
    from . import fsdp

    seams = [*fsdp.SEAMS, *idle.SEAMS]
    # verl sets this to None where Megatron-Core does not import.
    if getattr(importlib.import_module("verl.workers.engine"), "MegatronEngine", None) is not None:
        from . import megatron

        seams += megatron.SEAMS
    return seams
