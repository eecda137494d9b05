"""Puts the kernels into TRL's trainers. Stored pickles may look for `patch_trl` here."""

from .patch import patch_trl, release_fault, served_trainers, serves

__all__ = ["patch_trl", "release_fault", "served_trainers", "serves"]
