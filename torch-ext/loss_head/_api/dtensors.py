"""Calls a public function on the local shards of DTensors. Autograd turns their gradients back into DTensors.

Each dimension of the mesh splits the vocabulary, splits the tokens, or repeats the call. An input that is placed
otherwise is redistributed first. A plain tensor beside DTensors counts as this rank's shard.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._common.offloading import is_checkpointed
from . import checks as check
from .checks import is_dtensor
from .linear_call import SeededSamples, new_seed
from .mesh import Layout, layout_of
from .results import TokenScores

_Function = TypeVar("_Function", bound=Callable[..., Any])
_STATES = "hidden", "teacher_hidden"
_HEADS = "weight", "bias", "teacher_weight", "teacher_bias"
_PER_TOKEN = "labels", "mask", "ids", "support", "use_support", "token_weights"


def accepts_dtensors(function: _Function) -> _Function:
    """Sends a call to the local shards if its `weight`, or for lack of one its `logits`, is a DTensor."""
    parameters = inspect.signature(function).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    head = "weight" if "weight" in names else "logits"
    place = names.index(head)

    def wrapper(*args: Any, **keywords: Any) -> Any:
        if is_dtensor(args[place] if len(args) > place else keywords.get(head)) and len(args) <= len(names):
            return _call_on_shards(function, dict(**dict(zip(names, args)), **keywords))
        return function(*args, **keywords)

    # The compiler limits the graphs of each code object, so the four functions must not share one.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(_Function, functools.wraps(function)(wrapper))


def _call_on_shards(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """`arguments` are those that the caller has given, by name."""
    layout = layout_of(arguments)
    local = {name: _local(layout, name, value) for name, value in arguments.items()}
    if check.flag("inplace_backward", local.get("inplace_backward", False)):
        local["inplace_backward"] = False  # Autograd cannot see that a write to a shard has changed its DTensor.
    if local.get("grad_samples") is not None or local.get("grad_tolerance") is not None:
        local["grad_samples"] = SeededSamples(local.get("grad_samples"), layout.shared_seed(new_seed(local["weight"])))
    result = function(**{**local, **layout.split})
    if not torch.compiler.is_compiling() and not is_checkpointed():
        _pass_on_writes(layout.shards, result)
    given = [arguments[name] for name in ("labels", "mask", "hidden", "logits") if arguments.get(name) is not None]
    return _distributed(layout, result, arguments) if layout.splits_tokens or is_dtensor(given[0]) else result


def _pass_on_writes(shards: list[tuple[Tensor, Tensor]], result: Any) -> None:
    """Lets autograd refuse a backward after a write to a DTensor, which does not count as a write to its shard."""
    versions = [(whole, whole._version, local) for whole, local in shards if not whole.is_inference()]

    def before_backward(_: Any) -> None:
        for whole, version, local in versions:
            if whole._version != version:
                torch.autograd.graph.increment_version(local)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            versions.clear()

    for value in vars(result).values():
        if isinstance(value, Tensor) and value.grad_fn is not None:
            value.grad_fn.register_prehook(before_backward)


def _local(layout: Layout, name: str, value: Any) -> Any:
    if name == "low_rank" and isinstance(value, (tuple, list)) and len(value) == 2:
        layout.check_plain("low_rank's low_weight", value[1])
        return layout.states("low_rank", value[0]), layout.head("low_rank", value[1])
    if not is_dtensor(value):
        if name in ("bias", "num_items_in_batch"):
            layout.check_plain(name, value)
        return value
    if name in _STATES:
        return layout.states(name, value)
    if name in _HEADS:
        return layout.head(name, value)
    if name in _PER_TOKEN:
        return layout.per_token(name, value)
    if name in ("temperature", "jsd_weight", "tv_weight", "ce_weight"):
        check.broadcasts(name, value, layout.tokens, "that of the tokens")
        return layout.per_token(name, value.expand(layout.tokens))
    if name in ("logits", "teacher_logits"):
        return layout.logits(value)
    return layout.weight_grad(value) if name == "weight_grad" else layout.common(name, value)


def _distributed(layout: Layout, result: Any, arguments: dict[str, Any]) -> Any:
    """Returns the result of all the mesh's tokens. Every rank can read its means and sums as they are."""
    fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, TokenScores):
        return TokenScores(**{name: None if own is None else layout.scores(own) for name, own in fields.items()})
    reduction, own_count = arguments.get("reduction", "mean"), fields.pop("num_tokens")
    count, fields = layout.total(own_count), {name: own for name, own in fields.items() if own is not None}
    whole = {"num_tokens": layout.replicated(count)}
    if "per_token" in fields:
        whole["per_token"] = _distributed(layout, fields.pop("per_token"), arguments)
    if reduction == "none":
        return type(result)(**whole, **{name: layout.scores(own) for name, own in fields.items()})
    if reduction == "sum" and not arguments.get("reduce_hidden_grad", True):
        # A framework that adds up the ranks' parts of dX adds up those of the loss too, from their local tensors.
        whole["loss"] = layout.partial(fields.pop("loss"))
    share = (own_count / count.clamp_min(1)).to(torch.float32)
    is_summed = reduction == "sum" or arguments.get("num_items_in_batch") is not None
    parts = [own if name == "loss" and is_summed else own * share for name, own in fields.items()]
    totals = layout.total(torch.stack(parts))
    for place, name in enumerate(fields):
        # Each is a copy, because a caller may edit it in place.
        whole[name] = layout.replicated((totals if name == "loss" else totals.detach())[place].clone())
    return type(result)(**whole)
