"""Scores from hidden states, without logits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._autograd.op import linear_op
from .._common.options import Options
from .._common.records import Inputs
from .._engine.plan import are_many
from . import checks as check
from .dtensors import accepts_dtensors
from .linear_call import linear_call
from .results import TokenScores
from .scores_call import score_request, shaped_scores
from .sharding import all_tokens, sharding_of
from .tail import run_scores

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_SPLIT = "vocab_size", "vocab_group", "vocab_start", "sequence_parallel", "reduce_hidden_grad"
_REQUEST = "outputs", "ids", "support", "use_support", "top_k", "ignore_index"
_PLANNING = "low_rank", "weight_grad", "memory_budget", "skip_ignored", "grad_samples", "grad_tolerance", "backend"


@accepts_dtensors
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    outputs: Iterable[str] = ("entropy",),
    differentiate: Iterable[str] = (),
    ids: Tensor | None = None,
    support: Tensor | None = None,
    use_support: Tensor | None = None,
    top_k: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    memory_budget: float | str | None = None,
    skip_ignored: bool = True,
    grad_samples: int | None = None,
    grad_tolerance: float | None = None,
    vocab_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    sequence_parallel: bool = False,
    reduce_hidden_grad: bool = True,
    weight_grad: Tensor | None = None,
    backend: str = "auto",
) -> TokenScores:
    """Each label's log-probability under `hidden @ weight.T + bias`, and the other scores named in `outputs`.

    Args:
        hidden: `[..., H]` in bf16, fp16 or fp32.
        weight: `[V, H]`. It may be a DTensor if `hidden` is one, or if `vocab_group` shards its rows.
        labels: `[...]` in int32 or int64. They are not shifted. With None, every token gets the other scores.
        bias: `[V]`. It may hold -inf.
        low_rank: `(low_hidden, low_weight)`, `[..., r]` and `[V, r]`, such as LoRA's. Their product is added to the
            logits before the bias. Both may require grad.
        outputs: Any of "entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs" and "tail_logprob".
        differentiate: `("entropy",)` if the loss will depend on it, which saves a frozen head one or two GEMMs. It only
            chooses the plan, so results and gradients are right whatever it says.
        ids: `[..., K]`, padded with -1: more tokens to score, into `id_logprobs`.
        support: `[..., S]`, padded with -1: the set that a sampler drew from. `logprobs` and `id_logprobs` are then
            normalised over it, and are -inf without gradient outside it.
        use_support: `[...]`, boolean or integer. A row where it is 0 ignores `support`.
        top_k: Adds `top_ids` and `top_logprobs` of this many likeliest tokens in the whole vocabulary, up to 4096.
        logit_scale: Multiplies the logits, after the bias.
        softcap: Then `softcap * tanh(z / softcap)`.
        temperature: Divides them last. A tensor has one for each token, or broadcasts to that. It cannot learn.
        ignore_index: Rows with this label score 0 and add to no gradient, whatever they hold.
        vocab_size: The true vocabulary of a padded head. Later rows leave the softmax and get zero gradient.
        memory_budget: Bytes of token-by-vocabulary scratch that the call may hold; `math.inf` for no cap. "auto" takes
            what makes the call fastest, up to half of the GPU's free memory.
        skip_ignored: Ignored rows cost no GEMM time, for one host sync. False makes none.
        grad_samples: Estimates the gradient of `hidden` from a random sample of the vocabulary, without bias. More
            samples are slower and less noisy; 3000 adds less error than bf16's rounding. All else stays exact.
        grad_tolerance: Backward may leave out confident tokens at random, without bias, as long as that adds at most
            this relative error to the gradients. 0.003 is about bf16's own. The scores stay exact.
        vocab_group: The ranks that each hold a slice of the vocabulary, in rank order. `weight` and `bias` are
            this rank's. Labels, ids and `vocab_size` are the whole vocabulary's, and the same on every rank.
        vocab_start: This rank's first id. Without it the slices must be equal. With it, pass `vocab_size` too, or
            the host waits while the ranks add up their slices.
        sequence_parallel: `hidden` is this rank's equal slice of its first dimension. Labels and results cover all.
        reduce_hidden_grad: With False, the gradient of `hidden` is this rank's part, for the caller to sum.
        weight_grad: An FP32 buffer of `weight`'s shape. Backward adds dW to it, unrounded, and returns none.
        backend: "triton", "torch", or "auto" for Triton wherever the device has it.
    """
    options, inputs, shape = logprobs_call(
        hidden,
        weight,
        labels,
        bias=bias,
        low_rank=low_rank,
        outputs=outputs,
        differentiate=differentiate,
        ids=ids,
        support=support,
        use_support=use_support,
        top_k=top_k,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        ignore_index=ignore_index,
        vocab_size=vocab_size,
        memory_budget=memory_budget,
        skip_ignored=skip_ignored,
        grad_samples=grad_samples,
        grad_tolerance=grad_tolerance,
        vocab_group=vocab_group,
        vocab_start=vocab_start,
        sequence_parallel=sequence_parallel,
        reduce_hidden_grad=reduce_hidden_grad,
        weight_grad=weight_grad,
        backend=backend,
    )
    return shaped_scores(run_scores(linear_op, options, inputs), shape)


def logprobs_call(hidden: Tensor, weight: Tensor, labels: Any, **given: Any) -> tuple[Options, Inputs, torch.Size]:
    """Checks all the keywords of `linear_logprobs`. Returns the op's two records, and the shape of the tokens."""
    check.head(hidden, weight, given["bias"])
    sharding = sharding_of(weight.shape[0], weight.device, *[given[name] for name in _SPLIT])
    name, rows = all_tokens(hidden, sharding)
    tensors, fields = score_request(name, rows, sharding, labels, **{name: given[name] for name in _REQUEST})
    tensors["temperature"] = check.temperatures(given["temperature"], name, rows)
    selected = sum([tensors[name].shape[1] for name in ("support", "ids") if tensors[name] is not None])
    options, inputs = linear_call(
        linear_op,
        hidden,
        weight,
        given["bias"],
        tensors,
        transform=check.transform(given["logit_scale"], given["softcap"], given["temperature"]),
        entropy_grad="entropy" in check.differentiate(given["differentiate"]) and "entropy" in fields["outputs"],
        # The count may be symbolic, and the branch makes the comparison a plain bool.
        many_selected=True if are_many(selected + fields["top_k"], sharding.widest) else False,  # noqa: SIM210
        **{name: given[name] for name in _PLANNING},
        **fields,
    )
    return options, inputs, rows.shape[:-1]
