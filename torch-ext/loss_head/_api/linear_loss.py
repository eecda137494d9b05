"""A caller's own loss of the per-token scores, evaluated inside the loop over chunks of tokens."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._autograd.chunks import ChunkGradients
from .._autograd.eager import is_plain, records_graph
from .._autograd.op import linear_op
from .._common.offloading import without_saved_tensor_hooks
from .._common.options import Options
from .._common.records import Inputs
from .._engine import plan
from .._engine.shard import Shard
from . import checks as check
from .linear_logprobs import linear_logprobs, logprobs_call
from .results import Loss, TokenScores
from .scores_call import shaped_scores
from .tail import run_scores

_DEFAULTS: dict[str, Any] = dict(inspect.unwrap(linear_logprobs).__kwdefaults__)


def linear_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor | None, loss_fn: Callable[..., Tensor], *data: Any, **keywords: Any
) -> Loss:
    """The sum of all that `loss_fn(scores, *data)` returns, in three GEMMs at any length and in the default memory.

    A long batch is cut along its first dimension, and `loss_fn` gets the `TokenScores` and the `data` of each slice in
    turn. So the shapes say what stays together: `[tokens]` for GRPO, `[batch, length]` for GSPO and
    `[pairs, 2, length]` for DPO.

    Args:
        loss_fn: Returns a tensor of any shape. It must not average over its slice: divide by a count of the whole
            batch instead. Any tensor that it closes over gets its gradient. Whatever else it keeps of the scores
            may be logged, but not differentiated.
        data: Tensors with the first dimension of `labels`. Numbers, scalars and None are passed on as they are.
        keywords: Those of `linear_logprobs`, as are the other arguments.
    """
    if torch.compiler.is_compiling():  # The loop takes gradients as it goes, which a graph cannot hold.
        return torch.compiler.disable(_linear_loss)(hidden, weight, labels, loss_fn, data, keywords)
    return _linear_loss(hidden, weight, labels, loss_fn, data, keywords)


def _linear_loss(hidden: Any, weight: Any, labels: Any, loss_fn: Any, data: tuple[Any, ...], keywords: Any) -> Loss:
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of the scores and the data, got {type(loss_fn).__name__}")
    if unknown := [name for name in keywords if name not in _DEFAULTS]:
        raise TypeError(f"linear_loss takes the keywords of linear_logprobs, got {unknown[0]!r}")
    if check.is_dtensor(weight):  # The mesh may split the tokens, so `loss_fn` gets DTensors of the whole batch.
        return _whole(linear_logprobs(hidden, weight, labels, **keywords), loss_fn, data)
    options, inputs, shape = logprobs_call(hidden, weight, labels, **{**_DEFAULTS, **keywords})
    _check_data(data, shape)
    step = _entries_per_chunk(options, inputs, shape)
    if step is None:
        return _whole(shaped_scores(run_scores(linear_op, options, inputs), shape), loss_fn, data)
    gradients = ChunkGradients(options, inputs)
    # The loop's own backward must not start a checkpoint's second run, or wait for an offloaded tensor.
    losses, pieces = without_saved_tensor_hooks(_in_chunks, gradients, shape, step, loss_fn, data)
    fields = {name: torch.cat([getattr(piece, name) for piece in pieces]) for name in options.outputs}
    return Loss(gradients.attached(torch.stack(losses).sum()), TokenScores(**{"logprobs": None, **fields}))


def _check_data(data: tuple[Any, ...], shape: torch.Size) -> None:
    for place, value in enumerate(data):
        if not isinstance(value, Tensor):
            if not (value is None or isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0):
                raise TypeError(f"data[{place}] must be a tensor, a number or None, got {type(value).__name__}")
        elif _is_cut(value) and value.shape[:1] != shape[:1]:
            raise ValueError(
                f"data[{place}] must start with the first dimension of the tokens, {list(shape)}, got "
                f"{list(value.shape)}. Let loss_fn close over a tensor that all slices share"
            )


def _is_cut(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _entries_per_chunk(options: Options, inputs: Inputs, shape: torch.Size) -> int | None:
    """Returns None if one call of the op takes no more GEMMs than a loop would."""
    with torch._C.DisableTorchFunction():  # A default device is such a mode, and does no harm here.
        if not (len(shape) and shape.numel() and records_graph() and is_plain(inputs)):
            return None
    rows = plan.loss_chunk_rows(options, shape.numel())
    if not (inputs.hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
        rows = Shard(options.sharding).least(rows, inputs.hidden.device)  # The ranks' budgets may differ.
    step = max(rows // shape[1:].numel(), 1)
    return step if step < shape[0] else None


def _mapped(function: Callable[[Tensor], Tensor], scores: TokenScores) -> TokenScores:
    return TokenScores(**{name: None if value is None else function(value) for name, value in vars(scores).items()})


def _loss_of(scores: TokenScores, loss_fn: Any, data: Iterable[Any]) -> Tensor:
    """`loss_fn` gets copies of the scores and of the data that is cut, which it may edit in place."""
    loss = loss_fn(_mapped(torch.clone, scores), *[value.clone() if _is_cut(value) else value for value in data])
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        got = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"loss_fn must return a floating-point tensor, got {got}")
    return loss.sum(dtype=torch.promote_types(loss.dtype, torch.float32))


def _whole(scores: TokenScores, loss_fn: Any, data: tuple[Any, ...]) -> Loss:
    return Loss(_loss_of(scores, loss_fn, data), _mapped(torch.detach, scores))


def _in_chunks(
    gradients: ChunkGradients, shape: torch.Size, step: int, loss_fn: Any, data: tuple[Any, ...]
) -> tuple[list[Tensor], list[TokenScores]]:
    """Returns each chunk's loss and scores. The losses keep their graph to `data` and to what `loss_fn` closes over."""
    losses, pieces, size = [], [], shape[1:].numel()
    slices = [value.split(step) if _is_cut(value) else None for value in data]
    for number, first in enumerate(range(0, shape[0], step)):
        count = min(step, shape[0] - first)
        options, inputs = gradients.chunk(slice(first * size, (first + count) * size))
        scores = shaped_scores(run_scores(linear_op, options, inputs), (count, *shape[1:]))
        learning = {name: value for name, value in vars(scores).items() if value is not None and value.requires_grad}
        given = gradients.for_loss(list(learning.values()))
        own = (whole if cut is None else cut[number] for whole, cut in zip(data, slices))
        loss = _loss_of(dataclasses.replace(scores, **dict(zip(learning, given))), loss_fn, own)
        loss, upstream = gradients.of_scores(loss, given)
        gradients.add([(score, grad) for score, grad in zip(learning.values(), upstream) if grad is not None])
        losses.append(loss)
        pieces.append(_mapped(torch.detach, scores))
        del scores, learning  # A chunk that took no backward would hold its scratch during the next one.
    return losses, pieces
