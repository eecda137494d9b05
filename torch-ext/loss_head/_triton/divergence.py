"""The divergence: two projections store FP32 unscaled logits and their totals, then a kernel sweeps each row.

Per-token values have the shape `[ROWS, 1]`. Rows past the last token repeat it, and store nothing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Block, Mixture, UnscaledLogits
from .._common.options import Transform
from .._common.terms import student_share
from .._common.tiling import col_pitch
from .._common.token_stats import Wanted
from .divergence_terms import (
    ALIGNED_NATS,
    FORWARD_KL,
    MIXTURE,
    REVERSE_KL,
    divergence_terms,
    probability_gap,
    shift_error,
)
from .gemm import column_parts
from .intrinsics import narrow, opaque
from .launcher import launch
from .layout import DIVERGENCE, ENTROPY, IGNORED, ROW_SCALE, TOTAL_VARIATION
from .merge import new_epilogue_outputs, store_partials
from .numerics import (
    LEAST_SIZE,
    LOG2E,
    LOWEST,
    NEG_INF,
    as_column,
    fp16_unit,
    log1p,
    row_sums,
    split_columns,
    tempered,
    times_slope,
    to_unscaled_logits,
)
from .projection import Projection, store_part
from .strided import rows_of
from .tiles import constant, rows_per_program
from .totals import add, beside_top, empty, load_totals, merge, rebase, summarise

_COLS, _WARPS = 1024, 8
_TILES = tl.constexpr(256)
# Triton 3.6 cannot compare a tuple with None if it holds None, so the kernel always gets this record.
_NO_MIXTURE = Mixture._make([None] * len(Mixture._fields))
_VISIBLE_IN_BF16 = tl.constexpr(2.0**-10)


class _Projected(NamedTuple):
    base: Tensor  # These are the unscaled logits that a projection has stored, or raw ones of the caller's.
    # Only the caller's logits have `starts`, and their fields address them as those of `Rows` do. Triton 3.6
    # loses a constant that lies in a nested record.
    starts: Tensor | None
    step: int
    unit: tl.constexpr
    columns: int
    parts: Tensor
    part_pitch: int
    pitch: int
    sets: int
    transform: Transform
    wanted: tl.constexpr


class _Softmax(NamedTuple):
    """One model's softmax over a program's rows."""

    unscaled_logits: tl.tensor  # a pointer to the start of each row
    top: tl.tensor
    logit_factor: tl.tensor
    top_prob: tl.tensor
    rest: tl.tensor  # the normaliser about `top`, less 1
    moment: tl.tensor


class _Sweep(NamedTuple):
    """The values that stay the same while a program sweeps along its rows."""

    student: _Softmax
    teacher: _Softmax
    shift: tl.tensor  # log(p / q) where both are at their tops
    aligned: tl.tensor  # whether the two models' logits are subtracted before their tops are
    shares: tl.tuple
    scored: tl.tensor
    pitch: tl.tensor


class _Columns(NamedTuple):
    """One step of a sweep."""

    numbers: tl.tensor
    unscaled_logits: tl.tensor
    p: tl.tensor
    q: tl.tensor
    d: tl.tensor  # log(p / q)
    w: tl.tensor


@triton.jit
def _logits_epilogue(
    unscaled_logits: tl.tensor, place: tl.tuple, out: tl.tensor, transform: tl.tuple, outputs: tl.tuple, TILE: tl.tuple
) -> None:
    if place.width < TILE.cols:
        coarse, fine = split_columns(TILE.cols)
        unscaled_logits = tl.where(coarse < place.width - fine, unscaled_logits, NEG_INF)
    top = tl.max(unscaled_logits, 1)
    parts, totals = column_parts(unscaled_logits, TILE.parts), empty(top)
    log2_factor = as_column(tempered(transform.log2_factor, transform, place.rows, place.in_block), transform)
    for part in tl.static_range(TILE.parts):
        # The branch stops the compiler from moving this part's store ahead of the previous part's arithmetic. The
        # previous store drains to memory during that arithmetic.
        if True if part == 0 else place.width > part * parts[0].shape[1]:
            store_part(out, parts[part], place, part * parts[0].shape[1], TILE)
            totals = add(totals, summarise(parts[part], top, None, log2_factor, None, outputs.wanted)[0])
    store_partials(outputs, place, totals, TILE)


def project_logits(block: Block, wanted: Wanted) -> UnscaledLogits:
    unscaled_logits = block.hidden.new_empty(len(block.hidden), col_pitch(len(block.weight)), dtype=torch.float32)
    projection = Projection(block, unscaled_logits)
    outputs = new_epilogue_outputs(block, projection.tile, None, wanted)
    projection.run(_logits_epilogue, outputs)
    return UnscaledLogits(unscaled_logits, outputs.partials, wanted, block.transform)


@triton.jit
def _softmax(model: tl.tuple, numbers: tl.tensor, pitch: tl.tensor) -> tl.tuple:
    """Merges the tiles' totals, or the ranks'. No budget cuts a row here, so they can be summed in parallel."""
    logit_factor = tempered(model.transform.logit_factor, model.transform, numbers, None)
    log2_factor = tempered(model.transform.logit_factor * LOG2E, model.transform, numbers, None)
    totals = empty(tl.full((numbers.shape[0], _TILES), NEG_INF, tl.float32))
    for start in range(0, model.sets, _TILES):
        tiles = start + tl.arange(0, _TILES)[None, :]
        parts = model.parts + tiles.to(tl.int64) * model.part_pitch + numbers
        totals = merge(
            totals, load_totals(parts, model.pitch, tiles < model.sets, model.wanted), log2_factor, model.wanted
        )
    top = tl.maximum(tl.max(totals[0], 1), LOWEST)[:, None]
    totals = rebase(totals, top, log2_factor, model.wanted)
    mass, moment, tail = row_sums(totals[1])[:, None], row_sums(totals[2])[:, None], row_sums(totals[3])[:, None]
    # Triton 3.6 fails while trying to compute these again in each sweep's layout, unless it cannot see their source.
    top, top_prob, rest = opaque(top), opaque(1.0 / mass), opaque(beside_top(mass, tail))
    starts = model.base + (numbers * pitch if model.starts is None else tl.load(model.starts + numbers) * model.unit)
    return _Softmax(starts, top, logit_factor, top_prob, rest, moment)


@triton.jit
def _sweep_step(sweep: tl.tuple, teacher_rows: tl.tuple, columns: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """Returns these columns' terms of the loss, and their `_Columns`. The compiler drops what a sweep does not use."""
    student, teacher, shift, aligned, shares, scored, pitch = sweep
    # The projection has written -inf into the padding.
    inside = scored & (columns < pitch)
    unscaled_logits = tl.load(student.unscaled_logits + columns, inside, NEG_INF)
    if teacher_rows.starts is None:
        teacher_logits = tl.load(teacher.unscaled_logits + columns, inside, NEG_INF)
    else:
        inside = scored & (columns < teacher_rows.columns)
        raw = tl.load(teacher.unscaled_logits + columns.to(tl.int64) * teacher_rows.step, inside, 0.0)
        teacher_logits = to_unscaled_logits(raw.to(tl.float32), teacher_rows.transform.tanh_scale)
        teacher_logits = tl.where(inside, teacher_logits, NEG_INF)
    own = (unscaled_logits - student.top) * student.logit_factor
    other = (teacher_logits - teacher.top) * teacher.logit_factor
    p, q = tl.exp2(own * LOG2E) * student.top_prob, tl.exp2(other * LOG2E) * teacher.top_prob
    direct = (unscaled_logits - teacher_logits - (student.top - teacher.top)) * student.logit_factor
    gap = tl.where(aligned, direct, own - other)
    # The gap is NaN where both models mask the column. A logit of NaN still shows, because it has reached `shift`.
    d = tl.where(gap == gap, gap, 0.0) + shift
    loss, w = divergence_terms(p, q, d, shares, KIND)
    return loss, _Columns(columns, unscaled_logits, p, q, d, w)


