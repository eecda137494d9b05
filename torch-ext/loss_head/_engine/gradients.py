"""Sums the blocks of dZ into all of a call's gradients: the head's, its bias's and its low-rank term's."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._common.records import Gradients
from .._common.terms import fp16_unit
from .call import Call
from .products import GradientBlock, ProductSums


class GradientSums:
    """Takes blocks from the last columns to the first, and within those from the first rows to the last."""

    def __init__(self, call: Call, early: bool = False, donated: bool = False) -> None:
        """Early sums go into the saved buffer."""
        options, head, low_weight = call.options, call.head, call.inputs.low_weight
        start = call.early_gradients() if early else None
        self._call, self._bias, self._low_rank = call, start and start.bias, None
        new_weight, grads = functools.partial(_weight_memory, call, donated), options.grads
        dtype, buffer = head.weight.dtype, call.inputs.grad_buffer
        self.head = ProductSums(call, head[:2], grads[:2], dtype, new_weight, start and start[:2], buffer)
        if head.low_rank is not None and low_weight is not None:
            new_weight = functools.partial(low_weight.new_empty, low_weight.shape)
            operands, units = head.low_rank, call.low_units
            if units is not None and call.inputs.low_hidden is not None:
                # dW brings its operand into fp16's range by itself, so it starts from the caller's FP32 values.
                operands = operands._replace(hidden=call.inputs.low_hidden.contiguous())
            self._low_rank = ProductSums(
                call, operands, grads[3:], low_weight.dtype, new_weight, start and start[3:], units=units
            )

    def add(self, block: GradientBlock, is_last: bool) -> None:
        self.head.add_hidden(block, is_last)
        if self._low_rank is not None:
            # So thin a product would gain nothing by sampling.
            self._low_rank.add_hidden(block._replace(sample=None), is_last)
            self._low_rank.add_weight(block)
        if self._call.options.bias_grad:  # dbias is dW for hidden states of 1.
            factor = fp16_unit(block.scale.abs().max()) if block.values.dtype == torch.float16 else None
            column = (block.scale if factor is None else block.scale / factor).to(block.values.dtype)
            out = self._bias_out()[block.cols, None]
            add, count = block.rows.start > 0, self._call.live_count(block.rows)
            self._call.backend.multiply(out, block.values.T, column[:, None], add=add, factor=factor, count=count)
        self.head.add_weight(block, block.states)

    def rescale(self, grad_loss: Tensor) -> None:
        """Scales the early gradients by the real upstream one. Unless donated, they stay for a second backward."""
        call = self._call
        early, upstream = call.early_gradients(), call.divided(grad_loss)
        # With no scored token the sums are 0. They must stay 0 even if the caller has divided the loss by that count.
        upstream = torch.where(call.tokens.scored_count > 0, upstream, 0) if call.tokens.holds_ignored else upstream
        self.head.rescale(early.hidden, early.weight, upstream)
        if self._low_rank is not None:
            self._low_rank.rescale(early.low_hidden, early.low_weight, upstream)
        if early.bias is not None:
            torch.mul(early.bias, upstream, out=self._bias_out()[: call.shard.columns])

    def results(self) -> Gradients:
        head, bias = self.head.results(), self._call.inputs.bias
        bias = self._bias_out().to(bias.dtype) if self._call.options.bias_grad and bias is not None else None
        return Gradients(*head, bias, *(() if self._low_rank is None else self._low_rank.results()))

    def _bias_out(self) -> Tensor:
        if self._bias is None:
            assert self._call.inputs.bias is not None
            self._bias = self._call.token_stats.new_zeros(self._call.inputs.bias.shape)
        return self._bias


def _weight_memory(call: Call, donated: bool) -> Tensor:
    """Returns a tensor for dW, in donated memory if there is any.

    A 16-bit copy of the head can take it, because a block's dW is written after the last read of its rows of W.
    Otherwise dW is FP32, and an early one is scaled where it lies.
    """
    weight = call.inputs.weight
    assert weight is not None
    if donated and call.options.narrows_head:
        return weight.data if weight.is_contiguous() else weight.new_empty(weight.shape)
    if donated and call.plan.early_gradients:
        return call.saved_buffer.view(torch.float32)[: weight.numel()].view(weight.shape)
    return weight.new_empty(weight.shape)
