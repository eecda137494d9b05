"""Puts the kernels into a transformers model."""

from .patch import TRANSFORMERS, ModelPatch, patch_transformers
from .scoring import divergence, score

__all__ = ["TRANSFORMERS", "ModelPatch", "divergence", "patch_transformers", "score"]
