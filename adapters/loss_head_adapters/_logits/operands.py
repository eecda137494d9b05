"""The tensors that one call of the head was given, and the check that they still have those values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._common.errors import LoadError

_SAMPLED = 4096
_CHANGED = (
    "the head or its input has changed since the model's call, so its logits can no longer be computed. "
    "Read them before the change, or call the model inside `with patch.logits():`"
)


class Operands:
    """It holds the tensors and not their module, so a later swap of `.data` or of Parameters changes nothing."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        hidden = hidden.clone() if hidden.is_inference() else hidden  # It has no version that would show a write.
        self.tensors = [None if tensor is None else tensor.detach() for tensor in (hidden, weight, bias)]
        self.learn = [tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
        self._versions, self._sample = self._current_versions(), self._current_sample()

    def _current_versions(self) -> list[int]:
        return [tensor._version for tensor in self.tensors if tensor is not None and not tensor.is_inference()]

    def _current_sample(self) -> Tensor:
        """A write through `.data` has no version, and nor has a fused optimizer's. Either changes many values."""
        parts = []
        for tensor in (tensor for tensor in self.tensors if tensor is not None):
            steps = [max(size // round(_SAMPLED ** (1 / tensor.ndim)), 1) for size in tensor.shape]
            parts.append(tensor[tuple(slice(None, None, step) for step in steps)].flatten())
        return torch.cat(parts).nan_to_num_()

    def start_check(self, *faults: Tensor) -> Callable[[], list[bool]]:
        """Returns a function that raises if the operands have changed, and otherwise gives the value of each fault.

        On a GPU the answer travels to the host meanwhile. The kernels wait for their count of tokens, which is queued
        after it, so a check that ends after their call does not wait again.
        """
        if self._current_versions() != self._versions:
            raise LoadError(_CHANGED)
        flags = torch.stack([(self._current_sample() != self._sample).any(), *faults])
        on_host, arrived = flags.to("cpu", non_blocking=True), None
        if not flags.is_cpu:
            arrived = torch.accelerator.current_stream(flags.device).record_event()

        def finish() -> list[bool]:
            if arrived is not None:
                arrived.synchronize()
            has_changed, *others = on_host.tolist()
            if has_changed:
                raise LoadError(_CHANGED)
            return others

        return finish
