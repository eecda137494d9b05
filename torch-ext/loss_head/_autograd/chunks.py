"""Sums the gradients of a loop over chunks of tokens during forward, and hands them to autograd in backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.offloading import without_offloading
from .._common.options import Options
from .._common.records import Gradients, Inputs
from .._common.terms import FP16_CEILING, fp16_unit
from .._engine import plan
from .._engine.shard import Shard

_PER_TOKEN = "hidden", "low_hidden", "labels", "temperature", "support", "use_support", "ids"
_OF_STATES = "hidden", "low_hidden"
# The loss scale of fp16 training arrives after the loop. So each chunk's upstream gradients are scaled until their
# sizes add up to about this, which leaves room in fp16 both ways.
_FP16_UPSTREAM = 2.0**10
_FP16_LOSS_SCALE = 2.0**16  # GradScaler starts with this one.
_Graph = tuple[Tensor, list[Tensor]]  # A chunk's loss, and the scores that it was made from.


class ChunkGradients:
    """`options` and `inputs` are those of the whole batch."""

    def __init__(self, options: Options, inputs: Inputs) -> None:
        self._given, self._shard = inputs, Shard(options.sharding)
        self._wanted = [name for name, is_wanted in zip(Gradients._fields, options.grads) if is_wanted]
        self._options = options._replace(
            sharding=options.sharding._replace(sequence_parallel=False), budget=plan.loss_budget(options), donates=False
        )
        plain = Inputs._make(None if value is None else value.detach() for value in inputs)._asdict()
        # Under sequence parallelism a chunk's tokens may be any rank's.
        plain.update({name: self._shard.all_tokens(plain[name]) for name in _OF_STATES if plain[name] is not None})
        plain["bias"] = None if plain["bias"] is None else plain["bias"].float()  # Its gradient is then FP32 too.
        self._whole, self._is_fp16 = plain, inputs.hidden.dtype == torch.float16
        self._sums: dict[str, Tensor] = {}
        for name in self._wanted:
            is_narrow = name in _OF_STATES and not self._is_fp16  # Each of these rows is written once.
            dtype = plain[name].dtype if is_narrow else torch.float32
            self._sums[name] = plain[name].new_zeros(plain[name].shape, dtype=dtype)
        self._learning = [getattr(inputs, name) for name in self._wanted]
        self._graphs: list[_Graph] = []  # These chunks' losses also lead to other tensors that learn.
        self._weight_scale: Tensor | None = None  # In fp16, the sum of dW is this many times too large.

    def chunk(self, rows: slice) -> tuple[Options, Inputs]:
        """Returns the call for these tokens. `add` then takes the gradients of its scores."""
        own = {
            name: value[rows] if name in _PER_TOKEN and value is not None else value
            for name, value in self._whole.items()
        }
        self._rows, self._leaves = rows, {name: own[name].detach().requires_grad_() for name in self._wanted}
        seed = None if own["seed"] is None else own["seed"] + rows.start * 2**12  # Chunks get different seeds.
        return self._options, Inputs(**{**own, **self._leaves, "seed": seed, "grad_buffer": self._sums.get("weight")})

    def for_loss(self, scores: list[Tensor]) -> list[Tensor]:
        """Returns a chunk's scores in a graph of their own, whose backward does not run the head's."""
        return list(_Scores.apply(scores, *self._learning)) if scores else []

    def of_scores(self, loss: Tensor, scores: list[Tensor]) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Returns a chunk's loss, and its gradient for each of the `scores`, which come from `for_loss`.

        The loss keeps its graph only if that also leads to other tensors that learn.
        """
        has_others = loss.requires_grad and _reaches_other_leaves(loss, scores[0].grad_fn if scores else None)
        found: Sequence[Tensor | None] = [None] * len(scores)
        if loss.requires_grad and scores:
            device = loss.device.type
            may_underflow = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
            with torch.autocast(device, enabled=False):  # Autocast would narrow the backward of the loss's FP32 ops.
                found = torch.autograd.grad(loss, scores, retain_graph=has_others or may_underflow, allow_unused=True)
                if may_underflow:  # The loss's own fp16 ops need a loss scale too, unless that makes them overflow.
                    scale = torch.full_like(loss, _FP16_LOSS_SCALE)
                    scaled = torch.autograd.grad(loss, scores, scale, retain_graph=has_others, allow_unused=True)
                    found = [x if x is None else torch.where(y.isfinite(), y / scale, x) for x, y in zip(found, scaled)]
            if has_others:
                self._graphs.append((loss, scores))
        return loss if has_others else loss.detach(), found

    def add(self, upstream: list[tuple[Tensor, Tensor]]) -> None:
        """Takes each of the chunk's scores that the loss depends on, with its gradient."""
        if not upstream:
            return
        (scores, grads), scale = zip(*upstream), None
        if self._is_fp16:
            scale = self._fp16_scale(sum(grad.abs().sum() for grad in grads))
            grads = tuple(grad * scale for grad in grads)
        found = torch.autograd.grad(scores, list(self._leaves.values()), grads, allow_unused=True)
        for name, grad in zip(self._leaves, found):
            if grad is not None:  # The kernels add dW to its sum by themselves.
                grad = grad if scale is None else grad.float() / scale
                self._sums[name][self._rows].copy_(grad) if name in _OF_STATES else self._sums[name].add_(grad)

    def _fp16_scale(self, size: Any) -> Tensor:
        scale = torch.where(size > 0, _FP16_UPSTREAM / FP16_CEILING / fp16_unit(size), 1).clamp(2.0**-60, 2.0**60)
        if self._weight_scale is not None and "weight" in self._sums:
            self._sums["weight"].mul_(scale / self._weight_scale)
        self._weight_scale = scale
        return scale

    def attached(self, loss: Tensor) -> Tensor:
        """Returns `loss`, with a graph that also gives the summed gradients to the call's inputs."""
        if self._weight_scale is not None and "weight" in self._sums:
            self._sums["weight"].div_(self._weight_scale)
        sums = [self._shard.own_tokens(total) if name in _OF_STATES else total for name, total in self._sums.items()]
        buffers = [self._given.grad_buffer if name == "weight" else None for name in self._wanted]
        return without_offloading(_Attached.apply, loss, sums, buffers, self._graphs, *self._learning)


