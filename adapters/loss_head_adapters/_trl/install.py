"""Puts our replacements in the place of TRL's functions, and says why a trainer has passed them by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from transformers import Trainer

from .._patching.compiling import eager_unless_fullgraph
from .._patching.patch import Patch
from .._patching.seams import first_difference, with_real_logits
from .._transformers import idle
from .._transformers.trainer import wrap_steps
from .adapted_heads import adopting, adopting_at_start, check_adapter, watching_the_adapter
from .heads import Heads
from .releases import Release
from .trainers import SFT, LogitReader, ModelHeads

_LINEAR_HEADS = (Heads.logprobs, Heads.chunked_loss, Heads.divergence, Heads.divergence_loss)


def install(patch: Patch, release: Release) -> None:
    heads = Heads(patch)
    for seam in release.head_seams:
        if seam.ours is not None:
            ours = seam.fitted(MethodType(seam.ours, heads), heads.run_stock)
            patch.replace(*seam.owner_and_name(), eager_unless_fullgraph(ours) if seam.ours in _LINEAR_HEADS else ours)
    for seam in release.head_checks():
        patch.replace(*seam.owner_and_name(), adopting(patch))
    for method in ("train", "evaluation_loop") if release.head_users else ():
        patch.replace(Trainer, method, adopting_at_start)
    if release.head_users:
        patch.replace(Trainer, "train", watching_the_adapter)
    _serve_once_imported(patch, list(release.logit_readers))
    wrap_steps(patch)
    idle.watch(patch, functools.partial(_idle_cause, release))


def _serve_once_imported(patch: Patch, waiting: list[LogitReader]) -> None:
    """Replaces the functions of the trainers that are imported now, and of any other when a trainer is next built.

    We do not import them ourselves, because TRL warns of its experimental trainers and some need further packages.
    """

    heads = ModelHeads(patch)

    def serve() -> None:
        for reader in list(waiting):
            if seams := reader.seams():
                waiting.remove(reader)
                for seam in () if first_difference(seams) else seams:  # The idle check reports a difference.
                    seam.install(patch, heads, with_real_logits)

    def build(theirs: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        theirs(*args, **kwargs)
        serve()

    serve()
    patch.replace(Trainer, "__init__", build)


def _idle_cause(release: Release, patch: Patch, trainer: Any) -> str:
    check_adapter(trainer)
    if idle.is_from_trl(trainer) and (option := _option_for_logits(trainer)):
        return f"{option} makes it compute the loss from full logits. Leave that out, and patch_trl can serve it"
    if not idle.is_from_trl(trainer):
        return "patch_trl serves only TRL's trainers. Use patch_transformers(model)"
    bases = {base.__name__ for base in type(trainer).__mro__}
    if SFT in release.logit_readers and "SFTTrainer" in bases and trainer.args.use_liger_kernel:
        return "use_liger_kernel gives it Liger's loss. Leave that out, and patch_trl can serve it"
    for reader in release.logit_readers:
        if f"{reader.name}Trainer" in bases and (difference := first_difference(reader.seams())):
            return f"in TRL {release.version} this trainer differs from the one that patch_trl knows: {difference}"
    *names, last = release.trainer_names
    return (
        f"it computes the loss from full logits. In TRL {release.version}, patch_trl serves TRL's losses in the "
        f"{', '.join(names)} and {last} trainers, and patch_transformers(model) serves a loss from logits"
    )


def _option_for_logits(trainer: Any) -> str | None:
    if callable(getattr(trainer, "compute_loss_func", None)):  # TRL also stores a string there, as a flag.
        return "compute_loss_func"
    return None if getattr(trainer, "label_smoother", None) is None else "label_smoothing_factor"
