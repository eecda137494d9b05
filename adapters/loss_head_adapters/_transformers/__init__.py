"""Puts the kernels into a transformers model."""

from .patch import TRANSFORMERS, ModelPatch, patch_transformers
from .scoring import score

__all__ = ["TRANSFORMERS", "ModelPatch", "patch_transformers", "score"]
