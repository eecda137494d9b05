"""Makes the right operand of dW: the hidden states times their row scales.

Lanes past the last token repeat it, and so need no mask.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.blocks import Gather
from .compiling import launched_once
from .intrinsics import narrow
from .launcher import launch
from .numerics import LEAST_SIZE, fp16_unit
from .rows import scale_rows
from .tiles import rows_per_program

STATE_ROWS, _STATE_COLS = rows_per_program(8), tl.constexpr(512)


@triton.jit
def scale_states(states: tl.tuple, numbers: tl.tensor, scale: tl.tensor, stop: tl.tensor, width: tl.tensor) -> None:
    """Fills these tokens' rows of a `Gather`. `stop` is the width, or 0 to write nothing."""
    sources = tl.load(states.positions + numbers).to(tl.int64)[:, None]
    for start in range(0, stop, _STATE_COLS):
        inner = start + tl.arange(0, _STATE_COLS)[None, :]
        values = tl.load(states.source + sources * width + inner, inner < width, 0.0).to(tl.float32)
        values = narrow(tl.where(scale[:, None] == 0, 0.0, values * scale[:, None]), states.out.dtype.element_ty)
        tl.store(states.out + numbers.to(tl.int64)[:, None] * width + inner, values, inner < width)


@launched_once
def compile_unfused(device: torch.device, dtype: torch.dtype, width: int) -> None:
    """Longer calls scale their hidden states with `scale_rows` instead, and a new token count must compile nothing."""
    states = torch.zeros(1, width, dtype=dtype, device=device)
    scale, positions = states.new_ones(1, dtype=torch.float32), states.new_zeros(1, dtype=torch.int32)
    scale_rows(states, scale, torch.empty_like(states), gather=positions)


@triton.jit(do_not_specialize=["scale", "rows"])
def scaled_sizes_kernel(
    states: tl.tuple, scale: tl.tensor, sizes: tl.tensor, rows: tl.int32, width: tl.int32, ROWS: tl.constexpr
) -> None:
    """Each program stores the size of the largest entry of `scale * X` in its rows."""
    numbers = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)
    sources, factors = tl.load(states.positions + numbers).to(tl.int64)[:, None], tl.load(scale + numbers)[:, None]
    largest = tl.full((ROWS, _STATE_COLS), LEAST_SIZE, tl.float32)
    for start in range(0, width, _STATE_COLS):
        inner = start + tl.arange(0, _STATE_COLS)[None, :]
        values = tl.load(states.source + sources * width + inner, (factors != 0) & (inner < width), 0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32) * factors))
    tl.store(sizes + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["scale", "rows"])
def scale_into_fp16_kernel(
    states: tl.tuple,
    scale: tl.tensor,
    sizes: tl.tensor,
    factor_out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
) -> None:
    # Each program finds the largest of all sizes again, which costs less than another launch.
    largest = tl.zeros((_STATE_COLS,), tl.float32)
    for start in range(0, tl.num_programs(0), _STATE_COLS):
        programs = start + tl.arange(0, _STATE_COLS)
        largest = tl.maximum(largest, tl.load(sizes + programs, programs < tl.num_programs(0), 0.0))
    factor = fp16_unit(tl.max(largest))
    tl.store(factor_out, factor, tl.program_id(0) == 0)
    numbers = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), rows - 1)
    scale_states(states, numbers, tl.div_rn(tl.load(scale + numbers), factor), width, width)


def scale_into_fp16(states: Gather, scale: Tensor) -> Tensor:
    rows, width = states.out.shape
    programs = math.ceil(rows / STATE_ROWS)
    sizes, factor = scale.new_empty(programs), scale.new_empty(())
    launch(scaled_sizes_kernel, programs, states, scale, sizes, rows, width, ROWS=STATE_ROWS)
    launch(scale_into_fp16_kernel, programs, states, scale, sizes, factor, rows, width, ROWS=STATE_ROWS)
    return factor
