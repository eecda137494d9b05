"""The divergence of a student from its teacher, from their hidden states, without logits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._autograd.op import divergence_op
from .._common.options import Sharding
from . import checks as check
from .dtensors import accepts_dtensors
from .linear_call import gemm_operands, given_divisor, linear_call
from .results import Divergence
from .scores_call import shaped
from .sharding import all_tokens, sharding_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Each weight's keyword, the metric of its term, and that term's field of the op's outputs.
_TERMS = (
    ("jsd_weight", "divergence", "divergence"),
    ("tv_weight", "total_variation", "total_variation"),
    ("ce_weight", "nll", "logprobs"),
)


@accepts_dtensors
def linear_jsd(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_weight: Tensor | None = None,
    *,
    teacher_logits: Tensor | None = None,
    mask: Tensor | None = None,
    labels: Tensor | None = None,
    ignore_index: int = -100,
    beta: float = 0.5,
    jsd_weight: float | Tensor = 1.0,
    tv_weight: float | Tensor = 0.0,
    ce_weight: float | Tensor = 0.0,
    outputs: Iterable[str] = (),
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
    """The generalised Jensen-Shannon divergence between a student and its teacher, and the student's entropy.

    The teacher gets no gradient. It may differ from the student in width, dtype and padding.

    Args:
        teacher_logits: `[..., V]`, in place of `teacher_hidden` and `teacher_weight`. They may hold -inf.
        labels: `[...]`, for `ce_weight`. A row with the label `ignore_index` is not scored, as under `mask`.
        jsd_weight: Multiplies the divergence. Each of the three weights is a number, or has a value for each token.
        tv_weight: Adds this times the total variation. One minus that is a draft model's acceptance rate.
        ce_weight: Adds this times the student's cross entropy with `labels`, at temperature 1.
        outputs: Any of the metrics "divergence", "nll", "total_variation" and "agreement".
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
    split = vocab_size, vocab_group, vocab_start, sequence_parallel, reduce_hidden_grad
    teacher = _checked_teacher(hidden, teacher_hidden, teacher_weight, teacher_bias, teacher_logits)
    sharding = _shared_vocab(weight.shape[0], *teacher, weight.device, *split)
    name, rows = all_tokens(hidden, sharding)
    shape, divisor = rows.shape[:-1], given_divisor(num_items_in_batch, check.reduction(reduction), hidden.device)
    tensors = {
        "mask": None if mask is None else check.mask("mask", mask, name, rows),
        "labels": None if labels is None else check.labels(labels, name, rows),
        "temperature": check.temperatures(temperature, name, rows),
    }
    if teacher_logits is not None:
        reason = f"one row for each row of {name}"
        check.shape("teacher_logits", teacher_logits, (*shape, teacher_logits.shape[-1]), reason)
        tensors["teacher_logits"] = teacher_logits.detach()
    elif teacher_hidden is not None and teacher_weight is not None:
        operands = gemm_operands(teacher_hidden.detach(), teacher_weight.detach(), backend)
        tensors.update(teacher_hidden=operands[0], teacher_weight=operands[1])
        tensors["teacher_bias"] = None if teacher_bias is None else teacher_bias.detach()

    given = jsd_weight, tv_weight, ce_weight
    weights = {term[0]: _checked_weight(term[0], value, name, rows) for term, value in zip(_TERMS, given)}
    metrics = check.names_in("outputs", outputs, ("entropy", "divergence", "nll", "total_variation", "agreement"))
    metrics += [metric for keyword, metric, _ in _TERMS if isinstance(weights[keyword], Tensor) or weights[keyword]]
    if "nll" in metrics and labels is None:
        raise ValueError("ce_weight and the output 'nll' need labels, got labels=None")
    is_weighted = True in [isinstance(value, Tensor) for value in given]
    if is_weighted:  # The op takes weights as constants.
        ones = rows.new_ones(shape, dtype=torch.float32).reshape(-1)
        tensors["token_weights"] = torch.stack([ones * value for value in weights.values()], 1).detach()
    fields = [field for _, metric, field in _TERMS if metric in metrics] + ["agreement"] * ("agreement" in metrics)
    options, inputs = linear_call(
        divergence_op,
        hidden,
        weight,
        bias,
        tensors,
        low_rank=low_rank,
        weight_grad=weight_grad,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        backend=backend,
        divisor=divisor,
        transform=check.transform(logit_scale, softcap, temperature),
        teacher_transform=check.transform(teacher_logit_scale, teacher_softcap, temperature, "teacher_"),
        temperature=1.0 if isinstance(temperature, Tensor) else float(temperature),
        sharding=sharding,
        outputs=("entropy", *fields),
        ignore_index=-1 if labels is None else check.integer("ignore_index", ignore_index),
        reduction=reduction if divisor is None else "sum",
        beta=check.not_negative("beta", beta, at_most=1.0),
        weighted=is_weighted,
        **({} if is_weighted else weights),
    )
    found: Any = divergence_op(options, inputs)
    loss, count = found.loss, found.num_tokens
    values = {metric: getattr(found, field) for _, metric, field in _TERMS if metric in metrics}
    values.update({"nll": 0.0 - found.logprobs} if "nll" in metrics else {})
    for keyword, metric, _ in _TERMS:
        if isinstance(own := weights[keyword], Tensor) and own.requires_grad:  # This adds 0, and the weight's gradient.
            term = torch.where(values[metric] == 0, 0, own - own.detach()) * values[metric].nan_to_num()
            term = term if reduction == "none" else term.sum()
            loss = loss + (term / count.clamp_min(1) if options.reduction == "mean" else term)
    values["entropy"] = found.entropy
    if "agreement" in metrics:  # The entropy is NaN where either model has no softmax, and so no argmax.
        values["agreement"] = found.agreement.masked_fill(found.entropy.isnan(), torch.nan)
    if reduction == "none":
        return Divergence(shaped(loss, shape), num_tokens=count, **{key: shaped(values[key], shape) for key in values})
    tokens = count.clamp_min(1)
    means = {metric: per_token.sum() / tokens for metric, per_token in values.items()}
    return Divergence(loss if divisor is None else loss / divisor, num_tokens=count, **means)


