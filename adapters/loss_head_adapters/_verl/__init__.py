"""Patches verl's FSDP and Megatron engines."""

from .patch import active_patches, patch_verl, release_fault

__all__ = ["active_patches", "patch_verl", "release_fault"]
