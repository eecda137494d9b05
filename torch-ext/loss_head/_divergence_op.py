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
from ._head_ops import (
    TAGS,
    BackwardOp,
    GradientBuffers,
    Operands,
    fake_all_tokens,
    fake_ledger,
    gathered_output,
    listed_tokens,
    new_ledger,
    require_prepared,
)
from ._op import Op
from ._plan import Job, Strategy
from ._primitives import Backend, Transform
from ._schema import schema
from ._shard import Shard, sharding_of
from ._table import Row, Wanted, token_pitch
from ._tokens import Tokens, select_masked


class DivergenceSettings(NamedTuple):
    vocab: int  # This and the next four are a `Sharding`.
    widest: int
    group: str
    ranks: int
    sequence_parallel: bool
    logit_scale: float
    softcap: float | None
    teacher_logit_scale: float
    teacher_softcap: float | None
    temperature: float
    beta: float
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
            *(int(hidden.shape[1]), self.widest, hidden.element_size(), Wanted.TAIL.totals, *self.gradients),
            summed=self.summed,
            smoothed=False,
            softcapped=self.softcap is not None,
            fp32_head=self.fp32_head,
            budget=self.budget,
        )


def _student(
    operands: Operands,
    settings: DivergenceSettings,
    backend: Backend,
    shard: Shard,
    tokens: Tokens,
    table: Tensor,
    stash: Tensor,
) -> Head:
    job = settings.job(operands.hidden)
    return Head(
        *operands.prepared(shard.columns),
        transform=Transform(settings.logit_scale, settings.softcap, settings.temperature),
        wanted=Wanted.ENTROPY,
        tokens=tokens,
        table=table[:, : tokens.active],
        stash=stash,
        job=job,
        plan=choose_plan(job, tokens.total).gradient,
        backend=backend,
        shard=shard,
        targets=tokens.listing[1],
    )


def _pair(student: Head, operands: Operands, settings: DivergenceSettings) -> Pair:
    hidden, weight, bias = operands.prepared(student.shard.columns)
    transform = Transform(settings.teacher_logit_scale, settings.teacher_softcap, settings.temperature)
    teacher = dataclasses.replace(student, hidden=hidden, weight=weight, bias=bias, transform=transform)
    return Pair(student, teacher, settings.beta, choose_plan(student.job, student.tokens.total).level_rows)


_STUDENT = "Tensor hidden, Tensor weight, Tensor? bias"


def _forward(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """Returns the loss and each token's entropy; then both models' gathered tokens, the table, the listing, the stash
    and the ledger. Those, and `accumulator`, are for backward.
    """
    mask, settings = rest[3], DivergenceSettings(*rest[5:])
    with running_on(hidden.device):
        backend, shard = choose_backend(settings.backend, hidden.device), Shard(sharding_of(settings))
        hidden, teacher = shard.all_tokens(hidden), Operands(shard.all_tokens(rest[0]), *rest[1:3])
        tokens, table = select_masked(mask, hidden, settings.skip_ignored, backend)
        if not backend.READS_DEVICE_COUNT:
            tokens.settle()
        stash = hidden.new_empty(stash_bytes(settings.job(hidden), len(hidden)), dtype=torch.uint8)
        student = _student(Operands(hidden, weight, bias), settings, backend, shard, tokens, table, stash)
        if student.walked.stop:
            run_forward(_pair(student, teacher, settings))
        losses, entropy = table[Row.DIVERGENCE, : tokens.active], table[Row.ENTROPY, : tokens.active]
        loss = losses.sum() if settings.summed else tokens.spread(losses)
        gathered = (gathered_output(rows, settings) for rows in (hidden, teacher.hidden))
        return loss, tokens.spread(entropy), *gathered, table, tokens.listing, stash, new_ledger(tokens)


def _forward_fake(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    settings = DivergenceSettings(*rest[5:])
    gathered = (gathered_output(fake_all_tokens(rows, settings), settings) for rows in (hidden, rest[0]))
    total = hidden.shape[0] * sharding_of(settings).token_slices
    table = hidden.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    listing = hidden.new_empty(2, token_pitch(total), dtype=torch.int32)
    stash = hidden.new_empty(stash_bytes(settings.job(hidden), total), dtype=torch.uint8)
    loss = table.new_empty(() if settings.summed else (total,))
    return loss, table.new_empty(total), *gathered, table, listing, stash, fake_ledger()


def _gradients(accumulator: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    operands, teacher, settings = Operands(*inputs[:3]), Operands(*inputs[3:6]), DivergenceSettings(*inputs[11:])
    (table, listing, stash, ledger, grad), hidden = inputs[6:11], operands.hidden
    with running_on(hidden.device):
        backend, shard = choose_backend(settings.backend, hidden.device), Shard(sharding_of(settings))
        tokens = listed_tokens(listing, len(hidden), ledger)
        again = choose_plan(settings.job(hidden), tokens.total).gradient.strategy is Strategy.RECOMPUTE
        if again:  # Scoring writes the table, which as an input must stay as it is.
            table, tokens.device_count = table.clone(), listing.new_full((1,), tokens.active)
        head = _student(operands, settings, backend, shard, tokens, table, stash)
        pair = _pair(head, teacher, settings) if again else None
        buffers = GradientBuffers(operands, settings.gradients, shard, accumulator, torch.float32 if again else None)
        if tokens.active == 0 or shard.columns == 0:
            if pair is not None:
                pair.form(None, buffers.out)  # It multiplies nothing, and joins the other ranks' messages.
            return buffers.idle_results()
        if head.plan.strategy is Strategy.CHUNKS:
            return buffers.results(scale_formed(head, grad, buffers.out))
        return buffers.results(run_backward(head, pair, tokens.take(grad.expand(tokens.total)), buffers.out))


_divergence_backward = BackwardOp(
    "divergence_backward",
    f"{_STUDENT}, Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias, "
    "Tensor table, Tensor listing, Tensor stash, Tensor ledger, Tensor grad_loss",
    DivergenceSettings,
    _gradients,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = DivergenceSettings(*inputs[8:])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    hidden, teacher_hidden = output[2:4] if ctx.settings.sequence_parallel else (inputs[0], inputs[3])
    # The teacher, which may be a cast or gathered copy, is held only where backward may project again.
    may_need_teacher = unkept_strategy(ctx.settings.job(hidden)) is Strategy.RECOMPUTE
    teacher = (teacher_hidden, *inputs[4:6]) if may_need_teacher else [None] * 3
    ctx.save_for_backward(hidden, *inputs[1:3], *teacher, *output[4:7])
    ctx.ledger, ctx.accumulator = output[7], inputs[7]


def _backward(ctx: Any, grad_loss: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    require_prepared(ctx)
    results: list[Tensor | None] = [None] * (8 + len(ctx.settings))
    if grad_loss is not None:
        results[:3] = _divergence_backward(ctx, *ctx.saved_tensors, ctx.ledger, grad_loss)
    return tuple(results)


_INPUTS = (
    f"{_STUDENT}, Tensor teacher_hidden, Tensor teacher_weight, Tensor? teacher_bias, Tensor? mask, Tensor? accumulator"
)
divergence_forward = Op(
    "divergence_forward",
    _forward,
    _forward_fake,
    schema(_INPUTS, DivergenceSettings, results=8),
    tags=TAGS,
    autograd=(_setup_context, _backward),
)
