"""Calls the kernels on `Logits` for a caller that knows which of their functions it wants.

Arguments move to the head's device, and results to the device of the logits.
"""

from __future__ import annotations

import numbers
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._common.operands import DTYPES, transform_fault
from .form import LOGITS, Rows, Transform
from .graph import is_checkpointed
from .pending import scores_of
from .reads import Read
from .tensor import HANDLERS, Logits


def _rows_of(logits: Any) -> Rows | None:
    if not isinstance(logits, Logits) or (rows := logits._rows()) is None:
        return None
    is_plain = rows.kind == LOGITS and rows.dim == logits.ndim - 1
    return rows if is_plain and not is_checkpointed(logits._call.forward.saved_tensor_hooks) else None


@torch.compiler.disable
def is_deferred(logits: Any) -> bool:
    """Returns whether the functions of this file can take `logits`."""
    return _rows_of(logits) is not None and logits._is_servable()


def one_pass(logits: Any) -> AbstractContextManager[None]:
    """The reads of these logits inside the block take one pass, at its end."""
    return logits._call.passes.together()


def is_plain_product(logits: Any) -> bool:
    """Returns whether these are the product of the hidden states and the whole weight, and no more."""
    _, weight, *others = logits._call.held.tensors
    return logits._rows().transform.key == Transform(len(weight)).key and all(other is None for other in others)


@torch.compiler.disable
def linear_function(name: str, logits: Any, labels: Any = None, *, teacher: Any = None, **options: Any) -> Any:
    """Calls `linear_logprobs`, `linear_cross_entropy` or, with the logits of a `teacher`, `linear_jsd`.

    It applies all that the program has done to the logits, and then any `temperature` among the options.
    """
    rows, call = logits._rows(), logits._call
    device, transform, checks = call.modes.device, rows.transform, [call.held.start_check()]
    operands, others = logits._operands(rows), (labels,)
    if teacher is not None:
        others, options = _teacher_arguments(teacher, logits, options | ({} if labels is None else {"labels": labels}))
        checks += [teacher._call.held.start_check()] if others else []
    # The kernels add to `weight_grad` in place, so a copy of it would lose the gradient.
    options = {key: value if key == "weight_grad" else _moved(value, device) for key, value in options.items()}
    if transform.temperature is not None:
        given = options.get("temperature", 1.0)
        factor = float(given) if isinstance(given, numbers.Real) else given
        options["temperature"] = rows.of(transform.temperature).to(device) * factor
    keywords = transform.keywords(operands) | options
    with call.modes._replace(grad=torch.is_grad_enabled()).restored():
        result = call.patch.run(name, operands.hidden, operands.weight, *_moved(others, device), **keywords)
    for check in checks:
        check()
    return _moved(result, logits.device)


def _teacher_arguments(teacher: Any, student: Tensor, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if student.shape != teacher.shape:
        raise ValueError(
            f"the student's logits are {list(student.shape)}, but the teacher's are {list(teacher.shape)}. If the "
            "models share a tokenizer and differ only in padding, pass vocab_size=len(tokenizer)"
        )
    rows = teacher._rows() if isinstance(teacher, Logits) else None
    if rows is None or rows.transform.temperature is not None:
        dense = teacher._values_for("a temperature for each token") if isinstance(teacher, Logits) else teacher
        return (), options | {"teacher_logits": dense.detach() if dense.dtype in DTYPES else dense.detach().float()}
    with torch.no_grad():
        hidden, weight, bias, *_ = teacher._operands(rows).plus_bias(rows.transform.bias).without_low_rank()
    own = {"teacher_logit_scale": rows.transform.logit_scale, "teacher_softcap": rows.transform.softcap}
    return (hidden, weight), options | own | {"teacher_bias": bias}


def _moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


@torch.compiler.disable
def token_scores(logits: Any, labels: Tensor | None, ids: Tensor, outputs: list[str]) -> dict[str, Tensor] | None:
    """Returns the labels' logprobs and the `outputs`, from a pass that also scores `ids` and as many top tokens.

    So it answers the reads that other code then makes of those. It returns None if the head is declined.
    """
    rows, call, count = logits._rows(), logits._call, ids.shape[-1]

    def read(name: str, shape: Any = rows.tokens.shape, **needs: Any) -> Read:
        return Read(rows, tuple(shape), torch.float32, lambda scores: scores(name), **needs)

    reads = {name: read(name, outputs=frozenset({name})) for name in (*outputs, "logsumexp")}
    reads |= {} if labels is None else {"logprobs": read("logprobs", labels=labels)}
    # A gather of one entry reads it as a label.
    one = read("logprobs", labels=ids[..., 0], top_k=1)
    reads["ids"] = one if count == 1 else read("id_logprobs", ids.shape, ids=ids, top_k=count)
    with one_pass(logits):
        found = {
            name: scores_of(logits.detach() if name == "log_sum_sq_probs" else logits, call, [each])
            for name, each in reads.items()
        }
    if any(scores is None for scores in found.values()):
        return None
    return {name: scores[0].clone() for name, scores in found.items() if scores and name in (*outputs, "logprobs")}


def _token_logprobs(function: Any, /, logits: Any, labels: Any = None, **options: Any) -> Any:
    """Serves `token_logprobs` of any revision's kernels, by the `linear_logprobs` of the patch's own."""
    own = dict(options)
    scale, softcap = own.pop("logit_scale", 1.0), own.pop("softcap", None)
    if (rows := _rows_of(logits)) is not None and scale is not None and transform_fault(scale, softcap) is None:
        own.pop("inplace_backward", None)
        size, columns = own.pop("vocab_size", None), rows.transform.columns
        if own.get("vocab_group") is not None:  # As from logits, each rank keeps its own part of dX.
            own |= {"vocab_size": size, "sequence_parallel": False, "reduce_hidden_grad": False}
            fits = columns == len(logits._call.held.tensors.weight)
        else:
            own["vocab_size"] = columns if size is None else size
            fits = size is None or (isinstance(size, int) and size <= columns)
        is_capped = rows.transform.softcap is not None or rows.transform.temperature is not None
        if fits and not (is_capped and softcap is not None) and logits._is_servable():
            scaled = (
                logits * float(scale) if softcap is None else (logits * float(scale / softcap)).tanh() * float(softcap)
            )
            if is_deferred(scaled):
                return linear_function("linear_logprobs", scaled, labels, **own)
    return function(logits.made_real("token_logprobs with these options"), labels, **options)


HANDLERS["token_logprobs"] = _token_logprobs
