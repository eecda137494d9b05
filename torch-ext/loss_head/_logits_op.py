"""The custom ops behind `token_logprobs`."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import choose_backend, running_on
from ._op import Op
from ._picks import TokenIds, list_picks, split_gradient, unpack
from ._primitives import Backend, Logits, Scored, Transform, Upstream
from ._schema import collect_scores, schema, wanted_for, without_gradient
from ._shard import Shard, sharding_of
from ._table import IGNORED, Row, Wanted, token_pitch
from ._tokens import reject_invalid, spoil_labels


class LogitsSettings(NamedTuple):
    vocab: int  # This and the next four are a `Sharding`.
    widest: int
    group: str
    ranks: int
    sequence_parallel: bool
    logit_scale: float
    softcap: float | None
    temperature: float
    ignore_index: int
    outputs: str
    backend: str
    inplace_backward: bool
    supported: bool

    def describe(self, values: Tensor, targets: Tensor, shard: Shard) -> Logits:
        transform = Transform(self.logit_scale, self.softcap, self.temperature)
        return Logits(values, targets, shard.columns, shard.vocab, transform)


def _score_with_ranks(
    backend: Backend, shard: Shard, logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted
) -> Tensor:
    """As `Backend.score_logits`. The targets that it leaves are the whole head's."""
    total = len(labels)
    table, listing, _ = backend.list_tokens(labels, shard.vocab, ignore_index, scored_first=False)
    targets = listing[1, :total]
    if shard.columns:
        table = backend.score_logits(logits, shard.own_targets(targets), IGNORED, wanted)
    shard.join(backend, table[:, :total], targets, total, logits.transform.gain, wanted)
    if total:
        backend.finish(table[:, :total], targets, shard.vocab, logits.transform, wanted)
    logits.targets.copy_(targets)
    return table


def _forward(values: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Returns the seven scores, flat like `labels`, then the table, the targets and the picks for backward."""
    token_ids, settings, total = TokenIds(*rest[:2]), LogitsSettings(*rest[2:]), len(labels)
    backend, shard = choose_backend(settings.backend, values.device), Shard(sharding_of(settings))
    vocab, ignore_index = settings.vocab, settings.ignore_index
    wanted = wanted_for(settings.outputs, token_ids.ids is not None and not settings.supported)
    with running_on(values.device):
        if labels.is_cpu:
            reject_invalid(labels, token_ids, vocab, ignore_index)
        logits = settings.describe(values, labels.new_empty(total, dtype=torch.int32), shard)
        score = backend.score_logits if shard.is_whole else functools.partial(_score_with_ranks, backend, shard)
        table = score(logits, spoil_labels(labels, token_ids, vocab, ignore_index), ignore_index, wanted)
        packed, id_logprobs = list_picks(token_ids, logits.targets, vocab), table.new_zeros(total, token_ids.id_count)
        if total and (picks := unpack(packed, total)) is not None:
            if shard.columns:
                backend.read_picks(logits, shard.own_picks(picks))
            shard.add_up(picks.levels)  # Each is 0 but on the rank that has its column.
            scored = Scored(table[:, :total], logits.targets, logits.transform, settings.supported)
            backend.score_picks(scored, picks, id_logprobs)
        scores = collect_scores(settings.outputs, table, lambda row: table[row, :total].clone())
    return *scores, id_logprobs, table, logits.targets, packed


def _forward_fake(values: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    token_ids, total = TokenIds(*rest[:2]), labels.shape[0]
    table = values.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    scores = collect_scores(LogitsSettings(*rest[2:]).outputs, table, lambda _: table.new_empty(total))
    saved = table, values.new_empty(total, dtype=torch.int32), token_ids.new_packed(values, total)
    return *scores, table.new_empty(total, token_ids.id_count), *saved


def _write_gradient(out: Tensor, values: Tensor, table: Tensor, targets: Tensor, packed: Tensor, *rest: Any) -> None:
    (logprobs, entropy, logsumexp, grad_ids), settings, total = rest[:4], LogitsSettings(*rest[4:]), len(targets)
    shard = Shard(sharding_of(settings))
    if total == 0 or shard.columns == 0:
        out.zero_()
        return
    with running_on(values.device):
        backend = choose_backend(settings.backend, values.device)
        logits = settings.describe(values, shard.own_targets(targets), shard)
        upstream = Upstream(table.new_zeros(total) if logprobs is None else logprobs, entropy, logsumexp)
        if (picks := unpack(packed, total)) is None:
            backend.logits_gradient(logits, table, upstream, out)
            return
        scored = Scored(table[:, :total], targets, logits.transform, settings.supported)
        upstream, picked = split_gradient(backend, scored, picks, upstream, grad_ids)
        if picked.alone:
            out.zero_()
        else:
            backend.logits_gradient(logits, table, upstream, out)
        backend.put_picks(out, shard.own_picks(picks).columns, picked.entries, 0)


_BACKWARD_INPUTS = (
    "Tensor table, Tensor targets, Tensor picks, "
    "Tensor? grad_logprobs, Tensor? grad_entropy, Tensor? grad_logsumexp, Tensor? grad_ids"
)


def _new_gradient(values: Tensor, *rest: Any) -> Tensor:
    out = values.new_empty(values.shape)
    _write_gradient(out, values, *rest)
    return out


logits_backward = Op(
    "logits_backward",
    _new_gradient,
    lambda values, *_: values.new_empty(values.shape),
    schema(f"Tensor logits, {_BACKWARD_INPUTS}", LogitsSettings, results=1),
)
logits_backward_inplace = Op(
    "logits_backward_inplace",
    lambda values, *rest: _write_gradient(values, values, *rest),
    None,
    schema(f"Tensor(a!) logits, {_BACKWARD_INPUTS}", LogitsSettings, results=0),
    mutated="logits",
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings, ctx.overwritten = LogitsSettings(*inputs[4:]), False
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*without_gradient(ctx.settings.outputs, output[:7]), *output[7:])
    ctx.save_for_backward(inputs[0], *output[7:])


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.overwritten:
        raise RuntimeError("token_logprobs cannot run a second backward: inplace_backward=True overwrote the logits")
    gradient, grads = None, (*grads[:3], grads[6])
    if any(grad is not None for grad in grads):
        values, *saved = ctx.saved_tensors
        if ctx.settings.inplace_backward and not torch.is_grad_enabled():
            gradient, ctx.overwritten = values.detach(), True
            logits_backward_inplace(gradient, *saved, *grads, *ctx.settings)
        else:
            gradient = logits_backward(values, *saved, *grads, *ctx.settings)
    return gradient, *[None] * (3 + len(ctx.settings))


logits_forward = Op(
    "logits_forward",
    _forward,
    _forward_fake,
    schema("Tensor logits, Tensor labels, Tensor? support, Tensor? ids", LogitsSettings, results=10),
    autograd=(_setup_context, _backward),
)
