"""What comes after a language model's decoder, at the cost of its GEMMs."""

import sys as _sys

from ._api.linear_cross_entropy import linear_cross_entropy
from ._api.linear_jsd import linear_jsd
from ._api.linear_logprobs import linear_logprobs
from ._api.linear_loss import linear_loss
from ._api.results import CrossEntropy, Divergence, Loss, TokenScores
from ._api.token_logprobs import token_logprobs
from ._engine.backend import compile_only as _compile_only  # noqa: F401  The adapters' warm-up uses it.

__version__ = "0.1.0"
__all__ = [
    "CrossEntropy",
    "Divergence",
    "Loss",
    "TokenScores",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_logprobs",
    "linear_loss",
    "token_logprobs",
]

# Stored results name their class's module as `_results`. The classes give that name too, because
# `torch.load(weights_only=True)` compares it with the module of the class that the user has allowed.
_sys.modules[f"{__name__}._results"] = _sys.modules[f"{__name__}._api.results"]
for _class in (CrossEntropy, Divergence, Loss, TokenScores):
    _class.__module__ = f"{__name__}._results"
