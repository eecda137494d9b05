"""Loads loss-head's kernels so that a trainer always starts: from a snapshot, the Hub, its cache or the pip copy."""

from ._errors import FallbackWarning, LoadError
from ._load import load
from ._loaded import Loaded

__all__ = ["FallbackWarning", "LoadError", "Loaded", "load"]
