"""`patch_trl`: checks that TRL's private functions have the signatures we know, and replaces them."""

from __future__ import annotations

import importlib
import inspect
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

from .. import _idle
from .._common.errors import LoadError, describe, warn_at_caller
from .._compiling import eager_unless_fullgraph
from .._patch import Patch, replace, stock
from .heads import Heads

_KNOWN = "1.17.1 to 1.20"
_OLDEST, _FIRST_UNKNOWN = (1, 17, 1), (1, 21)

_UTILS = "trl.trainer.utils"
_SFT, _GRPO, _DISTILLATION = (f"trl.trainer.{name}_trainer" for name in ("sft", "grpo", "distillation"))


class _Target(NamedTuple):
    """A function or class of TRL's that we replace or call."""

    module: str
    path: str
    served_by: str | None  # The method of `Heads` that replaces it, or None if we only call it.
    caller: str | None = None  # A function of TRL's that must use this global, or replacing it has no effect.

    def owner_and_name(self) -> tuple[Any, str]:
        owner, _, name = self.path.rpartition(".")
        module = importlib.import_module(self.module)
        return getattr(module, owner) if owner else module, name


_TARGETS = (
    _Target(_UTILS, "_ChunkedLogProbFunction", "logprobs", "add_fused_lm_head"),
    _Target(_UTILS, "_use_triton", "drops_ignored_rows", "add_fused_lm_head"),
    _Target(_UTILS, "_fused_logprob_entropy", "from_logits", "selective_log_softmax"),
    _Target(_UTILS, "_supports_trl_loss_kernel", "takes_logits"),
    _Target(_UTILS, "maybe_gather_lm_head_ctx", None),
    _Target(_SFT, "SFTTrainer.compute_loss", "sft_loss"),
    _Target(_GRPO, "GRPOTrainer.compute_loss", "grpo_loss"),
    _Target(_DISTILLATION, "ChunkedDivergenceFunction", "divergence"),
    _Target(_DISTILLATION, "_chunked_divergence_loss", "divergence_loss", "DistillationTrainer._compute_loss"),
)
_LINEAR_HEADS = ("logprobs", "divergence", "divergence_loss")


def patch_trl(repo_id: str | None = None, *, memory_budget: float | str | None = None, **load_options: Any) -> Patch:
    """Gives TRL's trainers this head, whether they are built already or not.

    Args:
        memory_budget: Bytes of scratch for each call of the head, or "auto", as in `linear_logprobs`.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: TRL is missing, or its private functions differ from those we know. Nothing is patched then.
    """
    targets = _checked_targets()
    patch = Patch(repo_id, memory_budget, load_options)
    heads = Heads(patch, sys.modules[_UTILS].maybe_gather_lm_head_ctx)
    for target in targets:
        if target.served_by is not None:
            ours = getattr(heads, target.served_by)
            ours = eager_unless_fullgraph(ours) if target.served_by in _LINEAR_HEADS else ours
            patch._cleanups.append(replace(*target.owner_and_name(), ours, lambda: patch._active))
    _idle.watch(patch, _idle_cause)
    return patch


def _idle_cause(patch: Patch, trainer: Any) -> str:
    if cause := _idle.option_cause(trainer):
        return cause
    if _idle.is_from_trl(trainer):
        return (
            "it computes the loss from full logits, and not with TRL's fused head. patch_trl serves the SFT, DPO, KTO, "
            "GRPO, RLOO and distillation trainers, and patch_transformers(model) serves a model's own loss"
        )
    return "patch_trl serves only TRL's fused head, which this trainer does not call. Use patch_transformers(model)"


def _checked_targets() -> list[_Target]:
    try:
        version = importlib.import_module("trl").__version__
    except ImportError as error:
        raise LoadError(f"patch_trl needs TRL {_KNOWN}, and TRL does not import ({describe(error)})") from error
    try:
        # TRL has a kernel for logits only where it has Triton.
        has_triton = importlib.import_module("transformers.utils").is_triton_available()
        targets = [target for target in _TARGETS if has_triton or target.served_by != "from_logits"]
        difference = next(filter(None, map(_difference, targets)), None)
    except (ImportError, AttributeError) as error:
        difference = describe(error)
    if difference is not None:
        raise LoadError(f"patch_trl knows TRL {_KNOWN}, and TRL {version} differs: {difference}. Nothing was patched")
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < _FIRST_UNKNOWN:
        untested = f"TRL {version} is untested, but the functions that the patch replaces take the same parameters"
        warn_at_caller(f"patch_trl knows TRL {_KNOWN}. {untested}", UserWarning)
    return targets


def _difference(target: _Target) -> str | None:
    theirs = stock(getattr(*target.owner_and_name()))
    if target.served_by is not None:
        # An autograd Function's `ctx`, and our `self` and `theirs`, are not the caller's arguments.
        found = _parameters(theirs.forward)[1:] if hasattr(theirs, "forward") else _parameters(theirs)
        expected = _parameters(getattr(Heads, target.served_by))[2:]
        is_method = "." in target.path
        if expected != ["args", "kwargs"] and found[is_method:] != expected[is_method:]:
            return f"{target.module}.{target.path} takes ({', '.join(found)}), not ({', '.join(expected)})"
    if target.caller is not None:
        caller = getattr(*target._replace(path=target.caller).owner_and_name())
        if not _mentions(inspect.unwrap(caller).__code__, target.path):
            return f"{target.module}.{target.caller} does not use {target.path}"
    return None


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _mentions(code: CodeType, name: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in code.co_names or any(_mentions(nested, name) for nested in inner)
