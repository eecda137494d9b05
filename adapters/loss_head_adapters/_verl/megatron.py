"""Serves the head of verl's Megatron engine."""

from .._seams import Seam

SEAMS: tuple[Seam, ...] = ()
