"""Cross entropy and its metrics from hidden states, without logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _checks as check
from ._linear_call import gemm_operands, given_divisor, linear_settings
from ._linear_op import LOSS, METRICS, SCORES, linear_forward
from ._results import CrossEntropy, TokenScores
from ._scores_call import shaped

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    reduction: str = "mean",
    num_items_in_batch: float | Tensor | None = None,
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    memory_budget: float | None = None,
    skip_ignored: bool = True,
    vocab_group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
    weight_grad: Tensor | None = None,
    backend: str = "auto",
) -> CrossEntropy:
    """The cross entropy of `hidden @ weight.T + bias`, with its negative log-likelihood, entropy and accuracy.

    With no scored token the loss is 0, where `torch.nn.functional.cross_entropy` gives NaN.

    Args:
        reduction: "mean", "sum" or "none".
        num_items_in_batch: What a mean divides by instead of this call's scored tokens: a number or a tensor of one.
        token_weights: `[...]`. They multiply the per-token losses and leave the divisor alone.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        z_loss: Adds `z_loss * logsumexp²` to each token's loss.

    The other arguments are those of `linear_logprobs`.
    """
    check.head(hidden, weight, bias)
    sharding = check.sharding(vocab_size, weight.shape[0], vocab_group, sequence_parallel)
    flat_labels = check.labels(labels, *check.all_tokens(hidden, sharding))
    check.reduction(reduction)
    # The op takes weights as constants. Weights that learn are applied to its per-token losses instead.
    weights_learn = isinstance(token_weights, Tensor) and token_weights.requires_grad and torch.is_grad_enabled()
    settings = linear_settings(
        hidden,
        weight,
        bias,
        (logit_scale, softcap, temperature),
        sharding=sharding,
        outputs="entropy,is_top1",
        ignore_index=check.integer("ignore_index", ignore_index),
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        backend=backend,
        loss="per_token" if reduction == "none" or weights_learn else "sum",
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        weighted=token_weights is not None,
    )
    divisor = given_divisor(num_items_in_batch, reduction, hidden.device)
    weights, accumulator = _flat_weights(token_weights, labels), check.weight_grad(weight_grad, weight)

    results = linear_forward(
        *gemm_operands(hidden, weight),
        *(bias, None if weights_learn else weights, flat_labels, None, None, accumulator),
        *settings,
    )
    loss, (logprobs, entropy, _, is_top1, *_) = results[LOSS], results[SCORES]
    nll, mean_entropy, accuracy, num_tokens = results[METRICS]
    if weights is not None and weights_learn:
        loss = loss * torch.where(flat_labels.long() != settings.ignore_index, weights, 0)
    logprobs, entropy, is_top1 = (shaped(scores, labels.shape) for scores in (logprobs, entropy, is_top1))
    per_token = TokenScores(logprobs, entropy, is_top1=is_top1)
    if reduction == "none":
        return CrossEntropy(shaped(loss, labels.shape), 0.0 - logprobs, entropy, is_top1.float(), num_tokens, per_token)

    loss = loss.sum() if weights_learn else loss
    if reduction == "mean":
        loss = loss / (num_tokens.clamp_min(1) if divisor is None else divisor)
    return CrossEntropy(loss, nll, mean_entropy, accuracy, num_tokens, per_token)


def _flat_weights(token_weights: Tensor | None, labels: Tensor) -> Tensor | None:
    if token_weights is None:
        return None
    check.tensor("token_weights", token_weights, None, labels.device)
    check.shape("token_weights", token_weights, labels.shape, "that of labels")
    return token_weights.float().reshape(-1)
