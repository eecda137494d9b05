"""Puts the kernels into TRL's trainers."""

from .patch import has_fused_head, patch_trl, release_fault, served_trainers, serves

__all__ = ["has_fused_head", "patch_trl", "release_fault", "served_trainers", "serves"]
