"""The contestants. Each gives the mean loss, or the logprobs, the entropy and the logprobs of any ids."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

import loss_head
import more_peers
from answers import Answer, adapted, dense_distillation, dense_scores
from jobs import Entries, Forward, Inputs, Job

WITHOUT_IDS = "loss-head, without the ids"  # It does another job, to show what they add.


def _clipped_loss(scores: Any, advantages: Tensor) -> Tensor:
    """On policy the ratio is 1, so this has the gradient that the other contestants are given."""
    ratio = (scores.logprobs - scores.logprobs.detach()).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def _top_k_loss(scores: Any, of_ids: Tensor, of_tail: Tensor) -> Tensor:
    return (of_ids * scores.id_logprobs).sum(1) + of_tail * scores.tail_logprob


def ours(job: Job, inputs: Inputs, backend: str) -> tuple[Tensor, ...]:
    rows, weight, labels = inputs[:3]
    options: dict[str, Any] = {"memory_budget": job.budget, "softcap": job.softcap, "backend": backend}
    newer: dict[str, Any] = {"temperature": inputs.temperature, "low_rank": inputs.low_rank, "top_k": job.top_k}
    newer |= {"skip_ignored": job.skip_ignored, "grad_samples": job.grad_samples, "grad_tolerance": job.grad_tolerance}
    options |= {name: value for name, value in newer.items() if value is not None}
    if weight is None:
        scores = loss_head.token_logprobs(rows, labels, backend=backend)
    elif job.task == "divergence":
        if job.is_mixture:
            options |= dict(zip(("jsd_weight", "tv_weight", "ce_weight"), job.weights))
            options |= {"labels": labels if job.weights[2] else None, "temperature": job.soft_temperature}
            options["teacher_logits"] = inputs.teacher_logits
        return (loss_head.linear_jsd(rows, weight, *inputs.teacher or (), beta=job.beta, **options).loss,)
    elif job.own_loss and job.tail:
        options |= {"ids": inputs.ids, "outputs": ("tail_logprob",)}
        result = loss_head.linear_loss(rows, weight, None, _top_k_loss, inputs.id_upstream, inputs.upstream, **options)
        return cast(Tensor, result.per_token.id_logprobs), result.loss
    elif job.own_loss:
        result = loss_head.linear_loss(rows, weight, labels, _clipped_loss, -inputs.upstream, **options)
        return cast(Tensor, result.per_token.logprobs), result.loss
    elif job.task == "logprobs":
        options |= {"differentiate": ("entropy",)} if job.hinted else {}
        scores = loss_head.linear_logprobs(rows, weight, labels, ids=inputs.ids, support=inputs.support, **options)
    else:
        return (loss_head.linear_cross_entropy(rows, weight, labels, **options).loss,)
    selected = scores.top_logprobs if job.top_k else scores.id_logprobs
    return tuple(score for score in (scores.logprobs, scores.entropy, selected) if score is not None)


def loss_head_triton(job: Job, inputs: Inputs) -> Entries:
    entries: Entries = {"loss-head": functools.partial(ours, job, inputs, "triton")}
    if job.ids and not job.tail:
        entries[WITHOUT_IDS] = functools.partial(ours, job, inputs._replace(ids=None), "triton")
    variants = {}
    if job.grad_samples or job.grad_tolerance:
        variants["exact"] = dataclasses.replace(job, grad_samples=None, grad_tolerance=None)
    if job.own_loss and not job.tail:
        variants["logprobs"] = dataclasses.replace(job, own_loss=False)
    if job.small_budget:
        variants[f"{job.small_budget // 2**20} MiB"] = dataclasses.replace(job, budget=job.small_budget)
    for name, variant in variants.items():
        entries[f"loss-head, {name}"] = functools.partial(ours, variant, inputs, "triton")
    return entries


def loss_head_torch(job: Job, inputs: Inputs) -> Entries:
    return {"loss-head, torch backend": functools.partial(ours, job, inputs, "torch")}


def _plain(job: Job, inputs: Inputs) -> tuple[Tensor, ...]:
    """The usual way: bf16 logits, widened for the softmax. Its losses have no metrics."""
    logits = inputs.rows if inputs.weight is None else inputs.rows @ inputs.weight.T
    logits = adapted(logits, inputs.low_rank, inputs.temperature, slice(None)).float()
    if job.task == "divergence":
        return (dense_distillation(job, logits, inputs, slice(None)).mean(),)
    if job.task == "cross_entropy":
        return (torch.nn.functional.cross_entropy(logits, inputs.labels),)
    return tuple(dense_scores(job, logits, inputs.labels, inputs.ids, inputs.support))


def eager(job: Job, inputs: Inputs) -> Entries:
    return {"eager torch": functools.partial(_plain, job, inputs)}


def compiled(job: Job, inputs: Inputs) -> Entries:
    return {"torch.compile": functools.partial(torch.compile(_plain, dynamic=False), job, inputs)}


def compiled_tuned(job: Job, inputs: Inputs) -> Entries:
    tuned = torch.compile(_plain, dynamic=False, options={"coordinate_descent_tuning": True})
    return {"torch.compile, tuned": functools.partial(tuned, job, inputs)}


def torch_fused(job: Job, inputs: Inputs) -> Entries:
    if job.task != "cross_entropy":
        return {}
    from torch.nn import LinearCrossEntropyOptions  # Torch has had it since 2.13.

    fused, operands = torch.nn.functional.linear_cross_entropy, (inputs.rows, inputs.weight, inputs.labels)
    return {"torch's linear_cross_entropy": lambda: (fused(*operands, options=LinearCrossEntropyOptions()),)}  # type: ignore[arg-type]


def trl(job: Job, inputs: Inputs) -> Entries:
    from trl.kernels import ChunkedLogProbFunction, selective_log_softmax_and_entropy
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    if inputs.teacher is not None:
        operands = (inputs.rows, inputs.weight, None, *inputs.teacher, None, float(job.beta))
        return {"TRL": lambda: (ChunkedDivergenceFunction.apply(*operands)[0].mean(),)}
    if inputs.weight is None:
        return {"TRL": lambda: selective_log_softmax_and_entropy(inputs.rows, inputs.labels)}

    def forward(chunk: int) -> tuple[Tensor, ...]:
        hidden, labels, is_loss = inputs.rows, inputs.labels, job.task == "cross_entropy"
        if job.ignore_half:  # Its trainers drop these rows before the call.
            hidden, labels = hidden[labels != -100], labels[labels != -100]
        outputs = ("entropy", "is_top1") if is_loss else ("entropy",)
        options = (1.0, chunk, job.softcap, 1.0, outputs, inputs.support, inputs.ids)
        scores = ChunkedLogProbFunction.apply(hidden, inputs.weight, None, labels, *options)
        return (-scores[0].mean(),) if is_loss else (*scores[:2], *scores[5:] * bool(job.ids))

    return {"TRL": functools.partial(forward, 32768), "TRL, one chunk": functools.partial(forward, len(inputs.weight))}


def liger(job: Job, inputs: Inputs) -> Entries:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    def forward(sums: torch.dtype | None, chunk_multiple: int | None) -> tuple[Tensor, ...]:
        is_loss = job.task == "cross_entropy"
        options = (None, None, -100, 0.0, 0.0, "mean" if is_loss else "none", None, False, sums, False, is_loss)
        larger_chunks = () if chunk_multiple is None else (False, None, None, chunk_multiple)
        loss = LigerFusedLinearCrossEntropyFunction.apply(*inputs[:3], *options, *larger_chunks)[0]
        return (loss if is_loss else -loss,)

    def divergence(sums: torch.dtype | None) -> tuple[Tensor, ...]:
        operands = (inputs.rows, inputs.weight, *(inputs.teacher or ()))
        return (LigerFusedLinearJSDFunction.apply(*operands, None, float(job.beta), -100, 1.0, sums, None, None),)

    if inputs.teacher is not None:
        return {"Liger": lambda: divergence(None), "Liger, FP32 sums": lambda: divergence(torch.float32)}
    if inputs.weight is None or job.support:  # It has neither.
        return {}
    scaled = _liger_scaled(job, inputs) if job.task == "logprobs" else {}
    if job.entropy_gradient or job.ids:  # Only its scaled cross entropy has these.
        return scaled
    tuned = {f"Liger, FP32 sums, chunks x{size}": functools.partial(forward, torch.float32, size) for size in (8, 32)}
    return {"Liger": functools.partial(forward, None, None), **tuned, **scaled}


def _liger_scaled(job: Job, inputs: Inputs) -> Entries:
    """Liger's scaled cross entropy, which also gives an entropy with a gradient, and the logprobs of ids.

    On Hopper it chooses its CuTe DSL kernels, or its cuTile kernels if the rows have different ids. Each kind needs
    packages of its own, and an entry that lacks them fails and says so.
    """
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as scaled

    ids = inputs.ids[0] if inputs.ids is not None and job.shared_ids else inputs.ids

    def forward(function: Callable[[], Any], sums: torch.dtype | None) -> tuple[Tensor, ...]:
        nll, *others = function().apply(*inputs[:3], 1.0, -100, 1, True, ids, sums)
        return (-nll, *others)

    def chosen() -> Any:
        return scaled.LigerFusedLinearScaledCrossEntropyFunction

    def cutile() -> Any:
        return scaled._load_cutile_function(required=True)

    def in_torch() -> tuple[Tensor, ...]:
        nll, *others = scaled._FusedLinearPPOFallbackFunction.apply(*inputs[:3], 1.0, -100, True, ids)
        return (-nll, *others)

    entries: Entries = {
        "Liger, scaled": functools.partial(forward, chosen, None),
        "Liger, scaled, FP32 sums": functools.partial(forward, chosen, torch.float32),
    }
    if job.ids and not job.shared_ids:
        return entries
    return entries | {
        "Liger, scaled, cuTile": functools.partial(forward, cutile, None),
        "Liger, scaled, torch": in_torch,
    }


def liger_mixture(job: Job, inputs: Inputs) -> Entries:
    """Liger's chunked loss is the one peer that adds cross entropy to a divergence."""
    if inputs.teacher is None or job.weights[1] or not job.weights[2]:
        return {}
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(job.weights[2], job.weights[0], job.beta, temperature=job.soft_temperature)
    operands = inputs.rows, inputs.weight, *inputs.teacher, inputs.labels
    return {"Liger, chunked": lambda: (loss(*operands),)}


