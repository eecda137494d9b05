"""Puts our replacements in the place of TRL's functions, and says why a trainer has passed them by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from transformers import Trainer

from .._patching.compiling import eager_unless_fullgraph
from .._patching.patch import Patch
from .._transformers import idle
from .._transformers.trainer import wrap_steps
from .adapted_heads import adopting, adopting_at_start, check_adapter, watching_the_adapter
from .heads import Heads
from .releases import Release
from .trainers import LogitReaders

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
    readers = LogitReaders(patch, release.fused)

    def build(theirs: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        readers.wrap_imported()
        theirs(*args, **kwargs)

    readers.wrap_imported()
    patch.replace(Trainer, "__init__", build)
    wrap_steps(patch)
    idle.watch(patch, functools.partial(_idle_cause, release))


def _idle_cause(release: Release, patch: Patch, trainer: Any) -> str:
    check_adapter(trainer)
    if not idle.is_from_trl(trainer):
        return "patch_trl serves only TRL's trainers. Use patch_transformers(model)"
    if release.fused and (option := _option_for_logits(trainer)):
        return f"{option} makes it compute the loss from full logits. Leave that out, and patch_trl can serve it"
    if release.unknown_head is not None:
        return f"{release.unknown_head}. Only its trainers that read logits are served"
    if trainer.args.use_liger_kernel:
        return "use_liger_kernel gives it Liger's loss. Leave that out, and patch_trl can serve it"
    return patch.step.declined or (
        "it takes its loss outside the methods that patch_trl knows. "
        "If that loss reads the model's logits, patch_transformers(model) serves it"
    )


def _option_for_logits(trainer: Any) -> str | None:
    if callable(getattr(trainer, "compute_loss_func", None)):  # TRL also stores a string there, as a flag.
        return "compute_loss_func"
    return None if getattr(trainer, "label_smoother", None) is None else "label_smoothing_factor"