@triton.jit
def _gradient(step: tl.tuple, centre: tl.tuple, mixture: tl.tuple, rows: tl.tuple, transform: tl.tuple) -> tl.tensor:
    """`rows` has the tokens' numbers, their targets, and the student's mass where p is at most q and elsewhere."""
    w, p = step.w, step.p
    if centre is not None:
        total, trailing, others_prob = centre
        # Where p is near 1, `w - p * Σw` would cancel. That column gets `w * (1 - p) - p * trailing` instead, in which
        # `trailing` is the sum of w over the other columns.
        w = tl.where(p > 0.75, w * others_prob - p * trailing, tl.fma(p, -total, w))
    if mixture.divergence is not None:
        numbers, target, below, above = rows
        weight = tl.load(mixture.divergence + numbers)
        w = tl.where(weight == 0, 0.0, w * weight)
        if mixture.total_variation is not None:
            weight = tl.load(mixture.total_variation + numbers)
            w = tl.fma(p, tl.where(step.d > 0, below * weight, above * -weight), w)
        if mixture.hard_labels is not None:
            hard = mixture.hard_labels
            exps = tl.exp2((step.unscaled_logits - tl.load(hard.exp_offset + numbers)) * hard.log2_factor)
            w += tl.where(step.numbers == target, tl.load(hard.target + numbers), exps * tl.load(hard.linear + numbers))
    return times_slope(w, tl.maximum(step.unscaled_logits, -1.0), transform.tanh_scale)


