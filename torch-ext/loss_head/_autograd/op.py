"""Joins the engine's forward and backward to autograd and to the compiler.

Plain eager calls hand their records to the engine whole. Compilers, dispatch modes and tensor subclasses get registered
ops, whose flat arguments `schema.py` makes from the same records.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.offloading import without_offloading
from .._common.options import Options
from .._common.records import Gradients, Inputs, Outputs, Saved
from .._engine import logits, loop
from .._engine.backend import run_on
from .._engine.jsd import JsdScorer
from .._engine.logprobs import LogprobScorer
from .._engine.tokens import mark_overwritten, saved_tokens
from .._ops import add_op_namespace_prefix
from . import flops, shapes
from .context import check_backward, donates, restore, save, unless_changed
from .eager import is_plain, records_graph, refuse_batched, refuse_tangents
from .schema import flat_options, flat_results, is_absent, read_arguments, read_results, schema

_GRADIENTS, _OUTPUTS = len(Gradients._fields), len(Outputs._fields)
_DIFFERENTIABLE = Outputs._fields.index("is_top1")  # The outputs before this one can have a gradient.
_flop_formulas: dict[Any, Callable[..., int]] = {}


def _register(
    name: str,
    run: Any,
    fake: Any,
    count: Any,
    records: list[Any],
    results: list[Any],
    tags: Any,
    mutated: str | None = None,
) -> Any:
    """`run`, `fake` and `count` take the options and `records`. The first two return `results`, or its one record."""

    def flat(function: Any, *arguments: Any) -> tuple[Tensor, ...]:
        returned = function(*read_arguments(arguments, records))
        like = next(value for value in arguments if isinstance(value, Tensor))
        return flat_results(returned if len(results) > 1 else [returned], like)

    op = torch.library.custom_op(
        add_op_namespace_prefix(name),
        functools.partial(flat, run),
        mutates_args=[mutated] if mutated else [],
        schema=schema(records, results, mutated),
        tags=tags,
    )
    torch.library.register_fake(add_op_namespace_prefix(name), functools.partial(flat, fake))
    _flop_formulas[op._opoverload.overloadpacket] = lambda *arguments, **_: count(*read_arguments(arguments, records))
    return op


class Op:
    """`scorer` is the objective of an op that projects. The op on existing logits has none."""

    def __init__(self, name: str, scorer: type[loop.Scorer] | None = None) -> None:
        self.scorer = scorer
        self._engine_forward: Any = logits.forward if scorer is None else functools.partial(loop.forward, scorer)
        self._engine_backward: Any = logits.backward if scorer is None else functools.partial(loop.backward, scorer)
        # The compiler's own CUDA graphs cannot hold the host state, a CPU tensor. torch.cuda.graph is not affected.
        tags = () if scorer is None else (torch.Tag.cudagraph_unsafe,)
        forward_op = (
            self._forward,
            functools.partial(shapes.forward, scorer),
            flops.forward,
            [Inputs],
            [Outputs, Saved],
            tags,
        )
        self._forward_op = _register(f"{name}_forward", *forward_op)

        def autograd_backward(ctx: Any, *grads: Tensor | None) -> Any:  # Compiled autograd refuses a method.
            return self._autograd_backward(ctx, *grads)

        self._forward_op.register_autograd(autograd_backward, setup_context=self._setup_context)
        # Backward is two ops, so that the one without a buffer is pure to the compiler. Both may write the saved
        # buffer and the host state without declaring it, since every call gives the gradients of the same forward.
        records = [Inputs, Saved, Outputs]
        backward_op = self._registered_backward, shapes.backward, flops.backward, records, [Gradients], tags
        self._backward_op = _register(f"{name}_backward", *backward_op)
        self._backward_into_op = _register(f"{name}_backward_into", *backward_op, mutated="inputs_grad_buffer")

        methods = {"forward": staticmethod(self._eager_forward), "backward": staticmethod(autograd_backward)}
        function: Any = type(name.title(), (torch.autograd.Function,), methods)
        # The Python layer of `Function.apply` serves functorch, which a plain call has ruled out.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, options: Options, inputs: Inputs) -> Outputs:
        # `token_logprobs` has no scratch. It saves the caller's logits, which are offloaded as any activation is.
        if inputs.weight is None or torch.compiler.is_compiling():
            return self._run(options, inputs)
        return without_offloading(self._run, options, inputs)

    def _run(self, options: Options, inputs: Inputs) -> Outputs:
        refuse_tangents(inputs)
        if not is_plain(inputs):
            flops.tell_counters(_flop_formulas)
            return read_results(self._forward_op(*inputs, *flat_options(options)), Outputs)
        if not records_graph():
            return self._forward(options, inputs)[0]
        others: list[Tensor | None] = []
        differentiable = self._apply(*inputs[:_GRADIENTS], options, inputs, others)
        return Outputs(*differentiable, *others)

    def _forward(self, options: Options, inputs: Inputs) -> tuple[Outputs, Saved]:
        return run_on(inputs.hidden.device, self._engine_forward, options, inputs)

    def _backward(
        self, options: Options, inputs: Inputs, saved: Saved, upstream: Outputs, donated: bool = False
    ) -> Gradients:
        backward = functools.partial(self._engine_backward, donated=True) if donated else self._engine_backward
        return run_on(saved.token_stats.device, backward, options, inputs, saved, upstream)

    def _registered_backward(self, options: Options, inputs: Inputs, saved: Saved, upstream: Outputs) -> Gradients:
        """Also keeps the overwritten flag on the saved buffer's own memory.

        A compiled graph saves the host state as any other tensor, so a saved-tensor hook may give each backward a new
        copy of it, beside the same buffer.
        """
        if saved.saved_buffer is None:
            return self._backward(options, inputs, saved, upstream)
        memory: Any = saved.saved_buffer.untyped_storage()
        if getattr(memory, "loss_head_overwritten", False):
            mark_overwritten(saved)
        try:
            return self._backward(options, inputs, saved, upstream)
        finally:
            memory.loss_head_overwritten = saved_tokens(saved).overwritten

    def _eager_forward(self, ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        """Autograd spends time on each argument and result, so it sees only those that can have a gradient."""
        options, inputs, others = arguments[_GRADIENTS:]
        outputs, saved = self._forward(options, inputs)
        self._save(ctx, options, inputs, saved)
        others += outputs[_differentiable(options) :]
        return outputs[: _differentiable(options)]

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        options, given = read_arguments(inputs, [Inputs])
        first_constant = _differentiable(options)
        ctx.mark_non_differentiable(*filter(is_absent, output[:first_constant]), *output[first_constant:])
        self._save(ctx, options, given, read_results(output, Saved, _OUTPUTS))

    def _save(self, ctx: Any, options: Options, inputs: Inputs, saved: Saved) -> None:
        save(ctx, options, inputs, saved, () if self.scorer is None else self.scorer.unsaved(options))

    def _autograd_backward(self, ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        check_backward(ctx)
        gradients, given = Gradients(), [grad for grad in grads[:_DIFFERENTIABLE] if grad is not None]
        if given:
            (inputs, saved), options, upstream = restore(ctx), ctx.options, Outputs(*grads[:_OUTPUTS])
            tensors, buffer = (inputs.hidden, inputs.weight, inputs.grad_buffer, *given), inputs.grad_buffer
            refuse_tangents(tensors)
            if ctx.checksums:
                upstream = unless_changed(ctx, inputs, upstream)
            # Under `create_graph=True` the registered op runs, so that a second derivative raises instead of being 0.
            if is_plain(tensors) and not records_graph():
                if buffer is not None:
                    torch.autograd.graph.increment_version(buffer)
                gradients = self._backward(options, inputs, saved, upstream, donates(ctx))
            else:
                refuse_batched(given)
                flops.tell_counters(_flop_formulas)
                op = self._backward_op if buffer is None else self._backward_into_op
                lists = list(saved), list(upstream[:_DIFFERENTIABLE])
                gradients = read_results(op(*inputs, *lists, *flat_options(options)), Gradients)
            gradients = Gradients(buffer) if ctx.wrote_logits else gradients
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _differentiable(options: Options) -> int:
    """Returns how many of the first outputs have a gradient. A call with a loss differentiates only that."""
    return _DIFFERENTIABLE if options.reduction is None else 1


linear_op = Op("linear", LogprobScorer)
divergence_op = Op("divergence", JsdScorer)
logits_op = Op("logits")
