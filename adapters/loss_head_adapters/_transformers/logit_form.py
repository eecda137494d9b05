"""Tracks the operations on logits that the kernels can apply: a bias, scaling, softcap, and a choice of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._common.operands import DTYPES, operand_fault, transform_fault
from .head_operands import Operands


class Form(NamedTuple):
    """Describes logits as `scale * z`, or as `softcap * tanh(scale * z)`.

    `z` is the first `shape[-1]` columns of the head's output, plus `bias`. `moves` are the slices, masks and reshapes
    of the tokens, which are applied to the hidden states instead of the logits.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    softcap: float | None = None
    moves: tuple[Callable[[Tensor], Tensor], ...] = ()
    bias: Tensor | None = None
    is_detached: bool = False

    def applied_to(self, operands: Operands) -> Operands:
        """Returns the operands of `z`."""
        hidden, weight, bias, low_hidden, low_weight = operands if self.bias is None else operands.plus_bias(self.bias)
        for move in self.moves:
            hidden, low_hidden = move(hidden), None if low_hidden is None else move(low_hidden)
        return Operands(hidden, weight, bias, low_hidden, low_weight)

    @property
    def logit_scale(self) -> float:
        """The scale to give the kernels. It includes the softcap, because they divide by that before the tanh."""
        return self.scale if self.softcap is None else self.scale * self.softcap

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Form | None:
        """Returns the form of `logits.<name>(*args, **kwargs)`, or None if the kernels cannot apply that."""
        form = None
        if name in ("to", "float", "contiguous"):
            form = self._cast(torch.float32) if name == "float" else self._cast(*args, *kwargs.values())
        elif kwargs:
            return None
        elif name in ("mul", "rmul", "div", "truediv") and len(args) == 1 and isinstance(args[0], (int, float)):
            form = self._times(args[0] if name.endswith("mul") or args[0] == 0 else 1 / args[0])
        elif name == "tanh" and self.softcap is None:
            form = self._replace(softcap=1.0)._if_in_range()
        elif name in ("view", "reshape", "flatten"):
            form = self._reshaped(name, args)
        elif name == "getitem":
            form = self._sliced(args[0] if isinstance(args[0], tuple) else args)
        elif name == "add" and len(args) == 1 and self.softcap is None:
            form = self._plus(args[0])
        return form

    def _cast(self, *targets: Any) -> Form | None:
        """Changes only the reported dtype and device. The kernels still compute FP32 logits on the head's device."""
        form = self
        for target in targets:
            if isinstance(target, torch.dtype) and target in DTYPES:
                form = form._replace(dtype=target)
            elif isinstance(target, (torch.device, str, int)) and not isinstance(target, bool):
                form = form._replace(device=torch.device(target))
            elif not isinstance(target, (bool, torch.memory_format, type(None))):
                return None
        return form

    def _times(self, factor: float) -> Form | None:
        if self.softcap is None:
            return self._replace(scale=self.scale * factor)._if_in_range()
        return self._replace(softcap=self.softcap * factor)._if_in_range()

    def _if_in_range(self) -> Form | None:
        return None if transform_fault(self.logit_scale, self.softcap) else self

    def _plus(self, bias: Any) -> Form | None:
        """Takes one number for each column, such as Bart's `final_logits_bias`."""
        if not isinstance(bias, Tensor) or operand_fault(bias) or not 0 < bias.ndim <= len(self.shape):
            return None
        if not bias.numel() == bias.shape[-1] == self.shape[-1]:
            return None
        dtype = torch.promote_types(self.dtype, bias.dtype)
        # Either way we get a copy, which stays whole if FSDP frees the original.
        bias = bias.flatten().clone() if self.scale == 1 else bias.flatten().float() / self.scale
        if self.bias is not None:
            bias = self.bias[: len(bias)].float() + bias
        return self._replace(dtype=dtype, bias=bias)

    def _blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def _reshaped(self, name: str, args: tuple[Any, ...]) -> Form | None:
        columns = self.shape[-1]
        if name != "flatten" and args == (-1, columns):  # Nearly every loss does this, and it needs no meta tensor.
            shape = torch.Size([self.shape[:-1].numel(), columns])
        else:
            try:
                result = getattr(self._blank(), name)(*args)
            # Real logits will raise the same error, unless the head's size differs from what we assumed.
            except RuntimeError:
                return None
            shape = result.shape
            if result.dtype != self.dtype or shape[-1:] != (columns,):
                return None
        return self._moved(shape, lambda hidden: hidden.reshape(*shape[:-1], hidden.shape[-1]))

    def _sliced(self, index: tuple[Any, ...]) -> Form | None:
        """Takes slices and boolean masks of the tokens, and a slice of the first columns."""
        if not all(isinstance(entry, slice) or entry is ... or _is_mask(entry) for entry in index):
            return None
        dots = [at for at, entry in enumerate(index) if entry is ...]
        missing = len(self.shape) - sum(getattr(entry, "ndim", 1) for entry in index if entry is not ...)
        if missing < 0 or len(dots) > 1:
            return None
        at = dots[0] if dots else len(index)
        *entries, columns = index[:at] + (slice(None),) * missing + index[at + 1 :]
        if not isinstance(columns, slice):
            return None
        start, stop, step = columns.indices(self.shape[-1])
        if start != 0 or step != 1 or stop == 0:
            return None
        rows: list[Any] = []
        for entry in entries:
            if isinstance(entry, slice):
                rows.append(entry)
            elif entry.shape == self.shape[len(rows) : len(rows) + entry.ndim]:
                rows.extend(entry.nonzero(as_tuple=True))  # This is the one sync that the stock indexing makes too.
            else:
                return None
        shape = self._blank()[(*_on("meta", rows), columns)].shape
        return self._moved(shape, lambda hidden: hidden[_on(hidden.device, rows)])

    def _moved(self, shape: torch.Size, move: Callable[[Tensor], Tensor]) -> Form:
        return self._replace(shape=shape, moves=(*self.moves, move))


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool and entry.ndim > 0


def _on(device: torch.device | str, index: list[Any]) -> tuple[Any, ...]:
    return tuple(entry if isinstance(entry, slice) else entry.to(device) for entry in index)
