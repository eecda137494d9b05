"""The tensors of a call, by name. The ops' schemas are generated from these records."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .options import Options


class Gradients(NamedTuple):
    """What backward returns. These are the first fields of `Inputs`."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    low_hidden: Tensor | None = None
    low_weight: Tensor | None = None


class Inputs(NamedTuple):
    """The caller's tensors, with one dimension for the tokens."""

    hidden: Tensor  # `token_logprobs` passes its logits here, in their own shape.
    weight: Tensor | None = None
    bias: Tensor | None = None
    low_hidden: Tensor | None = None  # These two have one dtype, and a width that is a multiple of LOW_RANK_STEP.
    low_weight: Tensor | None = None
    labels: Tensor | None = None  # Without labels, every token is scored.
    mask: Tensor | None = None  # Distillation scores the tokens where this is 1, and -1 is bad input.
    token_weights: Tensor | None = None  # Distillation has a column for each of its three terms.
    temperature: Tensor | None = None  # FP32. A number is in `Transform` instead.
    support: Tensor | None = None
    use_support: Tensor | None = None
    ids: Tensor | None = None
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None
    teacher_logits: Tensor | None = None  # These keep their own shape.
    # This is `num_items_in_batch`, which the ranks compare. The engine does not apply it.
    divisor: Tensor | None = None
    seed: Tensor | None = None  # `grad_samples` and `grad_tolerance` draw with this int64 scalar.
    # Backward writes into this tensor and into no other input. It is `weight_grad`, or logits that it may overwrite.
    grad_buffer: Tensor | None = None


class Outputs(NamedTuple):
    """What forward returns, in the caller's order of tokens. Backward gets their gradients in the same record."""

    loss: Tensor | None = None
    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    id_logprobs: Tensor | None = None
    top_logprobs: Tensor | None = None
    is_top1: Tensor | None = None
    top_ids: Tensor | None = None
    mean_logits: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    divergence: Tensor | None = None
    total_variation: Tensor | None = None
    agreement: Tensor | None = None
    # A loss has these scalars over its scored tokens. They share no memory, since a caller may edit each in place.
    mean_nll: Tensor | None = None
    mean_entropy: Tensor | None = None
    accuracy: Tensor | None = None
    num_tokens: Tensor | None = None


class Saved(NamedTuple):
    """What forward leaves for backward."""

    token_stats: Tensor
    targets: Tensor
    selected: Tensor | None = None  # See `selected.new_packed`.
    token_order: Tensor | None = None  # This, `targets` and `counts` are those of `Tokens`.
    counts: Tensor | None = None
    saved_buffer: Tensor | None = None  # These bytes hold E, dZ, E @ W or early gradients, as the plan says.
    # Under sequence parallelism, these are the hidden states of all ranks.
    all_hidden: Tensor | None = None
    all_teacher_hidden: Tensor | None = None
    all_low_hidden: Tensor | None = None
    # This CPU tensor spares backward a sync. It holds `active` and the three flags of `Tokens`.
    host_state: Tensor | None = None


_SELECTED = "id_logprobs", "top_logprobs", "top_ids"


def empty_outputs(options: Options, token_stats: Tensor, tokens: int, means: tuple[str, ...] = ()) -> Outputs:
    """Allocates the outputs but for those of selected columns. A loss and its `means` get scalars."""
    new = token_stats.new_empty
    fields: dict[str, Any] = {}
    for name in options.outputs:
        if name not in _SELECTED:
            fields[name] = new(tokens, dtype=torch.bool) if name == "is_top1" else new(tokens)
    if options.reduction is not None:
        fields.update({name: new(()) for name in ("loss", *means)}, num_tokens=new((), dtype=torch.int64))
    return Outputs(**fields)
