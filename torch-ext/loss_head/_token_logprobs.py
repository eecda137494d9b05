"""Scores from logits that already exist."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from . import _checks as check
from ._logits_op import LogitsSettings, logits_forward
from ._results import TokenScores
from ._scores_call import score_request, token_scores


def token_logprobs(
    logits: Tensor,
    labels: Tensor | None = None,
    *,
    outputs: Iterable[str] = ("entropy",),
    inplace_backward: bool = False,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    backend: str = "auto",
) -> TokenScores:
    """Each label's log-probability, and the other scores named in `outputs`, in one pass over the logits.

    Args:
        logits: `[..., V]` in bf16, fp16 or fp32, with any strides.
        labels: `[...]` in int32 or int64. They are not shifted.
        outputs: Any of "entropy", "logsumexp", "is_top1", "mean_logits" and "log_sum_sq_probs".
        inplace_backward: Backward writes the gradient over `logits`, and can then run only once. It has no effect
            under torch.compile, saved-tensor hooks or `create_graph=True`, where that would be unsafe.
        ids: `[..., K]`, padded with -1: more tokens to score, into `id_logprobs`. With them `labels` may be None.
        support: `[..., S]`, padded with -1: the set that a sampler drew from. `logprobs` and `id_logprobs` are then
            normalised over it, and are -inf without gradient outside it.
        logit_scale: Multiplies the logits first.
        softcap: Then `softcap * tanh(z / softcap)`.
        temperature: Divides them last.
        ignore_index: Rows with this label score 0 and get no gradient, whatever they hold.
        vocab_size: The true vocabulary of padded logits. Later columns leave the softmax and get zero gradient.
        backend: "triton", "torch", or "auto" for Triton wherever the device has it.
    """
    check.rows("logits", logits, "V")
    vocab = check.vocab_size(vocab_size, logits.shape[-1])
    request = score_request("logits", logits, vocab, labels, support, ids, ignore_index, outputs)
    inplace = check.flag("inplace_backward", inplace_backward) and logits.requires_grad and torch.is_grad_enabled()
    inplace = inplace and _may_overwrite()
    if inplace and _may_overlap(logits):
        raise ValueError(
            "inplace_backward=True needs logits whose elements do not share memory, "
            f"got shape {list(logits.shape)} with strides {list(logits.stride())}"
        )
    settings = LogitsSettings(
        *check.transform(logit_scale, softcap, temperature),
        ignore_index=request.ignore_index,
        vocab=vocab,
        outputs=request.outputs,
        backend=check.backend(backend),
        inplace_backward=inplace,
        supported=support is not None,
    )
    return token_scores(
        logits_forward(logits, request.labels, request.support, request.ids, *settings), request, logits.shape[:-1]
    )


def _may_overwrite() -> bool:
    """A compiled backward may not write its inputs.

    Saved-tensor hooks, as in checkpointing, switch off the check that catches another op's use of overwritten logits.
    """
    return not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def _may_overlap(values: Tensor) -> bool:
    """False if each dimension steps over all that the finer ones reach, as in any slice or permutation."""
    reach = 0
    for stride, size in sorted(zip(values.stride(), values.shape)):
        if size > 1 and stride <= reach:
            return values.numel() > 0
        reach += stride * (size - 1)
    return False
