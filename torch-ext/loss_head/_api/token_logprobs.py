"""Scores from logits that already exist."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Callable, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from .._autograd.op import logits_op
from .._common.options import Options
from .._common.records import Inputs
from . import checks as check
from .dtensors import accepts_dtensors
from .results import TokenScores
from .scores_call import score_request, shaped_scores
from .sharding import sharding_of
from .tail import run_scores

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _overridable(function: _Function) -> _Function:
    """Lets a tensor subclass take the call through `__torch_function__`, as the logits of a patched head do."""

    @functools.wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        logits = args[0] if args else keywords.get("logits")
        if type(logits) is not Tensor and isinstance(logits, Tensor) and has_torch_function((logits,)):
            return handle_torch_function(wrapper, (logits,), *args, **keywords)
        return function(*args, **keywords)

    return cast(_Function, wrapper)


@_overridable
@accepts_dtensors
def token_logprobs(
    logits: Tensor,
    labels: Tensor | None = None,
    *,
    outputs: Iterable[str] = ("entropy",),
    inplace_backward: bool = False,
    ids: Tensor | None = None,
    support: Tensor | None = None,
    use_support: Tensor | None = None,
    top_k: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    sequence_parallel: bool = False,
    backend: str = "auto",
) -> TokenScores:
    """Each label's log-probability, and the other scores named in `outputs`, in one pass over the logits.

    Args:
        logits: `[..., V]` in bf16, fp16 or fp32, with any strides. It may be a DTensor, or a patched head's output.
        labels: `[...]` in int32 or int64. They are not shifted. With None, every token gets the other scores.
        outputs: Any of "entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs" and "tail_logprob".
        inplace_backward: Backward writes the gradient over `logits`, and can then run only once. It has no effect
            under torch.compile, saved-tensor hooks or `create_graph=True`, where that would be unsafe.
        ids: `[..., K]`, padded with -1: more tokens to score, into `id_logprobs`.
        support: `[..., S]`, padded with -1: the set that a sampler drew from. `logprobs` and `id_logprobs` are then
            normalised over it, and are -inf without gradient outside it.
        use_support: `[...]`, boolean or integer. A row where it is 0 ignores `support`.
        top_k: Adds `top_ids` and `top_logprobs` of this many likeliest tokens in the whole vocabulary, up to 4096.
        logit_scale: Multiplies the logits first.
        softcap: Then `softcap * tanh(z / softcap)`.
        temperature: Divides them last. A tensor has one for each token, or broadcasts to that. It cannot learn.
        ignore_index: Rows with this label score 0 and get no gradient, whatever they hold.
        vocab_size: The true vocabulary of padded logits. Later columns leave the softmax and get zero gradient.
        vocab_group: The ranks that each hold a slice of the vocabulary, in rank order. `logits` is this rank's.
            Labels, ids and `vocab_size` are the whole vocabulary's, and the same on every rank.
        vocab_start: This rank's first id. Without it the slices must be equal. With it, pass `vocab_size` too, or
            the host waits while the ranks add up their slices.
        sequence_parallel: Changes nothing here: a rank's logits cover all tokens either way.
        backend: "triton", "torch", or "auto" for Triton wherever the device has it.
    """
    check.rows("logits", logits, "V")
    sharding = sharding_of(logits.shape[-1], logits.device, vocab_size, vocab_group, vocab_start, sequence_parallel)
    tensors, fields = score_request(
        "logits",
        logits,
        sharding,
        labels,
        outputs=outputs,
        ids=ids,
        support=support,
        use_support=use_support,
        top_k=top_k,
        ignore_index=ignore_index,
    )
    tensors["temperature"] = check.temperatures(temperature, "logits", logits)
    inplace = check.flag("inplace_backward", inplace_backward) and logits.requires_grad and torch.is_grad_enabled()
    inplace = inplace and _may_overwrite()
    if inplace:
        check.no_overlap("inplace_backward=True needs logits", logits)
    transform = check.transform(logit_scale, softcap, temperature)
    options = Options(transform=transform, backend=check.backend(backend), inplace_backward=inplace, **fields)
    return shaped_scores(run_scores(logits_op, options, Inputs(logits, **tensors)), logits.shape[:-1])


def _may_overwrite() -> bool:
    """Whether backward may write over the logits. A compiled one may not write its inputs.

    Saved-tensor hooks, as in checkpointing, switch off the check that catches another op's use of overwritten logits.
    """
    return not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(False) is None
