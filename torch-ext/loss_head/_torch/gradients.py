"""Backward: blocks of dZ, and the row scales around the GEMMs."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .. import _matmul
from .._primitives import Block, Kept, Logits, Terms, Transform, Upstream, WeightRows, top_tolerance
from .._table import IGNORED, UNDERFLOW
from .._terms import lift_to_top, whole_terms
from .slabs import column_numbers, logits_slabs, projected_levels, row_spans, slab_spans, times_slope


def _combine(exps: Tensor, exponents: Tensor, terms: Terms) -> Tensor:
    """`e^d * (linear + slope * d) + constant`, over both arguments."""
    if terms.linear is not None and terms.slope is not None:
        exps.mul_(exponents.clamp_min_(-UNDERFLOW).mul_(terms.slope[:, None]).add_(terms.linear[:, None]))
    elif terms.linear is not None:
        exps.mul_(terms.linear[:, None])
    return exps if terms.constant is None else exps.add_(terms.constant[:, None])


def _with_target(values: Tensor, columns: Tensor, targets: Tensor, terms: Terms) -> Tensor:
    return torch.where(columns == targets[:, None], 0.0 if terms.target is None else terms.target[:, None], values)


def gradient_of(levels: Tensor, columns: Tensor, targets: Tensor, terms: Terms, transform: Transform) -> Tensor:
    exponents = (levels - terms.ref[:, None]).mul_(transform.gain)
    values = times_slope(_combine(exponents.exp(), exponents, terms), levels, transform)
    return _with_target(values, columns, targets, terms)


def project_gradient(block: Block, terms: Terms, out: Tensor, only: Tensor | None = None) -> None:
    for rows, cols in itertools.product(*slab_spans(len(block.hidden), len(block.weight), block.workspace)):
        if only is not None and only.is_cpu and not only[rows].any():  # Elsewhere, looking would be a sync.
            continue
        levels, columns = projected_levels(block, rows, cols), column_numbers(cols, out.device, block.first)
        out[rows, cols] = gradient_of(levels, columns, block.targets[rows], terms.of(rows), block.transform)


def exps_to_gradient(
    kept: Kept, table: Tensor, transform: Transform, terms: Terms, out: Tensor, workspace: int
) -> None:
    (exps, targets, first), lift = kept, lift_to_top(table, transform)
    for rows, cols in itertools.product(*slab_spans(exps.shape[0], exps.shape[1], workspace)):
        lifted = exps[rows, cols] * lift[rows, None]
        exponents = lifted.log()
        exponents.masked_fill_(exponents > -top_tolerance(exps.dtype), 0)
        values = _combine(lifted, exponents, terms.of(rows))
        out[rows, cols] = _with_target(values, column_numbers(cols, out.device, first), targets[rows], terms.of(rows))


def logits_gradient(logits: Logits, table: Tensor, upstream: Upstream, out: Tensor) -> None:
    terms = whole_terms(table[:, : len(logits.targets)], upstream, logits.vocab, logits.transform)
    for rows, cols, index, levels in logits_slabs(logits):
        targets = logits.targets[rows]
        values = gradient_of(levels, column_numbers(cols, out.device), targets, terms.of(rows), logits.transform)
        values = values.masked_fill_(targets[:, None] == IGNORED, 0).to(out.dtype)
        out[index] = values if out.ndim > 1 else values[0]
    out[..., logits.columns :] = 0


def scale_rows(
    source: Tensor,
    scale: Tensor,
    out: Tensor,
    *,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    plus: WeightRows | None = None,
) -> None:
    for rows in row_spans(len(scale), source.shape[1]):
        values = source[rows if gather is None else gather[rows]].float()
        if plus is not None:
            for entries, columns in zip(plus.entries[rows].T, plus.columns[rows].T):
                inside = columns.clamp(0, len(plus.weight) - 1)
                values = values + torch.where(inside == columns, entries, 0)[:, None] * plus.weight[inside]
        values = torch.where(scale[rows, None] == 0, 0, values * scale[rows, None])
        out[rows if scatter is None else scatter[rows]] = values.to(out.dtype)


def multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    add: bool = False,
    factor: Tensor | None = None,
    scatter: Tensor | None = None,
    count: Tensor | None = None,
) -> None:
    _matmul.multiply(scale_rows, out, a, b, add, factor, scatter)


def skips_rows(weight: Tensor, out: Tensor | None, rows: int, cols: int, add: bool) -> bool:
    """Torch's GEMMs take their sizes from the host, which would have to wait for the count."""
    return False
