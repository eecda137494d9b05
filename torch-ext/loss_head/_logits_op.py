"""The custom ops behind `token_logprobs`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import choose_backend, running_on
from ._ops import add_op_namespace_prefix
from ._picks import TokenIds, list_picks, split_gradient, unpack
from ._primitives import Logits, Scored, Transform, Upstream
from ._schema import collect_scores, schema, wanted_for, without_gradient
from ._table import Row, token_pitch
from ._tokens import reject_invalid, spoil_labels


class LogitsSettings(NamedTuple):
    logit_scale: float
    softcap: float | None
    temperature: float
    ignore_index: int
    vocab: int
    outputs: str
    backend: str
    inplace_backward: bool
    supported: bool

    def describe(self, values: Tensor, targets: Tensor) -> Logits:
        return Logits(values, targets, self.vocab, Transform(self.logit_scale, self.softcap, self.temperature))


@torch.library.custom_op(
    add_op_namespace_prefix("logits_forward"),
    mutates_args=(),
    schema=schema("Tensor logits, Tensor labels, Tensor? support, Tensor? ids", LogitsSettings, results=10),
)
def logits_forward(values: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Returns the seven scores, flat like `labels`, then the table, the targets and the picks for backward."""
    token_ids, settings, total = TokenIds(*rest[:2]), LogitsSettings(*rest[2:]), len(labels)
    backend = choose_backend(settings.backend, values.device)
    vocab, ignore_index = settings.vocab, settings.ignore_index
    wanted = wanted_for(settings.outputs, token_ids.ids is not None and not settings.supported)
    with running_on(values.device):
        if labels.is_cpu:
            reject_invalid(labels, token_ids, vocab, ignore_index)
        logits = settings.describe(values, labels.new_empty(total, dtype=torch.int32))
        table = backend.score_logits(logits, spoil_labels(labels, token_ids, vocab, ignore_index), ignore_index, wanted)
        packed, id_logprobs = list_picks(token_ids, logits.targets, vocab), table.new_zeros(total, token_ids.id_count)
        if total and (picks := unpack(packed, total)) is not None:
            backend.read_picks(logits, picks)
            scored = Scored(table[:, :total], logits.targets, logits.transform, settings.supported)
            backend.score_picks(scored, picks, id_logprobs)
        scores = collect_scores(settings.outputs, table, lambda row: table[row, :total].clone())
    return *scores, id_logprobs, table, logits.targets, packed


@torch.library.register_fake(add_op_namespace_prefix("logits_forward"))
def _logits_forward_fake(values: Tensor, labels: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    token_ids, total = TokenIds(*rest[:2]), labels.shape[0]
    table = values.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    scores = collect_scores(LogitsSettings(*rest[2:]).outputs, table, lambda _: table.new_empty(total))
    saved = table, values.new_empty(total, dtype=torch.int32), token_ids.new_packed(values, total)
    return *scores, table.new_empty(total, token_ids.id_count), *saved


def _write_gradient(out: Tensor, values: Tensor, table: Tensor, targets: Tensor, packed: Tensor, *rest: Any) -> None:
    (logprobs, entropy, logsumexp, grad_ids), settings, total = rest[:4], LogitsSettings(*rest[4:]), len(targets)
    if total == 0:
        return
    with running_on(values.device):
        backend, logits = choose_backend(settings.backend, values.device), settings.describe(values, targets)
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
        backend.put_picks(out, picked.columns, picked.entries, 0)


_BACKWARD_INPUTS = (
    "Tensor table, Tensor targets, Tensor picks, "
    "Tensor? grad_logprobs, Tensor? grad_entropy, Tensor? grad_logsumexp, Tensor? grad_ids"
)


@torch.library.custom_op(
    add_op_namespace_prefix("logits_backward"),
    mutates_args=(),
    schema=schema(f"Tensor logits, {_BACKWARD_INPUTS}", LogitsSettings, results=1),
)
def logits_backward(values: Tensor, *rest: Any) -> Tensor:
    out = values.new_empty(values.shape)
    _write_gradient(out, values, *rest)
    return out


@torch.library.register_fake(add_op_namespace_prefix("logits_backward"))
def _logits_backward_fake(values: Tensor, *rest: Any) -> Tensor:
    return values.new_empty(values.shape)


@torch.library.custom_op(
    add_op_namespace_prefix("logits_backward_inplace"),
    mutates_args=("logits",),
    schema=schema(f"Tensor(a!) logits, {_BACKWARD_INPUTS}", LogitsSettings, results=0),
)
def logits_backward_inplace(values: Tensor, *rest: Any) -> None:
    _write_gradient(values, values, *rest)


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


logits_forward.register_autograd(_backward, setup_context=_setup_context)
