"""The jobs that are raced, their inputs and their floors."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Forward = Callable[[], tuple[Tensor, ...]]
Entries = dict[str, Forward]  # These are a provider's contestants, by name.


@dataclasses.dataclass(frozen=True)
class Job:
    title: str
    task: Literal["cross_entropy", "logprobs", "logits", "divergence"]
    tokens: int = 8192
    width: int = 4096
    vocab: int = 151936
    gradients: Literal["all", "hidden", "none"] = "all"
    entropy_gradient: bool = False
    hinted: bool = False  # whether the call says that it will differentiate the entropy
    budget: float | str | None = None
    small_budget: int | None = None  # of a second entry
    skip_ignored: bool = True
    ignore_half: bool = False
    zero_half: bool = False  # of the upstream gradient
    softcap: float | None = None
    dtype: torch.dtype = torch.bfloat16
    ids: int = 0  # how many more tokens each row scores
    shared_ids: bool = False  # whether every row scores the same ones
    support: int = 0  # the size of the set over which each row is normalised
    tempered: bool = False  # whether each token has its own temperature
    top_k: int | None = None
    rank: int = 0  # of a low-rank term that learns
    grad_samples: int | None = None
    grad_tolerance: float | None = None
    in_runs: bool = False  # whether each run of 512 tokens has one upstream gradient, as a completion does in RL
    own_loss: bool = False  # whether the loss is taken inside `linear_loss`
    tail: bool = False  # whether the mass outside the ids takes the place of the labels
    weights: tuple[float, float, float] = (1.0, 0.0, 0.0)  # of the divergence, the total variation and cross entropy
    soft_temperature: float = 1.0  # of a divergence
    given_logits: bool = False  # whether the teacher is a tensor of bf16 logits
    zipf: bool = False  # whether a prior gives the softmax a real model's tail
    beta: float = 0.5
    fp32_head: bool = False  # with bf16 values, under autocast
    spread: float = 3.0  # the logits' standard deviation
    labels: Literal["uniform", "sampled", "near-certain", "reasoning"] = "uniform"
    file: Path | None = None  # saved hidden states, head and labels, instead of random ones

    @property
    def is_loss(self) -> bool:
        return self.task in ("cross_entropy", "divergence")

    @property
    def is_mixture(self) -> bool:
        return self.weights != (1, 0, 0) or self.given_logits


_BONUS = Job("an entropy bonus, frozen head", "logprobs", gradients="hidden", entropy_gradient=True)
_SAMPLED = Job("cross entropy, sampled dX", "cross_entropy", grad_samples=3000, zipf=True, spread=2.5, labels="sampled")
_SAMPLED_FROZEN = dataclasses.replace(
    _SAMPLED, title="logprobs, frozen head, sampled dX", task="logprobs", gradients="hidden"
)
# This is the call of `patch_verl`. Each small budget holds it to the memory of verl's Triton head.
_VERL = Job("logprobs and entropy, as under verl", "logprobs", hinted=True, skip_ignored=False, small_budget=2**25)
_KL = Job("forward KL", "divergence", 4096, 4096, 128256, beta=0)
_CONFIDENT = Job(
    "logprobs, sampled rows", "logprobs", grad_tolerance=0.003, in_runs=True, zipf=True, spread=2.5, labels="reasoning"
)
_CONFIDENT_LONG = dataclasses.replace(_CONFIDENT, tokens=32768, width=2048)
_FAST: dict[str, Any] = {"title": "logprobs, as under --fast", "grad_samples": 3000, "budget": "auto"}
JOBS = {
    "ce": Job("cross entropy with metrics", "cross_entropy"),
    "ce-narrow-uncapped": Job("cross entropy, no cap", "cross_entropy", width=1024, budget=math.inf),
    "ce-narrow": Job("cross entropy", "cross_entropy", width=1024),
    "ce-autocast": Job("cross entropy, FP32 head under autocast", "cross_entropy", width=2048, fp32_head=True),
    "ce-long": Job("cross entropy", "cross_entropy", tokens=65536, width=2048),
    "ce-half-ignored": Job("cross entropy, half the labels ignored", "cross_entropy", ignore_half=True),
    "ce-shard": Job("cross entropy, no cap", "cross_entropy", tokens=16384, vocab=32064, budget=math.inf),
    "short-256": Job("a short cross entropy", "cross_entropy", 256, 576, 49152),
    "short-2048": Job("a short cross entropy", "cross_entropy", 2048, 576, 49152),
    "short-512": Job("a short cross entropy", "cross_entropy", 512, 1024, 151936),
    "logprobs": Job("logprobs and entropy", "logprobs"),
    "logprobs-autocast": Job("logprobs and entropy, FP32 head under autocast", "logprobs", fp32_head=True),
    "logprobs-autocast-2048": Job(
        "logprobs and entropy, FP32 head under autocast", "logprobs", width=2048, fp32_head=True
    ),
    "logprobs-long": Job("logprobs and entropy", "logprobs", 32768, 2048),
    "logprobs-long-auto": Job(
        "logprobs and entropy, budget from the free memory", "logprobs", 32768, 2048, budget="auto"
    ),
    "logprobs-half-zero": Job("logprobs and entropy, half the upstream gradient 0", "logprobs", zero_half=True),
    "logprobs-256mib": Job("logprobs and entropy, 256 MiB budget", "logprobs", budget=2**28),
    "logprobs-entropy-grad": Job("logprobs and entropy, both differentiated", "logprobs", entropy_gradient=True),
    "logprobs-frozen": Job("logprobs and entropy, frozen head", "logprobs", gradients="hidden"),
    "logprobs-frozen-narrow": Job("logprobs and entropy, frozen head", "logprobs", width=1024, gradients="hidden"),
    "bonus-frozen": _BONUS,
    "bonus-frozen-hinted": dataclasses.replace(_BONUS, hinted=True),
    "bonus-frozen-auto": dataclasses.replace(_BONUS, hinted=True, budget="auto"),
    "logprobs-no-grad": Job("logprobs and entropy, no gradient", "logprobs", gradients="none"),
    "logits-forward": Job("from logits, forward", "logits", gradients="none"),
    "logits": Job("from logits, forward and backward", "logits", entropy_gradient=True),
    "ids": Job("logprobs and entropy, with 64 ids", "logprobs", ids=64),
    "ids-shared": Job("logprobs and entropy, with the same 64 ids in every row", "logprobs", ids=64, shared_ids=True),
    "ids-2048": Job("logprobs and entropy, with 2048 ids", "logprobs", ids=2048),
    "ids-frozen": Job("logprobs and entropy, with 64 ids, frozen head", "logprobs", ids=64, gradients="hidden"),
    "support": Job("logprobs over a support of 64, and entropy", "logprobs", support=64),
    "temperature": Job("logprobs and entropy, a temperature for each token", "logprobs", tempered=True),
    "top-1": Job("logprobs, entropy and the argmax, no gradient", "logprobs", gradients="none", top_k=1),
    "top-64": Job("logprobs, entropy and the top 64, no gradient", "logprobs", gradients="none", top_k=64),
    "lora": Job("cross entropy, frozen head with LoRA of rank 16", "cross_entropy", gradients="hidden", rank=16),
    "verl-8192": _VERL,
    "verl-32768": dataclasses.replace(_VERL, tokens=32768, width=2048, small_budget=3 * 2**28),
    "sampled-ce": _SAMPLED,
    "sampled-ce-narrow": dataclasses.replace(_SAMPLED, width=1024),
    "sampled-ce-512mib": dataclasses.replace(_SAMPLED, budget=2**29),
    "sampled-ce-flat": dataclasses.replace(_SAMPLED, zipf=False, spread=3.0),
    "sampled-ce-untrained": dataclasses.replace(_SAMPLED, zipf=False, spread=1.0),
    "sampled-frozen": _SAMPLED_FROZEN,
    "sampled-frozen-flat": dataclasses.replace(_SAMPLED_FROZEN, zipf=False, spread=3.0),
    "sampled-frozen-untrained": dataclasses.replace(_SAMPLED_FROZEN, zipf=False, spread=1.0),
    "rows": _CONFIDENT,
    "rows-long": _CONFIDENT_LONG,
    "rows-narrow": dataclasses.replace(_CONFIDENT, width=1024),
    "rows-ce-long": dataclasses.replace(_CONFIDENT_LONG, title="cross entropy, sampled rows", task="cross_entropy"),
    "rows-uncertain": dataclasses.replace(_CONFIDENT, labels="sampled"),
    "fast": dataclasses.replace(_CONFIDENT, **_FAST),
    "fast-long": dataclasses.replace(_CONFIDENT_LONG, **_FAST),
    "faster": dataclasses.replace(_CONFIDENT, grad_tolerance=0.01, grad_samples=1000),
    "policy-long": Job("a clipped policy loss", "logprobs", 32768, 2048, own_loss=True),
    "top-64-long": Job("top-64 distillation with its tail", "logprobs", 32768, 2048, ids=64, tail=True, own_loss=True),
    "ce-kl": dataclasses.replace(_KL, title="cross entropy plus KL", weights=(2, 0, 0.5), soft_temperature=2),
    "total-variation": dataclasses.replace(_KL, title="total variation", weights=(0, 1, 0)),
    "kl-logits": dataclasses.replace(_KL, title="forward KL to given logits", given_logits=True),
    "jsd": Job("JSD", "divergence", 4096, 4096, 128256),
    "kl": _KL,
    "reverse-kl": Job("reverse KL", "divergence", 4096, 4096, 128256, beta=1),
    "jsd-frozen": Job("JSD, frozen head", "divergence", 4096, 4096, 128256, gradients="hidden"),
    "jsd-autocast": Job("JSD, FP32 head under autocast", "divergence", 4096, 4096, 128256, fp32_head=True),
    "jsd-long": Job("JSD", "divergence", 16384, 2048, 151936),
    "error-spread-3": Job("logit spread 3", "logprobs", 1024, 1024, 32000),
    "error-spread-10": Job(
        "logit spread 10, sampled labels", "logprobs", 1024, 1024, 32000, spread=10, labels="sampled"
    ),
    "error-near-certain": Job("near-certain labels", "logprobs", 1024, 1024, 32000, labels="near-certain"),
    "error-jsd": Job("JSD, logit spread 10", "divergence", 256, 1024, 32000, spread=10),
    "error-kl": Job("forward KL, logit spread 30", "divergence", 256, 1024, 32000, beta=0, spread=30),
    "error-reverse-kl": Job("reverse KL, logit spread 30", "divergence", 256, 1024, 32000, beta=1, spread=30),
}


class Inputs(NamedTuple):
    rows: Tensor  # hidden states, or logits
    weight: Tensor | None
    labels: Tensor
    upstream: Tensor  # the gradient of each logprob, and of each entropy where that is differentiated
    ids: Tensor | None = None
    id_upstream: Tensor | None = None
    support: Tensor | None = None
    teacher: tuple[Tensor, Tensor] | None = None  # its hidden states and head
    teacher_logits: Tensor | None = None
    temperature: Tensor | None = None
    low_rank: tuple[Tensor, Tensor] | None = None

    @property
    def leaves(self) -> list[Tensor]:
        values = self.rows, self.weight, *(self.low_rank or ())
        return [value for value in values if value is not None and value.requires_grad]


def _sampled_labels(hidden: Tensor, weight: Tensor) -> Tensor:
    head = weight.bfloat16()
    return torch.cat(
        [torch.multinomial((x.bfloat16() @ head.T).float().softmax(1), 1)[:, 0] for x in hidden.split(1024)]
    )


def _make_confident(rows: Tensor, weight: Tensor, favourites: Tensor) -> None:
    """Moves each row towards one token, until the entropies are those of Qwen3-8B's reasoning in arXiv 2506.01939.

    Half of them are then under 0.01, and a fifth over 0.67.
    """
    rank = torch.rand(len(rows), device=rows.device)
    pieces = torch.stack((7.8 * rank - 7, 7 * (rank - 0.5) - 3.1, 4.5 * (rank - 0.8) - 1))
    others = 10 ** pieces.gather(0, ((rank >= 0.5).long() + (rank >= 0.8))[None])[0]  # This is the mass of the rest.
    logits, toward = (rows.bfloat16() @ weight.bfloat16().T).float(), weight[favourites]
    lead = logits.gather(1, favourites[:, None])[:, 0] - logits.scatter(1, favourites[:, None], -math.inf).logsumexp(1)
    toward[:, 0] = 0  # The first feature keeps the prior.
    rows += toward * ((-others.logit() - lead) / toward.square().sum(1))[:, None]


def _random_head(job: Job, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    hidden = torch.randn(job.tokens, job.width, device=device)
    weight = torch.randn(job.vocab, job.width, device=device).mul_(job.spread / math.sqrt(job.width))
    labels = torch.randint(job.vocab, (job.tokens,), device=device)
    if job.zipf:  # The first feature holds the prior. With this exponent, the tail is as heavy as SmolLM2's.
        prior = -1.55 * torch.arange(10, job.vocab + 10, device=device).log()
        hidden[:, 0], weight[:, 0] = 1, prior - prior.mean()
    if job.labels in ("sampled", "reasoning"):
        labels = _sampled_labels(hidden, weight)
    if job.labels == "reasoning":
        for rows, favourites in zip(hidden.split(1024), labels.split(1024)):
            _make_confident(rows, weight, favourites)
        labels = _sampled_labels(hidden, weight)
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
    dtype = torch.float32 if job.fp32_head else job.dtype
    inputs = Inputs(
        rows.to(job.dtype).requires_grad_(job.gradients != "none"),
        None if weight is None else weight.to(job.dtype).to(dtype).requires_grad_(job.gradients == "all"),
        labels,
        torch.randn(len(labels), device=device) / len(labels),
    )
    if job.in_runs:
        inputs.upstream.copy_(inputs.upstream[::512].repeat_interleave(512)[: len(labels)])
    if job.zero_half:
        inputs.upstream[torch.randperm(len(labels), device=device)[: len(labels) // 2]] = 0
    if job.ids:
        ids = torch.randint(job.vocab, (job.tokens, job.ids), device=device)
        if job.shared_ids:
            ids[1:] = ids[0]
        inputs = inputs._replace(ids=ids, id_upstream=torch.randn(ids.shape, device=device) / ids.numel())
    if job.support:  # Distinct columns, spread over the vocabulary from the label on.
        steps = torch.randint(1, job.vocab // job.support, (job.tokens, job.support), device=device)
        inputs = inputs._replace(support=(labels[:, None] + steps.cumsum(1) - steps) % job.vocab)
    if job.tempered:
        inputs = inputs._replace(temperature=torch.rand(job.tokens, device=device) + 0.6)
    if job.rank:
        left, right = (torch.randn(rows, job.rank, device=device) / job.rank**0.25 for rows in (job.tokens, job.vocab))
        inputs = inputs._replace(low_rank=(left.to(job.dtype).requires_grad_(), right.to(job.dtype).requires_grad_()))
    if job.task == "divergence":
        hidden, head, _ = _random_head(job, device)
        inputs = inputs._replace(teacher=(hidden.bfloat16(), head.bfloat16()))
        if job.given_logits:
            inputs = inputs._replace(teacher=None, teacher_logits=hidden.bfloat16() @ head.bfloat16().T)
    return inputs


def floor(inputs: Inputs) -> tuple[str, Callable[[], object]]:
    """The cuBLAS GEMMs that a job cannot avoid, on all of its rows; for logits, a copy of them."""
    rows = inputs.rows.detach()
    if inputs.weight is None:
        copy = torch.empty_like(rows)
        return "floor: a copy", lambda: copy.copy_(rows)
    weight, count = inputs.weight.detach().bfloat16(), 1 + inputs.rows.requires_grad + inputs.weight.requires_grad
    height = len(rows) if len(rows) * len(weight) < 2**31 else 8192
    logits = rows.new_empty(height, len(weight))
    # A GEMM's power draw, and so its speed, depends on its data. This is shaped like a softmax's gradient.
    gradient = torch.randn_like(logits).mul_(2).exp_().mul_(1e-7)

    def gemms() -> None:
        for chunk in rows.split(height):
            torch.mm(chunk, weight.T, out=logits[: len(chunk)])
            if inputs.teacher is not None:
                torch.mm(inputs.teacher[0][: len(chunk)], inputs.teacher[1].T, out=logits[: len(chunk)])
            if count > 1:
                torch.mm(gradient[: len(chunk)], weight)
            if count > 2:
                torch.mm(gradient[: len(chunk)].T, chunk)

    total = count + (inputs.teacher is not None)
    return f"floor: {total} GEMM{'s' * (total > 1)}", gemms
