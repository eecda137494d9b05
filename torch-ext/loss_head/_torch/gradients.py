"""Makes backward's blocks of dZ, and applies the row scales around its GEMMs."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from .._common import matmul
from .._common import terms as formulas
from .._common.blocks import Block, Gather, Kept, Logits, LossUpstream, Scored, Terms, Upstream, WeightRows
from .._common.options import Transform
from .._common.targets import targets_in
from .._common.terms import lift_to_top, top_tolerance, whole_terms
from .._common.token_stats import IGNORED, UNDERFLOW
from .slabs import as_column, logits_slabs, projected_logits, row_spans, slab_spans, times_factor, times_slope


def _combine(exps: Tensor, exponents: Tensor, terms: Terms) -> Tensor:
    """Returns `e^d * (linear + slope * d) + constant`. It may overwrite both `exps` and `exponents`."""
    if terms.linear is not None and terms.slope is not None:
        exps.mul_(exponents.clamp_min_(-UNDERFLOW).mul_(terms.slope[:, None]).add_(terms.linear[:, None]))
    elif terms.linear is not None:
        exps.mul_(terms.linear[:, None])
    return exps if terms.constant is None else exps.add_(terms.constant[:, None])


def _with_target(values: Tensor, first: int, targets: Tensor, terms: Terms) -> Tensor:
    targets_in(targets, first, values.shape[1]).swap(values, 0.0 if terms.target is None else terms.target[:, None])
    return values


def non_target_gradient(unscaled_logits: Tensor, terms: Terms, transform: Transform) -> Tensor:
    exponents = times_factor(unscaled_logits - terms.exp_offset[:, None], as_column(transform.logit_factors))
    return times_slope(_combine(exponents.exp(), exponents, terms), unscaled_logits, transform)


def row_scale_terms(
    scored: Scored,
    upstream: Upstream | LossUpstream,
    largest: Tensor | None = None,
    kept: Kept | None = None,
    scaled_states: Gather | None = None,
) -> tuple[Terms, Tensor]:
    result, scale = formulas.row_scale_terms(scored, upstream, largest, kept)
    if scaled_states is not None:
        source, positions, out = scaled_states
        scale_rows(source, scale[: len(out)], out, gather=positions)
    return result, scale


def project_gradient(block: Block, terms: Terms, out: Tensor, only: Tensor | None = None) -> None:
    for rows, cols in itertools.product(*slab_spans(len(block.hidden), len(block.weight), block.workspace, out.device)):
        if only is not None and only.is_cpu and not only[rows].any():  # Off the CPU, this test would be a sync.
            continue
        own = terms.of(rows)
        values = non_target_gradient(projected_logits(block, rows, cols), own, block.transform.of(rows))
        out[rows, cols] = _with_target(values, block.first + cols.start, block.targets[rows], own)


def exps_to_gradient(
    kept: Kept, token_stats: Tensor, transform: Transform, terms: Terms, out: Tensor, workspace: int
) -> None:
    (exps, targets, first), lift = kept, lift_to_top(token_stats, transform)
    for rows, cols in itertools.product(*slab_spans(exps.shape[0], exps.shape[1], workspace, out.device)):
        lifted = exps[rows, cols] * lift[rows, None]
        exponents = lifted.log()
        exponents.masked_fill_(exponents > -top_tolerance(exps.dtype), 0)
        values = _combine(lifted, exponents, terms.of(rows))
        out[rows, cols] = _with_target(values, first + cols.start, targets[rows], terms.of(rows))


def logits_gradient(logits: Logits, token_stats: Tensor, upstream: Upstream, out: Tensor) -> None:
    terms = whole_terms(token_stats[:, : len(logits.targets)], upstream, logits.vocab, logits.transform)
    for rows, cols, index, unscaled_logits in logits_slabs(logits):
        targets, own = logits.targets[rows], terms.of(rows)
        values = non_target_gradient(unscaled_logits, own, logits.transform.of(rows))
        values = _with_target(values, cols.start, targets, own)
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
    if scatter is not None and len(scatter) > len(scale):
        out.index_fill_(0, scatter[len(scale) :].long(), 0)


def widen(values: Tensor) -> Tensor:
    return values.float()


def scale_into_fp16(states: Gather, scale: Tensor) -> Tensor:
    largest = torch.linalg.vector_norm(states.source, torch.inf, dim=1)[states.positions]
    factor = formulas.fp16_unit(torch.where(scale == 0, 0, scale.abs() * largest).max())
    scale_rows(states.source, scale / factor, states.out, gather=states.positions)
    return factor


def multiply(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    add: bool = False,
    factor: Tensor | None = None,
    scatter: Tensor | None = None,
    count: Tensor | None = None,
    shares_device: bool = False,
    is_sparse: bool = False,
) -> None:
    matmul.multiply(scale_rows, out, a, b, add, factor, scatter)


def skips_rows(weight: Tensor, exact: tuple[Tensor | None, int, int, bool] | None = None) -> bool:
    """Never skips, because torch's GEMMs take their sizes from the host, which would have to wait for the count."""
    return False
