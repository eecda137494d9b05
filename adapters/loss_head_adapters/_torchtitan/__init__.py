"""Puts the kernels into torchtitan's chunked loss. Its functions import torchtitan only when they are called."""

from .patch import TORCHTITAN, patch_torchtitan

__all__ = ["TORCHTITAN", "patch_torchtitan"]
