"""What a deferred tensor holds, in the kernels' terms, and which operations keep it in such a form."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.operands import DTYPES, transform_fault
from .operands import Operands

aten = torch.ops.aten
LOGITS, LOGPROBS, PROBS = "logits", "logprobs", "probs"
# The sum of either product over the vocabulary gives the entropy.
PROBS_TIMES_LOGITS, PROBS_TIMES_LOGPROBS = "probs * logits", "probs * logprobs"


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """With z the first `columns` of the head's output plus `bias`, the logits are `scale * z`, or with a softcap
    `softcap * tanh(scale * z)`. Any `temperature`, which has a value for each token, divides them last.
    """

    columns: int
    scale: float = 1.0
    softcap: float | None = None
    bias: Tensor | None = None
    temperature: Tensor | None = None

    @property
    def key(self) -> tuple[Any, ...]:
        """Reads whose transforms have the same key can share one pass of the kernels."""
        return self.columns, self.scale, self.softcap, id(self.bias), id(self.temperature)

    @property
    def logit_scale(self) -> float:
        """The scale to give the kernels. It includes the softcap, because they divide by that before the tanh."""
        return self.scale if self.softcap is None else self.scale * self.softcap

    def keywords(self, operands: Operands) -> dict[str, Any]:
        """Returns the keywords, but for `temperature`, with which a linear function computes these logits."""
        own = {"logit_scale": self.logit_scale, "softcap": self.softcap, "vocab_size": self.columns}
        return operands.plus_bias(self.bias).keywords() | own

    def times(self, factor: float) -> Transform | None:
        name = "scale" if self.softcap is None else "softcap"
        return dataclasses.replace(self, **{name: getattr(self, name) * factor}).if_in_range()

    def if_in_range(self) -> Transform | None:
        return None if transform_fault(self.logit_scale, self.softcap) else self


class Rows(NamedTuple):
    """A tensor's rows, each of which runs over the vocabulary along the dimension `dim`.

    `tokens` has the tensor's shape without that dimension, and holds each row's place among the head's `total` tokens.
    It is on the tensor's device, which under a `device_map` may not be the head's.
    """

    kind: str
    transform: Transform
    tokens: Tensor
    total: int
    dim: int
    are_distinct: bool
    # If the tokens are consecutive, this is the first. Their scores are then a slice, which takes no launch.
    start: int | None

    def of(self, scores: Tensor) -> Tensor:
        """Returns these rows of a tensor that has one row for each of the head's tokens."""
        if self.start is None:
            return scores[self.tokens.to(scores.device)]
        return scores[self.start : self.start + self.tokens.numel()].view(self.tokens.shape + scores.shape[1:])

    def put(self, into: Tensor, values: Tensor) -> Tensor:
        """Writes a value for each of these rows, which must be distinct, into a tensor with one for each token."""
        if self.start is None:
            into[self.tokens.to(into.device)] = values.to(into.device)
        else:
            self.of(into).copy_(values.to(into.device))
        return into

    def is_same(self, other: Rows) -> bool:
        def place(rows: Rows) -> tuple[Any, ...]:
            return rows.transform.key, rows.dim, rows.tokens.data_ptr(), rows.tokens.shape, rows.tokens.stride()

        return place(self) == place(other)


