"""The rules for verl's batches and methods that both of its engines share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from verl.utils import tensordict_utils

from .._common.errors import LoadError
from .._patching.patch import Patch
from .._patching.replacing import module_of, stock

_MOST_TOP_K = 4096  # The kernels take no larger `top_k`.
LEAST_TEMPERATURE = 1e-8  # verl raises a lower one to this.


def setting(batch: Any, name: str, default: Any = False) -> Any:
    return tensordict_utils.get_non_tensor_data(batch, name, default)


def batch_fault(batch: Any) -> str | None:
    distils = setting(batch, "distillation_use_topk")
    if distils and not getattr(batch.get("teacher_ids", None), "is_nested", False):
        return "distillation_use_topk is set, but the batch has no jagged teacher_ids"
    if distils and (top_k := batch["teacher_ids"].size(-1)) > _MOST_TOP_K:
        return f"the distillation's topk is {top_k}, and the kernels take at most {_MOST_TOP_K}"
    return None


def suits_verls_fused_head(batch: Any) -> bool:
    """Returns whether verl's own fused heads give all that this batch asks for."""
    needs_logits = setting(batch, "calculate_sum_pi_squared") or setting(batch, "distillation_use_topk")
    return not needs_logits and not isinstance(batch["temperature"], Tensor)


def score_options(patch: Patch, entropy: bool, sum_pi_squared: bool) -> dict[str, Any]:
    """Returns the keywords of `linear_logprobs` for the scores that verl asks for."""
    wanted = {"entropy": entropy, "log_sum_sq_probs": sum_pi_squared}
    options: dict[str, Any] = {"outputs": [name for name in wanted if wanted[name]]}
    if entropy and torch.is_grad_enabled() and patch.loaded.kernels.takes("differentiate"):
        options["differentiate"] = ("entropy",)
    return options


def refusing_gradient(sum_pi_squared: Tensor) -> Tensor:
    """verl only reads this score. A loss that depended on it would lose a part of its gradient without a word."""

    def refuse(_: Tensor) -> None:
        raise LoadError("loss-head gives sum_pi_squared no gradient. Detach it, or train without patch_verl")

    if torch.is_grad_enabled():
        sum_pi_squared.requires_grad_().register_hook(refuse)
    return sum_pi_squared


def is_written_in(module: str, method: Any) -> bool:
    """Returns whether an engine's method is verl's own."""
    return module_of(stock(getattr(method, "__func__", None))) == module
