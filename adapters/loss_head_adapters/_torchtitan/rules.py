"""Reads what a torchtitan loss and its head compute, and names whatever the kernels would silently ignore."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from .._common.errors import LoadError
from .._common.operands import hook_fault, hooks_on_outputs, operand_fault, transform_fault
from .._patching.replacing import module_of

LOSS = "torchtitan.components.loss"
_CROSS_ENTROPY = f"{LOSS}.cross_entropy_loss"
_MULTI_TOKEN = "torchtitan.models.deepseek_v3.mtp.MTPLoss"
_LINEAR = "torchtitan.models.common.linear.linear.Linear"
_SOFT_CAPPED = "torchtitan.models.muse_glimmer.model.SoftCappedLinear.forward"
_PARALLELIZED = (
    "torchtitan.protocols.module.Module.parallelize.<locals>.forward_with_redistribution",  # 0.3
    "torchtitan.models.base.module.Module._parallelize.<locals>.forward_with_redistribution",  # 0.4
)


def _name(function: Any) -> str:
    return f"{module_of(function)}.{getattr(function, '__qualname__', None)}"


def tp_group() -> Any:
    """Returns the group that splits the vocabulary under `spmd_types`, whose plain tensors do not show it, or None."""
    from torchtitan.distributed.spmd_types import current_spmd_mesh, spmd_mesh_size

    return current_spmd_mesh().get_group("tp") if spmd_mesh_size("tp") > 1 else None


def logit_transform(layer: Any) -> dict[str, Any]:
    """Returns the scale and the softcap that the layer's forward applies, as keywords of the kernels."""
    if _name(type(layer).forward) != _SOFT_CAPPED:
        return {}
    return {"logit_scale": layer.output_multiplier, "softcap": layer.output_soft_cap_temp}


def why_stock(wrapper: Any) -> str | None:
    """Returns why this call of a `ChunkedLossWrapper` must make logits, or None."""
    layer = wrapper.lm_head
    return _loss_fault(wrapper) or _forward_fault(layer) or _weight_fault(layer) or _hook_fault(layer)


def _loss_fault(wrapper: Any) -> str | None:
    from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss

    backward = inspect.getattr_static(wrapper, "_gradient_backprop")
    if backward is not inspect.getattr_static(ChunkedLossWrapper, "_gradient_backprop"):
        return f"{type(wrapper).__name__} has a backward of its own"
    kind = type(wrapper.loss_fn)
    # From 0.4 on, MTPLoss is a CrossEntropyLoss that adds up the weighted losses of several predictions.
    is_multi_token = f"{kind.__module__}.{kind.__name__}" == _MULTI_TOKEN and issubclass(kind, CrossEntropyLoss)
    if kind is not CrossEntropyLoss and not is_multi_token:
        return f"its loss_fn is {kind.__name__}, and only CrossEntropyLoss is served"
    function = wrapper.loss_fn.fn
    if module_of(function) == "torchtitan.distributed.local_compile":  # 0.4 compiles it inside this wrapper.
        function = function.__wrapped__
    if _name(getattr(function, "_torchdynamo_orig_callable", function)) != _CROSS_ENTROPY:
        return "other code has replaced its cross_entropy_loss"
    return None


def _forward_fault(layer: Any) -> str | None:
    forward = layer.forward
    if _name(forward) in _PARALLELIZED:
        forward, layouts = inspect.getclosurevars(forward).nonlocals["fn"], layer._sharding_config
        if layouts.in_dst_shardings not in (None, layouts.in_src_shardings):
            return "the sharding_config of lm_head redistributes its input"
    function = getattr(forward, "__func__", None)
    is_linear = function is nn.Linear.forward or _name(function) in (f"{_LINEAR}.forward", _SOFT_CAPPED)
    # In 0.4 the forward calls `_linear`, which LoRA, the quantised layers and HiMidLoLinear override.
    if not is_linear or (hasattr(layer, "_linear") and _name(layer._linear) != f"{_LINEAR}._linear"):
        return f"lm_head is a {type(layer).__name__} with a forward of its own"
    return transform_fault(*logit_transform(layer).values())


def _weight_fault(layer: Any) -> str | None:
    """Judges the weight before FSDP gathers it, since the stock path needs all its chunks from the start."""
    return operand_fault(*(getattr(tensor, "_local_tensor", tensor) for tensor in (layer.weight, layer.bias)))


def _hook_fault(layer: Any) -> str | None:
    """A hook may be on only one rank. If that rank alone declined, those that share its head would wait for it."""
    fault = hook_fault(hooks_on_outputs(layer))
    mesh_names = getattr(getattr(layer.weight, "device_mesh", None), "mesh_dim_names", None) or ()
    if fault is not None and (tp_group() is not None or "tp" in mesh_names):
        raise LoadError(f"loss-head cannot serve lm_head under tensor parallelism: {fault}. Remove that hook")
    return fault
