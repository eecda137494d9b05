"""Computes Megatron's per-token loss, `[batch, sequence]` in FP32, from hidden states."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._loading.loaded import Loaded
from .._patching.compiling import eager_unless_fullgraph
from .._patching.patch import Patch, Stats
from .._patching.replacing import shadowed
from . import idle
from .rules import head_faults, loss_faults, refuse, weight_faults

# Megatron has no ignore index. Its datasets mark tokens with -1 or -100, and mask their losses afterwards.
IGNORED = -1
_WITHOUT_FUSION = "keep the logits: patch_megatron(fused_linear_cross_entropy=False), and no output_processor"
WITHOUT_US = "keep Megatron's own loss"


def losses(logprobs: Tensor) -> Tensor:
    return (0.0 - logprobs).transpose(0, 1).contiguous()


def sequence_first(labels: Tensor) -> Tensor:
    return labels.transpose(0, 1).clamp_min(IGNORED)


def refuse_faults(layer: Any, loss: Any, scale: Any) -> None:
    """Raises if the fused head cannot replace this output layer and these two methods of its model."""
    refuse(head_faults(layer, loss, scale), _WITHOUT_FUSION)
    refuse(loss_faults(loss.__self__, loss.__func__), WITHOUT_US)


class _AddedToMainGrad(torch.autograd.Function):
    """Wraps a weight whose dW the kernels add to `main_grad`, and tells Megatron's DDP hook that they have.

    Under `overlap_grad_reduce` that hook requires a gradient, so backward returns a placeholder. Under `zero_out_wgrad`
    the hook adds it to `main_grad`, so there it must be zero.
    """

    @staticmethod
    def forward(ctx: Any, weight: Any) -> Tensor:
        ctx.weight, ctx.main_grad = weight, weight.main_grad
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, returned: Tensor | None) -> Tensor | None:
        weight = ctx.weight
        if returned is not None:  # The kernels add only to an FP32 `main_grad`, and otherwise return dW.
            ctx.main_grad.add_(returned)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        weight.grad_added_to_main_grad = True
        return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)


class FusedHead:
    """Runs the kernels in place of an output layer.

    `remedy` says how to do without this head. `default_budget` applies where the patch has no `memory_budget`.
    """

    def __init__(self, patch: Patch, remedy: str, *, skip_ignored: bool, default_budget: float | None) -> None:
        self.patch, self.remedy = patch, remedy
        self._skip_ignored, self._default_budget = skip_ignored, default_budget

    def scores(
        self, layer: Any, hidden: Tensor, weight: Tensor | None, labels: Tensor, **options: Any
    ) -> dict[str, Any]:
        """Returns the fields of `linear_logprobs` for this call of the layer. Every tensor is sequence first."""

        def forward(hidden: Tensor, weight: Tensor | None = None) -> tuple[dict[str, Any], None]:
            scores = self._project(layer, hidden, layer.weight if weight is None else weight, labels, options)
            return dict(vars(scores)), None  # A sharder's hook finds the tensors in a dict.

        # The kernels run as the layer's forward, because its hooks wait for the weight under `overlap_param_gather`.
        with shadowed(layer, "forward", forward):
            return layer(hidden, weight=weight)[0]

    def _project(self, layer: Any, hidden: Tensor, weight: Any, labels: Tensor, options: dict[str, Any]) -> Any:
        bias, buffer, budget = None if layer.skip_bias_add else layer.bias, None, self.patch.options.memory_budget
        refuse(weight_faults(layer, hidden, weight, bias), self.remedy)
        learns = weight.requires_grad and torch.is_grad_enabled()  # verl frees `main_grad` while it only evaluates.
        if layer.gradient_accumulation_fusion and learns and hasattr(weight, "main_grad"):
            buffer = weight.main_grad if weight.main_grad.dtype == torch.float32 else None
            weight = _AddedToMainGrad.apply(weight)
        return self.patch.run(
            "linear_logprobs",
            hidden,
            weight,
            labels=labels,
            bias=bias,
            ignore_index=IGNORED,
            memory_budget=self._default_budget if budget is None else budget,
            skip_ignored=self._skip_ignored,
            vocab_group=layer.tp_group,
            sequence_parallel=bool(layer.sequence_parallel),
            weight_grad=buffer,
            **options,
        )


class OutputProcessor:
    """What Megatron's models take as `output_processor`."""

    def __init__(self, patch: Patch, skip_ignored: bool) -> None:
        self._patch, self._skip_ignored = patch, skip_ignored
        self.head = FusedHead(patch, _WITHOUT_FUSION, skip_ignored=skip_ignored, default_budget=math.inf)
        self._run = eager_unless_fullgraph(OutputProcessor._process)
        idle.processors.add(patch)

    def __getstate__(self) -> dict[str, Any]:
        return {"_patch": self._patch, "_skip_ignored": self._skip_ignored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        OutputProcessor.__init__(self, state["_patch"], state["_skip_ignored"])

    @property
    def loaded(self) -> Loaded:
        """What `load` returned."""
        return self._patch.loaded

    @property
    def stats(self) -> Stats:
        """The count of the calls that this processor has served."""
        return self._patch.stats

    def __call__(self, **arguments: Any) -> Tensor:
        return self._run(self, **arguments)

    def _process(
        self,
        *,
        hidden_states: Tensor,
        output_layer: Any,
        output_weight: Tensor | None,
        labels: Tensor | None,
        compute_language_model_loss: Any,
        scale_logits: Any,
        config: Any,
        **_: Any,
    ) -> Tensor:
        if labels is None:
            raise ValueError("this output_processor returns a loss and needs labels, got None. For logits, pass none")
        refuse_faults(output_layer, compute_language_model_loss, scale_logits)
        scale = config.mup_output_mult if config.use_mup else 1.0
        labels = sequence_first(labels)
        scores = self.head.scores(output_layer, hidden_states, output_weight, labels, outputs=(), logit_scale=scale)
        return losses(scores["logprobs"])
