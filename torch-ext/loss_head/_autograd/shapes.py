"""The shapes and dtypes of what the engine returns, for the compiler and for meta tensors. Nothing is computed."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.options import Options
from .._common.records import Gradients, Inputs, Outputs, Saved, empty_outputs
from .._common.tiling import token_pitch
from .._common.token_stats import STAT_COUNT, Count
from .._engine.loop import Scorer
from .._engine.selected import id_count, new_packed


def forward(scorer: type[Scorer] | None, options: Options, inputs: Inputs) -> tuple[Outputs, Saved]:
    hidden, sharding = inputs.hidden, options.sharding
    total = hidden.shape[0] * sharding.token_slices if inputs.labels is None else inputs.labels.shape[0]
    token_stats = hidden.new_empty(STAT_COUNT, token_pitch(total), dtype=torch.float32)
    outputs = empty_outputs(options, token_stats, total, () if scorer is None else scorer.MEANS)
    if "id_logprobs" in options.outputs:
        outputs = outputs._replace(id_logprobs=token_stats.new_empty(total, id_count(inputs)))
    if options.top_k:
        top_logprobs = token_stats.new_empty(total, options.top_k)
        outputs = outputs._replace(top_logprobs=top_logprobs, top_ids=torch.empty_like(top_logprobs, dtype=torch.int64))
    saved = Saved(token_stats, hidden.new_empty(total, dtype=torch.int32), new_packed(options, inputs, total))
    if scorer is None:
        return outputs, saved

    def gathered(rows: Tensor | None) -> Tensor | None:
        return rows.new_empty(total, rows.shape[1]) if rows is not None and sharding.sequence_parallel else None

    saved_bytes = scorer.planner.saved_buffer_bytes(options, total)
    if options.reduction == "none":
        outputs = outputs._replace(loss=token_stats.new_empty(total))
    return outputs, saved._replace(
        token_order=hidden.new_empty(total, dtype=torch.int32),
        counts=hidden.new_empty(len(Count), dtype=torch.int32),
        saved_buffer=hidden.new_empty(saved_bytes, dtype=torch.uint8),
        all_hidden=gathered(hidden),
        all_teacher_hidden=gathered(inputs.teacher_hidden),
        all_low_hidden=gathered(inputs.low_hidden),
        host_state=torch.empty(4, dtype=torch.int64, device="cpu"),
    )


def backward(options: Options, inputs: Inputs, saved: Saved, upstream: Outputs) -> Gradients:
    hidden, weight, bias, returns = inputs.hidden, inputs.weight, inputs.bias, inputs.grad_buffer is None
    if weight is None:
        return Gradients(hidden.new_empty(hidden.shape) if returns else None)
    own_tokens = hidden.shape[0] // options.sharding.token_slices
    low = weight if inputs.low_weight is None else inputs.low_weight
    return Gradients(
        hidden.new_empty(own_tokens, hidden.shape[1]) if options.hidden_grad else None,
        weight.new_empty(weight.shape) if options.weight_grad and returns else None,
        bias.new_empty(bias.shape) if options.bias_grad and bias is not None else None,
        low.new_empty(own_tokens, options.low_width) if options.low_hidden_grad else None,
        low.new_empty(low.shape) if options.low_weight_grad else None,
    )
