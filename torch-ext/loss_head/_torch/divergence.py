"""The divergence and its gradient. `_primitives.Backend.score_divergence` has the algebra."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._primitives import Block, student_share
from .._table import IGNORED, UNDERFLOW, Row, spans
from .._terms import fp16_unit
from .slabs import MAX_WORKSPACE, projected_levels, times_slope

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


def _softmax(levels: Tensor, gain: float) -> tuple[Tensor, Tensor, Tensor]:
    """The logits less their maximum, the probabilities, and a column of the normaliser less 1."""
    top, place = levels.max(1, keepdim=True)
    gaps = (levels - top).mul_(gain)
    exps = gaps.exp()
    rest = exps.scatter_(1, place, 0).sum(1, keepdim=True)
    return gaps, exps.scatter_(1, place, 1).div_(1 + rest), rest


def _score_rows(student: Block, own: Tensor, other: Tensor, gain: float, beta: float, out: Tensor | None) -> Tensor:
    """From the two models' levels: the loss, the entropy and the unit of `out`, stacked. `gain` is the teacher's."""
    (gaps, p, rest), (other_gaps, q, other_rest) = _softmax(own, student.transform.gain), _softmax(other, gain)
    entropy = rest.log1p()[:, 0] - (p * gaps.clamp_min(-UNDERFLOW)).sum(1)
    d = (gaps - other_gaps).masked_fill_(gaps == other_gaps, 0).add_(other_rest.log1p() - rest.log1p())
    del gaps, other_gaps
    loss, w = _terms(p, q, d, beta)
    unit = torch.ones_like(loss)
    if out is not None:
        if beta > 0:
            # For a column with most of the mass, w - p * total would cancel.
            leads = p > 0.75
            trailing = w.masked_fill(leads, 0).sum(1, keepdim=True)
            w = torch.where(leads, w * (rest / (1 + rest)) - p * trailing, w - p * w.sum(1, keepdim=True))
        w = times_slope(w, own, student.transform)
        if out.dtype == torch.float16:
            unit = fp16_unit(w.abs().amax(1))
        torch.div(w, unit[:, None], out=out)
    return torch.stack((loss.clamp_min(0), entropy, unit))


def score_divergence(student: Block, teacher: Block, beta: float, table: Tensor, gradient: Tensor | None) -> None:
    whole = slice(0, len(student.hidden)), slice(0, student.vocab)
    own, other = projected_levels(student, *whole), projected_levels(teacher, *whole)
    for rows in spans(len(own), max(min(student.workspace, MAX_WORKSPACE) // _BYTES_PER_ENTRY // student.vocab, 1)):
        out, ignored = None if gradient is None else gradient[rows], student.targets[rows] == IGNORED
        scores = _score_rows(student, own[rows], other[rows], teacher.transform.gain, beta, out).masked_fill_(
            ignored, 0
        )
        table[Row.DIVERGENCE, rows], table[Row.ENTROPY, rows] = scores[:2]
        table[Row.FORMED_SCALE, rows] = scores[2] * (student.transform.chain * student_share(beta))
        if out is not None:
            out.masked_fill_(ignored[:, None], 0)
