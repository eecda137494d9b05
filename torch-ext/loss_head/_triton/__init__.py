"""The primitives in Triton. `_primitives.Backend` says what each does."""

from . import intrinsics
from .divergence import project_levels, score_divergence, sum_divergence
from .gradients import exps_to_gradient, project_gradient
from .live import list_live, move_rows
from .logits import logits_gradient, score_logits
from .picks import picks_gradient, put_picks, read_picks, score_picks
from .products import multiply, skips_rows
from .ranks import join, raise_ref
from .rows import choose_ref, scale_rows
from .scores import finish, sum_up
from .statistics import score_block
from .terms import normalised_terms, row_scale_terms
from .tiles import parallel_tiles
from .tokens import list_tokens

INTERPRETED: bool = intrinsics.INTERPRETED.value
READS_DEVICE_COUNT: bool = True

__all__ = [
    "INTERPRETED",
    "READS_DEVICE_COUNT",
    "choose_ref",
    "exps_to_gradient",
    "finish",
    "join",
    "list_live",
    "list_tokens",
    "logits_gradient",
    "move_rows",
    "multiply",
    "normalised_terms",
    "parallel_tiles",
    "picks_gradient",
    "project_gradient",
    "project_levels",
    "put_picks",
    "raise_ref",
    "read_picks",
    "row_scale_terms",
    "scale_rows",
    "score_block",
    "score_divergence",
    "score_logits",
    "score_picks",
    "skips_rows",
    "sum_divergence",
    "sum_up",
]
