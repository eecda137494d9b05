"""`patch_trl`, and what it would serve.

These functions import the rest of this folder late, because that imports torch's compiler, which takes seconds.
"""

from __future__ import annotations

from typing import Any

from .._patching.integration import Integration, release_numbers
from .._patching.patch import Patch
from .._patching.seams import Seam
from .._transformers.idle import trl_bases


def _seams() -> list[Seam]:
    from .releases import installed_release

    return installed_release(TRL.version).required_seams


TRL = Integration("TRL", "trl", "trl", "patch_trl", "0.24 to 1.14 and 1.17.1 to 1.21", _seams)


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
    patch = TRL.new_patch(repo_id, memory_budget, load_options, grad_samples)
    from .install import install
    from .releases import installed_release

    install(patch, installed_release(TRL.version))
    return patch


def has_fused_head() -> bool:
    """Returns whether the installed TRL's trainers have a head of their own, in a release that we refuse too."""
    return release_numbers(TRL.version) >= (1, 15)


def serves(trainer_class: type) -> bool:
    """Returns whether the class is, or derives from, a trainer that `patch_trl` serves in the installed release."""
    bases = trl_bases(trainer_class)
    return bool(bases) and any(f"{name}Trainer" in bases for name in served_trainers())


def served_trainers() -> list[str]:
    """Returns their names, without "Trainer". A release that `patch_trl` refuses has none."""
    from .releases import installed_release

    return [] if TRL.fault() else installed_release(TRL.version).trainer_names
