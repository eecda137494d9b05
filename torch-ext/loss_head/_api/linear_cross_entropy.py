"""Cross entropy and its metrics from hidden states, without logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._autograd.op import linear_op
from . import checks as check
from .dtensors import accepts_dtensors
from .linear_call import given_divisor, linear_call
from .results import CrossEntropy, TokenScores
from .scores_call import shaped
from .sharding import all_tokens, sharding_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@accepts_dtensors
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    reduction: str = "mean",
    num_items_in_batch: float | Tensor | None = None,
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    memory_budget: float | str | None = None,
    skip_ignored: bool = True,
    grad_samples: int | None = None,
    grad_tolerance: float | None = None,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    sequence_parallel: bool = False,
    reduce_hidden_grad: bool = True,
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
    split = vocab_size, vocab_group, vocab_start, sequence_parallel, reduce_hidden_grad
    sharding = sharding_of(weight.shape[0], weight.device, *split)
    name, rows = all_tokens(hidden, sharding)
    flat_labels = check.labels(labels, name, rows)
    divisor = given_divisor(num_items_in_batch, check.reduction(reduction), hidden.device)
    weights = _flat_weights(token_weights, labels)
    # The op takes weights as constants. Weights that learn are applied to its per-token losses instead.
    weights_learn = weights is not None and weights.requires_grad and torch.is_grad_enabled()
    tensors = {"labels": flat_labels, "token_weights": None if weights_learn else weights}
    tensors["temperature"] = check.temperatures(temperature, name, rows)
    options, inputs = linear_call(
        linear_op,
        hidden,
        weight,
        bias,
        tensors,
        low_rank=low_rank,
        weight_grad=weight_grad,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
        grad_tolerance=grad_tolerance,
        backend=backend,
        divisor=divisor,
        transform=check.transform(logit_scale, softcap, temperature),
        sharding=sharding,
        outputs=("logprobs", "entropy", "is_top1"),
        ignore_index=check.integer("ignore_index", ignore_index),
        reduction="none" if weights_learn else reduction if divisor is None else "sum",
        weighted=weights is not None,
        label_smoothing=check.not_negative("label_smoothing", label_smoothing, at_most=1.0),
        z_loss=check.not_negative("z_loss", z_loss),
    )
    outputs: Any = linear_op(options, inputs)
    loss, num_tokens = outputs.loss, outputs.num_tokens
    scores: Any = TokenScores(**{name: shaped(getattr(outputs, name), labels.shape) for name in options.outputs})
    if weights is not None and weights_learn:
        loss = loss * torch.where(flat_labels.long() != options.ignore_index, weights, 0)
    if reduction == "none":
        nll = 0.0 - scores.logprobs
        accuracy = torch.where(nll.isnan(), nll, scores.is_top1)
        return CrossEntropy(shaped(loss, labels.shape), nll, scores.entropy, accuracy, num_tokens, scores)
    if weights_learn:
        loss = loss.sum() / num_tokens.clamp_min(1) if reduction == "mean" and divisor is None else loss.sum()
    loss = loss if divisor is None else loss / divisor
    return CrossEntropy(loss, outputs.mean_nll, outputs.mean_entropy, outputs.accuracy, num_tokens, scores)


def _flat_weights(token_weights: Tensor | None, labels: Tensor) -> Tensor | None:
    if token_weights is None:
        return None
    check.tensor("token_weights", token_weights, None, labels.device)
    check.shape("token_weights", token_weights, labels.shape, "that of labels")
    return token_weights.float().reshape(-1)
