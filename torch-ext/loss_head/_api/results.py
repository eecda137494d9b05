"""What the public functions return. Read the fields by name: more may be added."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from .portable import portable


@portable
@dataclasses.dataclass(frozen=True, eq=False)
class TokenScores:
    """Per-token scores, shaped like the labels and 0 where those are ignored. None unless named in `outputs`.

    Attributes:
        logprobs: The label's log-probability. Differentiable. None only where `labels` is.
        entropy: The distribution's entropy, in nats. Differentiable.
        logsumexp: The logarithm of the softmax's normaliser. Differentiable.
        is_top1: Boolean: whether the label is the argmax. Ties go to the first index.
        mean_logits: The mean logit, after scale, softcap and temperature.
        log_sum_sq_probs: The logarithm of the sum of squared probabilities.
        id_logprobs: `[..., K]`: the log-probability of each of `ids`, where those are given. Differentiable.
        top_ids: `[..., K]`, int64: the `top_k` likeliest ids, highest first, ties to the first id. -1 where ignored.
        top_logprobs: `[..., K]`: their log-probabilities over the whole vocabulary. Differentiable.
        tail_logprob: The log-probability of all tokens outside `ids`, or without those the top k. Differentiable.
        mask: Boolean: whether the token is scored. Only `loss_head_adapters.score`, which chooses the labels, sets it.
    """

    logprobs: Tensor | None
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    is_top1: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    id_logprobs: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    tail_logprob: Tensor | None = None
    mask: Tensor | None = None


@portable
@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropy:
    """A loss, and metrics without gradient: means over the scored tokens, or per token under `reduction="none"`.

    Attributes:
        loss: The loss, with smoothing, z-loss and token weights.
        nll: The negative log-likelihood, without them.
        entropy: The distribution's entropy, in nats.
        accuracy: How often the label is the argmax.
        num_tokens: The number of scored tokens: an int64 scalar under every reduction.
        per_token: Each token's `logprobs`, `entropy` and `is_top1`, under every reduction.
    """

    loss: Tensor
    nll: Tensor
    entropy: Tensor
    accuracy: Tensor
    num_tokens: Tensor
    per_token: TokenScores


@portable
@dataclasses.dataclass(frozen=True, eq=False)
class Divergence:
    """A distillation loss, and metrics without gradient: means over the scored tokens, or per token under "none".

    Each of the last four is None unless its term has a weight, or `outputs` names it.

    Attributes:
        loss: The weighted sum of the divergence, the total variation and the cross entropy.
        entropy: The student's entropy, in nats.
        num_tokens: The number of scored tokens: an int64 scalar under every reduction.
        divergence: The divergence that `beta` names, in nats.
        nll: The student's negative log-likelihood of the labels, at temperature 1.
        total_variation: Half the sum of the differences between the two distributions.
        agreement: How often the two models have the same argmax.
    """

    loss: Tensor
    entropy: Tensor
    num_tokens: Tensor
    divergence: Tensor | None = None
    nll: Tensor | None = None
    total_variation: Tensor | None = None
    agreement: Tensor | None = None


@portable
@dataclasses.dataclass(frozen=True, eq=False)
class Loss:
    """What `linear_loss` returns.

    Attributes:
        loss: The sum of all that `loss_fn` has returned.
        per_token: The scores of the whole batch, without gradient.
    """

    loss: Tensor
    per_token: TokenScores
