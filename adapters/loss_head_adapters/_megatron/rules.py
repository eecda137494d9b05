"""Finds the settings of a Megatron model that the kernels would silently ignore, so that we can refuse them."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from .._common.compiler import constant_result
from .._common.errors import LoadError
from .._common.operands import hooks_on_outputs, operand_fault
from .._patching.replacing import module_of, stock

LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"
# Hooks from these packages only gather and release parameters. They do not read the layer's output.
_SHARDERS = ("megatron.core.distributed", "megatron_fsdp", "torch.distributed.fsdp")
_LOSSES = {
    "unfused_cross_entropy": "unfused",
    "vocab_parallel_cross_entropy": "unfused",
    "fused_vocab_parallel_cross_entropy": "native",
    "te_cross_entropy": "te",
}

# The functions below that the compiler traces use import statements, because it cannot trace importlib.


def language_module() -> Any:
    from megatron.core.models.common.language_module.language_module import LanguageModule

    return LanguageModule


def is_inference() -> bool:
    from megatron.core.inference.utils import InferenceMode

    return InferenceMode.is_active()


@constant_result
def _has_observers() -> bool:
    return "megatron.core.tensor_observation" in sys.modules  # This module exists from 0.20 on.


def logits_are_observed(kind: str = "output_logits") -> bool:
    if not _has_observers():
        return False
    from megatron.core.tensor_observation import is_observing_tensor

    return is_observing_tensor(kind)


def refuse(faults: Iterator[str], otherwise: str) -> None:
    for fault in faults:
        raise LoadError(f"loss-head cannot serve {fault}. Change that, or {otherwise}")


@constant_result
def is_megatrons(function: Any) -> bool:
    return module_of(stock(function)).startswith("megatron.core.")


def _is_stock(method: Any, owner: type, name: str) -> bool:
    return isinstance(method, MethodType) and _is_same_stock(method.__func__, getattr(owner, name))


@constant_result
def _is_same_stock(function: Any, expected: Any) -> bool:
    return stock(function) is stock(expected) and is_megatrons(function)


def loss_faults(model: Any, method: Any) -> Iterator[str]:
    """Yields the reasons why the kernels cannot compute this model's loss, from logits or from hidden states.

    `method` is the `compute_language_model_loss` that they would replace.
    """
    if not is_megatrons(method):
        yield "a compute_language_model_loss that has been replaced"
    for setting in ("batch_invariant_mode", "cross_entropy_mxfp8_grad"):
        if getattr(model.config, setting, False):
            yield f"{setting}=True"
    # From 0.20 on the model stores its cross entropy function. Before that, the method looks it up in each call.
    loss = getattr(model, "vocab_parallel_cross_entropy", None)
    if loss is None:
        from megatron.core.models.common.language_module import language_module as names

        is_fused = model.config.cross_entropy_loss_fusion
        loss = (
            names.fused_vocab_parallel_cross_entropy if is_fused else names.tensor_parallel.vocab_parallel_cross_entropy
        )
    while isinstance(loss, functools.partial):
        if loss.keywords.get("label_smoothing"):
            yield "a vocab_parallel_cross_entropy with label_smoothing"
        loss = loss.func
    if not is_megatrons(loss):
        yield f"a vocab_parallel_cross_entropy that has been replaced, by {loss!r}"


def _stock_loss(model: Any) -> str:
    """Names the model's cross entropy as `cross_entropy_fusion_impl` does, or returns "unfused" or "other"."""
    loss, config = getattr(model, "vocab_parallel_cross_entropy", None), model.config
    if loss is None:
        return config.cross_entropy_fusion_impl if config.cross_entropy_loss_fusion else "unfused"
    while isinstance(loss, functools.partial):
        if loss.keywords.get("overwrite_input") is False:
            return "other"
        loss = loss.func
    return _LOSSES.get(getattr(loss, "__name__", ""), "other")


def has_fused_loss(model: Any) -> bool:
    return _stock_loss(model) != "unfused"


