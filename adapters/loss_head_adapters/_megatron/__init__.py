"""Puts the kernels into Megatron-Core's models. Stored pickles may look for the two adapters here."""

from .patch import active_patches, megatron_output_processor, patch_megatron, release_fault

__all__ = ["active_patches", "megatron_output_processor", "patch_megatron", "release_fault"]
