"""The trainers that compute their loss from logits. Their own code runs, on the `Logits` of their models.

To serve one more, wrap the method that calls its model, and replace any helper that hands the logits to a kernel.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from .._logits import Head, History
from .._patching.patch import Patch
from .._patching.seams import Seam
from .._transformers.forward import deferring
from .._transformers.models import language_model
from .._transformers.trainer import ASKED, wanting_logits
from . import logit_calls

_Stock = Callable[..., Any]


class LogitReader(NamedTuple):
    name: str  # The class's name, without "Trainer".
    file: str
    unplaced_seams: tuple[Seam, ...]  # These have no module, because TRL has moved its trainers between releases.

    def seams(self) -> list[Seam]:
        """Returns the seams, or none if the program has not imported this trainer."""
        for module in self._modules():
            if hasattr(sys.modules.get(module), f"{self.name}Trainer"):
                return [seam._replace(module=module) for seam in self.unplaced_seams]
        return []

    def is_installed(self) -> bool:
        """Returns whether this release of TRL has the trainer. It looks for the file, because an import would warn."""
        site = Path(sys.modules["trl"].__path__[0]).parent
        return any(site.joinpath(*module.split(".")).with_suffix(".py").is_file() for module in self._modules())

    def _modules(self) -> tuple[str, str]:
        return f"trl.experimental.{self.file}.{self.file}_trainer", f"trl.trainer.{self.file}_trainer"


class ModelHeads:
    """What one patch knows of the head of each model that a trainer has called."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self._heads: weakref.WeakKeyDictionary[nn.Module, Head] = weakref.WeakKeyDictionary()

    def run(self, call: Callable[[], Any], *models: nn.Module, expected: History | None = None) -> Any:
        """Runs a trainer's method, in which these models return `Logits`. It is `expected` to read them so."""
        if wanting_logits:
            self.patch.decline(ASKED, warn=False)
            return call()
        if any(language_model(model) is None for model in models):
            self.patch.decline("the trainer's model is no transformers model with a language-model head")
            return call()
        with contextlib.ExitStack() as stack:
            for model in models:
                stack.enter_context(
                    deferring(model, self._heads.setdefault(model, Head(self.patch, expected=expected)))
                )
            return call()


def _sft_loss(heads: ModelHeads, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(theirs, trainer, model, *args, **kwargs)
    has_own_head = trainer.args.loss_type == "chunked_nll" or trainer.args.use_liger_kernel
    # It logs the entropy and the accuracy.
    metrics = History(outputs=frozenset({"entropy"}), top_k=int(heads.patch.loaded.kernels.takes("top_k")))
    return call() if has_own_head else heads.run(call, model, expected=metrics)


def _gkd_loss(heads: ModelHeads, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(theirs, trainer, model, *args, **kwargs)
    return call() if getattr(trainer, "use_liger_gkd_loss", False) else heads.run(call, model, trainer.teacher_model)


def _preference_loss(heads: ModelHeads, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """It takes a cross entropy of the chosen half and the logprobs of both, and logs the mean logit."""
    reads = History(outputs=frozenset({"mean_logits"}), learns=True, has_pieces=True, has_two_labels=True)
    return heads.run(partial(theirs, trainer, model, *args, **kwargs), model, expected=reads)


def _online_dpo_logprobs(heads: ModelHeads, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    return heads.run(partial(theirs, trainer, model, *args, **kwargs), model)


def _preference_trainer(name: str) -> LogitReader:
    seams = (
        Seam("", f"{name}Trainer.get_batch_loss_metrics", _preference_loss, uses=("concatenated_forward",)),
        Seam(
            "", "selective_log_softmax", logit_calls.selective_log_softmax, f"{name}Trainer.get_batch_logps", further=()
        ),
    )
    return LogitReader(name, name.lower(), seams)


_SFT_SEAMS = (
    Seam("", "SFTTrainer.compute_loss", _sft_loss),
    Seam("", "entropy_from_logits", logit_calls.entropy_from_logits, "SFTTrainer.compute_loss"),
    Seam("", "selective_log_softmax", logit_calls.selective_log_softmax, "dft_loss"),
)
_GKD_SEAMS = (
    Seam("", "GKDTrainer.compute_loss", _gkd_loss),
    Seam(
        "",
        "GKDTrainer.generalized_jsd_loss",
        logit_calls.generalized_jsd_loss,
        "GKDTrainer.compute_loss",
        further=("num_items_in_batch",),
    ),
)
_ONLINE_DPO_SEAM = Seam("", "OnlineDPOTrainer._forward", _online_dpo_logprobs)

SFT = LogitReader("SFT", "sft", _SFT_SEAMS)  # From TRL 1.15 on, SFT has a fused head instead.
EXPERIMENTAL = (
    LogitReader("GKD", "gkd", _GKD_SEAMS),
    _preference_trainer("ORPO"),
    _preference_trainer("CPO"),
    LogitReader("OnlineDPO", "online_dpo", (_ONLINE_DPO_SEAM,)),  # TRL 1.21 has dropped it.
)
