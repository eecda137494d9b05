"""Puts the kernels into TRL's trainers."""

from .patch import patch_trl, release_fault, served_trainers, serves

__all__ = ["patch_trl", "release_fault", "served_trainers", "serves"]
