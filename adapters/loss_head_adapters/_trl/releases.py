"""The releases of TRL that we know, and the seams of each."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from .._common.errors import LoadError
from .._patching.integration import release_numbers
from .._patching.seams import Seam, first_difference
from .heads import Heads

_UTILS = "trl.trainer.utils"
_SFT, _GRPO, _DISTILLATION = (f"trl.trainer.{name}_trainer" for name in ("sft", "grpo", "distillation"))
_FROM_1_21 = ("vocab_size",)

_FUSED_HEAD = (
    Seam(_UTILS, "_ChunkedLogProbFunction", Heads.logprobs, "add_fused_lm_head", optional=_FROM_1_21),
    Seam(_UTILS, "_use_triton", Heads.drops_ignored_rows, "add_fused_lm_head"),
    Seam(_UTILS, "_fused_logprob_entropy", Heads.from_logits, "selective_log_softmax"),
    Seam(_UTILS, "_supports_trl_loss_kernel", Heads.takes_logits),
    Seam(_UTILS, "maybe_gather_lm_head_ctx", None),
    Seam("trl.kernels.chunked_logprob", "_use_triton", None),
    Seam(_SFT, "SFTTrainer.compute_loss", Heads.sft_loss),
    Seam(_GRPO, "GRPOTrainer.compute_loss", Heads.grpo_loss),
    Seam(_DISTILLATION, "ChunkedDivergenceFunction", Heads.divergence, optional=_FROM_1_21),
    Seam(
        _DISTILLATION,
        "_chunked_divergence_loss",
        Heads.divergence_loss,
        "DistillationTrainer._compute_loss",
        optional=_FROM_1_21,
    ),
)
_CHUNKED_NLL = Seam(_SFT, "_chunked_cross_entropy_loss", Heads.chunked_loss, "_patch_chunked_ce_lm_head")
_HEAD_USERS = "SFT", "DPO", "KTO", "GRPO", "RLOO", "AsyncGRPO", "Distillation"


class Release(NamedTuple):
    version: str
    head_seams: list[Seam]  # These lead to a head of TRL's own, and `Heads` replaces them.
    head_users: tuple[str, ...]  # The trainers that call that head, if we serve it.
    fused: tuple[str, ...]  # The classes whose own methods never read logits.
    unknown_head: str | None  # This says how TRL's head differs from the one that we know, if it does.

    def head_checks(self) -> list[Seam]:
        """Returns where the users of TRL's head ask whether a model is PEFT's, just before they refuse an adapter."""
        files = (f"trl.trainer.{name.lower()}_trainer" for name in self.head_users if name != "AsyncGRPO")
        seams = (Seam(file, "is_peft_model", None) for file in files)
        return [seam for seam in seams if first_difference([seam]) is None]


def installed_release(version: str) -> Release:
    if release_numbers(version) < (0, 24):
        raise LoadError("is older")
    importlib.import_module(_UTILS)
    users: tuple[str, ...] = ("SFT",)
    if release_numbers(version) >= (1, 15):
        # TRL has a kernel for logits only where it has Triton.
        has_triton = importlib.import_module("transformers.utils").is_triton_available()
        seams = [seam for seam in _FUSED_HEAD if has_triton or seam.ours is not Heads.from_logits]
        users, fused = _HEAD_USERS, tuple(f"{name}Trainer" for name in _HEAD_USERS)
    else:
        has_chunked_nll = hasattr(importlib.import_module(_SFT), "_patch_chunked_ce_lm_head")
        seams, fused = [_CHUNKED_NLL] if has_chunked_nll else [], ()
    if (difference := first_difference(seams)) is not None:
        return Release(version, [], (), fused, f"the fused head of TRL {version} is not one that we know: {difference}")
    return Release(version, seams, users if seams else (), fused, None)
