"""Puts the kernels into Megatron-Core's models."""

from .patch import active_patches, megatron_output_processor, patch_megatron, release_fault

__all__ = ["active_patches", "megatron_output_processor", "patch_megatron", "release_fault"]
