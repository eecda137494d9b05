"""Puts the kernels into TRL's trainers."""

from .patch import TRL, patch_trl, serves, unknown_head

__all__ = ["TRL", "patch_trl", "serves", "unknown_head"]
