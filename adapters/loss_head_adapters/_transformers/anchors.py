"""Anchors: empty tensors that a module returns in the place of its logits.

DDP, FSDP and ZeRO-3 find the parameters in use from a module's outputs, and start their work in backward from hooks on
them. An anchor gives them an output with the right graph, and with no value that a cast could round.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], *tensors: Tensor) -> Tensor:
        return tensors[0].new_empty(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.anchor_gradient = torch.empty_like(anchor)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, ctx.anchor_gradient


def anchor_of(*tensors: Tensor | None, shape: tuple[int, ...] = (0,)) -> Tensor:
    """Returns an empty tensor that backward passes before it reaches any of `tensors`. It adds no gradient."""
    return _Anchor.apply(shape, *(tensor for tensor in tensors if tensor is not None))


def tied(tensor: Tensor, anchor: Tensor) -> Tensor:
    """Returns a view of `tensor` whose backward also runs the hooks on `anchor`."""
    return _Tied.apply(tensor, anchor)
