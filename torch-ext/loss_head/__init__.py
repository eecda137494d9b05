"""What comes after a language model's decoder, at the cost of its GEMMs."""

from ._linear_cross_entropy import linear_cross_entropy
from ._linear_jsd import linear_jsd
from ._linear_logprobs import linear_logprobs
from ._results import CrossEntropy, Divergence, TokenScores
from ._token_logprobs import token_logprobs

__all__ = [
    "CrossEntropy",
    "Divergence",
    "TokenScores",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_logprobs",
    "token_logprobs",
]
