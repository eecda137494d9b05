"""The few operations that are spelled differently for NVIDIA, for other GPUs and for the interpreter."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
NVIDIA = tl.constexpr(torch.version.cuda is not None and not INTERPRETED.value)
# The interpreter has an FP64 dot from Triton 3.5.
_INTERPRETED_DOT = tl.constexpr(tl.float32 if triton.__version__.startswith("3.4.") else tl.float64)


@triton.jit
def add_dot(total: tl.tensor, a: tl.tensor, b: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        # The interpreter's bf16 dot multiplies bit patterns, and its FP32 dot rounds by a row's place in the tile.
        a, b = a.to(tl.float32).to(_INTERPRETED_DOT.value), b.to(tl.float32).to(_INTERPRETED_DOT.value)
        total += tl.dot(a, b, out_dtype=a.dtype).to(tl.float32)
    else:
        total = tl.dot(a, b, total, input_precision="tf32" if TF32 else "ieee")
    return total


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """Returns log2(x) within an absolute 2^-22. NVIDIA's `tl.log2` is a polynomial of some twenty instructions."""
    if NVIDIA:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns 1 / x within 1 ulp. It skips a division's range checks, so x must be far from FP32's limits."""
    if NVIDIA:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1.0 / x
    return result


@triton.jit
def opaque(tile: tl.tensor) -> tl.tensor:
    """Returns the same FP32 values, at no cost, but hides their source from the compiler.

    This avoids two slowdowns. If an accumulator itself is used inside a branch, the wait for the tensor cores goes
    there, and ptxas then serialises every MMA of the main loop. And LLVM packs the mask of a bare `tl.where` into
    integers, which doubles its cost.
    """
    if NVIDIA:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tile], tl.float32, False, 1)
    return tile


@triton.jit
def store_in_layout(addresses: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Stores FP32 from the threads that hold it. `tl.store` first moves it through shared memory, past two barriers."""
    if NVIDIA:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.global.f32 [$1], $2; mov.b32 $0, 0; }",
            "=r,l,f,r",
            [addresses.to(tl.int64), values, mask.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
    else:
        tl.store(addresses, values, mask)


@triton.jit
def add_to_tile(descriptor: tl.tensor, row: tl.tensor, col: tl.tensor, values: tl.tensor) -> None:
    """Has the copy engine add `values` in L2 while the program goes on.

    Only one program adds to each tile, so the order of the additions is fixed.
    """
    if INTERPRETED:
        descriptor.store([row, col], descriptor.load([row, col]) + values)
    else:
        descriptor.atomic_add([row, col], values)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds FP32 to the nearest `dtype`. The interpreter's own cast to bf16 truncates."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """Clamps to [0, 1] and sends NaN to 0. On NVIDIA this is an instruction modifier, cheaper than a maximum."""
    if INTERPRETED:
        x = tl.where(x == x, x, 0.0)
    return tl.minimum(tl.maximum(x, 0.0), 1.0)
