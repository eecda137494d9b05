"""Checks that the installed torchtitan has the functions that we replace or rely on."""

from __future__ import annotations

import importlib

from .._common.errors import LoadError, describe, warn_at_caller
from .._seams import Seam, first_difference
from .head import serve
from .idle import train_step

_KNOWN = "0.3"
_LOSS = "torchtitan.components.loss"
_SEAMS = (
    Seam(_LOSS, "ChunkedLossWrapper.__call__", serve, uses=("lm_head", "num_chunks", "loss_fn", "_gradient_backprop")),
    Seam(_LOSS, "CrossEntropyLoss.__call__", None, uses=("fn",)),
    Seam(_LOSS, "cross_entropy_loss", None, uses=("IGNORE_INDEX", "spmd_mesh_size", "current_spmd_mesh")),
    Seam("torchtitan.trainer", "Trainer.train_step", train_step, uses=("model_parts",)),
)


def release_fault() -> str | None:
    """Says why the installed torchtitan cannot be patched, or returns None if it can."""
    try:
        version = importlib.import_module("torchtitan").__version__
    except (ImportError, AttributeError) as error:
        return f"this needs torchtitan {_KNOWN}, which does not import ({describe(error)})"
    if (difference := first_difference(_SEAMS)) is None:
        return None
    return f"loss-head knows torchtitan {_KNOWN}, and {version} differs: {difference}"


def check_release() -> None:
    """Raises if this torchtitan cannot be patched, and warns if it can but is untested."""
    if (fault := release_fault()) is not None:
        raise LoadError(fault)
    version = importlib.import_module("torchtitan").__version__
    if not version.startswith(f"{_KNOWN}."):
        untested = f"{version} is untested, but the methods that the patch replaces take the same parameters"
        warn_at_caller(f"loss-head knows torchtitan {_KNOWN}. {untested}", UserWarning)
