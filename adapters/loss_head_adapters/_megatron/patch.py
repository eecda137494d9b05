"""`patch_megatron`: checks that Megatron-Core's methods have the signatures we know, and replaces them."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any

from .._common.compiler import constant_result
from .._common.errors import LoadError, check_flags, describe, warn_at_caller
from .._compiling import CallCounter, eager_unless_fullgraph
from .._patch import Patch, replace
from .deferred import acceptance_replacements, deferred_head
from .heads import OutputProcessor, loss_from_logits, refuse_faults
from .idle import NO_LABELS, OWN_PROCESSOR, IdleCheck
from .rules import (
    is_deferred,
    is_inference,
    is_megatrons,
    language_module,
    logit_readers,
    logits_are_observed,
    model_faults,
)

_KNOWN = "0.18 to 0.21"
_OLDEST, _FIRST_UNKNOWN = (0, 18), (0, 22)
_HOOKED = {"labels", "inference_context", "output_processor"}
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
        cross_entropy: The loss from logits, whichever implementation the config names, is `token_logprobs` in place.
        memory_budget: Bytes of scratch for each call of the fused head. The default is unlimited.
        grad_samples: The fused head samples the hidden states' gradient, as in `linear_logprobs`.
        skip_ignored: Tokens with a negative label cost no GEMM time, for one host sync in each forward.
        load_options: `load`'s keywords. It also gets `repo_id`.

    Raises:
        LoadError: Megatron-Core is missing, or its methods differ from those we know. Nothing is patched then.
    """
    check_flags(fused_linear_cross_entropy=fused_linear_cross_entropy, cross_entropy=cross_entropy)
    gpt, hybrid = _checked_models()
    patch = _new_patch(repo_id, memory_budget, grad_samples, skip_ignored, load_options)
    count, processor = CallCounter(patch), OutputProcessor(patch, skip_ignored)
    fused = {gpt: "_postprocess", hybrid: "forward"} if fused_linear_cross_entropy else {}
    check = IdleCheck(patch, count, fused, cross_entropy)
    hooked: Callable[..., Any] = functools.partial(_with_fused_head, check, count, processor)
    replacements = [(owner, name, hooked) for owner, name in fused.items()]
    if fused:
        replacements += acceptance_replacements()
    if cross_entropy:
        from_logits = functools.partial(eager_unless_fullgraph(loss_from_logits), patch, count)
        replacements.append((language_module(), "compute_language_model_loss", from_logits))
    if replacements:
        check.start()
    patch._cleanups += [replace(*replacement, lambda: patch._active) for replacement in replacements]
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
    _checked_models()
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


_signature = functools.lru_cache(maxsize=64)(inspect.signature)


@constant_result
def _parameters(function: Any) -> tuple[str, ...]:
    return tuple(_signature(function).parameters)


def _with_fused_head(
    check: IdleCheck, count: CallCounter, processor: OutputProcessor, theirs: Any, *args: Any, **kwargs: Any
) -> Any:
    model, names = args[0], _parameters(theirs)
    if not model.post_process:  # An earlier pipeline stage has no head.
        return theirs(*args, **kwargs)
    given = dict(zip(names, args), **kwargs)
    if is_deferred(model) or isinstance(given.get("output_processor"), OutputProcessor):  # Their owner counts the call.
        check.reached(model, None)
        return theirs(*args, **kwargs)
    if (why := _why_stock(given)) is not None:
        check.reached(model, why)
        return theirs(*args, **kwargs)
    has_hook = "output_processor" in names
    if (why := _why_not_served(model, theirs, has_hook)) is not None:
        check.reached(model, why, warn=True)
        return theirs(*args, **kwargs)
    check.reached(model, None)
    # Megatron's hook does not cover the heads of multi-token prediction, and HybridModel has none before 0.21.
    if model.config.mtp_num_layers or not has_hook:
        refuse_faults(model.output_layer, model.compute_language_model_loss, model._scale_logits)
        if (why := _why_not_deferred(model, theirs)) is None:
            with deferred_head(model, processor._head):
                return theirs(*args, **kwargs)
        count.declined(f"the heads of multi-token prediction make logits, because {why}", warn=True)
    place = names.index("output_processor")
    if place < len(args):
        return theirs(*args[:place], processor, *args[place + 1 :], **kwargs)
    return theirs(*args, **kwargs | {"output_processor": processor})


def _why_stock(given: dict[str, Any]) -> str | None:
    """Returns why a forward with these arguments is not for the fused head, or None. These are ordinary calls."""
    if is_inference() or given.get("inference_context") is not None or given.get("inference_params") is not None:
        return "the call is for inference"
    if given.get("output_processor") is not None:
        return OWN_PROCESSOR
    return NO_LABELS if given.get("labels") is None else None


def _why_not_served(model: Any, method: Any, has_hook: bool) -> str | None:
    """Returns why a forward that is meant for the fused head must make logits, or None."""
    if logits_are_observed():  # An observer may run in only a few steps, far into a job, so we do not refuse it.
        return "an observer wants output_logits"
    if has_hook:
        return None
    if (why := _why_not_deferred(model, method)) is None and (fault := next(model_faults(model), None)) is not None:
        why = f"the fused head cannot serve {fault}"
    return None if why is None else f"{type(model).__name__} takes no output_processor here, and {why}"


def _why_not_deferred(model: Any, method: Any) -> str | None:
    if not is_megatrons(method):
        return "other code, which may read logits, has wrapped or replaced the model's method"
    return next(logit_readers(model), None)


def release_fault() -> str | None:
    """Says why the installed Megatron-Core cannot be patched, or returns None if it can."""
    try:
        version = importlib.import_module("megatron.core").__version__
    except ImportError as error:
        return f"this needs Megatron-Core {_KNOWN}, which does not import ({describe(error)})"
    try:
        gpt, _ = _models()
        is_inference()
        difference = _difference(gpt._postprocess, language_module().compute_language_model_loss)
    except (ImportError, AttributeError) as error:
        difference = describe(error)
    return (
        None if difference is None else f"loss-head knows Megatron-Core {_KNOWN}, and {version} differs: {difference}"
    )


def _models() -> tuple[Any, Any]:
    gpt = importlib.import_module("megatron.core.models.gpt.gpt_model").GPTModel
    return gpt, importlib.import_module("megatron.core.models.hybrid.hybrid_model").HybridModel


def _checked_models() -> tuple[type, type]:
    """Returns GPTModel and HybridModel. Raises if this Megatron-Core cannot be patched."""
    if (fault := release_fault()) is not None:
        raise LoadError(fault)
    version = importlib.import_module("megatron.core").__version__
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _FIRST_UNKNOWN:
        untested = f"{version} is untested, but the methods that the patch replaces take the same parameters"
        warn_at_caller(f"loss-head knows Megatron-Core {_KNOWN}. {untested}", UserWarning)
    return _models()


def _difference(postprocess: Any, loss: Any) -> str | None:
    if missing := sorted(_HOOKED.difference(_signature(postprocess).parameters)):
        return f"GPTModel._postprocess takes no {missing[0]}"
    found = list(_signature(loss).parameters)[1:]
    if found not in (["labels", "logits"], ["labels", "logits", "return_argmax"]):
        return f"compute_language_model_loss takes ({', '.join(found)})"
    return None
