"""`patch_trl`, and what it would serve.

These functions import the rest of this folder late, because that imports torch's compiler, which takes seconds.
"""

from __future__ import annotations

from typing import Any

from .._patching.integration import Integration
from .._patching.patch import Patch
from .._patching.seams import Seam
from .._transformers.idle import trl_bases


def _seams() -> list[Seam]:
    from .releases import installed_release

    installed_release(TRL.version)  # This raises for a release that is too old. Any other has logits to serve.
    return []


TRL = Integration("TRL", "trl", "trl", "patch_trl", "0.24 to 1.21", _seams)


def patch_trl(
    repo_id: str | None = None,
    **options: Any,
) -> Patch:
    """Gives TRL's trainers this head, whether they are built already or not.

    Args:
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.

    Raises:
        LoadError: TRL is missing, or is older than 0.24. Nothing is patched then.
    """
    patch = TRL.new_patch(repo_id, options)
    from .install import install
    from .releases import installed_release

    install(patch, installed_release(TRL.version))
    return patch


def serves(trainer_class: type) -> bool:
    """Returns whether the class is, or derives from, a trainer of TRL's for a model with a language-model head."""
    bases = trl_bases(trainer_class)
    return bool(bases) and not bases & {"RewardTrainer", "PRMTrainer"}


def unknown_head() -> str | None:
    """Says how the fused head of the installed release differs from the one that `patch_trl` serves, if it does."""
    from .releases import installed_release

    return installed_release(TRL.version).unknown_head
