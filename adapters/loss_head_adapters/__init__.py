"""Loads loss-head's kernels so that a trainer always starts, and puts them into TRL, transformers and Megatron."""

from ._errors import FallbackWarning, LoadError
from ._load import load
from ._loaded import Loaded
from ._megatron import megatron_output_processor, patch_megatron
from ._patch import Patch
from ._transformers import ModelPatch, patch_transformers
from ._trl import patch_trl

__all__ = [
    "FallbackWarning",
    "LoadError",
    "Loaded",
    "ModelPatch",
    "Patch",
    "load",
    "megatron_output_processor",
    "patch_megatron",
    "patch_transformers",
    "patch_trl",
]
