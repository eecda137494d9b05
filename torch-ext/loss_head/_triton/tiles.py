"""The tile table, and the one place where kernels are launched. Nothing here depends on the token count."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .intrinsics import INTERPRETED


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    group: int = 8  # row tiles that sweep the vocabulary together and share its trip through L2
    parts: int = 1  # column slices in which a tile is stored: 1, 2 or 4
    # Tensor descriptors, and one persistent program per multiprocessor. Otherwise pointers, and a program per tile.
    descriptors: bool = False
    # Without tensor cores, a warp's lanes read along the right operand's columns, which must be contiguous or they all
    # hit one bank of shared memory. So the tile is computed transposed, from a transposed copy of the hidden states.
    swapped: bool = False
    tf32: bool = False


HOPPER = Tile(128, 256, 64, warps=8, stages=3, group=16, parts=2, descriptors=True)
HOPPER_PRODUCT = Tile(128, 256, 64, warps=8, stages=4, group=4, descriptors=True)
# Within the 99 KiB of shared memory of the smallest NVIDIA GPUs, and the 64 KiB of AMD's.
PORTABLE = Tile(128, 128, 64, warps=8, stages=3)
PORTABLE_AMD = Tile(128, 128, 32, warps=8, stages=2)
TF32 = Tile(64, 128, 16, warps=4, stages=2, tf32=True)
FP32 = Tile(64, 128, 32, warps=4, stages=3, swapped=True)


def rows_per_program(on_gpu: int) -> int:
    """For the kernels without a GEMM. The interpreter's time goes by the program, however large."""
    return 64 if INTERPRETED else on_gpu


class Processor(NamedTuple):
    family: str  # "hopper", "amd" or "other"
    multiprocessors: int


@functools.cache
def processor(device: torch.device) -> Processor:
    if device.type == "cpu":
        return Processor("hopper", 3)  # The interpreter takes the tuned path.
    if device.type != "cuda":
        return Processor("other", 1)
    properties = torch.cuda.get_device_properties(device)
    family = "amd" if torch.version.hip else "hopper" if properties.major == 9 else "other"
    return Processor(family, properties.multi_processor_count)


def fits_descriptor(matrix: Tensor) -> bool:
    pitch, step = matrix.stride()
    return step == 1 and pitch >= matrix.shape[1] and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0


def tf32_allowed(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    # From torch 2.9, reading allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"


def choose_tile(weight: Tensor) -> Tile:
    """The head alone decides, so that a token's sums have the same order in any batch."""
    family = processor(weight.device).family
    if weight.dtype == torch.float32:
        return TF32 if tf32_allowed(weight.device) else FP32
    if family == "hopper" and fits_descriptor(weight):
        return HOPPER
    return PORTABLE_AMD if family == "amd" else PORTABLE


def product_tile(right: Tensor, out: Tensor) -> Tile:
    """For dX or dW in 16 bits. Their left operand is our own scratch, which always fits a descriptor."""
    tile = choose_tile(right)
    if not tile.descriptors:
        return tile
    return HOPPER_PRODUCT if fits_descriptor(out) else PORTABLE


def parallel_tiles(device: torch.device, dtype: torch.dtype) -> int:
    family, multiprocessors = processor(device)
    return multiprocessors if family == "hopper" and dtype != torch.float32 else 1


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: int) -> tl.constexpr:
    """The same object each time: a launch then finds its kernel by identity, without constexpr's slow equality."""
    return tl.constexpr(value)


def launch(kernel: Any, programs: int, *args: Any, **options: Any) -> None:
    # Which products fuse into sums varies between a kernel's variants, and their bits must not. Kernels call tl.fma.
    options["enable_fp_fusion"] = False
    try:
        kernel[(programs,)](*args, **options)
    except TypeError:
        # Triton 3.6 cannot describe an epilogue to a compile hook, such as vLLM's, and raises before it launches.
        runtime = triton.knobs.runtime
        hooks = runtime.jit_cache_hook, runtime.jit_post_compile_hook
        if not any(hooks):
            raise
        runtime.jit_cache_hook = runtime.jit_post_compile_hook = None
        try:
            kernel[(programs,)](*args, **options)
        finally:
            runtime.jit_cache_hook, runtime.jit_post_compile_hook = hooks
