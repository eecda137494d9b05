"""The divergence: two projections that store FP32 levels with their totals, then a kernel that sweeps each row.

Per-token values are columns, `[ROWS, 1]`. Programs past the last token repeat it, and store nothing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._plan import col_pitch
from .._primitives import Block, Levels, student_share
from .._table import Wanted
from .divergence_terms import FORWARD_KL, MIXTURE, REVERSE_KL, divergence_terms
from .gemm import column_parts
from .intrinsics import narrow, opaque
from .layout import DIVERGENCE, ENTROPY, FORMED_SCALE, IGNORED
from .merge import new_sinks, store_partials
from .numerics import LEAST_SIZE, LOG2E, LOWEST, NEG_INF, fp16_unit, log1p, row_sums, split_columns, times_slope
from .projection import Projection, store_part
from .tiles import constant, launch, rows_per_program
from .totals import add, beside_top, empty, load_totals, merge, rebase, summarise

_COLS, _WARPS = 1024, 8
_TILES = tl.constexpr(256)


class _Projected(NamedTuple):
    levels: Tensor  # [rows, pitch]
    parts: Tensor
    part_pitch: int
    pitch: int
    sets: int
    gain: float
    wanted: tl.constexpr


class _Softmax(NamedTuple):
    """A model's rows inside the kernel."""

    levels: tl.tensor  # where each starts
    top: tl.tensor
    gain: tl.tensor
    top_prob: tl.tensor
    rest: tl.tensor  # the normaliser about `top`, less 1
    moment: tl.tensor


class _Sweep(NamedTuple):
    """What stays the same along a row."""

    student: _Softmax
    teacher: _Softmax
    shift: tl.tensor  # log(p / q) where both are at their tops
    shares: tl.tuple
    scored: tl.tensor
    pitch: tl.tensor


@triton.jit
def _levels_epilogue(
    levels: tl.tensor,
    place: tl.tuple,
    out: tl.tensor,
    gain: tl.tensor,
    squash: tl.tensor,
    sinks: tl.tuple,
    TILE: tl.tuple,
) -> None:
    if place.width < TILE.cols:
        coarse, fine = split_columns(TILE.cols)
        levels = tl.where(coarse < place.width - fine, levels, NEG_INF)
    top = tl.max(levels, 1)
    parts, totals = column_parts(levels, TILE.parts), empty(top)
    for part in tl.static_range(TILE.parts):
        # The branch keeps the next store behind this part's arithmetic, during which this part drains.
        if True if part == 0 else place.width > part * parts[0].shape[1]:
            store_part(out, parts[part], place, part * parts[0].shape[1], TILE)
            totals = add(totals, summarise(parts[part], top, None, gain, None, sinks.wanted)[0])
    store_partials(sinks, place, totals, TILE)


def project_levels(block: Block, wanted: Wanted) -> Levels:
    levels = block.hidden.new_empty(len(block.hidden), col_pitch(len(block.weight)), dtype=torch.float32)
    sinks = new_sinks(block, None, wanted)
    Projection(block, levels).run(_levels_epilogue, sinks)
    return Levels(levels, sinks.partials, wanted, block.transform)


