"""The tensors that one call of the head was given, and the check that they still have those values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._common.errors import LoadError
from .operands import Operands

_CHANGED = (
    "the head or its input has changed since the model's call, so its logits can no longer be computed. "
    "Read them before the change, or call the model inside `with patch.logits():`"
)


class Held:
    """It holds the tensors and not their module, so a later swap of `.data` or of Parameters changes nothing."""

    def __init__(self, operands: Operands) -> None:
        if operands.hidden.is_inference():  # It has no version that would show a write.
            operands = operands._replace(hidden=operands.hidden.clone())
        self.tensors = Operands._make(None if tensor is None else tensor.detach() for tensor in operands)
        self.learn = [tensor is not None and tensor.requires_grad for tensor in operands]
        self._are_stepped = [isinstance(tensor, nn.Parameter) and tensor.requires_grad for tensor in operands]
        self.has_copies = False
        self._versions, self._sample = self._current_versions(), self._current_sample()

    def copy_parameters(self, copies: dict[Any, Tensor]) -> None:
        """Keeps the values that an optimizer is about to change. Calls of the same head share their `copies`."""
        if not any(self._are_stepped) or self._current_versions() != self._versions:
            return
        tensors: list[Any] = list(self.tensors)
        for place, tensor in enumerate(tensors):
            if self._are_stepped[place]:
                key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
                tensors[place] = copies[key] = copies[key] if key in copies else tensor.clone()
        self.tensors, self._are_stepped, self.has_copies = Operands._make(tensors), [], True
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self.tensors if tensor is not None and not tensor.is_inference()]

    def _current_sample(self) -> Tensor:
        """Takes one entry of each row, and of each column. A write through `.data` has no version to show it."""
        parts = []
        for tensor in (tensor for tensor in self.tensors if tensor is not None):
            parts.append(tensor[(0,) * (tensor.ndim - 1)])
            parts += [tensor[..., tensor.shape[-1] // 2].flatten()] * (tensor.ndim > 1)
        return torch.cat(parts).nan_to_num_()

    def start_check(self, *faults: Tensor, is_quick: bool = False) -> Callable[[], list[bool]]:
        """Returns a function that raises if the operands have changed, and otherwise gives the value of each fault.

        On a GPU the answer travels to the host meanwhile. The kernels wait for their count of tokens, which is queued
        after it, so a check that ends after their call does not wait again. `is_quick` allows it to go by the
        versions alone.
        """
        if self._current_versions() != self._versions:
            raise LoadError(_CHANGED)
        if is_quick and not faults:
            return list
        flags = torch.stack([(self._current_sample() != self._sample).any(), *faults])
        on_host, arrived = flags.to("cpu", non_blocking=True), None
        if flags.device.type != "cpu":
            arrived = torch.accelerator.current_stream(flags.device).record_event()

        def finish() -> list[bool]:
            if arrived is not None:
                arrived.synchronize()
            has_changed, *others = on_host.tolist()
            if has_changed:
                raise LoadError(_CHANGED)
            return others

        return finish