@triton.jit
def _store(out: tl.tuple, columns: tl.tensor, values: tl.tensor, sweep: tl.tuple) -> None:
    gradient, exists = out
    values = narrow(tl.where(sweep.scored, values, 0.0), gradient.dtype.element_ty)
    tl.store(gradient + columns, values, exists & (columns < sweep.pitch))


@triton.jit(do_not_specialize=["rows", "first_row", "token_stats", "targets"])
def divergence_kernel(
    student_rows: tl.tuple,
    teacher_rows: tl.tuple,
    mixture: tl.tuple,
    gradient: tl.tensor,
    pitch: tl.int32,
    token_stats: tl.tensor,
    stats_pitch: tl.int64,
    sums: tl.tensor,
    sums_pitch: tl.int64,
    targets: tl.tensor,
    count: tl.tensor,
    rows: tl.int32,
    first_row: tl.int32,
    shares: tl.tuple,
    factor: tl.float32,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Without `token_stats`, this only writes `sums`. With both, it reads `sums` in place of the first sweep."""
    numbers, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    active = tl.minimum(rows, tl.load(count) - first_row)
    exists, steps = numbers < active, tl.where(tl.program_id(0) * ROWS < active, tl.cdiv(pitch, COLS), 0)
    numbers = tl.minimum(numbers, rows - 1).to(tl.int64)
    target = tl.load(targets + numbers)
    scored = exists & (target != IGNORED)
    student, teacher = _softmax(student_rows, numbers, pitch), _softmax(teacher_rows, numbers, pitch)
    aligned = tl.abs(student.top - teacher.top) * student.logit_factor < ALIGNED_NATS
    aligned &= student_rows.transform.logit_factor == teacher_rows.transform.logit_factor
    sweep = _Sweep(student, teacher, log1p(teacher.rest) - log1p(student.rest), aligned, shares, scored, pitch)
    # Forward KL's Σw is only a rounding error, which a bf16 gradient seldom shows. So the first sweep writes that one.
    FP16: tl.constexpr = False if gradient is None else gradient.dtype.element_ty == tl.float16
    BF16: tl.constexpr = False if gradient is None else gradient.dtype.element_ty == tl.bfloat16
    VARIATION: tl.constexpr = mixture.total_variation is not None
    AT_ONCE: tl.constexpr = BF16 and KIND == FORWARD_KL and sums is None and not VARIATION
    if gradient is not None:
        out = (gradient + numbers * pitch, exists)

    variation = tl.zeros((ROWS, 1), tl.float32)
    below, above = variation, variation
    if sums is None or token_stats is None:
        losses = tl.zeros((ROWS, COLS), tl.float32)
        leading, trailing, magnitudes, gaps, lower, higher = losses, losses, losses, losses, losses, losses
        for number in range(steps):
            loss, step = _sweep_step(sweep, teacher_rows, number * COLS + lanes, KIND)
            losses += loss
            leading += tl.where(step.p > 0.75, step.w, 0.0)
            trailing += tl.where(step.p > 0.75, 0.0, step.w)
            if VARIATION:
                gaps += tl.abs(probability_gap(step.p, step.q, step.d))
                lower += tl.where(step.d > 0, 0.0, step.p)
                higher += tl.where(step.d > 0, step.p, 0.0)
            if AT_ONCE:
                magnitudes += tl.abs(step.w)
                values = _gradient(step, None, mixture, (numbers, target, below, above), student_rows.transform)
                _store(out, step.numbers, values, sweep)
        divergence, behind, ahead = row_sums(losses)[:, None], row_sums(trailing)[:, None], row_sums(leading)[:, None]
        if VARIATION:
            variation, below, above = 0.5 * row_sums(gaps)[:, None], row_sums(lower)[:, None], row_sums(higher)[:, None]
    else:
        sums += numbers
        divergence, behind, ahead = tl.load(sums), tl.load(sums + sums_pitch), tl.load(sums + 2 * sums_pitch)
        if VARIATION:
            variation = tl.load(sums + 3 * sums_pitch)
            below, above = tl.load(sums + 4 * sums_pitch), tl.load(sums + 5 * sums_pitch)
    own_rows = (numbers, target, below, above)
    centre = (behind + ahead, behind, student.rest * student.top_prob)
    if AT_ONCE:
        shows = scored & (tl.abs(behind + ahead) > _VISIBLE_IN_BF16 * row_sums(magnitudes)[:, None])
        steps = tl.where(tl.max(shows.to(tl.int32)) != 0, steps, 0)
        tl.debug_barrier()  # Another thread may write an entry the second time.

    unit = tl.full((ROWS, 1), 1.0, tl.float32)
    if FP16:
        sizes = tl.full((ROWS, COLS), LEAST_SIZE, tl.float32)
        for number in range(steps):
            _loss, again = _sweep_step(sweep, teacher_rows, number * COLS + lanes, KIND)
            sizes = tl.maximum(sizes, tl.abs(_gradient(again, centre, mixture, own_rows, student_rows.transform)))
        unit = fp16_unit(tl.max(sizes, 1)[:, None])
    if gradient is not None:
        for number in range(steps):
            # This sweep runs backwards, because the end of the row may still be in L2.
            _loss, last = _sweep_step(sweep, teacher_rows, (steps - 1 - number) * COLS + lanes, KIND)
            entries = _gradient(last, centre, mixture, own_rows, student_rows.transform)
            _store(out, last.numbers, entries * (1.0 / unit), sweep)

    if token_stats is None:
        tl.store(sums + numbers, divergence, scored)
        tl.store(sums + numbers + sums_pitch, behind, scored)
        tl.store(sums + numbers + 2 * sums_pitch, ahead, scored)
        if VARIATION:
            tl.store(sums + numbers + 3 * sums_pitch, variation, scored)
            tl.store(sums + numbers + 4 * sums_pitch, below, scored)
            tl.store(sums + numbers + 5 * sums_pitch, above, scored)
    else:
        token_stats += numbers
        divergence -= shift_error(behind + ahead, shares, KIND)
        tl.store(token_stats + DIVERGENCE * stats_pitch, tl.where(divergence < 0, 0.0, divergence), scored)
        entropy = log1p(student.rest) + student.moment * student.top_prob
        tl.store(token_stats + ENTROPY * stats_pitch, tl.where(divergence == divergence, entropy, divergence), scored)
        if VARIATION:
            tl.store(token_stats + TOTAL_VARIATION * stats_pitch, variation, scored)
        scale = unit * tempered(factor, student_rows.transform, numbers, None) if mixture.divergence is None else unit
        tl.store(token_stats + ROW_SCALE * stats_pitch, scale, scored)


def _projected(model: UnscaledLogits) -> _Projected:
    values, parts, wanted, transform, positions, columns = model
    totals = parts, parts.stride(0), parts.stride(1), len(parts), transform, constant(wanted.value)
    if positions is None:
        return _Projected(values, None, 1, constant(1), 0, *totals)
    _, starts, step, unit = rows_of(values)
    return _Projected(values, starts[positions], step, unit, columns, *totals)


def _with_pitch(values: Tensor | None) -> tuple[Any, int]:
    return values, 0 if values is None else values.stride(0)


def score_divergence(
    block: Block,
    student: UnscaledLogits,
    teacher: UnscaledLogits,
    beta: float,
    mixture: Mixture | None,
    token_stats: Tensor | None,
    gradient: Tensor | None,
    sums: Tensor | None = None,
) -> None:
    kind = FORWARD_KL if beta == 0 else REVERSE_KL if beta == 1 else MIXTURE
    (rows, pitch), height = student.values.shape, rows_per_program(1)
    launch(
        divergence_kernel,
        math.ceil(rows / height),
        *(_projected(student), _projected(teacher), mixture or _NO_MIXTURE, gradient, pitch),
        *_with_pitch(token_stats),
        *_with_pitch(sums),
        *(block.targets, block.device_count, rows, block.first_row, (1 - beta, beta)),
        student.transform.grad_factor * student_share(beta),
        KIND=constant(kind.value),
        ROWS=height,
        COLS=_COLS,
        num_warps=_WARPS,
    )


def sum_divergence(
    block: Block, student: UnscaledLogits, teacher: UnscaledLogits, beta: float, mixture: Mixture | None, sums: Tensor
) -> None:
    score_divergence(block, student, teacher, beta, mixture, None, None, sums)
