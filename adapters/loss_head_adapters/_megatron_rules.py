"""What a Megatron model may be set to do that the kernels would silently leave out."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ._errors import LoadError
from ._operands import hooks_on_outputs, operand_fault
from ._patch import stock

# Their hooks gather and release parameters, and do not read the layer's output.
_SHARDERS = ("megatron.core.distributed", "megatron_fsdp", "torch.distributed.fsdp")
_LANGUAGE_MODULE = "megatron.core.models.common.language_module.language_module"


def language_module() -> Any:
    return importlib.import_module(_LANGUAGE_MODULE).LanguageModule


def is_inference() -> bool:
    return importlib.import_module("megatron.core.inference.utils").InferenceMode.is_active()


def logits_are_observed() -> bool:
    observation = sys.modules.get("megatron.core.tensor_observation")  # From 0.20.
    return observation is not None and observation.is_observing_tensor("output_logits")


def refuse(faults: Iterator[str], otherwise: str) -> None:
    for fault in faults:
        raise LoadError(f"loss-head cannot serve {fault}. Change that, or {otherwise}")


def _is_megatrons(function: Any) -> bool:
    """By its globals: `functools.wraps` gives a wrapper the `__module__` of what it wraps."""
    return getattr(stock(function), "__globals__", {}).get("__name__", "").startswith("megatron.core.")


def _is_stock(method: Any, owner: type, name: str) -> bool:
    function = stock(getattr(method, "__func__", None))
    return function is stock(getattr(owner, name)) and _is_megatrons(function)


def loss_faults(model: Any, method: Any) -> Iterator[str]:
    """Of the cross entropy, from logits or not. `method` is the `compute_language_model_loss` that will not run."""
    if not _is_megatrons(method):
        yield "a compute_language_model_loss that has been replaced"
    for setting in ("batch_invariant_mode", "cross_entropy_mxfp8_grad"):
        if getattr(model.config, setting, False):
            yield f"{setting}=True"
    # From 0.20 the model holds its implementation. Before that, the method looks it up in each call.
    loss = getattr(model, "vocab_parallel_cross_entropy", None)
    if loss is None:
        names = importlib.import_module(_LANGUAGE_MODULE)
        is_fused = model.config.cross_entropy_loss_fusion
        loss = (
            names.fused_vocab_parallel_cross_entropy if is_fused else names.tensor_parallel.vocab_parallel_cross_entropy
        )
    while isinstance(loss, functools.partial):
        if loss.keywords.get("label_smoothing"):
            yield "a vocab_parallel_cross_entropy with label_smoothing"
        loss = loss.func
    if not _is_megatrons(loss):
        yield f"a vocab_parallel_cross_entropy that has been replaced, by {loss!r}"


def head_faults(layer: Any, loss: Any, scale: Any) -> Iterator[str]:
    """Of the fused head alone. `loss` and `scale` are the model's methods."""
    for name, method in (("compute_language_model_loss", loss), ("_scale_logits", scale)):
        if not _is_stock(method, language_module(), name):
            yield f"a model that overrides {name}"
    for setting in ("defer_embedding_wgrad_compute", "fp8_output_proj"):
        if getattr(loss.__self__.config, setting, False):
            yield f"{setting}=True"
    if logits_are_observed():
        yield "an observer of output_logits"

    linear = importlib.import_module("megatron.core.tensor_parallel").ColumnParallelLinear
    if not all(_is_stock(getattr(layer, name, None), linear, name) for name in ("forward", "_forward_impl")):
        yield f"an output_layer of type {type(layer).__name__} with a forward of its own"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        yield f"gtp_remat_size={layer.gtp_remat_size}"
    for setting in ("disable_grad_reduce", "explicit_expert_comm"):
        if getattr(layer, setting):
            yield f"an output_layer with {setting}=True"
    for hook in hooks_on_outputs(layer):
        if not (getattr(hook, "__module__", None) or "").startswith(_SHARDERS):
            yield f"the output_layer's hook {getattr(hook, '__qualname__', repr(hook))}, which may need its logits"


def weight_faults(layer: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[str]:
    """Known only inside the layer's call, where its weight is whole."""
    if (fault := operand_fault(hidden, weight, bias)) is not None:
        yield f"this output_layer: {fault}"
    if len(weight) != layer.output_size_per_partition:
        yield f"an output weight of {len(weight)} rows, where this rank's slice has {layer.output_size_per_partition}"
    if layer.gradient_accumulation_fusion and hasattr(weight, "__fsdp_param__"):
        yield "gradient_accumulation_fusion=True under Megatron-FSDP"
