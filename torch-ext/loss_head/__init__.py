"""What comes after a language model's decoder, at the cost of its GEMMs."""

from ._linear_cross_entropy import linear_cross_entropy
from ._linear_logprobs import linear_logprobs
from ._results import CrossEntropy, TokenScores
from ._token_logprobs import token_logprobs

__all__ = ["CrossEntropy", "TokenScores", "linear_cross_entropy", "linear_logprobs", "token_logprobs"]