@triton.jit
def _softmax(model: tl.tuple, numbers: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """Merges the tiles' totals, or the ranks'. A row is always projected whole, so they can be summed side by side."""
    gain = model.gain * LOG2E
    totals = empty(tl.full((numbers.shape[0], _TILES), NEG_INF, tl.float32))
    for start in range(0, model.sets, _TILES):
        tiles = start + tl.arange(0, _TILES)[None, :]
        parts = model.parts + tiles.to(tl.int64) * model.part_pitch + numbers
        totals = merge(totals, load_totals(parts, model.pitch, tiles < model.sets, model.wanted), gain, model.wanted)
    top = tl.maximum(tl.max(totals[0], 1), LOWEST)[:, None]
    totals = rebase(totals, top, gain, model.wanted)
    mass, moment, tail = row_sums(totals[1])[:, None], row_sums(totals[2])[:, None], row_sums(totals[3])[:, None]
    # Triton 3.6 fails while trying to compute these again in each sweep's layout, unless it cannot see their source.
    top, top_prob, rest = opaque(top), opaque(1.0 / mass), opaque(beside_top(mass, tail))
    return _Softmax(model.levels + numbers * pitch, top, model.gain, top_prob, rest, moment)


@triton.jit
def _sweep_step(sweep: tl.tuple, columns: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """These columns' terms of the loss, their w, their p and the student's levels."""
    student, teacher, shift, shares, scored, pitch = sweep
    # The projection has written -inf into the padding.
    inside = scored & (columns < pitch)
    levels = tl.load(student.levels + columns, inside, NEG_INF)
    own = (levels - student.top) * student.gain
    other = (tl.load(teacher.levels + columns, inside, NEG_INF) - teacher.top) * teacher.gain
    p, q = tl.exp2(own * LOG2E) * student.top_prob, tl.exp2(other * LOG2E) * teacher.top_prob
    loss, w = divergence_terms(p, q, tl.where(own == other, 0.0, own - other) + shift, shares, KIND)
    return loss, w, p, levels


@triton.jit
def _gradient(
    w: tl.tensor, p: tl.tensor, levels: tl.tensor, centre: tl.tuple, squash: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND != FORWARD_KL:
        total, trailing, others_prob = centre
        # For a column with most of the mass, w - p * total would cancel.
        w = tl.where(p > 0.75, w * others_prob - p * trailing, tl.fma(p, -total, w))
    return times_slope(w, tl.maximum(levels, -1.0), squash)


@triton.jit
def _store(out: tl.tuple, columns: tl.tensor, values: tl.tensor, sweep: tl.tuple) -> None:
    gradient, exists = out
    values = narrow(tl.where(sweep.scored, values, 0.0), gradient.dtype.element_ty)
    tl.store(gradient + columns, values, exists & (columns < sweep.pitch))


@triton.jit(do_not_specialize=["rows", "first_row", "table", "targets"])
def divergence_kernel(
    student_rows: tl.tuple,
    teacher_rows: tl.tuple,
    gradient: tl.tensor,
    pitch: tl.int32,
    table: tl.tensor,
    table_pitch: tl.int64,
    sums: tl.tensor,
    sums_pitch: tl.int64,
    targets: tl.tensor,
    count: tl.tensor,
    rows: tl.int32,
    first_row: tl.int32,
    shares: tl.tuple,
    factor: tl.float32,
    squash: tl.tensor,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Without a table it only writes `sums`. With both it reads them, in place of the first sweep."""
    numbers, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    active = tl.minimum(rows, tl.load(count) - first_row)
    exists, steps = numbers < active, tl.where(tl.program_id(0) * ROWS < active, tl.cdiv(pitch, COLS), 0)
    numbers = tl.minimum(numbers, rows - 1).to(tl.int64)
    scored = exists & (tl.load(targets + numbers) != IGNORED)
    student, teacher = _softmax(student_rows, numbers, pitch), _softmax(teacher_rows, numbers, pitch)
    sweep = _Sweep(student, teacher, log1p(teacher.rest) - log1p(student.rest), shares, scored, pitch)
    # Forward KL's gradient needs no sum, so unless fp16 needs a scale it is written in the first sweep.
    FP16: tl.constexpr = False if gradient is None else gradient.dtype.element_ty == tl.float16
    AT_ONCE: tl.constexpr = gradient is not None and KIND == FORWARD_KL and not FP16 and sums is None
    if gradient is not None:
        out = (gradient + numbers * pitch, exists)

    if sums is None or table is None:
        losses = tl.zeros((ROWS, COLS), tl.float32)
        leading, trailing = losses, losses
        for step in range(steps):
            loss, w, p, levels = _sweep_step(sweep, step * COLS + lanes, KIND)
            losses += loss
            leading += tl.where(p > 0.75, w, 0.0)
            trailing += tl.where(p > 0.75, 0.0, w)
            if AT_ONCE:
                _store(out, step * COLS + lanes, _gradient(w, p, levels, None, squash, KIND), sweep)
        divergence, behind, ahead = row_sums(losses)[:, None], row_sums(trailing)[:, None], row_sums(leading)[:, None]
    else:
        sums += numbers
        divergence, behind, ahead = tl.load(sums), tl.load(sums + sums_pitch), tl.load(sums + 2 * sums_pitch)
    centre = (behind + ahead, behind, student.rest * student.top_prob)

    unit = tl.full((ROWS, 1), 1.0, tl.float32)
    if FP16:
        sizes = tl.full((ROWS, COLS), LEAST_SIZE, tl.float32)
        for step in range(steps):
            _loss, w, p, levels = _sweep_step(sweep, step * COLS + lanes, KIND)
            sizes = tl.maximum(sizes, tl.abs(_gradient(w, p, levels, centre, squash, KIND)))
        unit = fp16_unit(tl.max(sizes, 1)[:, None])
    if gradient is not None and not AT_ONCE:
        for step in range(steps):
            columns = (steps - 1 - step) * COLS + lanes  # Backwards: the end of the row may still be in L2.
            _loss, w, p, levels = _sweep_step(sweep, columns, KIND)
            _store(out, columns, _gradient(w, p, levels, centre, squash, KIND) * (1.0 / unit), sweep)

    if table is None:
        tl.store(sums + numbers, divergence, scored)
        tl.store(sums + numbers + sums_pitch, behind, scored)
        tl.store(sums + numbers + 2 * sums_pitch, ahead, scored)
    else:
        table += numbers
        tl.store(table + DIVERGENCE * table_pitch, tl.where(divergence < 0, 0.0, divergence), scored)
        tl.store(table + ENTROPY * table_pitch, log1p(student.rest) + student.moment * student.top_prob, scored)
        tl.store(table + FORMED_SCALE * table_pitch, unit * factor, scored)


def _projected(model: Levels) -> _Projected:
    values, parts, wanted, transform = model
    pitches = parts.stride(0), parts.stride(1)
    return _Projected(values, parts, *pitches, len(parts), transform.gain, constant(wanted.value))


def _with_pitch(values: Tensor | None) -> tuple[Any, int]:
    return values, 0 if values is None else values.stride(0)


def score_divergence(
    block: Block,
    student: Levels,
    teacher: Levels,
    beta: float,
    table: Tensor | None,
    gradient: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    kind = FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else MIXTURE
    (rows, pitch), height = student.values.shape, rows_per_program(1)
    launch(
        divergence_kernel,
        math.ceil(rows / height),
        *(_projected(student), _projected(teacher), gradient, pitch, *_with_pitch(table), *_with_pitch(sums)),
        *(block.targets, block.device_count, rows, block.first_row, (1 - beta, beta)),
        *(student.transform.chain * student_share(beta), student.transform.squash),
        KIND=constant(kind.value),
        ROWS=height,
        COLS=_COLS,
        num_warps=_WARPS,
    )


def sum_divergence(block: Block, student: Levels, teacher: Levels, beta: float, sums: Tensor) -> None:
    score_divergence(block, student, teacher, beta, None, None, sums)
