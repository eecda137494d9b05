"""Loads loss-head's kernels so that a trainer always starts, and puts them into the libraries that train models."""

# Under `loss-head run`, the end of torch's import imports this package's modules, so none may be half imported by then.
import torch as _torch  # noqa: F401

from ._common.errors import FallbackWarning, LoadError
from ._head_patch import patch_head
from ._loading.load import load
from ._loading.loaded import Loaded
from ._megatron import megatron_output_processor, patch_megatron
from ._patching.patch import Patch
from ._torchtitan import patch_torchtitan
from ._transformers import ModelPatch, divergence, patch_transformers, score
from ._trl import patch_trl
from ._verl import patch_verl

__version__ = "0.1.0"
__all__ = [
    "FallbackWarning",
    "LoadError",
    "Loaded",
    "ModelPatch",
    "Patch",
    "divergence",
    "load",
    "megatron_output_processor",
    "patch_head",
    "patch_megatron",
    "patch_torchtitan",
    "patch_transformers",
    "patch_trl",
    "patch_verl",
    "score",
]
