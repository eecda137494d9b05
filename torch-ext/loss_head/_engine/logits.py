"""`token_logprobs`. The logits exist already, so there is no GEMM, no plan and no loop."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _torch
from .._common.backend import Backend
from .._common.blocks import Logits, Scored, Upstream
from .._common.options import Options
from .._common.records import Gradients, Inputs, Outputs, Saved, empty_outputs
from .._common.token_stats import IGNORED
from . import tokens
from .backend import choose_backend
from .selected import id_count, list_selected, score_selected, split_gradient, token_ids, unpack
from .shard import Shard
from .signature import new_signature
from .temperature import with_temperature
from .top_k import new_top_keys, select_top


def forward(options: Options, inputs: Inputs) -> tuple[Outputs, Saved]:
    backend, shard = choose_backend(options.backend, inputs.hidden.device), Shard(options.sharding)
    if inputs.hidden.is_cpu:
        tokens.reject_invalid(options, inputs)
    labels = tokens.marked_labels(options, inputs)
    total = labels.shape[0]
    transform = with_temperature(options.transform, inputs.temperature, labels, options.ignore_index)
    logits = Logits(inputs.hidden, labels.new_empty(total, dtype=torch.int32), shard.columns, shard.vocab, transform)
    if shard.is_whole and not options.excludes_ids:
        targets = logits.targets
        token_stats = backend.score_logits(logits, labels, options.ignore_index, options.wanted)
    else:
        token_stats, targets = _score_in_steps(options, inputs._replace(labels=labels), backend, shard, logits)

    outputs, packed = empty_outputs(options, token_stats, total), list_selected(options, inputs, targets)
    if packed is not None:
        scored = Scored(token_stats[:, :total], targets, transform, options.supported)
        outputs = outputs._replace(**_score_selected(options, inputs, backend, shard, logits, scored, packed))
    backend.write_outputs(token_stats, None, targets, outputs)
    return outputs, Saved(token_stats, targets, packed)


def _score_selected(
    options: Options, inputs: Inputs, backend: Backend, shard: Shard, logits: Logits, scored: Scored, packed: Tensor
) -> dict[str, Tensor]:
    """Returns the outputs of the ids and of the top k. Under a support it also rewrites the label's logprob."""
    selected, has_logits, top = unpack(packed, len(scored.targets)), len(scored.targets) and shard.columns, {}
    if token_ids(inputs):
        if has_logits:
            backend.read_selected(logits, shard.own_selected(selected))
        shard.add_up(selected.unscaled_logits)  # Each is 0 but on the rank that has its column.
    if (top_keys := new_top_keys(options.top_k, scored.targets)) is not None:
        if has_logits:
            backend.find_top(logits, top_keys)
        top["top_ids"] = select_top(inputs, scored, selected, shard.highest(top_keys))
    return {**top, **score_selected(backend, options, scored, selected, id_count(inputs), inputs.use_support)}


def _score_in_steps(
    options: Options, inputs: Inputs, backend: Backend, shard: Shard, logits: Logits
) -> tuple[Tensor, Tensor]:
    """Serves a split vocabulary or excluded ids. Returns finished `token_stats` and the whole head's targets."""
    assert inputs.labels is not None
    total, wanted = len(inputs.labels), options.wanted
    token_stats, order, targets, _ = backend.list_tokens(inputs.labels, shard.vocab, options.ignore_index, False)
    own = logits, shard.own_targets(targets), IGNORED, wanted
    if shard.columns and options.excludes_ids and (packed := list_selected(options, inputs, targets)) is not None:
        token_stats = _torch.score_logits(*own, shard.own_selected(unpack(packed, total)).columns)
    elif shard.columns:
        token_stats = backend.score_logits(*own)
    if shard.is_whole:
        return token_stats, targets
    scored = Scored(token_stats[:, :total], targets, logits.transform, options.supported)
    shard.join(backend, scored, total, wanted, new_signature(options, inputs, targets, order))
    if total:
        backend.finish(token_stats[:, :total], targets, shard.vocab, logits.transform, wanted)
    return token_stats, targets


def backward(options: Options, inputs: Inputs, saved: Saved, grads: Outputs) -> Gradients:
    """If there is a `grad_buffer`, it holds the logits and their gradient replaces them."""
    in_place = inputs.grad_buffer
    values = inputs.hidden if in_place is None else in_place
    out = values.new_empty(values.shape) if in_place is None else in_place
    token_stats, targets, shard = saved.token_stats, saved.targets, Shard(options.sharding)
    total, result = targets.shape[0], Gradients(out if in_place is None else None)
    if total == 0 or shard.columns == 0:
        out.zero_()
        return result

    backend, entries = choose_backend(options.backend, values.device), None
    transform = with_temperature(options.transform, inputs.temperature, targets, IGNORED)
    upstream = Upstream(
        token_stats.new_zeros(total) if grads.logprobs is None else grads.logprobs, grads.entropy, grads.logsumexp
    )
    if saved.selected is not None:
        selected = unpack(saved.selected, total)
        scored = Scored(token_stats[:, :total], targets, transform, options.supported)
        given = grads.top_logprobs, grads.id_logprobs, inputs.use_support
        upstream, entries = split_gradient(backend, options, scored, selected, upstream, *given)
    if entries is not None and entries.alone:
        out.zero_()
    else:
        logits = Logits(values, shard.own_targets(targets), shard.columns, shard.vocab, transform)
        backend.logits_gradient(logits, token_stats, upstream, out)
    if entries is not None:
        backend.put_selected(out, shard.own_selected(selected).columns, entries.entries, 0)
    return result
