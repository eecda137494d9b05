"""`Logits`, the tensor that a patched head returns. Importing this package imports torch's compiler."""

from .call import Head
from .graph import is_checkpointed
from .tensor import Logits, deferred_logits

__all__ = ["Head", "Logits", "deferred_logits", "is_checkpointed"]
