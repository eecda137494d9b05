"""The GEMMs' tile sizes for each GPU and dtype. Nothing here depends on the token count."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from .intrinsics import INTERPRETED


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    group: int = 8  # This many row tiles sweep the columns together, and so share each weight tile in L2.
    parts: int = 1  # A tile is stored in this many slices of columns: 1, 2 or 4.
    descriptors: bool = False  # True means tensor descriptors; False, pointers.
    persistent: bool = False  # True means a program per multiprocessor; False, a program per tile.
    # Without tensor cores, a warp's lanes read along the right operand's columns, which must be contiguous or they all
    # hit one bank of shared memory. So the tile is computed transposed, from a transposed copy of the hidden states.
    swapped: bool = False
    tf32: bool = False


HOPPER = Tile(128, 256, 64, warps=8, stages=3, group=16, parts=2, descriptors=True, persistent=True)
HOPPER_PRODUCT = Tile(128, 256, 64, warps=8, stages=4, group=4, descriptors=True, persistent=True)
HOPPER_SAMPLED = HOPPER_PRODUCT._replace(group=16, persistent=False)
HOPPER_POINTERS = HOPPER._replace(descriptors=False, persistent=False)
# Two programs with any of the next three tiles fit a multiprocessor, so one's epilogue runs beside the other's main
# loop. All have 128 columns in one part, and so add a token's exponentials in the same order.
BLACKWELL = Tile(128, 128, 64, warps=4, stages=3, group=16, descriptors=True)
# From here on, the tiles fit the 99 KiB of shared memory of the smallest NVIDIA GPUs, or the 64 KiB of AMD's.
SMALL_BLACKWELL = Tile(128, 128, 32, warps=4, stages=4, group=16, descriptors=True)
AMPERE = Tile(128, 128, 32, warps=4, stages=4, group=16)
# This one leaves more registers to spare. It serves products, XPUs, and heads whose loads pass through registers.
PLAIN = Tile(128, 128, 64, warps=8, stages=3)
AMD = Tile(128, 128, 32, warps=8, stages=2)
TF32 = Tile(64, 128, 16, warps=4, stages=2, tf32=True)
FP32 = Tile(64, 128, 32, warps=4, stages=3, swapped=True)
FP32_SAMPLED = Tile(128, 64, 16, warps=4, stages=2)

# Each family's 16-bit tile, for a head with aligned rows and for a head that `lies_across`.
_PROJECTION_TILES = {
    "hopper": (HOPPER, HOPPER_POINTERS),
    "blackwell": (BLACKWELL, PLAIN),
    "small blackwell": (SMALL_BLACKWELL, PLAIN),
    "ampere": (AMPERE, PLAIN),
    "amd": (AMD, AMD),
    "other": (PLAIN, PLAIN),
}
# These are keyed by the major compute capability. Ada counts as Ampere.
_NVIDIA_FAMILIES = {8: "ampere", 9: "hopper", 10: "blackwell", 12: "small blackwell"}


def rows_per_program(on_gpu: int) -> int:
    """Returns a program's rows in a kernel without a GEMM. The interpreter gets many: its time goes by programs."""
    return 64 if INTERPRETED else on_gpu


class Processor(NamedTuple):
    family: str  # a key of `_PROJECTION_TILES`
    multiprocessors: int


@functools.cache
def processor(device: torch.device) -> Processor:
    if device.type == "cpu":
        return Processor("hopper", 3)  # The interpreter takes the tuned path.
    if device.type != "cuda":
        return Processor("other", 1)
    properties = torch.cuda.get_device_properties(device)
    family = "amd" if torch.version.hip else _NVIDIA_FAMILIES.get(properties.major, "other")
    return Processor(family, properties.multi_processor_count)


def fits_descriptor(matrix: Tensor) -> bool:
    pitch, step = matrix.stride()
    return step == 1 and pitch >= matrix.shape[1] and (matrix.data_ptr() | pitch * matrix.itemsize) % 16 == 0


def lies_across(weight: Tensor) -> bool:
    """Returns whether a 16-bit head is stored transposed, with an alignment that Triton sees and uses in wide loads."""
    step, pitch = weight.stride()
    return step == 1 and weight.itemsize == 2 and (weight.data_ptr() | pitch) % 16 == 0


def tf32_allowed(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    # From torch 2.9, reading allow_tf32 raises once fp32_precision has been set.
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"


def _plain_tile(family: str) -> Tile:
    return AMD if family == "amd" else PLAIN


def choose_tile(weight: Tensor) -> Tile:
    """Returns the projection's tile. It depends only on the head, so a token's sums keep their order in any batch."""
    if weight.dtype == torch.float32:
        return TF32 if tf32_allowed(weight.device) else FP32
    family = processor(weight.device).family
    aligned, across = _PROJECTION_TILES[family]
    # Triton makes a pointer's loads wide only if the width and the pitch are multiples of 16.
    if fits_descriptor(weight) and (aligned.descriptors or (weight.shape[1] | weight.stride(0)) % 16 == 0):
        return aligned
    return across if lies_across(weight) else _plain_tile(family)


def product_tile(right: Tensor, out: Tensor) -> Tile:
    """Returns the tile of a 16-bit dX or dW. The left operand is our own scratch, which always fits a descriptor.

    Only a tile with descriptors competes with cuBLAS, by thresholds that hold for Hopper alone.
    """
    family = processor(right.device).family
    if family == "hopper" and fits_descriptor(right) and fits_descriptor(out):
        return HOPPER_PRODUCT
    return _plain_tile(family)


def sampled_tile(right: Tensor, out: Tensor) -> Tile:
    """Returns the tile of a sampled dX. It has TILE_ROWS rows, since those share their sample."""
    if right.dtype == torch.float32:
        return FP32_SAMPLED._replace(tf32=tf32_allowed(right.device))
    tile = product_tile(right, out)
    return HOPPER_SAMPLED if tile.descriptors else tile


def parallel_tiles(device: torch.device, itemsize: int) -> int:
    family, multiprocessors = processor(device)
    return multiprocessors if family == "hopper" and itemsize == 2 else 1


@functools.lru_cache(maxsize=None, typed=True)
def constant(value: int) -> tl.constexpr:
    """Returns one object for each value, so a launch finds its kernel by identity, not by constexpr's slow `==`."""
    return tl.constexpr(value)
