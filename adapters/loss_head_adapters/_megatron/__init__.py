"""Puts the kernels into Megatron-Core's models."""

from .patch import MEGATRON, megatron_output_processor, patch_megatron

__all__ = ["MEGATRON", "megatron_output_processor", "patch_megatron"]
