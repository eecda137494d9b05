"""The trainers that compute their loss from logits. Their own code runs, on stand-ins for those logits.

To serve one more, wrap the method that calls its model, and list the calls that the method makes on the logits.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

from .._patch import Patch
from .._seams import Seam
from .._transformers.lazy_logits import Operations, real
from .._transformers.models import language_model
from .._transformers.patch import _wanting_logits
from .._transformers.smoothing import with_smoothing_served
from .._transformers.stand_ins import stand_in_logits, with_readable_outputs
from .._transformers.trainer import ASKED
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


def on_real_logits(why: str, theirs: _Stock, /, *args: Any, **kwargs: Any) -> Any:
    """Declines a call that sets a parameter which we do not know. Making a stand-in real counts it, and warns."""
    args, kwargs = real((args, kwargs), why)
    return theirs(*args, **kwargs)


def _on_stand_ins(patch: Patch, call: Callable[[], Any], operations: Operations, *models: nn.Module) -> Any:
    """Runs a trainer's method. If that returns the model's outputs too, their logits are computed when read."""
    if _wanting_logits:
        patch._count_declined(ASKED)
        return call()
    if any(language_model(model) is None for model in models):
        patch._decline("the trainer's model is no transformers model with a language-model head")
        return call()
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(stand_in_logits(model, patch, operations))
        result = call()
    return with_readable_outputs(result)


def _sft_loss(patch: Patch, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call: Callable[[], Any] = partial(theirs, trainer, model, *args, **kwargs)
    loss_type = trainer.args.loss_type
    if (
        loss_type == "chunked_nll"
        or trainer.args.use_liger_kernel
        or (trainer.compute_loss_func and loss_type != "dft")
    ):
        return call()
    if type(trainer.label_smoother) is LabelSmoother and not _wanting_logits:
        call = partial(with_smoothing_served, call, trainer, model, patch)
    return _on_stand_ins(patch, call, {"argmax": logit_calls.argmax}, model)


def _gkd_loss(patch: Patch, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = partial(theirs, trainer, model, *args, **kwargs)
    if getattr(trainer, "use_liger_gkd_loss", False):
        return call()
    return _on_stand_ins(patch, call, {}, model, trainer.teacher_model)


def _preference_loss(patch: Patch, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    operations: Operations = {"cross_entropy": logit_calls.cross_entropy, "mean": logit_calls.mean}
    return _on_stand_ins(patch, partial(theirs, trainer, model, *args, **kwargs), operations, model)


def _online_dpo_logprobs(patch: Patch, theirs: _Stock, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    operations = {"log_softmax": logit_calls.log_softmax}
    return _on_stand_ins(patch, partial(theirs, trainer, model, *args, **kwargs), operations, model)


def _preference_trainer(name: str) -> LogitReader:
    seams = (
        Seam("", f"{name}Trainer.get_batch_loss_metrics", _preference_loss, uses=("concatenated_forward",)),
        Seam(
            "", "selective_log_softmax", logit_calls.selective_log_softmax, f"{name}Trainer.get_batch_logps", further=()
        ),
    )
    return LogitReader(name, name.lower(), seams)


_SFT_SEAMS = (
    Seam("", "SFTTrainer.compute_loss", _sft_loss, uses=("argmax",)),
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
_ONLINE_DPO_SEAM = Seam("", "OnlineDPOTrainer._forward", _online_dpo_logprobs, uses=("log_softmax", "take_along_dim"))

SFT = LogitReader("SFT", "sft", _SFT_SEAMS)  # From TRL 1.15 on, SFT has a fused head instead.
EXPERIMENTAL = (
    LogitReader("GKD", "gkd", _GKD_SEAMS),
    _preference_trainer("ORPO"),
    _preference_trainer("CPO"),
    LogitReader("OnlineDPO", "online_dpo", (_ONLINE_DPO_SEAM,)),  # TRL 1.21 has dropped it.
)
