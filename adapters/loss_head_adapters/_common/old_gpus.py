"""On a GPU from before Ampere we have only the torch backend, so a patch leaves a library's own fused head in place.

A Triton that has failed its check is no reason to do so: the library's kernels would need the same compiler.
"""

from __future__ import annotations

import functools

import torch

from .compiler import constant_result
from .device import gpu_fault

SLOWER = "on this GPU the library's own fused kernels are faster than loss-head's torch backend"


@functools.cache
def _are_old() -> bool:
    return torch.cuda.is_available() and gpu_fault() is not None


@constant_result
def has_old_gpus() -> bool:
    return _are_old()
