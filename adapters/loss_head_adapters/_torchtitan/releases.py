"""Checks that the installed torchtitan has the functions that we replace or rely on."""

from __future__ import annotations

import importlib

from .._common.errors import LoadError, describe, warn_at_caller
from .._seams import first_difference
from . import head, idle

_TESTED = ("0.3.", "0.4.")
_KNOWN = "loss-head knows torchtitan 0.3 and 0.4"


def release_fault() -> str | None:
    """Says why the installed torchtitan cannot be patched, or returns None if it can."""
    name = "torchtitan"
    try:
        name += f" {importlib.import_module('torchtitan').__version__}"
        importlib.import_module("torchtitan.trainer")
    except Exception as error:  # Beside a torch that does not suit it, torchtitan raises errors of several kinds.
        return f"{_KNOWN}, and {name} does not import ({describe(error)})"
    if (difference := first_difference(head.SEAMS + idle.SEAMS)) is None:
        return None
    return f"{_KNOWN}, and {name} differs: {difference}"


def check_release() -> None:
    """Raises if this torchtitan cannot be patched, and warns if it can but is untested."""
    if (fault := release_fault()) is not None:
        raise LoadError(fault)
    version = importlib.import_module("torchtitan").__version__
    if not version.startswith(_TESTED):
        warn_at_caller(f"{_KNOWN}. {version} is untested, but it has the methods that the patch needs", UserWarning)
