"""The primitives in plain torch, for any device. `_primitives.Backend` says what each does."""

from .._terms import normalised_terms, row_scale_terms
from .divergence import project_levels, score_divergence, sum_divergence
from .gradients import exps_to_gradient, logits_gradient, multiply, project_gradient, scale_rows, skips_rows
from .picks import picks_gradient, put_picks, read_picks, score_picks
from .ranks import join, raise_ref
from .scores import finish, sum_up
from .statistics import choose_ref, parallel_tiles, score_block, score_logits
from .tokens import list_tokens

READS_DEVICE_COUNT: bool = False

__all__ = [
    "READS_DEVICE_COUNT",
    "choose_ref",
    "exps_to_gradient",
    "finish",
    "join",
    "list_tokens",
    "logits_gradient",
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
