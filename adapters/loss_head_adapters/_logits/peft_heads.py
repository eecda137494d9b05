"""What PEFT makes of a head: copies of it, LoRA, and trainable tokens. The last two become a low-rank term."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from .._loading.loaded import Loaded
from .._patching.wrapping import forward_function
from .operands import Operands, gemm_dtype, linear_in_fp32, split

_MOST_RANK = 512  # The kernels take no wider `low_rank`.
_LORA = "peft.tuners.lora.layer.Linear.forward"
_TOKENS = "peft.tuners.trainable_tokens.layer.TrainableTokensLayer.forward"


def without_fsdp(module: nn.Module) -> Any:
    """FSDP1 may wrap a head, and under LoRA it wraps each layer that learns. Its wrapper passes the output on."""
    return module._modules.get("_fsdp_wrapped_module", module)


class Layers(NamedTuple):
    """The modules of a head whose output is logits, or a part of them."""

    linears: list[Any]  # A call reaches one of these. PEFT's `modules_to_save` holds several copies of the head.
    loras: list[tuple[Any, str]]  # Each LoRA layer, once for each adapter that it would add to its base layer.
    tokens: list[tuple[Any, list[str]]]  # Each layer of trainable tokens, with the adapters that it would apply.
    wrappers: list[Any]

    @classmethod
    def of(cls, head: nn.Module) -> Layers:
        layers = cls([], [], [], [])
        layers._add(head)
        return layers

    def _add(self, module: Any) -> None:
        forward = forward_function(module)
        function = f"{getattr(forward, '__module__', None)}.{getattr(forward, '__qualname__', None)}"
        classes = [base.__name__ for base in type(module).__mro__]  # FSDP2 gives a module a subclass of its class.
        if without_fsdp(module) is not module:
            inner = [without_fsdp(module)]
        elif "ModulesToSaveWrapper" in classes:
            inner = [module.original_module, *module.modules_to_save.children()]
        elif "TrainableTokensWrapper" in classes:
            inner = [module.token_adapter]
        elif function == _LORA:
            inner = [module.base_layer]
            self.loras.extend((module, name) for name in _applied(module, module.lora_A))
        elif function == _TOKENS:
            inner = [module.base_layer]
            if names := _applied(module, module.trainable_tokens_delta):
                self.tokens.append((module, names))
        else:
            self.linears.append(module)
            return
        self.wrappers.append(module)
        for child in inner:
            self._add(child)

    def projections(self) -> list[Any]:
        """Returns the layers that must be plain `nn.Linear`s, because the kernels take their place."""
        return [*self.linears, *(without_fsdp(layer.lora_B[name]) for layer, name in self.loras)]

    def lora_rank(self) -> int:
        return sum(layer.r[name] for layer, name in self.loras)

    def lora_fault(self) -> str | None:
        for layer, name in self.loras:
            if layer.use_dora.get(name):
                return "it has DoRA, which rescales each row of the adapted weight"
            if (variant := getattr(layer, "lora_variant", {}).get(name)) is not None:
                return f"its LoRA is a {type(variant).__name__}, which has a forward of its own"
        if self.lora_rank() > _MOST_RANK:
            return f"its LoRA has rank {self.lora_rank()}, and the kernels take at most {_MOST_RANK}"
        return None

    def spare_rank(self, loaded: Loaded) -> int:
        """Returns how many columns of `low_rank` LoRA leaves for trainable tokens."""
        return _MOST_RANK - self.lora_rank() if loaded.kernels.takes("low_rank") else 0


def _applied(layer: Any, own: Any) -> list[str]:
    """Returns the adapters that the layer's forward would add. Merged ones are in the base layer's weight already."""
    return [] if layer.disable_adapters or layer.merged else [name for name in layer.active_adapters if name in own]


def with_lora(base: Operands, lora_b: Operands, scaling: float) -> Operands:
    """`lora_b` holds the operands of LoRA's second layer, whose input has been through dropout and the first.

    If that layer computes in 16 bits, its scaled input takes two sets of columns, so that it is not rounded.
    """
    dtype = gemm_dtype(lora_b.weight)
    bias = None if lora_b.bias is None else lora_b.bias.float() * scaling
    return base.plus_low_rank(split(lora_b.hidden.float() * scaling, dtype, 2), lora_b.weight.to(dtype)).plus_bias(bias)


def with_tokens(base: Operands, layer: Any, names: list[str], spare_rank: int) -> Operands:
    """Puts the rows that `layer` trains in the place of the weight's own."""
    layer._check_overlapping_tokens(names)
    weight, listed = base.weight, [index for name in names for index in layer.token_indices[name]]
    ids = torch.tensor(listed, dtype=torch.int64).to(weight.device, non_blocking=True)
    rows = torch.cat([layer.trainable_tokens_delta[name].to(weight) for name in names])
    # A token's change of logit cancels its old logit, which may be far larger, so it needs all the digits of FP32.
    dtype = gemm_dtype(base.hidden, weight)
    parts = 1 if dtype == torch.float32 else 3
    # A weight that learns needs its whole gradient anyway, and a repeated token must not be added twice.
    if weight.requires_grad or not 0 < len(set(listed)) == len(listed) <= spare_rank // parts:
        return base._replace(weight=weight.index_copy(0, ids, rows))
    # Each token's change is a column of `low_hidden`, and a one-hot `low_weight` sends it to that token.
    new, old = linear_in_fp32(base.hidden, torch.cat([rows, weight[ids]])).chunk(2, -1)
    one_hot = weight.new_zeros(len(weight), len(listed), dtype=dtype).scatter_(0, ids[None], 1)
    return base.plus_low_rank(split(new - old, dtype, parts), one_hot)


def within_most_rank(operands: Operands) -> Operands:
    """A term that has grown too wide for `low_rank` becomes further columns of the head."""
    is_too_wide = operands.low_weight is not None and operands.low_weight.shape[1] > _MOST_RANK
    return operands.without_low_rank() if is_too_wide else operands
