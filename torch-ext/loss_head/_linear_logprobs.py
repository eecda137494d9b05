"""Scores from hidden states, without logits."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from . import _checks as check
from ._linear_call import gemm_operands, linear_settings
from ._linear_op import linear_forward
from ._results import TokenScores
from ._scores_call import score_request, token_scores


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    outputs: Iterable[str] = ("entropy",),
    ids: Tensor | None = None,
    support: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    memory_budget: float | None = None,
    skip_ignored: bool = True,
    backend: str = "auto",
) -> TokenScores:
    """Each label's log-probability under `hidden @ weight.T + bias`, and the other scores named in `outputs`.

    Args:
        hidden: `[..., H]` in bf16, fp16 or fp32.
        weight: `[V, H]`.
        labels: `[...]` in int32 or int64. They are not shifted.
        bias: `[V]`. It may hold -inf.
        outputs: Any of "entropy", "logsumexp", "is_top1", "mean_logits" and "log_sum_sq_probs".
        ids: `[..., K]`, padded with -1: more tokens to score, into `id_logprobs`. With them `labels` may be None.
        support: `[..., S]`, padded with -1: the set that a sampler drew from. `logprobs` and `id_logprobs` are then
            normalised over it, and are -inf without gradient outside it.
        logit_scale: Multiplies the logits, after the bias.
        softcap: Then `softcap * tanh(z / softcap)`.
        temperature: Divides them last.
        ignore_index: Rows with this label score 0 and add to no gradient, whatever they hold.
        vocab_size: The true vocabulary of a padded head. Later rows leave the softmax and get zero gradient.
        memory_budget: Bytes of token-by-vocabulary scratch that the call may hold; `math.inf` for no cap.
        skip_ignored: Ignored rows cost no GEMM time, for one host sync. False makes none.
        backend: "triton", "torch", or "auto" for Triton wherever the device has it.
    """
    check.head(hidden, weight, bias)
    vocab = check.vocab_size(vocab_size, weight.shape[0])
    request = score_request("hidden", hidden, vocab, labels, support, ids, ignore_index, outputs)
    settings = linear_settings(
        hidden,
        weight,
        bias,
        (logit_scale, softcap, temperature),
        vocab=vocab,
        outputs=request.outputs,
        ignore_index=request.ignore_index,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        backend=backend,
        support=request.support,
        ids=request.ids,
    )
    results = linear_forward(
        *gemm_operands(hidden, weight), bias, None, request.labels, request.support, request.ids, *settings
    )
    return token_scores(results[1:], request, hidden.shape[:-1])
