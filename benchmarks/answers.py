"""A job's dense formula, its FP64 answer, and the distance from that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from jobs import Inputs, Job


class Answer(NamedTuple):
    value: Tensor  # the mean loss, or the logprobs; with ids or the top k, theirs
    gradients: tuple[Tensor, ...]


def dense_scores(job: Job, logits: Tensor, labels: Tensor, ids: Tensor | None, support: Tensor | None) -> list[Tensor]:
    """The logprobs, the entropy, and the logprobs of any ids or of the top k."""
    log_p = logits.log_softmax(1)
    logged = log_p if job.entropy_gradient else log_p.detach()
    logprobs = log_p.gather(1, labels[:, None])[:, 0]
    if job.tail and ids is not None:
        logprobs = log_p.scatter(1, ids, -math.inf).logsumexp(1)
    if support is not None:
        logprobs = logits.gather(1, labels[:, None])[:, 0] - logits.gather(1, support).logsumexp(1)
    more = [log_p.topk(job.top_k).values] if job.top_k else [] if ids is None else [log_p.gather(1, ids)]
    return [logprobs, -(logged.exp() * logged).sum(1), *more]


def adapted(logits: Tensor, low_rank: Sequence[Tensor] | None, temperature: Tensor | None, rows: slice) -> Tensor:
    """Applies any low-rank term and temperatures to the logits of these rows."""
    logits = logits if low_rank is None else logits + low_rank[0][rows] @ low_rank[1].T
    return logits if temperature is None else logits / temperature[rows, None]


def dense_distillation(job: Job, logits: Tensor, inputs: Inputs, rows: slice) -> Tensor:
    """The losses of these rows. The teacher's GEMM is in FP64 if the logits are, and otherwise in bf16."""
    if inputs.teacher is None:
        teacher = cast(Tensor, inputs.teacher_logits)[rows].to(logits.dtype)
    else:
        dtype = logits.dtype if logits.dtype == torch.float64 else torch.bfloat16
        teacher = (inputs.teacher[0][rows].to(dtype) @ inputs.teacher[1].to(dtype).T).to(logits.dtype)
    soft = (
        (logits, teacher)
        if job.soft_temperature == 1
        else (logits / job.soft_temperature, teacher / job.soft_temperature)
    )
    terms = (
        lambda: _divergence(*soft, job.beta),
        lambda: (soft[0].softmax(1) - soft[1].softmax(1)).abs().sum(1) / 2,
        lambda: torch.nn.functional.cross_entropy(logits, inputs.labels[rows], reduction="none"),
    )
    return torch.stack([weight * term() for weight, term in zip(job.weights, terms) if weight]).sum(0)


def _divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    log_p, log_q = logits.log_softmax(1), teacher_logits.log_softmax(1)
    if beta in (0, 1):
        return (log_q.exp() * (log_q - log_p) if beta == 0 else log_p.exp() * (log_p - log_q)).sum(1)
    log_m = torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
    return (beta * log_q.exp() * (log_q - log_m) + (1 - beta) * log_p.exp() * (log_p - log_m)).sum(1)


def _exact_rows(job: Job, inputs: Inputs, rows: slice, logits: Tensor) -> tuple[Tensor, Tensor]:
    """These rows' values, and their share of the scalar that is differentiated."""
    labels, scored = inputs.labels[rows], inputs.labels != -100
    if job.task == "divergence":
        losses = dense_distillation(job, logits, inputs, rows)
        return losses / len(scored), losses.sum() / len(scored)
    ids, support = (None if given is None else given[rows] for given in (inputs.ids, inputs.support))
    logprobs, entropy, *more = dense_scores(job, logits, labels.clamp_min(0), ids, support)
    if job.task == "cross_entropy":
        losses = -logprobs * scored[rows] / scored.sum()
        return losses, losses.sum()
    total = ((logprobs + entropy if job.entropy_gradient else logprobs) * inputs.upstream[rows]).sum()
    if inputs.id_upstream is None:
        return more[0] if more else logprobs, total
    return more[0], total + (more[0] * inputs.id_upstream[rows]).sum()


def exact_answer(job: Job, inputs: Inputs) -> Answer:
    """Dense FP64 on the same bf16 inputs, a few rows at a time."""
    weight = None if inputs.weight is None else inputs.weight.detach().double().requires_grad_(job.gradients == "all")
    factors = inputs.low_rank and [factor.detach().double().requires_grad_() for factor in inputs.low_rank]
    values, row_gradients = [], []
    for start in range(0, len(inputs.rows), 1024):
        rows = slice(start, start + 1024)
        chunk = inputs.rows[rows].detach().double().requires_grad_(job.gradients != "none")
        logits = adapted(chunk if weight is None else chunk @ weight.T, factors, inputs.temperature, rows)
        value, total = _exact_rows(job, inputs, rows, logits)
        del logits
        values.append(value.detach())
        if job.gradients != "none":
            row_gradients.append(_gradient_of(total, chunk))
    value = torch.cat(values)
    gradients = [torch.cat(row_gradients)] if row_gradients else []
    gradients += [
        leaf.grad.float() for leaf in (weight, *(factors or ())) if leaf is not None and leaf.grad is not None
    ]
    return Answer(value.sum() if job.is_loss else value, tuple(gradients))


def _gradient_of(total: Tensor, chunk: Tensor) -> Tensor:
    total.backward()
    assert chunk.grad is not None
    return chunk.grad.float()


def errors(job: Job, answer: Answer, exact: Answer) -> tuple[float, float | None]:
    """The worst absolute error of a value, and the worst relative error of a gradient.

    That is in norm, and for a divergence the largest error over the largest entry.
    """
    order, pairs = math.inf if job.task == "divergence" else 2, zip(answer.gradients, exact.gradients, strict=True)
    sizes = [[torch.linalg.vector_norm(x, order).item() for x in (best - ours, best)] for ours, best in pairs]
    return (answer.value.double() - exact.value).abs().max().item(), max((a / b for a, b in sizes), default=None)
