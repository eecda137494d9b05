"""The divergence and its gradient. `Backend.score_divergence` has the algebra."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.blocks import Block, Mixture, UnscaledLogits
from .._common.targets import targets_in
from .._common.terms import ALIGNED_NATS, SHIFT_ROUNDING, fp16_unit, student_share
from .._common.tiling import row_index, spans
from .._common.token_stats import IGNORED, LOWEST, Stat, Wanted
from .ranks import join
from .slabs import MAX_WORKSPACE, as_column, projected_logits, times_slope, to_unscaled_logits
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
    values: Tensor  # the unscaled logits
    gaps: Tensor  # the logits less their maximum
    probs: Tensor
    rest: Tensor  # [rows, 1]: the normaliser less 1
    totals: Tensor


def _values(model: UnscaledLogits, rows: slice) -> Tensor:
    if model.positions is None:
        return model.values[rows]
    logits = torch.atleast_2d(model.values)
    raw = logits[(*row_index(logits, model.positions[rows].long()), slice(0, model.columns))]
    return to_unscaled_logits(raw.float(), model.transform)


def _softmax(model: UnscaledLogits, rows: slice) -> _Softmax:
    transform, totals = model.transform.of(rows), model.parts.new_empty(Stat.EXP_OFFSET.value, rows.stop - rows.start)
    join(model.parts[:, :, rows], totals, transform, model.wanted)
    mass, values = totals[Stat.MASS, :, None], _values(model, rows)
    gaps = (values - totals[Stat.TOP, :, None].clamp_min(LOWEST)).mul_(as_column(transform.logit_factors))
    rest = torch.where(mass < 1.5, totals[Stat.TAIL, :, None], mass - 1)
    return _Softmax(values, gaps, gaps.exp().div_(mass), rest, totals)


def _sweep(
    student: UnscaledLogits, teacher: UnscaledLogits, rows: slice, beta: float, mixture: Mixture | None
) -> tuple[_Softmax, Tensor, Tensor, Tensor]:
    """Returns the student's softmax, each column's w, where p exceeds q, and the sums of `Backend.sum_divergence`."""
    own, other = _softmax(student, rows), _softmax(teacher, rows)
    gaps, logit_factor = own.gaps - other.gaps, as_column(student.transform.of(rows).logit_factors)
    if student.transform.logit_factor == teacher.transform.logit_factor:
        lead = own.totals[Stat.TOP, :, None] - other.totals[Stat.TOP, :, None]
        direct = (own.values - other.values).sub_(lead).mul_(logit_factor)
        torch.where(lead.abs() * logit_factor < ALIGNED_NATS, direct, gaps, out=gaps)
        del direct
    # The gap is NaN where both models mask the column. A logit of NaN still shows, because it has reached `rest`.
    d = gaps.nan_to_num_(0, math.inf, -math.inf).add_(other.rest.log1p() - own.rest.log1p())
    is_above, leads, p, variation = d > 0, own.probs > 0.75, own.probs, []
    if mixture is not None and mixture.total_variation is not None:
        differences = _kl_terms(other.probs, p, d)[2].abs_()
        variation = [0.5 * differences.sum(1), p.masked_fill(is_above, 0).sum(1), p.masked_fill(~is_above, 0).sum(1)]
    loss, w = _terms(p, other.probs, d, beta)
    sums = torch.stack((loss, w.masked_fill(leads, 0).sum(1), w.masked_fill(~leads, 0).sum(1), *variation))
    return own, w, is_above, sums


def sum_divergence(
    block: Block, student: UnscaledLogits, teacher: UnscaledLogits, beta: float, mixture: Mixture | None, sums: Tensor
) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        sums[:, rows] = _sweep(student, teacher, rows, beta, mixture)[-1]


def _mixed(
    mixture: Mixture, rows: slice, targets: Tensor, own: _Softmax, w: Tensor, is_above: Tensor, variation: list[Tensor]
) -> Tensor:
    """Weights the divergence's gradient `w`, and adds those of the other terms."""
    weight = mixture.divergence[rows, None]
    w = w.mul_(weight).masked_fill_(weight == 0, 0)
    if mixture.total_variation is not None:
        _, below, above = variation
        w += own.probs * torch.where(is_above, below, -above) * mixture.total_variation[rows, None]
    if (hard := mixture.hard_labels) is not None:
        exps = (own.values - hard.exp_offset[rows, None]).mul_(hard.log2_factor).exp2_().mul_(hard.linear[rows, None])
        targets_in(targets, 0, exps.shape[1]).swap(exps, hard.target[rows, None])
        w += exps
    return w


def score_divergence(
    block: Block,
    student: UnscaledLogits,
    teacher: UnscaledLogits,
    beta: float,
    mixture: Mixture | None,
    token_stats: Tensor,
    gradient: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        own, w, is_above, own_sums = _sweep(student, teacher, rows, beta, mixture)
        loss, trailing, leading, *variation = (own_sums if sums is None else sums[:, rows])[:, :, None]
        loss, p, rest = loss - _shift_error(trailing + leading, beta), own.probs, own.rest
        unit, ignored = torch.ones_like(loss), block.targets[rows, None] == IGNORED
        if gradient is not None:
            # Where p is near 1, `w - p * Σw` would cancel. That column gets `w * (1 - p) - p * trailing` instead, in
            # which `trailing` is the sum of w over the other columns.
            w = torch.where(p > 0.75, w * (rest / (1 + rest)) - p * trailing, w - p * (trailing + leading))
            w = w if mixture is None else _mixed(mixture, rows, block.targets[rows], own, w, is_above, variation)
            w = times_slope(w, own.values, student.transform).masked_fill_(ignored, 0)
            if gradient.dtype == torch.float16:
                unit = fp16_unit(w.abs().amax(1, keepdim=True))
            torch.div(w, unit, out=gradient[rows])
        deficit = (own.totals[Stat.MOMENT] / own.totals[Stat.MASS])[:, None]
        entropy, transform = torch.where(loss.isnan(), loss, rest.log1p() + deficit), student.transform.of(rows)
        factor = transform.tempered(transform.grad_factor * student_share(beta)) if mixture is None else 1.0
        scores = {Stat.DIVERGENCE: loss.clamp_min(0), Stat.ENTROPY: entropy, Stat.ROW_SCALE: unit * as_column(factor)}
        for stat, values in (*scores.items(), *zip([Stat.TOTAL_VARIATION], variation)):
            token_stats[stat, rows] = values.masked_fill(ignored, 0)[:, 0]
