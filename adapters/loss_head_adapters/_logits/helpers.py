"""Replaces other libraries' helpers that would hand `Logits` to a kernel of their own, or read them in many pieces.

Each replacement spells the same read in plain torch, and leaves dense logits to the library's own function.
"""

from __future__ import annotations

import contextvars
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._patching.compiling import needs_whole_graph
from .._patching.patch import Patch, SharedReplacements
from .._patching.replacing import stock
from .._patching.seams import Seam, first_difference, with_real_logits
from .direct import is_deferred, one_pass

_Stock = Callable[..., Any]
IGNORED = -100
_replacements = SharedReplacements()
_packed_labels: contextvars.ContextVar[Tensor | None] = contextvars.ContextVar("packed_labels", default=None)


def _logprobs(logits: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """Returns the labels' logprobs in FP32. Tokens outside the mask score 0, and need not be projected."""
    labels = labels.to(logits.device, torch.int64)
    labels = labels if mask is None else labels.masked_fill(mask.to(labels.device) == 0, IGNORED)
    rows = logits.float().reshape(-1, logits.shape[-1])
    return 0.0 - functional.cross_entropy(rows, labels.flatten(), reduction="none").view(labels.shape)


def _entropy(_: Any, theirs: _Stock, logits: Any, *args: Any, **kwargs: Any) -> Tensor:
    if not is_deferred(logits):
        return theirs(logits, *args, **kwargs)
    logprobs = logits.float().log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def _trl_logprobs(
    _: Any, theirs: _Stock, logits: Any, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    if not (is_deferred(logits) and index.shape == logits.shape[:-1] and temperature > 0):
        return theirs(logits, index, temperature, row_mask)
    return _logprobs(logits.float() / temperature, index, row_mask)


def _trl_logprobs_and_entropy(
    _: Any,
    theirs: _Stock,
    logits: Any,
    index: Tensor,
    entropy_requires_grad: bool = True,
    temperature: float = 1.0,
    row_mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if not (is_deferred(logits) and index.shape == logits.shape[:-1] and temperature > 0):
        return theirs(logits, index, entropy_requires_grad, temperature, row_mask)
    logits = logits.float() / temperature
    with one_pass(logits):
        logprobs = _logprobs(logits, index, row_mask)
        with torch.set_grad_enabled(entropy_requires_grad and torch.is_grad_enabled()):
            entropy = _entropy(None, theirs, logits)
    return logprobs, entropy if row_mask is None else entropy.masked_fill(row_mask == 0, 0)


def _trl_takes_its_kernel(_: Any, theirs: _Stock, logits: Any, *args: Any, **kwargs: Any) -> bool:
    """TRL's other branch is plain torch, which serves the calls that the replacements above pass on."""
    return not is_deferred(logits) and theirs(logits, *args, **kwargs)


def _flash_cross_entropy(
    _: Any,
    theirs: _Stock,
    logits: Any,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns each token's loss and its z-loss."""
    if not is_deferred(logits) or precomputed_lse is not None or smoothing or lse_square_scale or process_group:
        options = precomputed_lse, smoothing, logit_scale, lse_square_scale, ignore_index, inplace_backward
        return theirs(logits, labels, *options, process_group)
    losses = 0.0 - _logprobs(logits.float() * logit_scale, labels, labels != ignore_index)
    return losses, losses.new_zeros(losses.shape)


def _openrlhf_packing(_: Any, theirs: _Stock, *args: Any, **kwargs: Any) -> Any:
    """On packed texts OpenRLHF uses the entropy before it reads the labels, so we note those here for the same pass."""
    packed = theirs(*args, **kwargs)
    _packed_labels.set(packed[2])
    return packed


def _openrlhf_entropy(_: Any, theirs: _Stock, logits: Any) -> Tensor:
    labels = _packed_labels.get()
    _packed_labels.set(None)
    if labels is None or not is_deferred(logits) or labels.shape != logits.shape[:-1]:
        return _entropy(None, theirs, logits)
    return _trl_logprobs_and_entropy(None, theirs, logits, labels)[1]


_TRL, _FLASH, _OPENRLHF = "trl.trainer.utils", "flash_attn.ops.triton.cross_entropy", "openrlhf.models.actor"
_SEAMS = (
    Seam(_TRL, "selective_log_softmax", _trl_logprobs, optional=("temperature", "row_mask")),
    Seam(_TRL, "selective_log_softmax_and_entropy", _trl_logprobs_and_entropy),
    Seam(_TRL, "entropy_from_logits", _entropy),
    Seam(_TRL, "_supports_trl_loss_kernel", _trl_takes_its_kernel),
    Seam(_FLASH, "CrossEntropyLoss", _flash_cross_entropy),
    Seam(_OPENRLHF, "unpad_and_slice_tensor", _openrlhf_packing),
    Seam(_OPENRLHF, "compute_entropy", _openrlhf_entropy),
)


def replace_helpers(patch: Patch) -> None:
    """Replaces the helpers of the libraries that the program has imported so far, until `patch` is undone.

    A helper that is not as we know it stays. If it then needs dense logits, that call is declined with a warning.
    """
    _replacements.join(patch, _found_helpers())


def _found_helpers() -> Iterator[tuple[Any, str, _Stock]]:
    for seam in _SEAMS:
        # OpenRLHF imports flash-attn's loss only when it calls it.
        is_imported = ("flash_attn" if seam.module == _FLASH else seam.module) in sys.modules
        if not is_imported or first_difference([seam]) is not None:
            continue
        assert seam.ours is not None
        ours = torch.compiler.disable(seam.fitted(functools.partial(seam.ours, None), with_real_logits))
        theirs = stock(getattr(*seam.owner_and_name()))
        for module in list(sys.modules.values()):  # Trainers import these functions by name.
            if stock(getattr(module, "__dict__", {}).get(seam.path)) is theirs:
                yield module, seam.path, functools.partial(_unless_whole_graph, ours)


def _unless_whole_graph(ours: _Stock, theirs: _Stock, /, *args: Any, **kwargs: Any) -> Any:
    """A graph that may not break has dense logits, and so takes the library's function."""
    return theirs(*args, **kwargs) if needs_whole_graph() else ours(theirs, *args, **kwargs)
