"""Puts the kernels into a transformers model."""

from .patch import ModelPatch, patch_transformers
from .scoring import score

__all__ = ["ModelPatch", "patch_transformers", "score"]
