"""The reductions over the vocabulary that the kernels serve.

Each function here takes the rows and the dtype of a deferred tensor, and then the other arguments of a function of
torch's. It returns one `Read` for each tensor that the call returns, or None if the kernels cannot serve the call.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .form import LOGITS, LOGPROBS, PROBS, PROBS_TIMES_LOGITS, PROBS_TIMES_LOGPROBS, Rows

# This label marks a token that has none. No program uses it, so any other outside the vocabulary is an error.
NO_LABEL = -(2**62)
_MOST_TOP_K = 4096
# A function that returns a field of `TokenScores` for a read's rows.
Scores = Callable[[str], Tensor]


@dataclasses.dataclass(eq=False)
class Read:
    """`result` makes the read's tensor from the `scores` of its rows, in FP32 or better."""

    rows: Rows
    shape: tuple[int, ...]
    dtype: torch.dtype
    result: Callable[[Scores], Tensor]
    outputs: frozenset[str] = frozenset()  # It needs these scores, beside the labels' logprobs and the top k.
    labels: Tensor | None = None
    ids: Tensor | None = None  # A read has these in the place of `labels` if it takes several entries of each row.
    top_k: int = 0
    # If the read is a cross entropy's sum or mean, these are its keywords for `linear_cross_entropy`.
    loss: dict[str, Any] | None = None
    # If the read is a sum or a mean of the logits, this takes its gradient to theirs.
    linear_gradient: Callable[[Tensor], Tensor] | None = None
    # The program is about to subtract `logsumexp` from this result, which must keep all its digits until then.
    is_logit: bool = False
    learns: bool = False
    value: Tensor | None = None  # The result, with its graph, once the kernels have run.

    @property
    def has_targets(self) -> bool:
        return self.labels is not None or self.ids is not None

    @property
    def is_smoothed(self) -> bool:
        """Whether it has label smoothing, which only a pass of `linear_cross_entropy` can give."""
        return self.loss is not None and self.loss["label_smoothing"] != 0


READS: dict[Any, Callable[..., list[Read] | None]] = {}


def _serves(*names: str, owners: tuple[Any, ...] = (torch, Tensor)) -> Callable[[Any], Any]:
    functions = [getattr(owner, name) for name in names for owner in owners]
    return lambda plan: READS.update(dict.fromkeys(functions, plan)) or plan


def _is_vocabulary(rows: Rows, dim: Any) -> bool:
    (dim,) = dim if isinstance(dim, (tuple, list)) and len(dim) == 1 else (dim,)
    return isinstance(dim, int) and dim in (rows.dim, rows.dim - rows.tokens.ndim - 1)


def _shape(rows: Rows, columns: int | None) -> tuple[int, ...]:
    """Returns the shape of a result with this many entries along the vocabulary, or with None no such dimension."""
    shape = tuple(rows.tokens.shape)
    return shape if columns is None else (*shape[: rows.dim], columns, *shape[rows.dim :])


def _stock_dtype(name: str, rows: Rows, dtype: torch.dtype) -> torch.dtype:
    """Autocast runs some reductions in FP32, and which ones depends on the device."""
    device = rows.tokens.device
    if dtype == torch.float32 or not torch.is_autocast_enabled(device.type):
        return dtype
    return _dtype_under_autocast(name, dtype, device, torch.get_autocast_dtype(device.type))


@functools.cache
def _dtype_under_autocast(name: str, dtype: torch.dtype, device: torch.device, _: torch.dtype) -> torch.dtype:
    logits = torch.zeros(1, 2, dtype=dtype, device=device)
    if name == "nll_loss":
        return functional.nll_loss(logits, logits.argmax(1)).dtype
    return getattr(torch, name)(logits, -1).dtype


def _as_kind(rows: Rows, logprobs: Tensor, scores: Scores) -> Tensor:
    """Returns the entries of these rows that have these logprobs, `[..., K]`.

    A logit is summed in FP64, so that subtracting `logsumexp` from it again leaves all the digits of a small logprob.
    """
    if rows.kind == LOGITS:
        return logprobs.double() + scores("logsumexp").double()[..., None]
    return logprobs.exp() if rows.kind == PROBS else logprobs


def _normaliser(rows: Rows) -> frozenset[str]:
    return frozenset({"logsumexp"} if rows.kind == LOGITS else ())


def _are_labels(rows: Rows, labels: Any, shape: tuple[int, ...]) -> bool:
    is_plain = type(labels) is Tensor and labels.dtype == torch.int64 and labels.device == rows.tokens.device
    return is_plain and labels.shape == shape and rows.are_distinct


@_serves("cross_entropy", owners=(functional,))
def _cross_entropy(
    rows: Rows,
    dtype: torch.dtype,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **others: Any,
) -> list[Read] | None:
    is_plain = all(value is None for value in others.values()) and reduction in ("mean", "sum", "none")
    fits = rows.dim == min(rows.tokens.ndim, 1) and _are_labels(rows, target, _shape(rows, None))
    if not (is_plain and fits and rows.kind in (LOGITS, LOGPROBS)) or (label_smoothing and reduction == "none"):
        return None
    labels = target.masked_fill(target == ignore_index, NO_LABEL)

    def result(scores: Scores) -> Tensor:
        is_scored = labels != NO_LABEL
        losses = torch.where(is_scored, 0.0 - scores("logprobs"), 0)
        if reduction == "none":
            return losses
        return losses.sum() / is_scored.sum().clamp_min(1) if reduction == "mean" else losses.sum()

    loss = None if reduction == "none" else {"reduction": reduction, "label_smoothing": label_smoothing}
    shape = labels.shape if loss is None else ()
    return [Read(rows, shape, _stock_dtype("nll_loss", rows, dtype), result, labels=labels, loss=loss)]


