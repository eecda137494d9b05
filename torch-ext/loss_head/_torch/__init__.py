"""The backend in plain torch, for any device. `Backend` says what each function does."""

from .._common.terms import normalised_terms
from .divergence import project_logits, score_divergence, sum_divergence
from .gradients import (
    exps_to_gradient,
    logits_gradient,
    multiply,
    project_gradient,
    row_scale_terms,
    scale_into_fp16,
    scale_rows,
    skips_rows,
    widen,
)
from .ranks import join, raise_exp_offset
from .sampling import multiply_sampled
from .scores import finish, write_outputs
from .selected import put_selected, read_selected, score_selected, selected_gradient
from .statistics import choose_exp_offset, parallel_tiles, score_block, score_logits
from .tokens import list_tokens
from .top_k import find_top

READS_DEVICE_COUNT: bool = False

__all__ = [
    "READS_DEVICE_COUNT",
    "choose_exp_offset",
    "exps_to_gradient",
    "find_top",
    "finish",
    "join",
    "list_tokens",
    "logits_gradient",
    "multiply",
    "multiply_sampled",
    "normalised_terms",
    "parallel_tiles",
    "project_gradient",
    "project_logits",
    "put_selected",
    "raise_exp_offset",
    "read_selected",
    "row_scale_terms",
    "scale_into_fp16",
    "scale_rows",
    "score_block",
    "score_divergence",
    "score_logits",
    "score_selected",
    "selected_gradient",
    "skips_rows",
    "sum_divergence",
    "widen",
    "write_outputs",
]
