"""The custom ops behind `linear_jsd`."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import choose_backend, running_on
from ._backward import scale_formed
from ._divergence import Pair, run_backward, run_forward
from ._divergence_plan import choose_plan, stash_bytes, unkept_strategy
from ._head import Head
from ._head_ops import TAGS, GradientBuffers, Operands, fake_ledger, listed_tokens, new_ledger, require_prepared
from ._ops import add_op_namespace_prefix
from ._plan import Job, Strategy
from ._primitives import Backend, Transform
from ._schema import schema
from ._table import Row, Wanted, token_pitch
from ._tokens import Tokens, select_masked


class DivergenceSettings(NamedTuple):
    logit_scale: float
    softcap: float | None
    teacher_logit_scale: float
    teacher_softcap: float | None
    temperature: float
    beta: float
    vocab: int
    backend: str
    skip_ignored: bool
    budget: int | None
    fp32_head: bool
    hidden_grad: bool
    weight_grad: bool
    bias_grad: bool
    summed: bool

    @property
    def gradients(self) -> tuple[bool, bool, bool]:
        return self.hidden_grad, self.weight_grad, self.bias_grad

    def job(self, hidden: Tensor) -> Job:
        return Job(
            *(int(hidden.shape[1]), self.vocab, hidden.element_size(), Wanted.TAIL.totals, *self.gradients),
            summed=self.summed,
            smoothed=False,
            softcapped=self.softcap is not None,
            fp32_head=self.fp32_head,
            budget=self.budget,
        )


def _student(
    operands: Operands, settings: DivergenceSettings, backend: Backend, tokens: Tokens, table: Tensor, stash: Tensor
) -> Head:
    job = settings.job(operands.hidden)
    return Head(
        *operands.prepared(job.vocab),
        transform=Transform(settings.logit_scale, settings.softcap, settings.temperature),
        wanted=Wanted.ENTROPY,
        tokens=tokens,
        table=table[:, : tokens.active],
        stash=stash,
        job=job,
        plan=choose_plan(job, tokens.total).gradient,
        backend=backend,
    )


def _pair(student: Head, operands: Operands, settings: DivergenceSettings) -> Pair:
    hidden, weight, bias = operands.prepared(settings.vocab)
    transform = Transform(settings.teacher_logit_scale, settings.teacher_softcap, settings.temperature)
    teacher = dataclasses.replace(student, hidden=hidden, weight=weight, bias=bias, transform=transform)
    return Pair(student, teacher, settings.beta, choose_plan(student.job, student.tokens.total).level_rows)


_STUDENT = "Tensor hidden, Tensor weight, Tensor? bias"


@torch.library.custom_op(
    add_op_namespace_prefix("divergence_forward"),
    mutates_args=(),
    schema=schema(
        f"{_STUDENT}, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask",
        DivergenceSettings,
        results=6,
    ),
    tags=TAGS,
)
def divergence_forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """Returns the loss and each token's entropy, then the table, the listing, the stash and the ledger for backward."""
    teacher, mask, settings = Operands(*rest[:3]), rest[3], DivergenceSettings(*rest[4:])
    with running_on(hidden.device):
        backend = choose_backend(settings.backend, hidden.device)
        tokens, table = select_masked(mask, hidden, settings.skip_ignored, backend)
        if not backend.READS_DEVICE_COUNT:
            tokens.settle()
        stash = hidden.new_empty(stash_bytes(settings.job(hidden), len(hidden)), dtype=torch.uint8)
        if tokens.active:
            student = _student(Operands(hidden, weight, bias), settings, backend, tokens, table, stash)
            run_forward(_pair(student, teacher, settings))
        losses, entropy = table[Row.DIVERGENCE, : tokens.active], table[Row.ENTROPY, : tokens.active]
        loss = losses.sum() if settings.summed else tokens.spread(losses)
        return loss, tokens.spread(entropy), table, tokens.listing, stash, new_ledger(tokens)


@torch.library.register_fake(add_op_namespace_prefix("divergence_forward"))
def _divergence_forward_fake(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    settings, total = DivergenceSettings(*rest[4:]), hidden.shape[0]
    table = hidden.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    listing = hidden.new_empty(2, token_pitch(total), dtype=torch.int32)
    stash = hidden.new_empty(stash_bytes(settings.job(hidden), total), dtype=torch.uint8)
    loss = table.new_empty(() if settings.summed else (total,))
    return loss, table.new_empty(total), table, listing, stash, fake_ledger()


@torch.library.custom_op(
    add_op_namespace_prefix("divergence_backward"),
    mutates_args=(),
    schema=schema(
        f"{_STUDENT}, Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, "
        "Tensor table, Tensor listing, Tensor stash, Tensor ledger, Tensor grad_loss",
        DivergenceSettings,
        results=3,
    ),
    tags=TAGS,
)
def divergence_backward(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """Returns dX, dW and dbias."""
    (table, listing, stash, ledger, grad), settings = rest[3:8], DivergenceSettings(*rest[8:])
    operands, tokens = Operands(hidden, weight, bias), listed_tokens(listing, len(hidden), ledger)
    if tokens.active == 0:
        return tuple(gradient.zero_() for gradient in operands.empty_gradients(settings.gradients))

    with running_on(hidden.device):
        backend = choose_backend(settings.backend, hidden.device)
        again = choose_plan(settings.job(hidden), tokens.total).gradient.strategy is Strategy.RECOMPUTE
        if again:  # Scoring writes the table, which as an input must stay as it is.
            table, tokens.device_count = table.clone(), listing.new_full((1,), tokens.active)
        head = _student(operands, settings, backend, tokens, table, stash)
        buffers = GradientBuffers(operands, settings.gradients, settings.vocab, torch.float32 if again else None)
        if head.plan.strategy is Strategy.CHUNKS:
            return buffers.results(scale_formed(head, grad, buffers.out))
        pair = _pair(head, Operands(*rest[:3]), settings) if again else None
        return buffers.results(run_backward(head, pair, tokens.take(grad.expand(tokens.total)), buffers.out))


@torch.library.register_fake(add_op_namespace_prefix("divergence_backward"))
def _divergence_backward_fake(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    return Operands(hidden, weight, bias).empty_gradients(DivergenceSettings(*rest[8:]).gradients)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = DivergenceSettings(*inputs[7:])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    # The teacher, which may be a cast or gathered copy, is held only where backward may project again.
    may_need_teacher = unkept_strategy(ctx.settings.job(inputs[0])) is Strategy.RECOMPUTE
    ctx.save_for_backward(*inputs[:3], *(inputs[3:6] if may_need_teacher else [None] * 3), *output[2:5])
    ctx.ledger = output[5]


def _backward(ctx: Any, grad_loss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    require_prepared(ctx)
    results: list[Tensor | None] = [None] * (7 + len(ctx.settings))
    if grad_loss is not None:
        computed = divergence_backward(*ctx.saved_tensors, ctx.ledger, grad_loss, *ctx.settings)
        results[:3] = [grad if wanted else None for grad, wanted in zip(computed, ctx.settings.gradients)]
    return tuple(results)


divergence_forward.register_autograd(_backward, setup_context=_setup_context)
