"""Puts the kernels into TRL's trainers."""

from .patch import TRL, has_fused_head, patch_trl, served_trainers, serves

__all__ = ["TRL", "has_fused_head", "patch_trl", "served_trainers", "serves"]
