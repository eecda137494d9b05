"""Puts the kernels into torchtitan's chunked loss. Its functions import torchtitan only when they are called."""

from .patch import active_patches, patch_torchtitan
from .releases import release_fault

__all__ = ["active_patches", "patch_torchtitan", "release_fault"]
