"""The divergence and its gradient. `_primitives.Backend.score_divergence` has the algebra."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._primitives import Block, Levels, student_share
from .._table import IGNORED, LOWEST, Row, Wanted, spans
from .._terms import fp16_unit
from .ranks import join
from .slabs import MAX_WORKSPACE, column_numbers, projected_levels, times_slope
from .statistics import merge_slab
from .tokens import new_table

# The most that the temporaries on one entry add up to.
_BYTES_PER_ENTRY = 64


def _polynomial(x: Tensor, coefficients: list[float]) -> Tensor:
    """Lowest power first."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total.mul_(x).add_(coefficient)
    return total


def _kl_terms(own: Tensor, other: Tensor, d: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The terms of KL(own‖other), `own * d` and `other - own`, where `d = log(other / own)`."""
    near, weighted, gap = d.abs() < 0.5, (own * d).masked_fill_(own == 0, 0), other - own
    excess = _polynomial(d, [1 / math.factorial(n) for n in range(2, 8)]).mul_(d).mul_(d).mul_(own)
    return torch.where(near, excess, gap - weighted), weighted, torch.where(near, excess + weighted, gap)


def _mixture_terms(
    own: Tensor, other: Tensor, d: Tensor, own_share: float, other_share: float
) -> tuple[Tensor, Tensor]:
    """The terms of KL(own‖mixture), and `own * log(own / mixture)`, where `d = log(other / own)`."""
    x = d.expm1().mul_(other_share)  # mixture / own - 1
    near, log_excess = x.abs() < 0.125, _polynomial(x, [(-1) ** n / n for n in range(2, 8)]).mul_(x).mul_(x)
    weighted = torch.where(near, log_excess - x, d.exp().mul_(other_share).add_(own_share).log_().neg_()).mul_(own)
    return torch.where(near, log_excess.mul_(own), (other - own).mul_(other_share).add_(weighted)), weighted


def _terms(p: Tensor, q: Tensor, d: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Each row's loss, and each column's w. `d = log(p / q)`."""
    if beta == 0:
        loss, _, w = _kl_terms(q, p, d)
        return loss.sum(1), w
    if beta == 1:
        loss, w, _ = _kl_terms(p, q, -d)
        return loss.sum(1), w.neg_()
    d = d.clamp_(-60, 60)  # Past this the smaller probability is lost in the larger one's rounding.
    teacher = _mixture_terms(q, p, d, beta, 1 - beta)[0].sum(1)
    student, w = _mixture_terms(p, q, -d, 1 - beta, beta)
    return (1 - beta) * student.sum(1) + beta * teacher, w


def _sweep_spans(block: Block, columns: int) -> list[slice]:
    return spans(len(block.targets), max(min(block.workspace, MAX_WORKSPACE) // _BYTES_PER_ENTRY // columns, 1))


def project_levels(block: Block, wanted: Wanted) -> Levels:
    tokens, cols = len(block.hidden), slice(0, len(block.weight))
    levels, table = projected_levels(block, slice(0, tokens), cols), new_table(tokens, block.hidden.device)
    columns, no_targets = column_numbers(cols, levels.device), torch.full_like(block.targets, IGNORED)
    for rows in _sweep_spans(block, cols.stop):
        merge_slab(table[:, rows], levels[rows], columns, no_targets[rows], block.vocab, block.transform.gain, wanted)
    return Levels(levels, table[None], wanted, block.transform)


class _Softmax(NamedTuple):
    gaps: Tensor  # the logits less their maximum
    probs: Tensor
    rest: Tensor  # a column of the normaliser less 1
    totals: Tensor


def _softmax(model: Levels, rows: slice) -> _Softmax:
    gain, totals = model.transform.gain, model.parts.new_empty(Row.REF.value, rows.stop - rows.start)
    join(model.parts[:, :, rows], totals, gain, model.wanted)
    mass = totals[Row.MASS, :, None]
    gaps = (model.values[rows] - totals[Row.TOP, :, None].clamp_min(LOWEST)).mul_(gain)
    return _Softmax(gaps, gaps.exp().div_(mass), torch.where(mass < 1.5, totals[Row.TAIL, :, None], mass - 1), totals)


def _sweep(student: Levels, teacher: Levels, rows: slice, beta: float) -> tuple[_Softmax, Tensor, Tensor]:
    """The student's softmax, each column's w, and the three sums."""
    own, other = _softmax(student, rows), _softmax(teacher, rows)
    d = (own.gaps - other.gaps).masked_fill_(own.gaps == other.gaps, 0).add_(other.rest.log1p() - own.rest.log1p())
    loss, w = _terms(own.probs, other.probs, d, beta)
    leads = own.probs > 0.75
    return own, w, torch.stack((loss, w.masked_fill(leads, 0).sum(1), w.masked_fill(~leads, 0).sum(1)))


def sum_divergence(block: Block, student: Levels, teacher: Levels, beta: float, sums: Tensor) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        sums[:, rows] = _sweep(student, teacher, rows, beta)[2]


def score_divergence(
    block: Block,
    student: Levels,
    teacher: Levels,
    beta: float,
    table: Tensor,
    gradient: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    for rows in _sweep_spans(block, student.values.shape[1]):
        (_, p, rest, totals), w, own_sums = _sweep(student, teacher, rows, beta)
        loss, trailing, leading = (own_sums if sums is None else sums[:, rows])[:, :, None]
        unit, ignored = torch.ones_like(loss), block.targets[rows, None] == IGNORED
        if gradient is not None:
            if beta > 0:
                # For a column with most of the mass, w - p * total would cancel.
                w = torch.where(p > 0.75, w * (rest / (1 + rest)) - p * trailing, w - p * (trailing + leading))
            w = times_slope(w, student.values[rows], student.transform).masked_fill_(ignored, 0)
            if gradient.dtype == torch.float16:
                unit = fp16_unit(w.abs().amax(1, keepdim=True))
            torch.div(w, unit, out=gradient[rows])
        entropy = rest.log1p() + (totals[Row.MOMENT] / totals[Row.MASS])[:, None]
        scale = unit * (student.transform.chain * student_share(beta))
        scores = torch.cat((loss.clamp_min(0), entropy, scale), 1).masked_fill_(ignored, 0)
        table[Row.DIVERGENCE, rows], table[Row.ENTROPY, rows], table[Row.FORMED_SCALE, rows] = scores.T
