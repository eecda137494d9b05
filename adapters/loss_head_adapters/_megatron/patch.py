"""`patch_megatron`: checks that Megatron-Core's methods have the signatures we know, and replaces them."""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

from .._common.errors import LoadError, check_flags, describe, warn_at_caller
from .._compiling import CallCounter, eager_unless_fullgraph
from .._patch import Patch, replace
from .._seams import Seam, first_difference, with_real_logits
from . import deferred, forward, from_logits
from .heads import OutputProcessor
from .idle import IdleCheck
from .rules import is_inference

_KNOWN = "0.18 to 0.21"
_OLDEST, _FIRST_UNKNOWN = (0, 18), (0, 22)
_active: list[Patch] = []


def patch_megatron(
    fused_linear_cross_entropy: bool = True,
    cross_entropy: bool = True,
    *,
    repo_id: str | None = None,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    skip_ignored: bool = False,
    **load_options: Any,
) -> Patch:
    """Gives Megatron-Core's models this head, whether they are built already or not.

    Args:
        fused_linear_cross_entropy: Labelled forwards of GPTModel and HybridModel go from hidden states to the loss,
            also in the heads of multi-token prediction.
        cross_entropy: The loss from logits, whichever implementation the config names, is `token_logprobs`.
        memory_budget: Bytes of scratch for each call of the fused head. The default is unlimited.
        grad_samples: The fused head samples the hidden states' gradient, as in `linear_logprobs`.
        skip_ignored: Tokens with a negative label cost no GEMM time, for one host sync in each forward.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: Megatron-Core is missing, or its methods differ from those we know. Nothing is patched then.
    """
    check_flags(fused_linear_cross_entropy=fused_linear_cross_entropy, cross_entropy=cross_entropy)
    _check_release()
    patch = _new_patch(repo_id, memory_budget, grad_samples, skip_ignored, load_options)
    count, processor = CallCounter(patch), OutputProcessor(patch, skip_ignored)
    fused = forward.SEAMS if fused_linear_cross_entropy else ()
    check = IdleCheck(patch, count, dict(seam.owner_and_name() for seam in fused), cross_entropy)
    replacements: list[tuple[Seam, Callable[..., Any]]] = []
    for seam in fused:
        ours = forward.FusedForward(seam, patch, count, check, processor)
        replacements.append((seam, seam.fitted(ours.serve, ours.run_stock)))
    for seam in deferred.acceptance_seams() if fused else ():
        replacements.append((seam, seam.fitted(functools.partial(deferred.acceptance_counts, None), with_real_logits)))
    if cross_entropy:
        loss = from_logits.SEAM.fitted(from_logits.LossFromLogits(patch, count, check).serve, check.run_stock)
        replacements.append((from_logits.SEAM, eager_unless_fullgraph(loss)))
    if replacements:
        check.start()
    patch._cleanups += [replace(*seam.owner_and_name(), ours, lambda: patch._active) for seam, ours in replacements]
    _active.append(patch)
    patch._cleanups.append(lambda: _active.remove(patch))
    return patch


def active_patches() -> list[Patch]:
    """Returns the results of `patch_megatron` that are not undone."""
    return list(_active)


def megatron_output_processor(
    *,
    repo_id: str | None = None,
    memory_budget: float | str | None = None,
    grad_samples: int | None = None,
    skip_ignored: bool = False,
    **load_options: Any,
) -> OutputProcessor:
    """Returns the fused head, for `model(..., labels=labels, output_processor=processor)`. Nothing is patched.

    The arguments are those of `patch_megatron`. `processor.loaded` and `processor.stats` are as on its handle.
    """
    _check_release()
    return OutputProcessor(_new_patch(repo_id, memory_budget, grad_samples, skip_ignored, load_options), skip_ignored)


def _new_patch(
    repo_id: str | None,
    budget: float | str | None,
    grad_samples: int | None,
    skip_ignored: bool,
    load_options: dict[str, Any],
) -> Patch:
    check_flags(skip_ignored=skip_ignored)
    return Patch(repo_id, budget, load_options, grad_samples)


def release_fault() -> str | None:
    """Says why the installed Megatron-Core cannot be patched, or returns None if it can."""
    # A release that we have never seen may fail in any way, as it is imported or inspected.
    try:
        version = importlib.import_module("megatron.core").__version__
    except Exception as error:
        return f"this needs Megatron-Core {_KNOWN}, which does not import ({describe(error)})"
    try:
        is_inference()
        difference = first_difference([*forward.SEAMS, from_logits.SEAM, *deferred.seams()])
    except Exception as error:
        difference = describe(error)
    return (
        None if difference is None else f"loss-head knows Megatron-Core {_KNOWN}, and {version} differs: {difference}"
    )


def _check_release() -> None:
    """Raises if this Megatron-Core cannot be patched, and warns if it can but is untested."""
    if (fault := release_fault()) is not None:
        raise LoadError(fault)
    version = importlib.import_module("megatron.core").__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        untested = f"{version} is untested, but the methods that the patch replaces take the same parameters"
        warn_at_caller(f"loss-head knows Megatron-Core {_KNOWN}. {untested}", UserWarning)
