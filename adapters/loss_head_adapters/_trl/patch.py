"""`patch_trl`, and what it would serve.

These functions import the rest of this folder late, because that imports torch's compiler, which takes seconds.
"""

from __future__ import annotations

import sys
from typing import Any

from .._common.errors import LoadError, warn_at_caller
from .._idle import trl_bases
from .._patch import Patch


def patch_trl(
    repo_id: str | None = None,
    *,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    **load_options: Any,
) -> Patch:
    """Gives TRL's trainers this head, whether they are built already or not.

    Args:
        memory_budget: Bytes of scratch for each call of the head, or "auto", as in `linear_logprobs`.
        grad_samples: Samples the gradient of the hidden states, as in `linear_logprobs`. Distillation stays exact.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: TRL is missing, or its private functions differ from those we know. Nothing is patched then.
    """
    from .install import install
    from .releases import KNOWN, checked_release

    release = checked_release()
    if not release.is_tested:
        same = "the functions that the patch replaces take the same parameters"
        warn_at_caller(f"patch_trl knows TRL {KNOWN}. TRL {release.version} is untested, but {same}", UserWarning)
    patch = Patch(repo_id, memory_budget, load_options, grad_samples)
    install(patch, release)
    return patch


def release_fault() -> str | None:
    """Returns why `patch_trl` would refuse the installed TRL, or None. It loads no kernels."""
    from .releases import checked_release

    try:
        checked_release()
    except LoadError as error:
        return str(error).removesuffix(". Nothing was patched")
    return None


def has_fused_head() -> bool:
    """Returns whether the installed TRL's trainers have a head of their own, in a release that we refuse too."""
    from .releases import _numbers

    return _numbers(getattr(sys.modules["trl"], "__version__", "")) >= (1, 15)


def serves(trainer_class: type) -> bool:
    """Returns whether the class is, or derives from, a trainer that `patch_trl` serves in the installed release."""
    bases = trl_bases(trainer_class)
    return bool(bases) and any(f"{name}Trainer" in bases for name in served_trainers())


def served_trainers() -> list[str]:
    """Returns their names, without "Trainer". A release that `patch_trl` refuses has none."""
    from .releases import checked_release

    try:
        return checked_release().trainer_names
    except LoadError:
        return []
