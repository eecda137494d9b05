"""Sums the gradients of a loop over chunks of tokens during forward, and hands them to autograd in backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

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
        self._weight_scale: Tensor | None = None  # In fp16, the sum of dW is this many times too large.

    def chunk(self, rows: slice) -> tuple[Options, Inputs]:
        """Returns the call for these tokens. `add` then takes the gradients of its scores."""
        own = {
            name: value[rows] if name in _PER_TOKEN and value is not None else value
            for name, value in self._whole.items()
        }
        self._rows, self._leaves = rows, {name: own[name].detach().requires_grad_() for name in self._wanted}
        seed = None if own["seed"] is None else own["seed"] + rows.start * 2**12  # Each chunk draws anew.
        return self._options, Inputs(**{**own, **self._leaves, "seed": seed, "grad_buffer": self._sums.get("weight")})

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
        return without_offloading(_Attached.apply, loss, sums, buffers, *inputs)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, sums: list[Tensor], buffers: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*sums)
        ctx.buffers, ctx.dtypes = buffers, [value.dtype for value in inputs]
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = []
        factor = upstream.float()
        for total, buffer, dtype in zip(ctx.saved_tensors, ctx.buffers, ctx.dtypes):
            if buffer is not None:
                buffer.addcmul_(total, factor)
            # With one dimension the factor makes the product FP32, which is then rounded once and takes no copy.
            out = None if buffer is not None else torch.empty_like(total, dtype=dtype)
            gradients.append(None if out is None else torch.mul(total, factor[None], out=out))
        return upstream, None, None, *gradients
