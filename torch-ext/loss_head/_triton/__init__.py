"""The backend in Triton. `Backend` says what each function does."""

from . import intrinsics
from .compiling import compile_only
from .divergence import project_logits, score_divergence, sum_divergence
from .gradients import exps_to_gradient, project_gradient
from .live import list_live, move_rows
from .logits import logits_gradient, score_logits
from .outputs import write_outputs
from .products import multiply, skips_rows
from .ranks import join, raise_exp_offset
from .rows import choose_exp_offset, scale_rows, widen
from .sampling import multiply_sampled
from .scores import finish
from .selected import put_selected, read_selected, score_selected, selected_gradient
from .states import scale_into_fp16
from .statistics import score_block
from .terms import normalised_terms, row_scale_terms
from .tiles import parallel_tiles
from .tokens import list_tokens
from .top_k import find_top

INTERPRETED: bool = intrinsics.INTERPRETED.value
READS_DEVICE_COUNT: bool = True

__all__ = [
    "INTERPRETED",
    "READS_DEVICE_COUNT",
    "choose_exp_offset",
    "compile_only",
    "exps_to_gradient",
    "find_top",
    "finish",
    "join",
    "list_live",
    "list_tokens",
    "logits_gradient",
    "move_rows",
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
