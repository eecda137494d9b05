"""The contestants. Each gives the mean loss, or the logprobs and the entropy, with autograd behind them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import loss_head
from jobs import Answer, Inputs, Job

Forward = Callable[[], tuple[Tensor, ...]]
Entries = dict[str, Forward]


def ours(job: Job, inputs: Inputs, backend: str) -> tuple[Tensor, ...]:
    rows, weight, labels = inputs[:3]
    if weight is None:
        scores = loss_head.token_logprobs(rows, labels, backend=backend)
    elif job.task == "logprobs":
        scores = loss_head.linear_logprobs(rows, weight, labels, memory_budget=job.budget, backend=backend)
    else:
        return (loss_head.linear_cross_entropy(rows, weight, labels, memory_budget=job.budget, backend=backend).loss,)
    assert scores.logprobs is not None
    assert scores.entropy is not None
    return scores.logprobs, scores.entropy


def loss_head_triton(job: Job, inputs: Inputs) -> Entries:
    return {"loss-head": functools.partial(ours, job, inputs, "triton")}


def loss_head_torch(job: Job, inputs: Inputs) -> Entries:
    return {"loss-head, torch backend": functools.partial(ours, job, inputs, "torch")}


def _plain(job: Job, rows: Tensor, weight: Tensor | None, labels: Tensor) -> tuple[Tensor, ...]:
    """The usual way: bf16 logits, widened for the softmax. Its cross entropy has no metrics."""
    logits = (rows if weight is None else rows @ weight.T).float()
    if job.task == "cross_entropy":
        return (torch.nn.functional.cross_entropy(logits, labels),)
    log_p = logits.log_softmax(1)
    logged = log_p if job.entropy_gradient else log_p.detach()
    return log_p.gather(1, labels[:, None])[:, 0], -(logged.exp() * logged).sum(1)


def eager(job: Job, inputs: Inputs) -> Entries:
    return {"eager torch": functools.partial(_plain, job, *inputs[:3])}


def compiled(job: Job, inputs: Inputs) -> Entries:
    return {"torch.compile": functools.partial(torch.compile(_plain, dynamic=False), job, *inputs[:3])}


def compiled_tuned(job: Job, inputs: Inputs) -> Entries:
    tuned = torch.compile(_plain, dynamic=False, options={"coordinate_descent_tuning": True})
    return {"torch.compile, tuned": functools.partial(tuned, job, *inputs[:3])}


def trl(job: Job, inputs: Inputs) -> Entries:
    from trl.kernels import ChunkedLogProbFunction, selective_log_softmax_and_entropy

    if inputs.weight is None:
        return {"TRL": lambda: selective_log_softmax_and_entropy(inputs.rows, inputs.labels)}

    def forward(chunk: int) -> tuple[Tensor, ...]:
        hidden, labels, is_loss = inputs.rows, inputs.labels, job.task == "cross_entropy"
        if job.ignore_half:  # Its trainers drop these rows before the call.
            hidden, labels = hidden[labels != -100], labels[labels != -100]
        outputs = ("entropy", "is_top1") if is_loss else ("entropy",)
        scores = ChunkedLogProbFunction.apply(hidden, inputs.weight, None, labels, 1.0, chunk, None, 1.0, outputs)
        return (-scores[0].mean(),) if is_loss else scores[:2]

    return {"TRL": functools.partial(forward, 32768), "TRL, one chunk": functools.partial(forward, len(inputs.weight))}


def liger(job: Job, inputs: Inputs) -> Entries:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    def forward(sums: torch.dtype | None, chunk_multiple: int | None) -> tuple[Tensor, ...]:
        is_loss = job.task == "cross_entropy"
        options = (None, None, -100, 0.0, 0.0, "mean" if is_loss else "none", None, False, sums, False, is_loss)
        larger_chunks = () if chunk_multiple is None else (False, None, None, chunk_multiple)
        loss = LigerFusedLinearCrossEntropyFunction.apply(*inputs[:3], *options, *larger_chunks)[0]
        return (loss if is_loss else -loss,)

    if inputs.weight is None or job.entropy_gradient:  # It has no entropy.
        return {}
    tuned = {f"Liger, FP32 sums, chunks x{size}": functools.partial(forward, torch.float32, size) for size in (8, 32)}
    return {"Liger": functools.partial(forward, None, None), **tuned}


PROVIDERS: dict[str, Callable[[Job, Inputs], Entries]] = {
    "loss-head": loss_head_triton,
    "loss-head-torch": loss_head_torch,
    "eager": eager,
    "compile": compiled,
    "compile-tuned": compiled_tuned,
    "trl": trl,
    "liger": liger,
}


def run(forward: Forward, job: Job, inputs: Inputs) -> Answer:
    """One forward and, where the job has gradients, one backward."""
    results = forward()
    if not inputs.leaves:
        return Answer(results[0], ())
    outputs = results[:2] if job.entropy_gradient else results[:1]
    upstream = None if job.task == "cross_entropy" else [inputs.upstream] * len(outputs)
    return Answer(results[0].detach(), torch.autograd.grad(outputs, inputs.leaves, upstream))
