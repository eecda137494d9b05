"""Loads loss-head's kernels so that a trainer always starts, and puts them into TRL and transformers."""

from ._errors import FallbackWarning, LoadError
from ._load import load
from ._loaded import Loaded
from ._patch import Patch
from ._transformers import ModelPatch, patch_transformers
from ._trl import patch_trl

__all__ = ["FallbackWarning", "LoadError", "Loaded", "ModelPatch", "Patch", "load", "patch_transformers", "patch_trl"]
