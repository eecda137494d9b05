"""Makes backward's blocks of dZ, from a second projection or from the stored E. `Terms` gives the formula."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block, Kept, Terms
from .._common.options import Transform
from .._common.terms import MOST_LIFT_NATS, top_tolerance
from .._common.token_stats import Stat
from .gemm import column_parts
from .intrinsics import fast_log2, narrow
from .launcher import launch
from .numerics import LN2, LOG2E, UNDERFLOW, as_column, split_columns, tempered, times_slope
from .projection import Projection, store_part
from .tiles import choose_tile, rows_per_program

_PASS_ROWS, _PASS_COLS = rows_per_program(4), 1024
_MOST_LIFT_BITS = tl.constexpr(MOST_LIFT_NATS * LOG2E.value)


@triton.jit
def _column(term: tl.tensor, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Loads a per-token term as `[rows, 1]`. Without `rows`, `term` is a value already and is returned as it is."""
    if rows is not None:
        term = tl.load(term + rows, exists, 0.0)[:, None]
    return term


@triton.jit
def _combine(exps: tl.tensor, bits: tl.tensor, terms: tl.tuple, rows: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Returns `e^d * (linear + slope * d) + constant`, where `bits` is `d * log2(e)`."""
    if terms.slope is not None:
        slope = _column(terms.slope, rows, exists) * LN2
        exps *= tl.fma(tl.maximum(bits, -UNDERFLOW), slope, _column(terms.linear, rows, exists))
    elif terms.linear is not None:
        exps *= _column(terms.linear, rows, exists)
    if terms.constant is not None:
        exps += _column(terms.constant, rows, exists)
    return exps


@triton.jit
def _with_target(
    values: tl.tensor, targets: tl.tensor, terms: tl.tuple, rows: tl.tensor, exists: tl.tensor
) -> tl.tensor:
    coarse, fine = split_columns(values.shape[1])
    entries = 0.0 if terms.target is None else _column(terms.target, rows, exists)
    return tl.where(coarse == targets[:, None] - fine, entries, values)


@triton.jit
def non_target_gradient(
    unscaled_logits: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    log2_factor: tl.tensor,
    tanh_scale: tl.tensor,
    terms: tl.tuple,
) -> tl.tensor:
    bits = (unscaled_logits - _column(terms.exp_offset, rows, exists)) * log2_factor
    return times_slope(_combine(tl.exp2(bits), bits, terms, rows, exists), unscaled_logits, tanh_scale)


@triton.jit
def gradient_of(
    unscaled_logits: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    exists: tl.tensor,
    log2_factor: tl.tensor,
    tanh_scale: tl.tensor,
    terms: tl.tuple,
) -> tl.tensor:
    return _with_target(
        non_target_gradient(unscaled_logits, rows, exists, log2_factor, tanh_scale, terms), targets, terms, rows, exists
    )


@triton.jit
def gradient_epilogue(
    unscaled_logits: tl.tensor, place: tl.tuple, out: tl.tensor, transform: tl.tuple, terms: tl.tuple, TILE: tl.tuple
) -> None:
    rows, exists = place.rows, place.in_block
    log2_factor = as_column(tempered(transform.log2_factor, transform, rows, exists), transform)
    values = gradient_of(unscaled_logits, place.targets, rows, exists, log2_factor, transform.tanh_scale, terms)
    parts = column_parts(values, TILE.parts)
    for part in tl.static_range(TILE.parts):
        store_part(out, parts[part], place, part * parts[0].shape[1], TILE)


def project_gradient(block: Block, terms: Terms, out: Tensor, only: Tensor | None = None) -> None:
    redo_tiles = None
    if only is not None:
        height = choose_tile(block.weight).rows
        redo_tiles = torch.nn.functional.pad(only, (0, -len(only) % height)).view(-1, height).any(1).int()
    Projection(block, out).run(gradient_epilogue, terms, redo_tiles)


@triton.jit(do_not_specialize=["first", "rows"])
def exps_to_gradient_kernel(
    exps: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    first: tl.int32,
    stored_offset: tl.tensor,
    transform: tl.tuple,
    terms: tl.tuple,
    rows: tl.int32,
    pitch: tl.int32,
    tolerance: tl.float32,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col_tiles = tl.cdiv(pitch, COLS)
    numbers = tl.program_id(0) // col_tiles * ROWS + tl.arange(0, ROWS)
    col = tl.program_id(0) % col_tiles * COLS
    exists, columns = numbers < rows, col + tl.arange(0, COLS)[None, :]
    offsets, mask = numbers.to(tl.int64)[:, None] * pitch + columns, exists[:, None] & (columns < pitch)

    log2_factor = as_column(tempered(transform.log2_factor, transform, numbers, exists), transform)
    lift = (_column(stored_offset, numbers, exists) - _column(terms.exp_offset, numbers, exists)) * log2_factor
    lifted = tl.load(exps + offsets, mask, 0.0).to(tl.float32) * tl.exp2(tl.minimum(lift, _MOST_LIFT_BITS))
    bits = fast_log2(lifted)
    values = _combine(lifted, tl.where(bits > tolerance * -LOG2E, 0.0, bits), terms, numbers, exists)
    values = _with_target(values, tl.load(targets + numbers, exists, -1) - (first + col), terms, numbers, exists)
    tl.store(out + offsets, narrow(values, out.dtype.element_ty), mask)


def exps_to_gradient(
    kept: Kept, token_stats: Tensor, transform: Transform, terms: Terms, out: Tensor, workspace: int
) -> None:
    rows, pitch = kept.exps.shape[0], kept.exps.stride(0)
    launch(
        exps_to_gradient_kernel,
        math.ceil(rows / _PASS_ROWS) * math.ceil(pitch / _PASS_COLS),
        *(kept.exps, out, kept.targets, kept.first, token_stats[Stat.EXP_OFFSET], transform),
        *(terms, rows, pitch, top_tolerance(kept.exps.dtype)),
        ROWS=_PASS_ROWS,
        COLS=_PASS_COLS,
    )