class Form:
    """The rows that a buffer holds. They lie one after another in its memory, in the order of the layout's strides."""

    def __init__(self, rows: Rows, layout: Tensor) -> None:
        self.rows, self._layout = rows, layout

    @functools.cached_property
    def _in_memory(self) -> tuple[Tensor, int | None]:
        """The tokens in the order of memory, and the first of them if they are consecutive."""
        strides = _without(self._layout.stride(), self.rows.dim)
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        tokens = self.rows.tokens.permute(order)
        with torch.inference_mode(False):  # A later read may save the copy for backward.
            return tokens.contiguous().view(-1), self.rows.start if tokens.is_contiguous() else None

    def rows_of(self, view: Tensor) -> Rows | None:
        """Returns the rows of a view of the buffer, or None if it does not consist of whole rows or their starts."""
        shape, strides, offset, own = view.shape, view.stride(), view.storage_offset(), self._layout
        if (shape, strides, offset) == (own.shape, own.stride(), 0):
            return self.rows
        pitch, transform = self.rows.transform.columns, self.rows.transform
        if not view.numel() and shape[-1:] == (pitch,):  # A mask has picked no row.
            return self.rows._replace(tokens=self.rows.tokens.new_empty(shape[:-1]), dim=len(shape) - 1, start=None)
        dims = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] % pitch]
        if len(dims) != 1 or strides[dims[0]] != 1 or shape[dims[0]] > pitch or offset % pitch or not view.numel():
            return None
        (dim,), (tokens, start) = dims, self._in_memory
        if shape[dim] < pitch:
            if self.rows.kind != LOGITS:
                return None
            transform = dataclasses.replace(transform, columns=shape[dim])
        sizes, steps = _without(shape, dim), [stride // pitch for stride in _without(strides, dim)]
        tokens = tokens.as_strided(sizes, steps, tokens.storage_offset() + offset // pitch)
        start = start + offset // pitch if start is not None and tokens.is_contiguous() else None
        are_distinct = self.rows.are_distinct and _has_no_overlap(sizes, steps)
        return Rows(self.rows.kind, transform, tokens, self.rows.total, dim, are_distinct, start)


def _without(values: Any, dim: int) -> list[int]:
    return [*values[:dim], *values[dim + 1 :]]


def _has_no_overlap(sizes: list[int], strides: list[int]) -> bool:
    reach = 0
    for stride, size in sorted(zip(strides, sizes)):
        if size > 1 and stride <= reach:
            return False
        reach += stride * (size - 1)
    return True


class Result(NamedTuple):
    """What an operation gives. Unless it `is_contiguous`, its strides are in the order of the input's."""

    rows: Rows
    dtype: torch.dtype
    is_contiguous: bool = False


# Each rule takes the rows and the dtype of an operation's first argument, and then its other arguments, in which
# `Rows` stand for any deferred tensor. It returns None if the kernels cannot apply the operation.
RULES: dict[Any, Callable[..., Result | None]] = {}


def _rule(*operations: Any) -> Callable[[Any], Any]:
    return lambda function: RULES.update(dict.fromkeys(operations, function)) or function


@_rule(aten.clone.default, aten._to_copy.default)
def _copy(rows: Rows, own: torch.dtype, *, dtype: Any = None, device: Any = None, **options: Any) -> Result | None:
    order = options.get("memory_format") or torch.preserve_format
    is_plain = order in (torch.preserve_format, torch.contiguous_format) and not options.get("pin_memory")
    if not is_plain or (dtype or own) not in DTYPES or (device is not None and device.type == "meta"):
        return None
    rows = rows if device is None else rows._replace(tokens=rows.tokens.to(device))
    return Result(rows, dtype or own, order == torch.contiguous_format)


@_rule(aten.index.Tensor)
def _pick(rows: Rows, dtype: torch.dtype, indices: list[Any]) -> Result | None:
    masks = [index is None or index.dtype == torch.bool for index in indices]
    used = sum(1 if index is None or index.dtype != torch.bool else index.ndim for index in indices)
    if rows.dim != rows.tokens.ndim or used > rows.dim:
        return None
    tokens = aten.index.Tensor(rows.tokens, indices)
    are_distinct = rows.are_distinct and all(masks) and sum(index is not None for index in indices) == 1
    return Result(rows._replace(tokens=tokens, dim=tokens.ndim, are_distinct=are_distinct, start=None), dtype, True)


@_rule(aten.index_select.default)
def _select(rows: Rows, dtype: torch.dtype, dim: int, index: Tensor) -> Result | None:
    dim %= rows.tokens.ndim + 1
    return _pick(rows, dtype, [*[None] * dim, index]) if index.ndim == 1 else None


@_rule(aten._log_softmax.default)
def _log_softmax(rows: Rows, dtype: torch.dtype, dim: int, half_to_float: bool, kind: str = LOGPROBS) -> Result | None:
    if rows.kind not in (LOGITS, LOGPROBS) or dim not in (rows.dim, rows.dim - rows.tokens.ndim - 1):
        return None
    return Result(rows._replace(kind=kind), torch.float32 if half_to_float else dtype, True)


RULES[aten._softmax.default] = functools.partial(_log_softmax, kind=PROBS)


@_rule(aten.exp.default)
def _exp(rows: Rows, dtype: torch.dtype) -> Result | None:
    return Result(rows._replace(kind=PROBS), dtype) if rows.kind == LOGPROBS else None


def _transformed(rows: Rows, dtype: torch.dtype, transform: Transform | None) -> Result | None:
    return None if transform is None or rows.kind != LOGITS else Result(rows._replace(transform=transform), dtype)


@_rule(aten.tanh.default)
def _tanh(rows: Rows, dtype: torch.dtype) -> Result | None:
    if rows.transform.softcap is not None or rows.transform.temperature is not None:
        return None
    return _transformed(rows, dtype, dataclasses.replace(rows.transform, softcap=1.0).if_in_range())


@_rule(aten.mul.Tensor, aten.mul.Scalar)
def _multiply(rows: Rows, dtype: torch.dtype, other: Any) -> Result | None:
    if isinstance(other, numbers.Real):
        return _transformed(rows, dtype, rows.transform.times(float(other)))
    if not isinstance(other, Result) or not rows.is_same(other.rows):
        return None
    products = {(LOGITS, PROBS): PROBS_TIMES_LOGITS, (LOGPROBS, PROBS): PROBS_TIMES_LOGPROBS}
    kind = products.get((min(rows.kind, other.rows.kind), max(rows.kind, other.rows.kind)))
    return None if kind is None else Result(rows._replace(kind=kind), torch.promote_types(dtype, other.dtype))


@_rule(aten.div.Tensor, aten.div.Scalar)
def _divide(rows: Rows, dtype: torch.dtype, other: Any) -> Result | None:
    if isinstance(other, numbers.Real):
        return _multiply(rows, dtype, 1 / float(other)) if other else None
    if not _is_constant(other) or (transform := with_temperature(rows, other)) is None:
        return None
    return _transformed(rows, torch.promote_types(dtype, other.dtype) if other.ndim else dtype, transform)


def with_temperature(rows: Rows, divisor: Tensor) -> Transform | None:
    """Returns the transform after these rows, and no others, are divided by a value for each of them."""
    shape = [*rows.tokens.shape[: rows.dim], 1, *rows.tokens.shape[rows.dim :]]
    fits = divisor.ndim <= len(shape) and all(own in (1, size) for own, size in zip(divisor.shape[::-1], shape[::-1]))
    if not (fits and rows.are_distinct and (divisor.ndim == 0 or divisor.device == rows.tokens.device)):
        return None
    if divisor.is_cpu and divisor.numel() and transform_fault(divisor.min().item(), divisor.max().item()):
        return None
    before, ones = rows.transform.temperature, rows.tokens.new_ones(rows.total, dtype=torch.float32)
    own = rows.of(ones) * (divisor.expand(shape).squeeze(rows.dim) if divisor.ndim else divisor).float()
    temperature = rows.put(ones, own)
    temperature = temperature if before is None else temperature * before.to(temperature.device)
    return dataclasses.replace(rows.transform, temperature=temperature)


@_rule(aten.add.Tensor)
def _add(rows: Rows, dtype: torch.dtype, bias: Any, *, alpha: float = 1) -> Result | None:
    """Takes one number for each column, such as Bart's `final_logits_bias`."""
    transform = rows.transform
    if transform.softcap is not None or transform.temperature is not None or rows.dim != rows.tokens.ndim:
        return None
    if not (_is_constant(bias) and alpha == 1 and 0 < bias.ndim <= rows.dim + 1 and bias.device == rows.tokens.device):
        return None
    if not bias.numel() == bias.shape[-1] == transform.columns:
        return None
    total = bias.flatten().float()
    if transform.scale != 1:  # A mask of `finfo.min` must stay finite, or a masked token's score times 0 would be NaN.
        most = torch.finfo(torch.float32).max / max(2, 2 * transform.scale)
        total = torch.where(total.isinf(), total, (total / transform.scale).clamp(-most, most))
    total = total if transform.bias is None else total + transform.bias[: len(total)].to(total.device)
    return _transformed(rows, torch.promote_types(dtype, bias.dtype), dataclasses.replace(transform, bias=total))


def _is_constant(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.dtype in DTYPES and not value.requires_grad