PROVIDERS: dict[str, Callable[[Job, Inputs], Entries]] = {
    "loss-head": loss_head_triton,
    "loss-head-torch": loss_head_torch,
    "eager": eager,
    "compile": compiled,
    "compile-tuned": compiled_tuned,
    "trl": trl,
    "liger": liger,
    "liger-mixture": liger_mixture,
    "torch-fused": torch_fused,
    "unsloth": more_peers.unsloth,
    "verl": more_peers.verl,
    "fla": more_peers.flash_linear_attention,
}


# The other providers are called without a temperature for each token, the top k, a tail, a mixture or a low-rank term.
GENERAL = ("loss-head", "loss-head-torch", "eager", "compile", "compile-tuned", "liger-mixture")


def run(forward: Forward, job: Job, inputs: Inputs) -> Answer:
    """One forward and, where the job has gradients, one backward."""
    with torch.autocast(inputs.rows.device.type, torch.bfloat16) if job.fp32_head else contextlib.nullcontext():
        results = forward()
    if not inputs.leaves:
        return Answer(results[2 if job.top_k else 0], ())
    if results[-1].ndim == 0:  # This is a loss.
        return Answer(results[0].detach(), torch.autograd.grad(results[-1], inputs.leaves))
    upstream = [inputs.upstream, inputs.upstream if job.entropy_gradient else None, inputs.id_upstream]
    outputs, grads = zip(*((result, grad) for result, grad in zip(results, upstream) if grad is not None))
    return Answer(results[2 if len(results) > 2 else 0].detach(), torch.autograd.grad(outputs, inputs.leaves, grads))
