"""Decides whether a forward of GPTModel or HybridModel gets the fused head, and puts that in."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._common.old_gpus import SLOWER, has_old_gpus
from .._patching.patch import Patch
from .._patching.seams import Seam
from .deferred import DeferredHead
from .heads import OutputProcessor, refuse_faults
from .idle import NO_LABELS, OWN_PROCESSOR, Forwards
from .rules import (
    has_fused_loss,
    is_deferred,
    is_inference,
    is_megatrons,
    logit_readers,
    logits_are_observed,
    model_faults,
)


class FusedForward:
    """Replaces the method that calls a model's head, which `seam` names."""

    def __init__(self, seam: Seam, patch: Patch, forwards: Forwards, processor: OutputProcessor) -> None:
        self._patch, self._forwards, self._processor = patch, forwards, processor
        self._deferred = DeferredHead(processor.head)
        method = getattr(*seam.owner_and_name())
        self._names, self._is_megatrons = tuple(inspect.signature(method).parameters)[1:], is_megatrons(method)
        self._has_hook = "output_processor" in self._names

    def serve(self, theirs: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        if not model.post_process:  # An earlier pipeline stage has no head.
            return theirs(model, *args, **kwargs)
        given = dict(zip(self._names, args), **kwargs)
        if is_deferred(model) or isinstance(given.get("output_processor"), OutputProcessor):
            self._forwards.reached(model, None)  # The owner of that head counts the call.
            return theirs(model, *args, **kwargs)
        if (why := _why_stock(given)) is not None:
            self._forwards.reached(model, why)
            return theirs(model, *args, **kwargs)
        if (why := self._why_not_served(model)) is not None:
            return self._forwards.run_stock(why, theirs, model, *args, **kwargs)
        self._forwards.reached(model, None)
        # Megatron's hook does not cover the heads of multi-token prediction, and HybridModel has none before 0.21.
        if model.config.mtp_num_layers or not self._has_hook:
            refuse_faults(model.output_layer, model.compute_language_model_loss, model._scale_logits)
            if (why := self._why_not_deferred(model)) is None:
                with self._deferred.on(model):
                    return theirs(model, *args, **kwargs)
            self._patch.decline(f"the heads of multi-token prediction make logits, because {why}")
        place = self._names.index("output_processor")
        if place < len(args):
            return theirs(model, *args[:place], self._processor, *args[place + 1 :], **kwargs)
        return theirs(model, *args, **kwargs | {"output_processor": self._processor})

    def run_stock(self, why: str, theirs: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Declines a call that sets a parameter which we do not know, unless the fused head is not meant for it."""
        if not model.post_process or is_deferred(model):
            return theirs(model, *args, **kwargs)
        if (ordinary := _why_stock(dict(zip(self._names, args), **kwargs))) is not None:
            self._forwards.reached(model, ordinary)
            return theirs(model, *args, **kwargs)
        return self._forwards.run_stock(why, theirs, model, *args, **kwargs)

    def _why_not_served(self, model: Any) -> str | None:
        """Returns why a forward that is meant for the fused head must make logits, or None."""
        if has_fused_loss(model) and has_old_gpus():
            return SLOWER
        if logits_are_observed():  # An observer may run in only a few steps, far into a job, so we do not refuse it.
            return "an observer wants output_logits"
        if self._has_hook:
            return None
        if (why := self._why_not_deferred(model)) is None and (fault := next(model_faults(model), None)) is not None:
            why = f"the fused head cannot serve {fault}"
        return None if why is None else f"{type(model).__name__} takes no output_processor here, and {why}"

    def _why_not_deferred(self, model: Any) -> str | None:
        if not self._is_megatrons:
            return "other code, which may read logits, has wrapped or replaced the model's method"
        return next(logit_readers(model), None)


def _why_stock(given: dict[str, Any]) -> str | None:
    """Returns why a forward with these arguments is not for the fused head, or None. These are ordinary calls."""
    if is_inference() or given.get("inference_context") is not None or given.get("inference_params") is not None:
        return "the call is for inference"
    if given.get("output_processor") is not None:
        return OWN_PROCESSOR
    return NO_LABELS if given.get("labels") is None else None


# The two methods take these between them, in the releases that we know.
_PARAMETERS = (
    *("hidden_states", "input_ids", "position_ids", "labels", "decoder_input", "extra_block_kwargs"),
    *("attention_mask", "loss_mask", "padding_mask", "packed_seq_params", "cp_batch", "sequence_len_offset"),
    *("rotary_pos_emb", "rotary_pos_cos", "rotary_pos_sin", "mtp_in_postprocess", "mtp_input_mask", "compute_mtp_loss"),
    *("inference_context", "inference_params", "runtime_gather_output", "output_processor", "output_processor_context"),
)
SEAMS = (
    Seam(
        "megatron.core.models.gpt.gpt_model",
        "GPTModel._postprocess",
        FusedForward.serve,
        uses=("labels", "inference_context", "output_processor"),
        further=_PARAMETERS,
    ),
    Seam("megatron.core.models.hybrid.hybrid_model", "HybridModel.forward", FusedForward.serve, further=_PARAMETERS),
)
