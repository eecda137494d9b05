"""`score` and `divergence`: the kernels' results for whole causal language models, with no logits."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .._common.arguments import check_count
from .._common.errors import LoadError
from .._common.operands import DTYPES
from .._loading.keywords import too_old
from .._loading.load import load
from .._patching.patch import Patch
from .._patching.wrapping import patches_of
from .models import checked_language_model, path_to
from .next_tokens import check_causal, next_tokens

_LOAD_OPTIONS = tuple(inspect.signature(load).parameters)
_MODELS_OWN = "hidden", "weight", "logits", "bias", "low_rank", "logit_scale", "softcap"
# `load` checks the kernels and may ask the Hub, which is too slow for each call. These patches replace nothing.
_loaded: dict[str, Patch] = {}


def score(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> Any:
    """Runs `model` on `batch`, and returns the `TokenScores` of each next token, `[batch, length - 1]`.

    Entry `t` is about token `t + 1`, and is 0 where that token is ignored, which the result's `mask` shows. The scores
    have the model's scale, softcap and adapters, and take a gradient as its logits would.

    Args:
        model: A causal language model, patched or not, or a wrapper of one such as PEFT's or DDP.
        batch: The model's inputs, such as a tokenizer returns. Its `labels` are not shifted, and default to
            `input_ids`, but for padding and for the first token of each text.
        options: Keywords of `linear_logprobs`, such as `outputs`, `temperature` or `top_k`, or of `load`. Without any
            of `load`'s, a patched model uses the kernels and the budget of its patch.
    """
    inner = checked_language_model(model)
    labels = next_tokens(inner.config, batch, options.get("ignore_index", -100))
    check_causal(inner, batch)
    patch = _patch_for(inner, {name: options.pop(name) for name in _LOAD_OPTIONS if name in options})
    _check_names("score", "linear_logprobs", options, patch)

    # We import these late because they import torch's compiler, which takes seconds.
    from .._logits import Head, is_deferred, linear_function
    from .forward import deferring

    with deferring(model, Head(patch)):
        logits = _logits_of(model, batch, labels)
        if is_deferred(logits):
            scores = linear_function("linear_logprobs", logits, labels, **options)
        else:
            scores = _from_logits(logits, labels, options, patch)
    # The result is frozen, and that of a snapshot's kernels may lack the field.
    vars(scores)["mask"] = (labels != options.get("ignore_index", -100)).to(logits.device)
    return scores


def divergence(student: nn.Module, teacher: nn.Module, batch: Mapping[str, Any], **options: Any) -> Any:
    """Runs both models on `batch`, and returns the `Divergence` between their distributions of each next token.

    Each model has its own scale, softcap and adapters, and the teacher gets no gradient. The tokens are those that
    `score` would score, and they are also the labels of `ce_weight`.

    Args:
        options: Keywords of `linear_jsd`, such as `beta`, `temperature`, `ce_weight` or `tv_weight`, or of `load`.
    """
    inner, teachers = checked_language_model(student), checked_language_model(teacher)
    labels = next_tokens(inner.config, batch, options.get("ignore_index", -100))
    check_causal(inner, batch)
    check_causal(teachers, batch)
    patch = _patch_for(inner, {name: options.pop(name) for name in _LOAD_OPTIONS if name in options})
    if not patch.loaded.kernels.takes("ce_weight"):
        raise too_old(patch.loaded.revision, "divergence")
    _check_names("divergence", "linear_jsd", options, patch)

    from .._logits import Head, is_deferred, linear_function
    from .forward import deferring

    with deferring(teacher, Head(patch)), torch.no_grad():
        teacher_logits = _logits_of(teacher, batch, labels)
    with deferring(student, Head(patch)):
        patch.step.declined = None
        logits = _logits_of(student, batch, labels)
        if not (labels.numel() or is_deferred(logits)):  # No token has a next one, so any head gives the same zeros.
            rows, options = logits[..., :1].float(), options | {"labels": labels, "vocab_size": None}
            return patch.run("linear_jsd", rows, rows.new_zeros(1, 1), teacher_logits=rows.detach(), **options)
        if not is_deferred(logits):
            why = patch.step.declined or "the model changes its logits in a way that they lack"
            raise LoadError(f"divergence needs the kernels to serve the student's head, and they cannot: {why}")
        size = options.pop("vocab_size", None)
        if size is not None:
            if check_count("vocab_size", size, 1) > min(logits.shape[-1], teacher_logits.shape[-1]):
                raise ValueError(f"vocab_size must be at most each model's number of logits, got {size}")
            logits, teacher_logits = logits[..., :size], teacher_logits[..., :size]
        return linear_function("linear_jsd", logits, labels, teacher=teacher_logits, **options)


def _logits_of(model: nn.Module, batch: Mapping[str, Any], labels: Tensor) -> Any:
    inner, inputs = checked_language_model(model), {name: value for name, value in batch.items() if name != "labels"}
    if "use_cache" in _parameters(type(inner).forward):
        inputs.setdefault("use_cache", False)
    outputs = model(**inputs)
    return _before_each(labels, outputs["logits"] if isinstance(outputs, Mapping) else outputs[0], model, inner)


def _patch_for(model: Any, load_options: dict[str, Any]) -> Patch:
    if not load_options and (patches := patches_of(model)):
        return patches[0]
    key = repr([sorted(load_options.items()), os.environ.get("LOSS_HEAD_REPO"), os.environ.get("LOSS_HEAD_SNAPSHOT")])
    if key not in _loaded:
        _loaded[key] = Patch(load_options.pop("repo_id", None), load_options)
    _loaded[key].warned.clear()  # Models share this patch, and each must warn. Python's filter drops the repeats.
    return _loaded[key]


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(function).parameters


def _check_names(caller: str, function: str, options: dict[str, Any], patch: Patch) -> None:
    """Raises before the model runs. Older kernels name the features that they lack."""
    if not options:
        return
    kernels = patch.loaded.kernels
    taken = _parameters(getattr(kernels._module, function))
    for name in kernels.understood(options):
        if name.removeprefix("teacher_") in _MODELS_OWN or name == "labels":
            source = "batch" if name == "labels" else "model"
            raise TypeError(f"{caller} takes {name} from the {source}, not as an option")
        if name not in taken:
            raise TypeError(f"{caller} got the option {name!r}, which neither {function} nor load takes")


def _before_each(labels: Tensor, logits: Any, model: nn.Module, inner: nn.Module) -> Any:
    """Returns the logits that predict `labels`. PEFT's prompt tuning puts tokens of its own before the batch's."""
    rows, length = len(labels), labels.shape[1] + 1
    if logits.ndim == 3 and logits.shape[0] == rows:
        extra = logits.shape[1] - length
        if extra == 0 or (extra > 0 and any(hasattr(outer, "prompt_encoder") for outer in path_to(model, inner))):
            return logits[:, extra:-1]
    raise ValueError(f"the model's logits are {list(logits.shape)}, but the batch's tokens are {[rows, length]}")


def _from_logits(logits: Tensor, labels: Tensor, options: dict[str, Any], patch: Patch) -> Any:
    """Scores the logits of a model that was declined. The options that only plan the projection have no use here."""
    kernels = patch.loaded.kernels
    if options.get("weight_grad") is not None:
        raise ValueError("weight_grad needs a head that the kernels serve, and this one keeps its stock path")
    taken = _parameters(kernels._module.token_logprobs)
    options = {name: value for name, value in options.items() if name in taken}
    options = tree_map_only(Tensor, lambda tensor: tensor.to(logits.device), options)
    return kernels.token_logprobs(
        logits if logits.dtype in DTYPES else logits.float(), labels.to(logits.device), **options
    )
