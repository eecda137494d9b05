"""Computes Megatron's per-token loss from logits that its output layer has made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._common.old_gpus import SLOWER, has_old_gpus
from .._patching.patch import Patch
from .._patching.seams import Seam
from .heads import IGNORED, WITHOUT_US, losses, sequence_first
from .idle import Forwards
from .rules import LANGUAGE_MODULE, has_fused_loss, is_inference, loss_faults, overwrites_logits, refuse


class LossFromLogits:
    """Replaces `compute_language_model_loss`."""

    def __init__(self, patch: Patch, forwards: Forwards) -> None:
        self._patch, self._forwards = patch, forwards
        self._method = getattr(*SEAM.owner_and_name())

    def serve(
        self, theirs: Callable[..., Any], model: Any, labels: Tensor, logits: Tensor, return_argmax: bool = False
    ) -> Any:
        """Under `return_argmax` the argmax is None, which Megatron allows."""
        if is_inference():
            self._patch.decline("the loss from logits is for inference", warn=False)
            return theirs(model, labels, logits, return_argmax)
        # Under `parallel_output=False` or `runtime_gather_output`, every rank has all the columns.
        whole = getattr(getattr(model, "output_layer", None), "output_size", getattr(model, "vocab_size", None))
        group = None if logits.shape[-1] == whole else model.tp_group
        if has_fused_loss(model) and has_old_gpus():
            return self._forwards.run_stock(SLOWER, theirs, model, labels, logits, return_argmax)
        refuse(loss_faults(model, self._method), WITHOUT_US)
        scores = self._patch.run(
            "token_logprobs",
            logits,
            labels=sequence_first(labels),
            is_head=self._forwards.bypassed_method() is None,  # This loss must not hide that the fused head is lost.
            outputs=(),
            inplace_backward=overwrites_logits(model, logits),
            ignore_index=IGNORED,
            vocab_group=group,
        )
        return (losses(scores.logprobs), None) if return_argmax else losses(scores.logprobs)


SEAM = Seam(
    LANGUAGE_MODULE, "LanguageModule.compute_language_model_loss", LossFromLogits.serve, optional=("return_argmax",)
)
