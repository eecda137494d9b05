"""Computes what verl's Megatron engine reads from logits, in one call of the kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._megatron.deferred import DeferredLogits
from .._patching.patch import Patch
from .batches import LEAST_TEMPERATURE, refusing_gradient, score_options


class _Student:
    """The logits of a micro-batch. Top-k distillation adds the teacher's ids to the call, so it gets to make it."""

    def __init__(self, logits: DeferredLogits, labels: Tensor, options: dict[str, Any]) -> None:
        self._logits, self._labels, self._options = logits, labels, options
        self.shape = (*labels.shape, logits.layer.output_size_per_partition)
        self.scores: dict[str, Tensor] = {}

    def made_real(self, why: str) -> Tensor:
        """Declines the head's call, and returns the logits divided by the temperature, as verl hands them on."""
        logits, temperature = self._logits.made_real(why), self._options["temperature"]
        return logits / (temperature.T[..., None].to(logits.dtype) if isinstance(temperature, Tensor) else temperature)

    def score(self, **options: Any) -> dict[str, Tensor]:
        """verl's tensors are batch first, and Megatron's hidden states are sequence first."""
        result = self._logits.scores(self._labels.transpose(0, 1), **self._options, **options)
        self.scores = {name: value.transpose(0, 1).contiguous() for name, value in result.items() if value is not None}
        return self.scores


def logits_processor(
    patch: Patch,
    theirs: Callable[..., Any],
    engine: Any,
    logits: Any,
    label: Tensor,
    temperature: Tensor,
    *,
    calculate_sum_pi_squared: bool,
    calculate_entropy: bool,
    distillation_use_topk: bool,
    distillation_only: bool,
    logits_processor_func: Any,
    batch: Any,
    data_format: str,
) -> dict[str, Tensor]:
    """Replaces the engine's `_lm_head_logits_processor`."""
    if not isinstance(logits, DeferredLogits):
        return theirs(
            *(engine, logits, label, temperature),
            calculate_sum_pi_squared=calculate_sum_pi_squared,
            calculate_entropy=calculate_entropy,
            distillation_use_topk=distillation_use_topk,
            distillation_only=distillation_only,
            logits_processor_func=logits_processor_func,
            batch=batch,
            data_format=data_format,
        )
    options = score_options(patch, calculate_entropy, calculate_sum_pi_squared)
    if isinstance(batch["temperature"], Tensor):
        options["temperature"] = temperature.transpose(0, 1).clamp_min(LEAST_TEMPERATURE)
    else:
        options["temperature"] = max(float(batch["temperature"]), LEAST_TEMPERATURE)

    student, results = _Student(logits, label, options), {}
    if distillation_use_topk:
        results.update(logits_processor_func(student_logits=student, data=batch, data_format=data_format))
    scores = student.scores or student.score()
    if calculate_sum_pi_squared:
        results["sum_pi_squared"] = refusing_gradient(scores["log_sum_sq_probs"].exp())
    if calculate_entropy:
        results["entropy"] = scores["entropy"]
    if not distillation_only:
        results["log_probs"] = scores["logprobs"]
    return results


def top_k_divergence(
    patch: Patch,
    theirs: Callable[..., Any],
    vp_logits: Any,
    target_topk_logps: Tensor,
    target_topk_indices: Tensor,
    log_prob_min_clamp: float | None,
) -> tuple[Tensor, ...]:
    """Replaces verl's KL(teacher‖student) over the teacher's top k. Only the first result has a gradient.

    The others are the student's and the teacher's mass on those ids, how many of the ids are among the student's own
    top k, and the mean of the negated terms of the KL at the ids that are.
    """
    if not isinstance(vp_logits, _Student):
        return theirs(vp_logits, target_topk_logps, target_topk_indices, log_prob_min_clamp)
    scores = vp_logits.score(ids=target_topk_indices.transpose(0, 1), top_k=target_topk_indices.shape[-1])
    student, teacher = scores["id_logprobs"], target_topk_logps.detach()
    if log_prob_min_clamp is not None:
        student, teacher = student.clamp_min(log_prob_min_clamp), teacher.clamp_min(log_prob_min_clamp)
    weights = teacher.float().exp()
    terms = weights * (teacher - student)
    in_both = (target_topk_indices[..., None] == scores["top_ids"][..., None, :]).any(-1)
    count = in_both.sum(-1)
    advantage = -terms.detach().where(in_both, 0).sum(-1) / count.clamp_min(1)
    return terms.sum(-1), student.detach().exp().sum(-1), weights.sum(-1), count, advantage
