"""`patch_trl`: checks that TRL's seams are the ones we know, and takes them over."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

import torch

from ._errors import LoadError, describe, warn_at_caller
from ._patch import Patch, replace, stock
from ._trl_heads import Heads

_KNOWN = "1.17.1 to 1.20"
_OLDEST, _FIRST_UNKNOWN = (1, 17, 1), (1, 21)

_UTILS, _SFT, _DISTILLATION = (f"trl.trainer.{name}" for name in ("utils", "sft_trainer", "distillation_trainer"))


class _Seam(NamedTuple):
    module: str
    path: str
    served_by: str | None  # A method of `Heads`, whose parameters are TRL's. None for what we only call.
    caller: str | None = None  # The function that must look this global up, or rebinding it would reach nothing.

    def owner_and_name(self) -> tuple[Any, str]:
        owner, _, name = self.path.rpartition(".")
        module = importlib.import_module(self.module)
        return getattr(module, owner) if owner else module, name


_SEAMS = (
    _Seam(_UTILS, "_ChunkedLogProbFunction", "logprobs", "add_fused_lm_head"),
    _Seam(_UTILS, "_use_triton", "drops_ignored_rows", "add_fused_lm_head"),
    _Seam(_UTILS, "_fused_logprob_entropy", "from_logits", "selective_log_softmax"),
    _Seam(_UTILS, "maybe_gather_lm_head_ctx", None),
    _Seam(_SFT, "SFTTrainer.compute_loss", "sft_loss"),
    _Seam(_DISTILLATION, "ChunkedDivergenceFunction", "divergence"),
    _Seam(_DISTILLATION, "_chunked_divergence_loss", "divergence_loss", "DistillationTrainer._compute_loss"),
)


def patch_trl(repo_id: str | None = None, *, memory_budget: float | None = None, **load_options: Any) -> Patch:
    """Gives TRL's trainers this head, whether they are built already or not.

    Args:
        memory_budget: Bytes of scratch for each call of the head, as in `linear_logprobs`.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: TRL is missing, or its seams are not those that we know. Nothing is patched then.
    """
    seams = _checked_seams()
    patch = Patch(repo_id, memory_budget, load_options)
    heads = Heads(patch, sys.modules[_UTILS].maybe_gather_lm_head_ctx)
    for seam in seams:
        if seam.served_by is not None:
            ours = getattr(heads, seam.served_by)
            # The compiler has nothing to fuse here, and would trace each token count anew.
            ours = ours if seam.served_by in ("sft_loss", "drops_ignored_rows") else torch.compiler.disable(ours)
            patch._cleanups.append(replace(*seam.owner_and_name(), ours, lambda: patch._active))
    return patch


def _checked_seams() -> list[_Seam]:
    try:
        version = importlib.import_module("trl").__version__
    except ImportError as error:
        raise LoadError(f"patch_trl needs TRL {_KNOWN}, and TRL does not import ({describe(error)})") from error
    try:
        # TRL has a kernel for logits only where it has Triton.
        has_triton = importlib.import_module("transformers.utils").is_triton_available()
        seams = [seam for seam in _SEAMS if has_triton or seam.served_by != "from_logits"]
        difference = next(filter(None, map(_difference, seams)), None)
    except (ImportError, AttributeError) as error:
        difference = describe(error)
    if difference is not None:
        raise LoadError(f"patch_trl knows TRL {_KNOWN}, and TRL {version} differs: {difference}. Nothing was patched")
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _FIRST_UNKNOWN:
        warn_at_caller(f"patch_trl knows TRL {_KNOWN}. TRL {version} has the same seams, but is untested", UserWarning)
    return seams


def _difference(seam: _Seam) -> str | None:
    theirs = stock(getattr(*seam.owner_and_name()))
    if seam.served_by is not None:
        # An autograd Function's `ctx`, and our `self` and `theirs`, are not the caller's arguments.
        found = _parameters(theirs.forward)[1:] if hasattr(theirs, "forward") else _parameters(theirs)
        expected = _parameters(getattr(Heads, seam.served_by))[2:]
        is_method = "." in seam.path
        if found[is_method:] != expected[is_method:]:
            return f"{seam.module}.{seam.path} takes ({', '.join(found)}), not ({', '.join(expected)})"
    if seam.caller is not None:
        caller = getattr(*seam._replace(path=seam.caller).owner_and_name())
        if not _mentions(inspect.unwrap(caller).__code__, seam.path):
            return f"{seam.module}.{seam.caller} does not use {seam.path}"
    return None


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _mentions(code: CodeType, name: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_mentions(nested, name) for nested in inner)