def overwrites_logits(model: Any, logits: Tensor) -> bool:
    """Returns whether Megatron's own loss would overwrite these logits, which ours may then do too.

    The unfused and the native loss work in place on `logits.float()`, which copies 16-bit logits. Liger's only reads.
    """
    loss = _stock_loss(model)
    return _te_overwrites() if loss == "te" else loss in ("unfused", "native") and logits.dtype == torch.float32


@constant_result
def _te_overwrites() -> bool:
    """Transformer Engine always did, until it made that an option. Megatron turns the option on from 0.20."""
    names = vars(importlib.import_module("megatron.core.extensions.transformer_engine"))
    has_option = _takes_overwrite_input(names.get("parallel_cross_entropy"))
    return not has_option or _takes_overwrite_input(names.get("te_parallel_cross_entropy"))


@functools.cache
def _takes_overwrite_input(function: Any) -> bool:
    return function is not None and "overwrite_input" in inspect.signature(function).parameters


def head_faults(layer: Any, loss: Any, scale: Any) -> Iterator[str]:
    """Yields the reasons why the kernels cannot replace the output layer. `loss` and `scale` are model methods."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    for name, method in (("compute_language_model_loss", loss), ("_scale_logits", scale)):
        if not _is_stock(method, language_module(), name):
            yield f"a model that overrides {name}"
    for setting in ("defer_embedding_wgrad_compute", "fp8_output_proj"):
        if getattr(loss.__self__.config, setting, False):
            yield f"{setting}=True"

    methods = "forward", "_forward_impl"
    if not all(_is_stock(getattr(layer, name, None), ColumnParallelLinear, name) for name in methods):
        yield f"an output_layer of type {type(layer).__name__} with a forward of its own"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        yield f"gtp_remat_size={layer.gtp_remat_size}"
    for setting in ("disable_grad_reduce", "explicit_expert_comm"):
        if getattr(layer, setting):
            yield f"an output_layer with {setting}=True"
    yield from watcher_faults(layer)


def watcher_faults(layer: Any) -> Iterator[str]:
    """Yields the hooks and observers of the logits. Unlike a setting, one of these may be on some ranks only."""
    if logits_are_observed():
        yield "an observer of output_logits"
    for hook in hooks_on_outputs(layer):
        if not (getattr(hook, "__module__", None) or "").startswith(_SHARDERS):
            yield f"the output_layer's hook {getattr(hook, '__qualname__', repr(hook))}, which may need its logits"


def logit_readers(model: Any) -> Iterator[str]:
    """Yields the settings under which the model's own code reads logits for something other than a cross entropy."""
    if model.config.config_logger_dir:
        yield "config_logger_dir saves the logits"
    if model.config.mtp_num_layers and model.training and getattr(model.config, "mtp_kl_loss_weight", 0) > 0:
        yield "mtp_kl_loss_weight > 0 compares the logits of two heads"
    if model.config.mtp_num_layers and logits_are_observed("mtp_logits"):
        yield "an observer wants mtp_logits"


def model_faults(model: Any) -> Iterator[str]:
    """Yields every fault before the forward, for a caller that falls back. A weight that is not gathered yet is one."""
    layer, loss = model.output_layer, model.compute_language_model_loss
    yield from head_faults(layer, loss, model._scale_logits)
    yield from loss_faults(model, loss.__func__)
    weight = model.shared_embedding_or_output_weight() if model.share_embeddings_and_output_weights else layer.weight
    yield from weight_faults(layer, None, weight, layer.bias)


def weight_faults(layer: Any, hidden: Tensor | None, weight: Tensor, bias: Tensor | None) -> Iterator[str]:
    """Yields the reasons that can be checked only during the layer's call, when its weight has been gathered."""
    if (fault := operand_fault(hidden, weight, bias)) is not None:
        yield f"this output_layer: {fault}"
    if len(weight) != layer.output_size_per_partition:
        yield f"an output weight of {len(weight)} rows, where this rank's slice has {layer.output_size_per_partition}"
    if layer.gradient_accumulation_fusion and hasattr(weight, "__fsdp_param__"):
        yield "gradient_accumulation_fusion=True under Megatron-FSDP"


def is_deferred(model: Any) -> bool:
    """Returns whether the model is inside `DeferredHead.on`. A module keeps its real layers in another dict."""
    return vars(model).get("output_layer") is not None
