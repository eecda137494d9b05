"""The custom ops behind `linear_logprobs` and `linear_cross_entropy`. All that depends on data happens inside them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._backend import choose_backend, running_on
from ._backward import run_backward, scale_formed
from ._forward import run_forward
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
from ._objective import Objective
from ._op import Op
from ._picks import TokenIds, levels_of, list_picks, split_gradient, unpack
from ._plan import Job, Strategy, choose_plan, needs_count, stash_bytes
from ._primitives import Backend, Scored, Summary, Transform, Upstream
from ._schema import OUTPUTS, collect_scores, schema, wanted_for, without_gradient
from ._shard import Shard, sharding_of
from ._table import Row, Wanted, token_pitch
from ._tokens import Tokens, select_tokens


class LinearSettings(NamedTuple):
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
    skip_ignored: bool
    budget: int | None
    fp32_head: bool
    # Grad mode is off inside an op, so it has to be told.
    hidden_grad: bool
    weight_grad: bool
    bias_grad: bool
    loss: str  # "sum", "per_token", or "" for scores alone
    label_smoothing: float
    z_loss: float
    weighted: bool
    picked: bool  # there are `ids` or a support
    supported: bool
    many_picks: bool

    @property
    def wanted(self) -> Wanted:
        wanted = wanted_for(self.outputs, self.picked and not self.supported)
        return wanted | Wanted.MEAN if self.label_smoothing else wanted

    @property
    def gradients(self) -> tuple[bool, bool, bool]:
        return self.hidden_grad, self.weight_grad, self.bias_grad

    @property
    def objective(self) -> Objective:
        return Objective(self.label_smoothing, self.z_loss)

    def job(self, hidden: Tensor) -> Job:
        return Job(
            width=int(hidden.shape[1]),
            vocab=self.widest,
            itemsize=hidden.element_size(),
            totals=self.wanted.totals + 2 * self.picked,
            hidden_grad=self.hidden_grad,
            weight_grad=self.weight_grad,
            bias_grad=self.bias_grad,
            summed=self.loss == "sum",
            smoothed=self.label_smoothing > 0,
            softcapped=self.softcap is not None,
            fp32_head=self.fp32_head,
            budget=self.budget,
            supported=self.supported,
            many_picks=self.many_picks,
            uneven_upstream=self.loss != "sum" or self.weighted or not self.skip_ignored,
        )


class _Saved(NamedTuple):
    """What forward returns for backward."""

    table: Tensor
    listing: Tensor
    stash: Tensor
    picks: Tensor
    ledger: Tensor


def _new_head(
    operands: Operands,
    settings: LinearSettings,
    backend: Backend,
    shard: Shard,
    tokens: Tokens,
    table: Tensor,
    picks: Tensor,
    stash: Tensor | None = None,
) -> Head:
    hidden, weight, _ = operands
    job = settings.job(hidden)
    if needs_count(job, tokens.total) or not backend.READS_DEVICE_COUNT:
        tokens.settle()
    if stash is None:
        stash = torch.empty(stash_bytes(job, tokens.total), dtype=torch.uint8, device=hidden.device)
    return Head(
        *operands.prepared(shard.columns),
        transform=Transform(settings.logit_scale, settings.softcap, settings.temperature),
        wanted=settings.wanted,
        tokens=tokens,
        table=table[:, : tokens.active],
        stash=stash,
        job=job,
        plan=choose_plan(job, tokens.total, tokens.active, backend.parallel_tiles(weight.device, weight.dtype)),
        backend=backend,
        shard=shard,
        targets=shard.own_targets(tokens.listing[1]),
        picks=None if (listed := unpack(picks, tokens.active)) is None else shard.own_picks(listed),
    )


# The forward op's results: a loss; its three means and its number of tokens; logprobs, OUTPUTS and the ids' logprobs;
# all ranks' tokens; a `_Saved`.
LOSS, METRICS, SCORES, _GATHERED, _SAVED = 0, slice(1, 5), slice(5, 12), 12, slice(13, 18)
_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor? token_weights"


def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, token_weights: Tensor | None, labels: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    token_ids, settings = TokenIds(*rest[:2]), LinearSettings(*rest[3:])
    with running_on(hidden.device):
        backend, shard = choose_backend(settings.backend, hidden.device), Shard(sharding_of(settings))
        hidden, vocab, total = shard.all_tokens(hidden), settings.vocab, len(labels)
        tokens, table = select_tokens(labels, token_ids, vocab, settings.ignore_index, settings.skip_ignored, backend)
        picks = list_picks(token_ids, tokens.targets, vocab, tokens.positions)
        head = _new_head(Operands(hidden, weight, bias), settings, backend, shard, tokens, table, picks)
        run_forward(head, settings.objective, token_weights)

        id_logprobs = _score_picks(head, settings, picks, token_ids.id_count)
        if settings.loss:
            summary = backend.sum_up(table, tokens.listing, total)
            results = _loss_results(summary, _loss(head, settings, summary, token_weights))
        else:
            scores = collect_scores(settings.outputs, table, lambda row: tokens.spread(table[row, : tokens.active]))
            results = _score_results(scores)
    saved = _Saved(table, tokens.listing, head.stash, picks, new_ledger(tokens))
    return *results, id_logprobs, gathered_output(hidden, settings), *saved


def _score_picks(head: Head, settings: LinearSettings, picks: Tensor, id_count: int) -> Tensor:
    """Returns the ids' logprobs."""
    tokens = head.tokens
    if not settings.picked:
        return head.table.new_empty(tokens.total, 0)
    id_logprobs = head.table.new_zeros(tokens.active, id_count)
    head.shard.add_up(levels_of(picks))  # Each is 0 but on the rank that has its column.
    if tokens.active and (listed := unpack(picks, tokens.active)) is not None:
        finished = Scored(head.table[:, : tokens.active], tokens.targets, head.transform, settings.supported)
        head.backend.score_picks(finished, listed, id_logprobs)
    return id_logprobs if tokens.active == tokens.total else tokens.spread(id_logprobs)


