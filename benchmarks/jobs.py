"""The jobs that are raced, their inputs, their floors and their FP64 answers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Job:
    title: str
    task: Literal["cross_entropy", "logprobs", "logits"]
    tokens: int = 8192
    width: int = 4096
    vocab: int = 151936
    gradients: Literal["all", "hidden", "none"] = "all"
    entropy_gradient: bool = False
    budget: float | None = None
    ignore_half: bool = False
    spread: float = 3.0  # the logits' standard deviation
    labels: Literal["uniform", "sampled", "near-certain"] = "uniform"
    file: Path | None = None  # saved hidden states, head and labels, instead of random ones


JOBS = {
    "ce": Job("cross entropy with metrics", "cross_entropy"),
    "ce-narrow-uncapped": Job("cross entropy, no cap", "cross_entropy", width=1024, budget=math.inf),
    "ce-narrow": Job("cross entropy", "cross_entropy", width=1024),
    "ce-long": Job("cross entropy", "cross_entropy", tokens=65536, width=2048),
    "ce-half-ignored": Job("cross entropy, half the labels ignored", "cross_entropy", ignore_half=True),
    "ce-shard": Job("cross entropy, no cap", "cross_entropy", tokens=16384, vocab=32064, budget=math.inf),
    "logprobs": Job("logprobs and entropy", "logprobs"),
    "logprobs-256mib": Job("logprobs and entropy, 256 MiB budget", "logprobs", budget=2**28),
    "logprobs-entropy-grad": Job("logprobs and entropy, both differentiated", "logprobs", entropy_gradient=True),
    "logprobs-frozen": Job("logprobs and entropy, frozen head", "logprobs", gradients="hidden"),
    "logprobs-no-grad": Job("logprobs and entropy, no gradient", "logprobs", gradients="none"),
    "logits-forward": Job("from logits, forward", "logits", gradients="none"),
    "logits": Job("from logits, forward and backward", "logits", entropy_gradient=True),
    "error-spread-3": Job("logit spread 3", "logprobs", 1024, 1024, 32000),
    "error-spread-10": Job(
        "logit spread 10, sampled labels", "logprobs", 1024, 1024, 32000, spread=10, labels="sampled"
    ),
    "error-near-certain": Job("near-certain labels", "logprobs", 1024, 1024, 32000, labels="near-certain"),
}


class Inputs(NamedTuple):
    rows: Tensor  # hidden states, or logits
    weight: Tensor | None
    labels: Tensor
    upstream: Tensor  # the gradient of each logprob, and of each entropy where that is differentiated

    @property
    def leaves(self) -> list[Tensor]:
        return [value for value in (self.rows, self.weight) if value is not None and value.requires_grad]


class Answer(NamedTuple):
    value: Tensor  # the mean loss, or the logprobs
    gradients: tuple[Tensor, ...]


def _random_head(job: Job, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    hidden = torch.randn(job.tokens, job.width, device=device)
    weight = torch.randn(job.vocab, job.width, device=device).mul_(job.spread / math.sqrt(job.width))
    labels = torch.randint(job.vocab, (job.tokens,), device=device)
    if job.labels == "sampled":
        labels = torch.multinomial((hidden @ weight.T).softmax(1), 1)[:, 0]
    elif job.labels == "near-certain":
        hidden += 26 * weight[labels] / weight[labels].square().sum(1, keepdim=True)  # raises the label's logit by 26
    return hidden, weight, labels


def make_inputs(job: Job, device: torch.device) -> Inputs:
    torch.manual_seed(0)
    weight: Tensor | None = None
    if job.file is not None:
        saved = torch.load(job.file, map_location=device, weights_only=True)
        rows, weight, labels = saved["hidden"], saved["weight"], saved["labels"]
    elif job.task == "logits":
        rows = torch.randn(job.tokens, job.vocab, device=device, dtype=torch.bfloat16).mul_(job.spread)
        labels = torch.randint(job.vocab, (job.tokens,), device=device)
    else:
        rows, weight, labels = _random_head(job, device)
    if job.ignore_half:
        labels[torch.randperm(len(labels), device=device)[: len(labels) // 2]] = -100
    return Inputs(
        rows.bfloat16().requires_grad_(job.gradients != "none"),
        None if weight is None else weight.bfloat16().requires_grad_(job.gradients == "all"),
        labels,
        torch.randn(len(labels), device=device) / len(labels),
    )


def floor(job: Job, inputs: Inputs) -> tuple[str, Callable[[], object]]:
    """The cuBLAS GEMMs that the job cannot avoid, on all of its rows; for logits, a copy of them."""
    rows = inputs.rows.detach()
    if inputs.weight is None:
        copy = torch.empty_like(rows)
        return "floor: a copy", lambda: copy.copy_(rows)
    weight, count = inputs.weight.detach(), 1 + len(inputs.leaves)
    height = len(rows) if len(rows) * len(weight) < 2**31 else 8192
    logits = rows.new_empty(height, len(weight))
    # A GEMM's power draw, and so its speed, depends on its data. This is shaped like a softmax's gradient.
    gradient = torch.randn_like(logits).mul_(2).exp_().mul_(1e-7)

    def gemms() -> None:
        for chunk in rows.split(height):
            torch.mm(chunk, weight.T, out=logits[: len(chunk)])
            if count > 1:
                torch.mm(gradient[: len(chunk)], weight)
            if count > 2:
                torch.mm(gradient[: len(chunk)].T, chunk)

    return f"floor: {count} GEMM{'s' * (count > 1)}", gemms


def exact_answer(job: Job, inputs: Inputs) -> Answer:
    """Dense FP64 on the same bf16 inputs, a few rows at a time."""
    scored = inputs.labels != -100
    weight = None if inputs.weight is None else inputs.weight.detach().double().requires_grad_(job.gradients == "all")
    upstream = -scored.double() / scored.sum() if job.task == "cross_entropy" else inputs.upstream.double()
    values, row_gradients = [], []
    for chunk, labels, grads in zip(*(value.split(1024) for value in (inputs.rows, inputs.labels, upstream))):
        chunk = chunk.detach().double().requires_grad_(job.gradients != "none")
        log_p = (chunk if weight is None else chunk @ weight.T).log_softmax(1)
        logprobs = log_p.gather(1, labels.clamp_min(0)[:, None])[:, 0]
        values.append(logprobs.detach())
        if job.gradients != "none":
            (logprobs - (log_p.exp() * log_p).sum(1) if job.entropy_gradient else logprobs).backward(grads)
            row_gradients.append(chunk.grad.float())
    value = torch.cat(values)
    gradients = [torch.cat(row_gradients)] if row_gradients else []
    if weight is not None and weight.grad is not None:
        gradients.append(weight.grad.float())
    return Answer((value * upstream).sum() if job.task == "cross_entropy" else value, tuple(gradients))


def errors(answer: Answer, exact: Answer) -> tuple[float, float | None]:
    """The worst absolute error of a value, and the worst relative error of a gradient, in norm."""
    pairs = zip(answer.gradients, exact.gradients, strict=True)
    gradient_errors = [((expected - actual).norm() / expected.norm()).item() for actual, expected in pairs]
    return (answer.value.double() - exact.value).abs().max().item(), max(gradient_errors, default=None)
