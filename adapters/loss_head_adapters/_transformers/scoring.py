"""`score`: the per-token scores of a causal language model, with no logits."""

from __future__ import annotations

import inspect
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._common.operands import DTYPES
from .._loading.load import load
from .._patch import Patch
from .models import checked_language_model, path_to
from .wrapping import patches_of

_LOAD_OPTIONS = tuple(inspect.signature(load).parameters)
_MODELS_OWN = "hidden", "weight", "bias", "low_rank", "logit_scale", "softcap"
# `load` checks the kernels and may ask the Hub, which is too slow for each call. These patches replace nothing.
_loaded: dict[str, Patch] = {}


def score(model: nn.Module, batch: Mapping[str, Any], **options: Any) -> Any:
    """Runs `model` on `batch`, and returns the `TokenScores` of each next token, `[batch, length - 1]`.

    Entry `t` is about token `t + 1`, and is 0 where that token is ignored. The scores have the model's scale, softcap
    and adapters, and take a gradient as its logits would.

    Args:
        model: A causal language model, patched or not, or a wrapper of one such as PEFT's or DDP.
        batch: The model's inputs, such as a tokenizer returns. Its `labels` are not shifted. Without them the labels
            are `input_ids`, but for padding and for the first token of each text.
        options: Keywords of `linear_logprobs`, such as `outputs`, `temperature` or `top_k`, or of `load`. Without any
            of `load`'s, a patched model uses the kernels and the budget of its patch.
    """
    inner = checked_language_model(model)
    if inner.config.is_encoder_decoder:
        raise TypeError(f"model must be a causal language model, got the encoder-decoder {type(inner).__name__}")
    labels = _next_tokens(batch, options.get("ignore_index", -100))
    patch = _patch_for(inner, {name: options.pop(name) for name in _LOAD_OPTIONS if name in options})
    _check_names(options, patch)

    # We import these late because they import torch's compiler, which takes seconds.
    from .lazy_logits import real
    from .stand_in_kernels import is_stand_in, logprobs
    from .stand_ins import stand_in_logits

    inputs = {name: value for name, value in batch.items() if name != "labels"}
    if "use_cache" in _parameters(inner.forward):
        inputs.setdefault("use_cache", False)
    with stand_in_logits(model, patch):
        outputs = model(**inputs)
    logits = _before_each(labels, outputs["logits"] if isinstance(outputs, Mapping) else outputs[0], model, inner)
    if is_stand_in(logits):
        return logprobs(logits, labels, **options)
    return _from_logits(real(logits), labels, options, patch)


def _next_tokens(batch: Any, ignore_index: Any) -> Tensor:
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a dictionary of the model's inputs, got {type(batch).__name__}")
    name = "input_ids" if batch.get("labels") is None else "labels"
    if (tokens := batch.get(name)) is None:
        raise ValueError(f"batch must hold input_ids or labels, got {list(batch)}")
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        got = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
        raise TypeError(f"batch[{name!r}] must be a tensor of token ids, as return_tensors='pt' gives, got {got}")
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise ValueError(f"batch[{name!r}] must be [batch, length], got {list(tokens.shape)}")
    if batch.get("shift_labels") is not None:
        raise ValueError("score shifts the labels itself, so batch must hold labels and not shift_labels")
    if name == "labels":
        return tokens[:, 1:]
    if not isinstance(ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    return tokens[:, 1:].masked_fill(_unpredicted(batch, tokens), int(ignore_index))


def _unpredicted(batch: Mapping[str, Any], tokens: Tensor) -> Tensor:
    """Marks the next tokens that are padding or that begin a text, as after left padding or in a packed row."""
    marks = torch.zeros_like(tokens[:, 1:], dtype=torch.bool)
    if (mask := batch.get("attention_mask")) is not None:
        if not isinstance(mask, Tensor) or mask.shape != tokens.shape:
            got = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(f"without labels, attention_mask must be {list(tokens.shape)}, as input_ids is, got {got}")
        is_padding = mask.to(tokens.device) == 0
        marks = is_padding[:, 1:] | is_padding[:, :-1]
    if isinstance(positions := batch.get("position_ids"), Tensor) and positions.shape[1:] == tokens.shape[1:]:
        marks = marks | (positions[:, 1:].to(tokens.device) == 0)
    return marks


def _patch_for(model: Any, load_options: dict[str, Any]) -> Patch:
    if not load_options and (patches := patches_of(model)):
        return patches[0]
    key = repr([sorted(load_options.items()), os.environ.get("LOSS_HEAD_REPO"), os.environ.get("LOSS_HEAD_SNAPSHOT")])
    if key not in _loaded:
        _loaded[key] = Patch(load_options.pop("repo_id", None), None, load_options)
    _loaded[key]._warned.clear()  # Models share this patch, and each must warn. Python's filter drops the repeats.
    return _loaded[key]


def _parameters(function: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(function).parameters


def _check_names(options: dict[str, Any], patch: Patch) -> None:
    """Raises before the model runs. Older kernels name the features that they lack."""
    if not options:
        return
    kernels = patch.loaded.kernels
    taken = _parameters(kernels._module.linear_logprobs)
    for name in kernels._understood(options):
        if name in _MODELS_OWN or name == "labels":
            raise TypeError(f"score takes {name} from the {'batch' if name == 'labels' else 'model'}, not as an option")
        if name not in taken:
            raise TypeError(f"score got the option {name!r}, which neither linear_logprobs nor load takes")


def _before_each(labels: Tensor, logits: Any, model: nn.Module, inner: nn.Module) -> Any:
    """Returns the logits that predict `labels`. PEFT's prompt tuning puts tokens of its own before the batch's."""
    rows, length = len(labels), labels.shape[1] + 1
    if logits.ndim == 3 and logits.shape[0] == rows:
        extra = logits.shape[1] - length
        if extra == 0 or (extra > 0 and any(hasattr(outer, "prompt_encoder") for outer in path_to(model, inner)[0])):
            return logits[:, extra:-1]
    raise ValueError(f"the model's logits are {list(logits.shape)}, but the batch's tokens are {[rows, length]}")


def _from_logits(logits: Tensor, labels: Tensor, options: dict[str, Any], patch: Patch) -> Any:
    """Scores the logits of a model that was declined. The options that only plan the projection have no use here."""
    kernels = patch.loaded.kernels
    if options.get("weight_grad") is not None:
        raise ValueError("weight_grad needs a head that the kernels serve, and this one keeps its stock path")
    taken = _parameters(kernels._module.token_logprobs)
    options = {name: value for name, value in options.items() if name in taken}
    return kernels.token_logprobs(
        logits if logits.dtype in DTYPES else logits.float(), labels.to(logits.device), **options
    )