def _loss(head: Head, settings: LinearSettings, summary: Summary, token_weights: Tensor | None) -> Tensor:
    if settings.loss == "sum" and token_weights is None and not any(settings.objective):
        return summary.nll_sum
    losses = settings.objective.losses(head.table[:, : head.tokens.active])
    losses = losses if token_weights is None else losses * head.tokens.take(token_weights)
    return losses.sum() if settings.loss == "sum" else head.tokens.spread(losses)


def _loss_results(summary: Summary, loss: Tensor) -> list[Tensor]:
    scores = [getattr(summary, name) if name in summary._fields else loss.new_empty(0) for name in OUTPUTS]
    metrics = summary.mean_nll, summary.mean_entropy, summary.accuracy, summary.num_tokens
    return [loss, *metrics, summary.logprobs, *scores]


def _score_results(scores: list[Tensor]) -> list[Tensor]:
    return [*(scores[0].new_empty(0) for _ in range(SCORES.start)), *scores]


def _forward_fake(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, token_weights: Tensor | None, labels: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    token_ids, settings, total = TokenIds(*rest[:2]), LinearSettings(*rest[3:]), labels.shape[0]
    table = hidden.new_empty(len(Row), token_pitch(total), dtype=torch.float32)
    if settings.loss:
        results = _loss_results(
            Summary.empty(table, total), table.new_empty(() if settings.loss == "sum" else (total,))
        )
    else:
        results = _score_results(collect_scores(settings.outputs, table, lambda _: table.new_empty(total)))
    saved = _Saved(
        table=table,
        listing=hidden.new_empty(2, token_pitch(total), dtype=torch.int32),
        stash=hidden.new_empty(stash_bytes(settings.job(hidden), total), dtype=torch.uint8),
        picks=token_ids.new_packed(hidden, total),
        ledger=fake_ledger(),
    )
    gathered = gathered_output(fake_all_tokens(hidden, settings), settings)
    return *results, table.new_empty(total, token_ids.id_count), gathered, *saved


def _upstream(head: Head, settings: LinearSettings, token_weights: Tensor | None, grads: Any) -> Upstream:
    def listed(grad: Tensor | None) -> Tensor | None:
        return None if grad is None else head.tokens.take(grad.expand(head.tokens.total))

    loss, logprobs, entropy, logsumexp = map(listed, grads)
    if loss is not None:
        weights = listed(token_weights)
        return settings.objective.upstream(head.table, loss if weights is None else loss * weights)
    return Upstream(head.table.new_zeros(head.tokens.active) if logprobs is None else logprobs, entropy, logsumexp)


def _gradients(accumulator: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    operands, token_weights, saved = Operands(*inputs[:3]), inputs[3], _Saved(*inputs[4:9])
    grads, settings, hidden = inputs[9:14], LinearSettings(*inputs[14:]), operands.hidden
    with running_on(hidden.device):
        backend, shard = choose_backend(settings.backend, hidden.device), Shard(sharding_of(settings))
        tokens = listed_tokens(saved.listing, len(hidden), saved.ledger)
        buffers = GradientBuffers(operands, settings.gradients, shard, accumulator)
        if tokens.active == 0 or shard.columns == 0:
            return buffers.idle_results()

        # Writes through `.data` leave the version counters alone, so autograd allows a second backward.
        head = _new_head(operands, settings, backend, shard, tokens, saved.table, saved.picks, saved.stash.data)
        if head.plan.strategy is Strategy.CHUNKS:
            return buffers.results(scale_formed(head, grads[0], buffers.out))
        upstream, picked = _upstream(head, settings, token_weights, grads[:4]), None
        picks = unpack(saved.picks, tokens.active)
        if picks is not None and head.picks is not None:
            finished = Scored(head.table, tokens.targets, head.transform, settings.supported)
            grad_ids = None if grads[4] is None else tokens.take(grads[4])
            upstream, picked = split_gradient(backend, finished, picks, upstream, grad_ids)
            picked = picked._replace(columns=head.picks.columns)
        return buffers.results(run_backward(head, upstream, picked, picks, buffers.out, spent=saved.ledger.data[2]))


# The stash and the ledger change, but are not declared to: every call gives the gradients of the same forward.
_linear_backward = BackwardOp(
    "linear_backward",
    f"{_OPERANDS}, Tensor table, Tensor listing, Tensor stash, Tensor picks, Tensor ledger, "
    "Tensor? grad_loss, Tensor? grad_logprobs, Tensor? grad_entropy, Tensor? grad_logsumexp, Tensor? grad_ids",
    LinearSettings,
    _gradients,
)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = LinearSettings(*inputs[8:])
    loss, scores, gathered, saved = output[LOSS], output[SCORES], output[_GATHERED], output[_SAVED]
    # A score that nobody differentiates must arrive as None, not as zeros: that is what makes logged entropy free.
    ctx.set_materialize_grads(False)
    constant = scores if ctx.settings.loss else (loss, *without_gradient(ctx.settings.outputs, scores))
    ctx.mark_non_differentiable(*output[METRICS], gathered, *saved, *constant)
    ctx.save_for_backward(gathered if ctx.settings.sequence_parallel else inputs[0], *inputs[1:4], *saved[:-1])
    # Out of reach of saved-tensor hooks: a copy would forget that the stash is spent, or take dW to no one.
    ctx.ledger, ctx.accumulator = saved[-1], inputs[7]


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    require_prepared(ctx)
    results: list[Tensor | None] = [None] * (8 + len(ctx.settings))
    logprobs, entropy, logsumexp, *_, id_logprobs = grads[SCORES]
    grads = grads[LOSS], logprobs, entropy, logsumexp, id_logprobs
    if any(grad is not None for grad in grads):
        results[:3] = _linear_backward(ctx, *ctx.saved_tensors, ctx.ledger, *grads)
    return tuple(results)


_INPUTS = f"{_OPERANDS}, Tensor labels, Tensor? support, Tensor? ids, Tensor? accumulator"
linear_forward = Op(
    "linear_forward",
    _forward,
    _forward_fake,
    schema(_INPUTS, LinearSettings, results=_SAVED.stop),
    tags=TAGS,
    autograd=(_setup_context, _backward),
)
