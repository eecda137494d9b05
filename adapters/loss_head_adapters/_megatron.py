"""`patch_megatron`: checks that Megatron-Core's seams are the ones we know, and takes them over."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from ._errors import LoadError, check_flags, describe, warn_at_caller
from ._megatron_heads import OutputProcessor, loss_from_logits
from ._megatron_rules import is_inference, language_module, logits_are_observed
from ._patch import Patch, replace

_KNOWN = "0.18 to 0.21"
_OLDEST, _FIRST_UNKNOWN = (0, 18), (0, 22)
_HOOKED = {"labels", "inference_context", "output_processor"}


def patch_megatron(
    fused_linear_cross_entropy: bool = True,
    cross_entropy: bool = True,
    *,
    repo_id: str | None = None,
    memory_budget: float | None = None,
    skip_ignored: bool = False,
    **load_options: Any,
) -> Patch:
    """Gives Megatron-Core's models this head, whether they are built already or not.

    Args:
        fused_linear_cross_entropy: Labelled forwards of GPTModel and HybridModel go from hidden states to the loss.
        cross_entropy: The loss from logits, whichever implementation the config names, is `token_logprobs` in place.
        memory_budget: Bytes of scratch for each call of the fused head. The default keeps all of it.
        skip_ignored: Tokens with a negative label cost no GEMM time, for one host sync in each forward.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: Megatron-Core is missing, or its seams are not those that we know. Nothing is patched then.
    """
    check_flags(fused_linear_cross_entropy=fused_linear_cross_entropy, cross_entropy=cross_entropy)
    gpt, hybrid = _checked_models()
    patch = _new_patch(repo_id, memory_budget, skip_ignored, load_options)
    seams: list[tuple[Any, str, Callable[..., Any]]] = []
    if fused_linear_cross_entropy:
        hooked = functools.partial(_with_processor, patch, OutputProcessor(patch, skip_ignored))
        seams += [(gpt, "_postprocess", hooked), (hybrid, "forward", hooked)]
    if cross_entropy:
        from_logits = functools.partial(torch.compiler.disable(loss_from_logits), patch)
        seams.append((language_module(), "compute_language_model_loss", from_logits))
    patch._cleanups += [replace(*seam, lambda: patch._active) for seam in seams]
    return patch


def megatron_output_processor(
    *, repo_id: str | None = None, memory_budget: float | None = None, skip_ignored: bool = False, **load_options: Any
) -> OutputProcessor:
    """The fused head alone, for `model(..., labels=labels, output_processor=processor)`. Nothing is patched.

    The arguments are those of `patch_megatron`. `processor.loaded` is what `load` returned.
    """
    _checked_models()
    return OutputProcessor(_new_patch(repo_id, memory_budget, skip_ignored, load_options), skip_ignored)


def _new_patch(repo_id: str | None, budget: float | None, skip_ignored: bool, load_options: dict[str, Any]) -> Patch:
    check_flags(skip_ignored=skip_ignored)
    patch = Patch(repo_id, budget, load_options)
    if "vocab_group" not in _signature(patch.loaded._found.module.linear_cross_entropy).parameters:
        raise LoadError(
            f"Megatron needs kernels that take vocab_group, and the {patch.loaded.source} revision "
            f"{patch.loaded.revision} is older. Name a later revision, or make a new snapshot"
        )
    return patch


_signature = functools.lru_cache(maxsize=64)(inspect.signature)


def _with_processor(patch: Patch, processor: OutputProcessor, theirs: Any, *args: Any, **kwargs: Any) -> Any:
    signature = _signature(theirs)
    given = signature.bind(*args, **kwargs).arguments
    if given.get("labels") is None or given.get("output_processor") is not None:
        return theirs(*args, **kwargs)
    if is_inference() or any(given.get(name) is not None for name in ("inference_context", "inference_params")):
        return theirs(*args, **kwargs)
    if "output_processor" not in signature.parameters:
        patch._decline(f"{type(args[0]).__name__} takes no output_processor before Megatron-Core 0.21")
        return theirs(*args, **kwargs)
    if logits_are_observed():  # Perhaps in only a few steps, far into a job.
        patch._decline("an observer wants output_logits")
        return theirs(*args, **kwargs)
    place = list(signature.parameters).index("output_processor")
    if place < len(args):
        return theirs(*args[:place], processor, *args[place + 1 :], **kwargs)
    return theirs(*args, **kwargs | {"output_processor": processor})


def _checked_models() -> tuple[type, type]:
    """GPTModel and HybridModel."""
    try:
        version = importlib.import_module("megatron.core").__version__
    except ImportError as error:
        raise LoadError(f"this needs Megatron-Core {_KNOWN}, which does not import ({describe(error)})") from error
    try:
        gpt = importlib.import_module("megatron.core.models.gpt.gpt_model").GPTModel
        hybrid = importlib.import_module("megatron.core.models.hybrid.hybrid_model").HybridModel
        is_inference()
        difference = _difference(gpt._postprocess, language_module().compute_language_model_loss)
    except (ImportError, AttributeError) as error:
        difference = describe(error)
    if difference is not None:
        raise LoadError(f"loss-head knows Megatron-Core {_KNOWN}, and {version} differs: {difference}")
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        warn_at_caller(f"loss-head knows Megatron-Core {_KNOWN}. {version} has the same seams, untested", UserWarning)
    return gpt, hybrid


def _difference(postprocess: Any, loss: Any) -> str | None:
    if missing := sorted(_HOOKED.difference(_signature(postprocess).parameters)):
        return f"GPTModel._postprocess takes no {missing[0]}"
    found = list(_signature(loss).parameters)[1:]
    if found not in (["labels", "logits"], ["labels", "logits", "return_argmax"]):
        return f"compute_language_model_loss takes ({', '.join(found)})"
    return None
