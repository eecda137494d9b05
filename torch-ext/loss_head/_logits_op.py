"""The custom ops behind `token_logprobs`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import choose_backend, running_on
from ._ops import add_op_namespace_prefix
from ._primitives import Logits, Transform, Upstream
from ._schema import collect_scores, schema, wanted_for, without_gradient
from ._table import Row, token_pitch
from ._tokens import reject_invalid


class LogitsSettings(NamedTuple):
    logit_scale: float
    softcap: float | None
    temperature: float
    ignore_index: int
    vocab: int
    outputs: str
    backend: str
    inplace_backward: bool

    def describe(self, values: Tensor, targets: Tensor) -> Logits:
        return Logits(values, targets, self.vocab, Transform(self.logit_scale, self.softcap, self.temperature))


@torch.library.custom_op(
    add_op_namespace_prefix("logits_forward"),
    mutates_args=(),
    schema=schema("Tensor logits, Tensor labels", LogitsSettings, results=8),
)
def logits_forward(values: Tensor, labels: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    """Returns the six scores, flat like `labels`, then the table and the targets for backward."""
    settings, total = LogitsSettings(*fields), len(labels)
    backend, wanted = choose_backend(settings.backend, values.device), wanted_for(settings.outputs)
    with running_on(values.device):
        if labels.is_cpu:
            reject_invalid(labels, settings.vocab, settings.ignore_index)
        targets = labels.new_empty(total, dtype=torch.int32)
        table = backend.score_logits(settings.describe(values, targets), labels, settings.ignore_index, wanted)
        return *collect_scores(settings.outputs, table, lambda row: table[row, :total].clone()), table, targets


@torch.library.register_fake(add_op_namespace_prefix("logits_forward"))
def _logits_forward_fake(values: Tensor, labels: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    total = labels.shape[0]
    table = values.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    scores = collect_scores(LogitsSettings(*fields).outputs, table, lambda _: table.new_empty(total))
    return *scores, table, values.new_empty(total, dtype=torch.int32)


def _write_gradient(out: Tensor, values: Tensor, table: Tensor, targets: Tensor, *rest: Any) -> None:
    (logprobs, entropy, logsumexp), settings = rest[:3], LogitsSettings(*rest[3:])
    if len(targets) == 0:
        return
    with running_on(values.device):
        logits = settings.describe(values, targets)
        upstream = Upstream(table.new_zeros(len(targets)) if logprobs is None else logprobs, entropy, logsumexp)
        choose_backend(settings.backend, values.device).logits_gradient(logits, table, upstream, out)


_BACKWARD_INPUTS = "Tensor table, Tensor targets, Tensor? grad_logprobs, Tensor? grad_entropy, Tensor? grad_logsumexp"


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
    ctx.settings, ctx.overwritten = LogitsSettings(*inputs[2:]), False
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*without_gradient(ctx.settings.outputs, output), *output[6:])
    ctx.save_for_backward(inputs[0], *output[6:])


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.overwritten:
        raise RuntimeError("token_logprobs cannot run a second backward: inplace_backward=True overwrote the logits")
    gradient = None
    if any(grad is not None for grad in grads[:3]):
        values, *saved = ctx.saved_tensors
        if ctx.settings.inplace_backward and not torch.is_grad_enabled():
            gradient, ctx.overwritten = values.detach(), True
            logits_backward_inplace(gradient, *saved, *grads[:3], *ctx.settings)
        else:
            gradient = logits_backward(values, *saved, *grads[:3], *ctx.settings)
    return gradient, *[None] * (1 + len(ctx.settings))


logits_forward.register_autograd(_backward, setup_context=_setup_context)
