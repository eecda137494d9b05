"""Computes per-token scores at the cost of a summed cross entropy, provided that the caller sums them."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._common.operands import Modes
from .._logits import Operands
from .._patching.patch import Patch


def scores_in_one_pass(patch: Patch, head: Operands, options: dict[str, Any]) -> Any:
    """Returns `logprobs`, `entropy` and `is_top1`. Backward syncs once, to check that all tokens weigh the same."""
    result = patch.run("linear_cross_entropy", head.hidden, head.weight, **head.keywords(), reduction="sum", **options)
    modes = Modes.now(head.hidden.device)

    def score_again(head: Operands) -> Any:
        with modes.restored():
            keywords = patch.options._asdict() | head.keywords() | options
            return patch.loaded.kernels.linear_logprobs(head.hidden, head.weight, **keywords)

    logprobs, entropy = _Summed.apply(result.loss, result.per_token, score_again, *head)
    return dataclasses.replace(result.per_token, logprobs=logprobs, entropy=entropy)


def _is_uniform(gradient: Tensor) -> bool:
    """Compares on the host, because one copy costs less than two launches and the copy of their result."""
    values = gradient.cpu()
    return torch.equal(values[1:], values[:-1])


class _Summed(torch.autograd.Function):
    """Sends a uniform upstream gradient to the summed loss, whose gradients the kernels form in one pass.

    Any other gradient, such as from a hook that reweights tokens, makes backward compute the projection again.
    """

    @staticmethod
    def forward(ctx: Any, total: Tensor, scores: Any, score_again: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.score_again = score_again
        return scores.logprobs.detach(), scores.entropy.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        others = (None,) * (len(ctx.needs_input_grad) - 1)
        # A compiled graph sends zeros for an entropy that it only returns.
        if grad_entropy is not None and not grad_entropy.any():
            grad_entropy = None
        if grad_entropy is None and grad_logprobs is None:
            return None, *others
        if grad_entropy is None and grad_logprobs is not None and _is_uniform(grad_logprobs):
            return -(grad_logprobs[0] if grad_logprobs.numel() else grad_logprobs.sum()), *others

        wanted = ctx.needs_input_grad[3:]
        operands: list[Any] = [
            t if t is None else t.detach().requires_grad_(w) for t, w in zip(ctx.saved_tensors, wanted)
        ]
        scores = ctx.score_again(Operands(*operands))
        pairs = [(s, g) for s, g in ((scores.logprobs, grad_logprobs), (scores.entropy, grad_entropy)) if g is not None]
        outputs, upstream = zip(*pairs)
        gradients = iter(torch.autograd.grad(outputs, [t for t, w in zip(operands, wanted) if w], upstream))
        return None, None, None, *(next(gradients) if w else None for w in wanted)
