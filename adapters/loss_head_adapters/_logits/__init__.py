"""`Logits`, the tensor that a patched head returns. Importing this package imports torch's compiler."""

from . import kl_div  # noqa: F401 (It registers its handler.)
from .direct import is_deferred, is_plain_product, linear_function, token_scores
from .graph import saved_tensor_hooks
from .head import Head
from .helpers import IGNORED, replace_helpers
from .history import Forward, History
from .layers import head_fault, operands_of_call
from .operands import Operands, kept_gathered
from .peft_heads import Layers
from .tensor import Logits

__all__ = [
    "IGNORED",
    "Forward",
    "Head",
    "History",
    "Layers",
    "Logits",
    "Operands",
    "head_fault",
    "is_deferred",
    "is_plain_product",
    "kept_gathered",
    "linear_function",
    "operands_of_call",
    "replace_helpers",
    "saved_tensor_hooks",
    "token_scores",
]
