"""Patches verl's FSDP and Megatron engines."""

from .patch import VERL, patch_verl

__all__ = ["VERL", "patch_verl"]
