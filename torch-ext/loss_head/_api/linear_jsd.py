"""The divergence of a student from its teacher, from their hidden states, without logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._autograd.op import divergence_op
from .._common.options import Sharding
from . import checks as check
from .dtensors import accepts_dtensors
from .linear_call import gemm_operands, given_divisor, linear_call
from .results import Divergence
from .sharding import all_tokens, sharding_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@accepts_dtensors
def linear_jsd(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    mask: Tensor | None = None,
    beta: float = 0.5,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: str = "mean",
    num_items_in_batch: float | Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab_size: int | None = None,
    memory_budget: float | str | None = None,
    skip_ignored: bool = True,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    sequence_parallel: bool = False,
    reduce_hidden_grad: bool = True,
    weight_grad: Tensor | None = None,
    backend: str = "auto",
) -> Divergence:
    """The generalised Jensen-Shannon divergence between two heads' distributions, and the student's entropy.

    The teacher gets no gradient. It may differ from the student in width, dtype and padding.

    Args:
        mask: `[...]`, boolean or integer: positive where a token is scored. Other rows give 0, whatever they hold.
        beta: 0 is KL(teacher‖student) and 1 is KL(student‖teacher). Between them the loss is
            `beta * KL(teacher‖m) + (1 - beta) * KL(student‖m)`, with `m = beta * teacher + (1 - beta) * student`.
        low_rank: It belongs to the student.
        temperature: Divides both models' logits. The loss is not multiplied by its square.
        vocab_size: The vocabulary that the heads share. It must be given if they differ in rows.
        vocab_group: Both heads are sliced alike. With `sequence_parallel`, so are both hidden states.

    The other arguments are those of `linear_cross_entropy`, and their `teacher_` forms.
    """
    check.head(hidden, weight, bias)
    check.head(teacher_hidden, teacher_weight, teacher_bias, "teacher_", hidden.device)
    teacher_shape = *hidden.shape[:-1], teacher_hidden.shape[-1]
    check.shape("teacher_hidden", teacher_hidden, teacher_shape, "one row for each row of hidden")
    split = vocab_size, vocab_group, vocab_start, sequence_parallel, reduce_hidden_grad
    sharding = _shared_vocab(weight.shape[0], teacher_weight.shape[0], weight.device, *split)
    name, rows = all_tokens(hidden, sharding)
    # A scored token gets the label 0, which a divergence never reads, and any other token the ignored label -1.
    # A negative entry of the mask gives -2, which is outside the vocabulary.
    labels = None if mask is None else check.mask("mask", mask, name, rows).int() - 1
    divisor = given_divisor(num_items_in_batch, check.reduction(reduction), hidden.device)
    tensors = {"labels": labels, "teacher_bias": None if teacher_bias is None else teacher_bias.detach()}
    tensors["temperature"] = check.temperatures(temperature, name, rows)
    tensors["teacher_hidden"], tensors["teacher_weight"] = gemm_operands(
        teacher_hidden.detach(), teacher_weight.detach(), backend
    )
    options, inputs = linear_call(
        *(hidden, weight, bias, tensors),
        low_rank=low_rank,
        weight_grad=weight_grad,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        backend=backend,
        divisor=divisor,
        transform=check.transform(logit_scale, softcap, temperature),
        teacher_transform=check.transform(teacher_logit_scale, teacher_softcap, temperature, "teacher_"),
        sharding=sharding,
        outputs=("entropy",),
        ignore_index=-1,
        signed_mask=mask is not None and mask.dtype.is_signed,
        reduction=reduction if divisor is None else "sum",
        beta=check.not_negative("beta", beta, at_most=1.0),
    )
    outputs: Any = divergence_op(options, inputs)
    if reduction == "none":
        return Divergence(outputs.loss.view(rows.shape[:-1]), outputs.entropy.view(rows.shape[:-1]), outputs.num_tokens)
    return Divergence(
        outputs.loss if divisor is None else outputs.loss / divisor, outputs.mean_entropy, outputs.num_tokens
    )


def _shared_vocab(rows: int, teacher_rows: int, device: torch.device, vocab_size: Any, *split: Any) -> Sharding:
    sharding = sharding_of(rows if rows <= teacher_rows else teacher_rows, device, vocab_size, *split)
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