def _checked_teacher(hidden: Tensor, states: Any, weight: Any, bias: Any, logits: Any) -> tuple[str, int]:
    """Returns the name of the teacher's tensor that spans the vocabulary, and how many tokens that has."""
    if logits is None:
        check.head(states, weight, bias, "teacher_", hidden.device)
        check.shape("teacher_hidden", states, (*hidden.shape[:-1], states.shape[-1]), "one row for each row of hidden")
        return "teacher_weight", weight.shape[0]
    for name, value in (("teacher_hidden", states), ("teacher_weight", weight), ("teacher_bias", bias)):
        if value is not None:
            raise ValueError(f"teacher_logits take the place of the teacher's head, so {name} must be None")
    check.rows("teacher_logits", logits, "V", hidden.device)
    return "teacher_logits", logits.shape[-1]


def _checked_weight(name: str, value: Any, rows_name: str, rows: Tensor) -> float | Tensor:
    """Returns a number, or a flat FP32 tensor with a value for each of `rows`."""
    if not isinstance(value, Tensor):
        return check.not_negative(name, value)
    check.tensor(name, value, None, rows.device if value.ndim else None)
    check.broadcasts(name, value, rows.shape[:-1], f"that of {rows_name} without its last dimension")
    return (rows.new_ones(rows.shape[:-1], dtype=torch.float32) * value.float()).reshape(-1)


def _shared_vocab(
    rows: int, teacher: str, teacher_rows: int, device: torch.device, vocab_size: Any, *split: Any
) -> Sharding:
    sharding = sharding_of(rows if rows <= teacher_rows else teacher_rows, device, vocab_size, *split)
    if rows != teacher_rows and sharding.ranks > 1:
        raise ValueError(
            f"with vocab_group, {teacher} must have weight's {rows} rows, so that a rank holds the same tokens of "
            f"both, got {teacher_rows}"
        )
    if rows != teacher_rows and vocab_size is None:
        raise ValueError(
            f"weight has {rows} rows and {teacher} has {teacher_rows}. If the models share a tokenizer and differ "
            f"only in padding, pass vocab_size=len(tokenizer), which must be at most {min(rows, teacher_rows)}"
        )
    return sharding
