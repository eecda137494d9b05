"""The divergence of a student from its teacher, from their hidden states, without logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _checks as check
from ._divergence_op import DivergenceSettings, divergence_forward
from ._linear_call import gemm_operands, given_divisor
from ._results import Divergence
from ._shard import Sharding

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def linear_jsd(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    beta: float = 0.5,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    num_items_in_batch: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
    memory_budget: float | None = None,
    skip_ignored: bool = True,
    vocab_group: ProcessGroup | None = None,
    sequence_parallel: bool = False,
    weight_grad: Tensor | None = None,
    backend: str = "auto",
) -> Divergence:
    """The generalised Jensen-Shannon divergence between two heads' distributions, and the student's entropy.

    The teacher gets no gradient. It may differ from the student in width, dtype and padding.

    Args:
        mask: `[...]`, boolean: True where a token is scored. Other rows give 0, whatever they hold.
        beta: 0 is KL(teacher‖student) and 1 is KL(student‖teacher). Between them the loss is
            `beta * KL(teacher‖m) + (1 - beta) * KL(student‖m)`, with `m = beta * teacher + (1 - beta) * student`.
        temperature: Divides both models' logits. The loss is not multiplied by its square.
        vocab_size: The vocabulary that the heads share. It must be given if they differ in rows.
        vocab_group: Both heads are sliced alike. With `sequence_parallel`, so are both hidden states.

    The other arguments are those of `linear_cross_entropy`, and their `teacher_` forms.
    """
    check.head(hidden, weight, bias)
    check.head(teacher_hidden, teacher_weight, teacher_bias, "teacher_", hidden.device)
    teacher_shape = *hidden.shape[:-1], teacher_hidden.shape[-1]
    check.shape("teacher_hidden", teacher_hidden, teacher_shape, "one row for each row of hidden")
    sharding = _shared_vocab(vocab_size, weight.shape[0], teacher_weight.shape[0], vocab_group, sequence_parallel)
    name, rows = check.all_tokens(hidden, sharding)
    flat_mask = None if mask is None else check.per_token("mask", mask, (torch.bool,), name, rows)
    logit_scale, softcap, temperature = check.transform(logit_scale, softcap, temperature)
    grad_enabled = torch.is_grad_enabled()
    settings = DivergenceSettings(
        *sharding,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=check.positive("teacher_logit_scale", teacher_logit_scale),
        teacher_softcap=None if teacher_softcap is None else check.positive("teacher_softcap", teacher_softcap),
        temperature=temperature,
        beta=check.not_negative("beta", beta, at_most=1.0),
        backend=check.backend(backend),
        skip_ignored=check.flag("skip_ignored", skip_ignored),
        budget=check.memory_budget(memory_budget),
        fp32_head=weight.dtype == torch.float32,
        hidden_grad=grad_enabled and hidden.requires_grad,
        weight_grad=grad_enabled and weight.requires_grad,
        bias_grad=grad_enabled and bias is not None and bias.requires_grad,
        summed=check.reduction(reduction) != "none",
    )
    divisor = given_divisor(num_items_in_batch, reduction, hidden.device)
    accumulator = check.weight_grad(weight_grad, weight)

    teacher = gemm_operands(teacher_hidden.detach(), teacher_weight.detach())
    teacher_bias = None if teacher_bias is None else teacher_bias.detach()
    loss, entropy, *_ = divergence_forward(
        *gemm_operands(hidden, weight), bias, *teacher, teacher_bias, flat_mask, accumulator, *settings
    )
    num_tokens = entropy.new_full((), entropy.shape[0], dtype=torch.int64) if mask is None else mask.sum()
    if reduction == "none":
        return Divergence(loss.view(rows.shape[:-1]), entropy.view(rows.shape[:-1]), num_tokens)
    count = num_tokens.clamp_min(1)
    if reduction == "mean":
        loss = loss / (count if divisor is None else divisor)
    return Divergence(loss, entropy.sum() / count, num_tokens)


def _shared_vocab(vocab_size: Any, rows: int, teacher_rows: int, group: Any, sequence_parallel: Any) -> Sharding:
    sharding = check.sharding(vocab_size, rows if rows <= teacher_rows else teacher_rows, group, sequence_parallel)
    if rows != teacher_rows and sharding.ranks > 1:
        raise ValueError(
            f"with vocab_group, teacher_weight must have weight's {rows} rows, so that a rank holds the same tokens of "
            f"both, got {teacher_rows}"
        )
    if rows != teacher_rows and vocab_size is None:
        raise ValueError(
            f"weight has {rows} rows and teacher_weight has {teacher_rows}. If the models share a tokenizer and differ "
            f"only in padding, pass vocab_size=len(tokenizer), which must be at most {min(rows, teacher_rows)}"
        )
    return sharding