@_serves("nll_loss", owners=(functional,))
def _nll_loss(rows: Rows, dtype: torch.dtype, target: Any, **options: Any) -> list[Read] | None:
    return _cross_entropy(rows, dtype, target, **options) if rows.kind == LOGPROBS else None


@_serves("gather")
def _gather(rows: Rows, dtype: torch.dtype, dim: Any, index: Any) -> list[Read] | None:
    fits = rows.kind in (LOGITS, LOGPROBS, PROBS) and _is_vocabulary(rows, dim) and isinstance(index, Tensor)
    count = index.shape[rows.dim] if fits and index.ndim > rows.dim else 0
    if not (0 < count <= _MOST_TOP_K and _are_labels(rows, index, shape := _shape(rows, count))):
        return None

    def result(scores: Scores) -> Tensor:
        logprobs = scores("logprobs")[..., None] if count == 1 else scores("id_logprobs")
        return _as_kind(rows, logprobs, scores).movedim(-1, rows.dim)

    read = Read(rows, shape, dtype, result, _normaliser(rows), is_logit=rows.kind == LOGITS)
    if count == 1:
        read.labels = index.squeeze(rows.dim).clone()
    else:  # The kernels would take -1 for padding, where torch raises.
        read.ids = index.masked_fill(index == -1, -2).movedim(rows.dim, -1)
    return [read]


@_serves("take_along_dim")
def _take_along_dim(rows: Rows, dtype: torch.dtype, indices: Any, dim: Any) -> list[Read] | None:
    if not _are_labels(rows, indices, _shape(rows, 1)):
        return None
    return _gather(rows, dtype, dim, torch.where(indices < 0, indices + rows.transform.columns, indices))


@_serves("logsumexp")
def _logsumexp(rows: Rows, dtype: torch.dtype, dim: Any, keepdim: bool = False) -> list[Read] | None:
    if rows.kind != LOGITS or not _is_vocabulary(rows, dim):
        return None
    shape, dtype = _shape(rows, 1 if keepdim else None), _stock_dtype("logsumexp", rows, dtype)
    return [Read(rows, shape, dtype, lambda scores: scores("logsumexp"), frozenset({"logsumexp"}))]


@_serves("topk")
def _topk(
    rows: Rows, dtype: torch.dtype, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True
) -> list[Read] | None:
    fits = isinstance(k, int) and 1 <= k <= min(_MOST_TOP_K, rows.transform.columns)
    if not (fits and largest and rows.kind in (LOGITS, LOGPROBS, PROBS) and _is_vocabulary(rows, dim)):
        return None

    def values(scores: Scores) -> Tensor:
        return _as_kind(rows, scores("top_logprobs")[..., :k], scores).movedim(-1, rows.dim)

    def indices(scores: Scores) -> Tensor:
        return scores("top_ids")[..., :k].movedim(-1, rows.dim)

    shape = _shape(rows, k)
    return [
        Read(rows, shape, dtype, values, _normaliser(rows), top_k=k),
        Read(rows, shape, torch.int64, indices, top_k=k),
    ]


@_serves("max")
def _max(rows: Rows, dtype: torch.dtype, dim: Any, keepdim: bool = False) -> list[Read] | None:
    reads, shape = _topk(rows, dtype, 1, dim), _shape(rows, 1 if keepdim else None)
    return reads and [dataclasses.replace(read, shape=shape) for read in reads]


@_serves("argmax")
def _argmax(rows: Rows, dtype: torch.dtype, dim: Any, keepdim: bool = False) -> list[Read] | None:
    reads = _max(rows, dtype, dim, keepdim)
    return reads and reads[1:]


def _sum(name: str, rows: Rows, dtype: torch.dtype, dim: Any = None, keepdim: bool = False) -> list[Read] | None:
    """Serves `sum`, `nansum` and `mean`, of each row or of all the logits, and the sum that gives an entropy."""
    if not (_is_vocabulary(rows, dim) or (dim is None and not keepdim and rows.kind == LOGITS)):
        return None
    shape, columns = () if dim is None else _shape(rows, 1 if keepdim else None), rows.transform.columns
    read = functools.partial(Read, rows, shape, _stock_dtype(name, rows, dtype))
    if rows.kind == PROBS_TIMES_LOGPROBS and name == "sum":
        return [read(lambda scores: 0.0 - scores("entropy"), frozenset({"entropy"}))]
    if rows.kind == PROBS_TIMES_LOGITS and name == "sum":
        outputs = frozenset({"entropy", "logsumexp"})
        return [read(lambda scores: scores("logsumexp").double() - scores("entropy").double(), outputs)]
    if rows.kind != LOGITS:
        return None
    count = 1 if name != "mean" else columns * (rows.tokens.numel() if dim is None else 1)

    def result(scores: Scores) -> Tensor:
        sums = scores("mean_logits").double() * (columns / count)
        sums = torch.where(sums.isnan(), 0, sums) if name == "nansum" else sums
        return sums.sum() if dim is None else sums

    def gradient(upstream: Tensor) -> Tensor:
        return (upstream if dim is None else upstream.reshape(_shape(rows, 1))).div(count).expand(_shape(rows, columns))

    return [read(result, frozenset({"mean_logits"}), linear_gradient=gradient)]


for _name in ("sum", "nansum", "mean"):
    _serves(_name)(functools.partial(_sum, _name))
