"""Sums the gradients of a loop over chunks of tokens during forward, and hands them to autograd in backward."""

from __future__ import annotations

import functools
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
        self._upstream: list[Tensor] = []  # During a backward, this holds the gradient of the whole loss.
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

    def of_scores(self, loss: Tensor, scores: list[Tensor]) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Returns a chunk's loss, and its gradient for each of the `scores`, which are leaves.

        The loss keeps its graph only if that also leads to other tensors that learn.
        """
        has_others = loss.requires_grad and _reaches_other_leaves(loss, scores)
        found: Sequence[Tensor | None] = [None] * len(scores)
        if loss.requires_grad and scores:
            device = loss.device.type
            may_underflow = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
            found = torch.autograd.grad(loss, scores, retain_graph=has_others or may_underflow, allow_unused=True)
            if may_underflow:  # The loss's own fp16 ops need a loss scale too, unless that makes them overflow.
                scale = torch.full_like(loss, _FP16_LOSS_SCALE)
                scaled = torch.autograd.grad(loss, scores, scale, retain_graph=has_others, allow_unused=True)
                found = [x if x is None else torch.where(y.isfinite(), y / scale, x) for x, y in zip(found, scaled)]
        for score, grad in zip(scores, found):
            score.register_hook(functools.partial(_refuse_other_uses, grad if has_others else None, self._upstream))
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
        inputs, buffer = [getattr(self._given, name) for name in self._wanted], self._given.grad_buffer
        buffers = [buffer if name == "weight" else None for name in self._wanted]
        return without_offloading(_Attached.apply, loss, sums, buffers, self._upstream, *inputs)


def _reaches_other_leaves(loss: Tensor, own: list[Tensor]) -> bool:
    """The search goes back from the loss, and ends at the first leaf that is not one of `own`."""
    unseen, seen, ids = [loss.grad_fn], set(), set(map(id, own))
    while unseen:
        node = unseen.pop()
        sources = [source for source, _ in node.next_functions if source is not None] if node is not None else []
        if not sources and id(getattr(node, "variable", None)) not in ids:
            return True
        unseen += [source for source in sources if source not in seen]
        seen.update(sources)
    return False


def _refuse_other_uses(expected: Tensor | None, upstream: list[Tensor], arrived: Tensor | None) -> None:
    """The gradient of a chunk's scores has been used already, so a later backward may only bring the same again."""
    if arrived is None:
        return
    if expected is not None and upstream:
        expected = expected * upstream[0]
        # The two may differ by the rounding of any 16-bit ops in the loss.
        if not (arrived - expected).norm() > 0.02 * expected.norm() or not arrived.isfinite().all():
            return
    raise RuntimeError(
        "backward has reached scores of linear_loss through a term that loss_fn did not return. Return that term too, "
        "or detach it"
    )


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, sums: Any, buffers: Any, upstream: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*sums)
        ctx.buffers, ctx.upstream, ctx.dtypes = buffers, upstream, [value.dtype for value in inputs]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_loss has no second derivatives, so its backward cannot take create_graph=True")
        gradients: list[Tensor | None] = []
        factor = upstream.float()
        ctx.upstream[:] = [factor]
        for total, buffer, dtype in zip(ctx.saved_tensors, ctx.buffers, ctx.dtypes):
            if buffer is not None:
                buffer.addcmul_(total, factor)
            # With one dimension the factor makes the product FP32, which is then rounded once and takes no copy.
            out = None if buffer is not None else torch.empty_like(total, dtype=dtype)
            gradients.append(None if out is None else torch.mul(total, factor[None], out=out))
        return upstream, None, None, None, *gradients
