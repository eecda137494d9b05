"""The one loop of logprobs, cross entropy and distillation. A scorer supplies what differs between them."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from .._common.backend import Backend
from .._common.options import Options
from .._common.records import Gradients, Inputs, Outputs, Saved
from .._common.tiling import spans
from .._common.token_stats import Stat
from .backend import choose_backend
from .call import Call
from .gradients import GradientSums
from .plan import Plan, Planner
from .products import GradientBlock
from .row_sampling import draws
from .selected import list_selected
from .shard import Shard
from .tokens import Tokens, list_tokens, new_host_state, saved_tokens


class Blocks(Protocol):
    """Makes the blocks of dZ for `rows`."""

    rows: slice

    def gradient(self, rows: slice, cols: slice) -> GradientBlock | None:
        """Returns None where this rank has nothing to multiply."""


class Scorer(Protocol):
    """One objective. It owns its plans, its outputs and what it saves, and turns rows into statistics and into dZ."""

    MEANS: tuple[str, ...]  # The scalars of `Outputs` that come with its loss.
    planner: Planner

    def __init__(self, call: Call) -> None: ...

    @staticmethod
    def choose_plan(options: Options, tokens: Tokens, backend: Backend) -> Plan: ...

    @staticmethod
    def unsaved(options: Options) -> tuple[str, ...]:
        """Returns the inputs of its own that backward does not need."""

    def score(self, rows: slice) -> None:
        """Projects these rows, which may include inactive ones, and stores what the plan keeps of them."""

    def finish(self, chunk: slice) -> None:
        """Merges the ranks' statistics of a chunk whose rows have all been scored."""

    def outputs(self) -> Outputs: ...

    def prepare(self, chunk: slice, upstream: Outputs | None, sums: GradientSums) -> Blocks | None:
        """Works out the per-token part of dZ. It returns None if there is nothing to multiply.

        Without `upstream` the gradients are early, and the sum of the losses gets a gradient of 1.
        """


def forward(scorer_type: type[Scorer], options: Options, inputs: Inputs) -> tuple[Outputs, Saved]:
    call = _begin(scorer_type, options, inputs)
    scorer, plan, rows = scorer_type(call), call.plan, call.walked_rows
    sums = GradientSums(call, early=True) if plan.early_gradients else None
    for chunk in [rows] if sums is None else spans(rows.stop, plan.rows):
        for part in spans(chunk.stop, plan.projected_rows, chunk.start):
            scorer.score(part)
        scorer.finish(chunk)
        if sums is not None:
            _add_gradients(call, scorer, chunk, None, sums)
    listed = call.as_listed()
    outputs = (scorer if listed is call else scorer_type(listed)).outputs()
    call.tokens.wait()  # The host waits as late as it can, so that the GPU has work queued meanwhile.
    tokens = call.tokens  # Early gradients may have reordered them.
    return outputs, call.saved._replace(
        token_order=tokens.order, targets=tokens.targets, host_state=new_host_state(tokens)
    )


def backward(
    scorer_type: type[Scorer], options: Options, inputs: Inputs, saved: Saved, upstream: Outputs, donated: bool = False
) -> Gradients:
    """`inputs` has the hidden states of all ranks. `donated` says that nothing will read the saved tensors again."""
    call = _resume(scorer_type, options, inputs, saved)
    sums = GradientSums(call, donated=donated)
    if not call.plan.early_gradients:
        _add_gradients(call, scorer_type(call), call.walked_rows, upstream, sums)
    elif upstream.loss is not None and call.tokens.active and call.shard.columns:
        sums.rescale(upstream.loss)
    return sums.results()


def _add_gradients(call: Call, scorer: Scorer, chunk: slice, upstream: Outputs | None, sums: GradientSums) -> None:
    """The kept block, which has the first rows and the last columns, comes first. Its memory then serves the others."""
    if (blocks := scorer.prepare(chunk, upstream, sums)) is None:
        return
    for cols in reversed(call.col_spans):
        for rows in spans(blocks.rows.stop, call.plan.rows, blocks.rows.start):
            if (block := blocks.gradient(rows, cols)) is not None:
                sums.add(block, is_last=cols.start == 0 and rows.stop == blocks.rows.stop)
    call.live_counts = None


def _begin(scorer_type: type[Scorer], options: Options, inputs: Inputs) -> Call:
    backend, shard = choose_backend(options.backend, inputs.hidden.device), Shard(options.sharding)
    gathered: list[Any] = []
    if shard.sequence_parallel:
        sliced = inputs.hidden, inputs.teacher_hidden, inputs.low_hidden
        gathered = [None if states is None else shard.all_tokens(states) for states in sliced]
        inputs = inputs._replace(hidden=gathered[0], teacher_hidden=gathered[1], low_hidden=gathered[2])
    tokens, token_stats = list_tokens(options, inputs, backend)
    if options.grad_tolerance and inputs.seed is not None and any(options.grads):
        seed = inputs.seed if shard.is_whole else shard.stack(inputs.seed)[0]  # All ranks must leave out the same rows.
        token_stats[Stat.DRAW, : tokens.total] = draws(seed, tokens.order)
    selected = list_selected(options, inputs, tokens.targets, tokens.order)
    plan = scorer_type.choose_plan(options, tokens, backend)
    buffer = token_stats.new_empty(plan.saved_bytes, dtype=torch.uint8)
    saved = Saved(token_stats, tokens.targets, selected, tokens.order, tokens.counts, buffer, *gathered)
    return Call(options, inputs, saved, tokens, plan, backend, shard)


def _resume(scorer_type: type[Scorer], options: Options, inputs: Inputs, saved: Saved) -> Call:
    backend, shard = choose_backend(options.backend, inputs.hidden.device), Shard(options.sharding)
    tokens = saved_tokens(saved)
    call = Call(options, inputs, saved, tokens, scorer_type.choose_plan(options, tokens, backend), backend, shard)
    # Writes through `.data` leave the version counter alone, so autograd allows a second backward.
    call.saved_buffer = call.saved_buffer.data
    return call
