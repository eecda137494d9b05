"""Decides whether the kernels serve a micro-batch of verl's Megatron engine, and defers the model's head if they do.

The engine packs the labels and temperatures only after the model's forward. So that forward returns a stand-in for its
logits, which `megatron_scores.py` hands to the kernels.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from verl.trainer.distillation import distillation_ppo_loss
from verl.utils import tensordict_utils
from verl.utils.megatron_utils import unwrap_model

from .._common.old_gpus import SLOWER, has_old_gpus
from .._megatron import MEGATRON
from .._megatron.deferred import DeferredHead, acceptance_seams
from .._megatron.heads import FusedHead
from .._megatron.rules import language_module, logit_readers, model_faults, refuse, watcher_faults
from .._patching.patch import Patch
from .._patching.replacing import shadowed
from .._patching.seams import Seam
from . import megatron_scores
from .batches import batch_fault, is_written_in, setting, suits_verls_fused_head

_MODULE, _ENGINE = "verl.workers.engine.megatron.transformer_impl", "MegatronEngineWithLMHead"
_REMEDY = "train without patch_verl"
_release_fault = functools.cache(MEGATRON.fault)
_heads: dict[Patch, DeferredHead] = {}


def _forward_step(
    patch: Patch,
    theirs: Callable[..., Any],
    engine: Any,
    batch_iter: Iterator[Any],
    model: Any,
    logits_processor_func: Any,
    postprocess_micro_batch_func: Any,
) -> Any:
    if not patch.is_latest or engine.model_config.model_type == "value_model":
        return theirs(engine, batch_iter, model, logits_processor_func, postprocess_micro_batch_func)
    batch, whole = next(batch_iter), unwrap_model(model)
    stage = getattr(whole, "language_model", whole)  # A vision-language model holds the one that has the head.
    fault = _engine_fault(engine, stage) or _loss_fault(batch, logits_processor_func) or batch_fault(batch)
    if fault is None and whole.post_process:
        fault = SLOWER if _is_slower(engine, stage, batch) else _head_fault(stage)
    with contextlib.ExitStack() as stack:
        if fault is None and engine.engine_config.use_fused_kernels and setting(batch, "use_fused_kernels", True):
            # verl's other route gives the same scores and more, and its logits are never made here.
            stack.enter_context(shadowed(engine.engine_config, "use_fused_kernels", False))
            batch = tensordict_utils.assign_non_tensor(batch.copy(), use_fused_kernels=False)
        if whole.post_process:  # An earlier pipeline stage has no head.
            if fault is None:
                stack.enter_context(_head(patch).on(stage))
            else:
                patch.decline(fault)
        return theirs(engine, iter([batch]), model, logits_processor_func, postprocess_micro_batch_func)


def _head(patch: Patch) -> DeferredHead:
    if patch not in _heads:
        # No label of verl's is ignored, so there is nothing to gain from the host sync that finds such labels.
        _heads[patch] = DeferredHead(FusedHead(patch, _REMEDY, skip_ignored=False, default_budget=None))
        patch.on_undo(lambda: _heads.__delitem__(patch))
    return _heads[patch]


def _is_slower(engine: Any, model: Any, batch: Any) -> bool:
    """Returns whether verl's Triton head would serve this batch faster. It leaves out MuP's scale."""
    is_fused = engine.engine_config.use_fused_kernels and not model.config.use_mup
    return is_fused and has_old_gpus() and suits_verls_fused_head(batch)


def _engine_fault(engine: Any, model: Any) -> str | None:
    if (fault := _release_fault()) is not None:
        return fault
    if not is_written_in(_MODULE, engine._lm_head_logits_processor):
        return f"{type(engine).__name__} has an _lm_head_logits_processor of its own, which may need the logits"
    if not isinstance(model, language_module()) or not hasattr(model, "share_embeddings_and_output_weights"):
        return f"the engine's model is a {type(model).__name__}, which is no language model of Megatron-Core's"
    if engine.engine_config.use_megatron_fsdp:
        return "use_megatron_fsdp frees the head's weight before verl has packed the labels"
    if hasattr(model, "forward_backup"):
        return "use_fused_kernels has replaced the model's own forward. Turn that setting off"
    variant = getattr(model.config, "experimental_attention_variant", None)
    if engine.engine_config.use_fused_kernels and variant == "dsv4_hybrid":
        return "use_fused_kernels pads the sequences of dsv4_hybrid attention in its own way. Turn that setting off"
    return None


def _loss_fault(batch: Any, loss: Any) -> str | None:
    while isinstance(loss, functools.partial):
        loss = loss.func
    if setting(batch, "distillation_use_topk") and loss is not distillation_ppo_loss:
        return "distillation_use_topk hands logits to a loss function that is not verl's distillation_ppo_loss"
    return None


def _head_fault(model: Any) -> str | None:
    if model.output_layer.tp_group.size() > 1:  # If one rank alone declined, the others would wait for it.
        refuse(watcher_faults(model.output_layer), _REMEDY)
    if (fault := next(model_faults(model), None)) is not None:
        return f"the fused head cannot serve {fault}"
    return next(logit_readers(model), None)


SEAMS = (
    Seam(_MODULE, f"{_ENGINE}.forward_step", _forward_step, uses=("_lm_head_logits_processor", "use_fused_kernels")),
    Seam(_MODULE, f"{_ENGINE}._lm_head_logits_processor", megatron_scores.logits_processor),
    Seam(
        "verl.trainer.distillation.megatron.losses",
        "_VocabParallelKLDivergence",
        megatron_scores.top_k_divergence,
        caller="compute_forward_kl_topk",
    ),
    *acceptance_seams(),
)