def _reaches_other_leaves(loss: Tensor, own: Any) -> bool:
    """The search goes back from the loss, stops at the node `own`, and ends at the first leaf."""
    unseen, seen = [loss.grad_fn], {own}
    while unseen:
        node = unseen.pop()
        sources = [source for source, _ in node.next_functions if source is not None] if node is not None else []
        if not sources:
            return True
        unseen += [source for source in sources if source not in seen]
        seen.update(sources)
    return False


class _Scores(torch.autograd.Function):
    """The loop has used the gradient of these scores already, so a backward may bring only that of the returned loss.

    The node takes the call's inputs, so that every backward that is meant for them comes through it.
    """

    @staticmethod
    def forward(ctx: Any, scores: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.of_loss = {}  # For a backward that is under way, `_Attached` puts the returned loss's part here.
        return tuple(score.detach() for score in scores)

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[None, ...]:
        for got, expected in zip(arrived, ctx.of_loss.pop(torch._C._current_graph_task_id(), [None] * len(arrived))):
            # The same ops have computed both, so they differ at most by the order of a GPU's atomic sums.
            if got is not None and (expected is None or (got - expected).norm() > 1e-5 * expected.norm()):
                raise RuntimeError(
                    "backward has reached scores of linear_loss through a term that loss_fn did not return. "
                    "Return that term too, or detach it"
                )
        return (None,) * len(ctx.needs_input_grad)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, sums: Any, buffers: Any, graphs: list[_Graph], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*sums)
        ctx.buffers, ctx.graphs, ctx.dtypes = buffers, graphs, [value.dtype for value in inputs]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_loss has no second derivatives, so its backward cannot take create_graph=True")
        gradients: list[Tensor | None] = []
        factor = upstream.float()
        for total, buffer, dtype in zip(ctx.saved_tensors, ctx.buffers, ctx.dtypes):
            if buffer is not None:
                buffer.addcmul_(total, factor)
            # With one dimension the factor makes the product FP32, which is then rounded once and takes no copy.
            out = None if buffer is not None else torch.empty_like(total, dtype=dtype)
            gradients.append(None if out is None else torch.mul(total, factor[None], out=out))
        for loss, scores in ctx.graphs:
            node: Any = scores[0].grad_fn
            own = torch.autograd.grad(loss, scores, upstream.to(loss.dtype), retain_graph=True, allow_unused=True)
            node.of_loss = {torch._C._current_graph_task_id(): own}
        return upstream, None, None, None, *gradients
