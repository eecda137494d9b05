"""What a Megatron model may be set to do that the kernels would silently leave out."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ._errors import LoadError
from ._operands import operand_fault
from ._patch import stock

# Their hooks gather and release parameters, and do not read the layer's output.
_SHARDERS = ("megatron.core.distributed", "megatron_fsdp", "torch.distributed.fsdp")


def language_module() -> Any:
    return importlib.import_module("megatron.core.models.common.language_module.language_module").LanguageModule


def is_inference() -> bool:
    return importlib.import_module("megatron.core.inference.utils").InferenceMode.is_active()


def refuse(faults: Iterator[str], keyword: str) -> None:
    for fault in faults:
        raise LoadError(f"loss-head cannot serve {fault}. Change that, or pass {keyword}=False to patch_megatron")


def _is_stock(method: Any, owner: type, name: str) -> bool:
    return stock(getattr(method, "__func__", None)) is stock(getattr(owner, name))


def loss_faults(model: Any) -> Iterator[str]:
    """Of the cross entropy, from logits or not."""
    for setting in ("batch_invariant_mode", "cross_entropy_mxfp8_grad"):
        if getattr(model.config, setting, False):
            yield f"{setting}=True"
    # From 0.20 the model holds its implementation, and a caller may have set another.
    loss = getattr(model, "vocab_parallel_cross_entropy", None)
    while isinstance(loss, functools.partial):
        if loss.keywords.get("label_smoothing"):
            yield "a vocab_parallel_cross_entropy with label_smoothing"
        loss = loss.func
    if loss is not None and not (getattr(loss, "__module__", None) or "").startswith("megatron.core."):
        yield f"a vocab_parallel_cross_entropy of the model's own, {loss!r}"


def head_faults(layer: Any, loss: Any, scale: Any) -> Iterator[str]:
    """Of the fused head. `loss` and `scale` are the model's methods."""
    for name, method in (("compute_language_model_loss", loss), ("_scale_logits", scale)):
        if not _is_stock(method, language_module(), name):
            yield f"a model that overrides {name}"
    yield from loss_faults(loss.__self__)
    for setting in ("defer_embedding_wgrad_compute", "fp8_output_proj"):
        if getattr(loss.__self__.config, setting, False):
            yield f"{setting}=True"

    linear = importlib.import_module("megatron.core.tensor_parallel").ColumnParallelLinear
    if not all(_is_stock(getattr(layer, name, None), linear, name) for name in ("forward", "_forward_impl")):
        yield f"an output_layer of type {type(layer).__name__} with a forward of its own"
    if getattr(layer, "gtp_remat_size", 1) > 1:
        yield f"gtp_remat_size={layer.gtp_remat_size}"
    for setting in ("disable_grad_reduce", "explicit_expert_comm"):
        if getattr(layer, setting):
            yield f"an output_layer with {setting}=True"
    for hooks in (layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks):
        for hook in hooks.values():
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
