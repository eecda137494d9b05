"""The divergence and its gradient. `Backend.score_divergence` has the algebra."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.blocks import Block, UnscaledLogits
from .._common.terms import ALIGNED_NATS, SHIFT_ROUNDING, fp16_unit, student_share
from .._common.tiling import spans
from .._common.token_stats import IGNORED, LOWEST, Stat, Wanted
from .ranks import join
from .slabs import MAX_WORKSPACE, as_column, projected_logits, times_slope
from .statistics import merge_slab
from .tokens import new_token_stats

# A sweep's temporaries take at most this many bytes for each logit.
_BYTES_PER_ENTRY = 64


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    """Evaluates the polynomial in `x` whose `coefficients` start with the lowest power."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total.mul_(x).add_(coefficient)
    return total


def _kl_terms(own: Tensor, other: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns three values: the terms of KL(own‖other), `own * d` and `other - own`. Here `d = log(other / own)`."""
    near, weighted, gap = d.abs() < 0.5, (own * d).masked_fill_(own == 0, 0), other - own
    excess = _polynomial(d, [1 / math.factorial(n) for n in range(2, 8)]).mul_(d).mul_(d).mul_(own)
    return torch.where(near, excess, gap - weighted), weighted, torch.where(near, excess + weighted, gap)


def _mixture_terms(
    own: Tensor, other: Tensor, d: Tensor, own_share: float, other_share: float
) -> tuple[Tensor, Tensor]:
    """Returns the terms of KL(own‖mixture), and `own * log(own / mixture)`. Here `d = log(other / own)`."""
    x = d.expm1().mul_(other_share)  # mixture / own - 1
    near, log_excess = x.abs() < 0.125, _polynomial(x, [(-1) ** n / n for n in range(2, 8)]).mul_(x).mul_(x)
    weighted = torch.where(near, log_excess - x, d.exp().mul_(other_share).add_(own_share).log_().neg_()).mul_(own)
    return torch.where(near, log_excess.mul_(own), (other - own).mul_(other_share).add_(weighted)), weighted


def _terms(p: Tensor, q: Tensor, d: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and each column's w. Here `d = log(p / q)`."""
    if beta == 0:
        loss, _, w = _kl_terms(q, p, d)
        return loss.sum(1), w
    if beta == 1:
        loss, w, _ = _kl_terms(p, q, -d)
        return loss.sum(1), w.neg_()
    d = d.clamp_(-60, 60)  # Beyond a ratio of e^60, the smaller probability is lost in the larger one's rounding.
    teacher = _mixture_terms(q, p, d, beta, 1 - beta)[0].sum(1)
    student, w = _mixture_terms(p, q, -d, 1 - beta, beta)
    return (1 - beta) * student.sum(1) + beta * teacher, w


def _shift_error(total: Tensor, beta: float) -> Tensor:
    """Returns what each row's loss has gained from an error that all its d share. `total` is the row's Σw."""
    error, curvature = (total, 1.0) if beta in (0, 1) else (total / beta, beta * (1 - beta))
    return torch.where(error.abs() < SHIFT_ROUNDING, 0.5 * curvature * error.square(), 0)


def _sweep_spans(block: Block, columns: int) -> list[slice]:
    return spans(len(block.targets), max(min(block.workspace, MAX_WORKSPACE) // _BYTES_PER_ENTRY // columns, 1))


def project_logits(block: Block, wanted: Wanted) -> UnscaledLogits:
    tokens, cols = len(block.hidden), slice(0, len(block.weight))
    unscaled_logits, token_stats = (
        projected_logits(block, slice(0, tokens), cols),
        new_token_stats(tokens, block.hidden.device),
    )
    no_targets = torch.full_like(block.targets, IGNORED)
    for rows in _sweep_spans(block, cols.stop):
        merge_slab(
            token_stats[:, rows],
            unscaled_logits[rows],
            0,
            no_targets[rows],
            block.vocab,
            block.transform.of(rows).logit_factors,
            wanted,
            overwrites=False,
        )
    return UnscaledLogits(unscaled_logits, token_stats[None], wanted, block.transform)


class _Softmax(NamedTuple):
    gaps: Tensor  # the logits less their maximum
    probs: Tensor
    rest: Tensor  # [rows, 1]: the normaliser less 1
    totals: Tensor


def _softmax(model: UnscaledLogits, rows: slice) -> _Softmax:
    transform, totals = model.transform.of(rows), model.parts.new_empty(Stat.EXP_OFFSET.value, rows.stop - rows.start)
    join(model.parts[:, :, rows], totals, transform, model.wanted)
    mass = totals[Stat.MASS, :, None]
    gaps = (model.values[rows] - totals[Stat.TOP, :, None].clamp_min(LOWEST)).mul_(as_column(transform.logit_factors))
    return _Softmax(gaps, gaps.exp().div_(mass), torch.where(mass < 1.5, totals[Stat.TAIL, :, None], mass - 1), totals)


def _sweep(
    student: UnscaledLogits, teacher: UnscaledLogits, rows: slice, beta: float
) -> tuple[_Softmax, Tensor, Tensor]:
    """Returns the student's softmax, each column's w, and the three sums of `Backend.sum_divergence`."""
    own, other = _softmax(student, rows), _softmax(teacher, rows)
    gaps, logit_factor = own.gaps - other.gaps, as_column(student.transform.of(rows).logit_factors)
    if student.transform.logit_factor == teacher.transform.logit_factor:
        lead = own.totals[Stat.TOP, :, None] - other.totals[Stat.TOP, :, None]
        direct = (student.values[rows] - teacher.values[rows]).sub_(lead).mul_(logit_factor)
        torch.where(lead.abs() * logit_factor < ALIGNED_NATS, direct, gaps, out=gaps)
        del direct
    # The gap is NaN where both models mask the column. A logit of NaN still shows, because it has reached `rest`.
    d = gaps.nan_to_num_(0, math.inf, -math.inf).add_(other.rest.log1p() - own.rest.log1p())
    loss, w = _terms(own.probs, other.probs, d, beta)
    leads = own.probs > 0.75
    return own, w, torch.stack((loss, w.masked_fill(leads, 0).sum(1), w.masked_fill(~leads, 0).sum(1)))


def sum_divergence(block: Block, student: UnscaledLogits, teacher: UnscaledLogits, beta: float, sums: Tensor) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        sums[:, rows] = _sweep(student, teacher, rows, beta)[2]


def score_divergence(
    block: Block,
    student: UnscaledLogits,
    teacher: UnscaledLogits,
    beta: float,
    token_stats: Tensor,
    gradient: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        (_, p, rest, totals), w, own_sums = _sweep(student, teacher, rows, beta)
        loss, trailing, leading = (own_sums if sums is None else sums[:, rows])[:, :, None]
        loss = loss - _shift_error(trailing + leading, beta)
        unit, ignored = torch.ones_like(loss), block.targets[rows, None] == IGNORED
        if gradient is not None:
            # Where p is near 1, `w - p * Σw` would cancel. That column gets `w * (1 - p) - p * trailing` instead, in
            # which `trailing` is the sum of w over the other columns.
            w = torch.where(p > 0.75, w * (rest / (1 + rest)) - p * trailing, w - p * (trailing + leading))
            w = times_slope(w, student.values[rows], student.transform).masked_fill_(ignored, 0)
            if gradient.dtype == torch.float16:
                unit = fp16_unit(w.abs().amax(1, keepdim=True))
            torch.div(w, unit, out=gradient[rows])
        entropy = torch.where(loss.isnan(), loss, rest.log1p() + (totals[Stat.MOMENT] / totals[Stat.MASS])[:, None])
        transform = student.transform.of(rows)
        scale = unit * as_column(transform.tempered(transform.grad_factor * student_share(beta)))
        scores = torch.cat((loss.clamp_min(0), entropy, scale), 1).masked_fill_(ignored, 0)
        token_stats[Stat.DIVERGENCE, rows], token_stats[Stat.ENTROPY, rows], token_stats[Stat.ROW_SCALE, rows] = (
            scores.T
        )
