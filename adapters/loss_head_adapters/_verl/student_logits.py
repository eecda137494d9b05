"""The stand-in for the logits that top-k distillation hands to its loss function.

That function wants the student's logprobs at the teacher's ids, and the student's own top k. The kernels have computed
both by then. Any other use makes the real logits, and is declined.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._patch import Patch
from .._seams import Seam
from .._transformers.lazy_logits import map_stand_ins

_METADATA = (Tensor.shape.__get__, Tensor.ndim.__get__, Tensor.dtype.__get__, Tensor.device.__get__)  # type: ignore[attr-defined]
_METADATA += (Tensor.size, Tensor.dim)  # type: ignore[assignment]


class Known(NamedTuple):
    """What the kernels have computed. Each tensor is `[1, tokens, k]`, but for `logsumexp`, whose k is 1."""

    ids: Tensor
    id_logprobs: Tensor
    top_ids: Tensor
    top_logprobs: Tensor
    logsumexp: Tensor


class StudentLogits(Tensor):
    """`[1, tokens, V]` logits, or their log-softmax, with the storage of one number."""

    _known: Known
    _compute: Callable[[str], Tensor]  # Gets the reason why real logits are needed.
    _is_normalised: bool

    @staticmethod
    def of(known: Known, vocab: int, compute: Callable[[str], Tensor], is_normalised: bool = False) -> StudentLogits:
        blank = known.logsumexp.new_full((), torch.nan).expand(*known.ids.shape[:-1], vocab)
        logits = blank.as_subclass(StudentLogits)
        logits._known, logits._compute, logits._is_normalised = known, compute, is_normalised
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", repr(function))
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        serve = _OPERATIONS.get(name) if args and isinstance(args[0], cls) else None
        if serve is not None and (result := serve(*args, **kwargs)) is not None:
            return result

        why = f"the distillation loss applies {name.strip('_')} to its logits"
        args, kwargs = map_stand_ins(lambda logits: logits.made_real(why), (args, kwargs), cls)
        return function(*args, **kwargs)

    def made_real(self, why: str) -> Tensor:
        """Declines the head's call, and returns the tensor that this stands in for."""
        computed = self._compute(why)
        return computed.log_softmax(-1) if self._is_normalised else computed

    def _on_own_scale(self, logprobs: Tensor) -> Tensor:
        """Returns the entries of this tensor that have these logprobs."""
        return logprobs if self._is_normalised else logprobs + self._known.logsumexp


def _log_softmax(logits: StudentLogits, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor | None:
    if dim not in (-1, 2) or dtype not in (None, torch.float32):
        return None
    return StudentLogits.of(logits._known, logits.shape[-1], logits._compute, is_normalised=True)


def _topk(logits: StudentLogits, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    known = logits._known
    if dim not in (-1, 2) or not largest or k > known.top_ids.shape[-1]:
        return None
    return torch.return_types.topk((logits._on_own_scale(known.top_logprobs[..., :k]), known.top_ids[..., :k]))


def _gather(logits: StudentLogits, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor | None:
    known = logits._known
    return logits._on_own_scale(known.id_logprobs) if dim in (-1, 2) and torch.equal(index, known.ids) else None


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "log_softmax": _log_softmax,
    "topk": _topk,
    "gather": _gather,
    "float": lambda logits: logits,
}


def _in_chunks(
    patch: Patch, theirs: Callable[..., Tensor], logits: Tensor, topk_ids: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """With `use_chunked_topk` verl would read the logits a few rows at a time."""
    if isinstance(logits, StudentLogits):
        return logits.log_softmax(-1).gather(-1, topk_ids)
    return theirs(logits, topk_ids, *args, **kwargs)


SEAMS = (Seam("verl.trainer.distillation.fsdp.losses", "_chunked_topk_log_probs", _in_chunks, further=("chunk_size",)),)
