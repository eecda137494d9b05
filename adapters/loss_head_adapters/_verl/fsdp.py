"""Serves the head of verl's FSDP engine."""

from .._seams import Seam

SEAMS: tuple[Seam, ...] = ()
