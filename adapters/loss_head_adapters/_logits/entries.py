"""Makes dense logits agree with the entries that a served read has already given of them.

The kernels and the dense GEMM round differently. Without this, `z < z.topk(k).values[..., -1:]` could be true of the
k-th entry itself.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from .deferred import Buffer, viewed_as
from .reads import Read


class Entries:
    """`reads` are those of a `gather`, or the values and the indices of a `topk` or a `max`, of a view of `buffer`."""

    def __init__(self, buffer: Buffer, layout: Tensor, reads: list[Read]) -> None:
        self._buffer, self._form, self._layout, self._reads = weakref.ref(buffer), buffer.form, layout, reads

    def unchanged_buffer(self) -> Buffer | None:
        """Returns the buffer, unless it is gone or has been scaled in place since the read."""
        buffer = self._buffer()
        return buffer if buffer is not None and buffer.form is self._form else None

    def write_into(self, buffer: Buffer) -> None:
        first, last = self._reads[0], self._reads[-1]
        assert buffer.values is not None and first.value is not None and last.value is not None  # noqa: PT018
        values, index, dim = first.value.detach(), last.value, first.rows.dim
        if last is first:
            given = first.ids if first.labels is None else first.labels[..., None]
            index = given.movedim(-1, dim)  # type: ignore[union-attr]
        elif values.ndim < self._layout.ndim:
            values, index = values.unsqueeze(dim), index.unsqueeze(dim)
        with torch.inference_mode(False), torch.no_grad():
            viewed_as(buffer.values, self._layout).scatter_(dim, index, values.to(self._layout.dtype))
