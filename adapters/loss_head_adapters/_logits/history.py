"""What a head's call knows of the program: what its earlier calls were asked, and the model's call that it is in."""

from __future__ import annotations

import dataclasses
from typing import Any

from .reads import Read


@dataclasses.dataclass
class History:
    """What the program has asked of a head's earlier calls."""

    calls: int = 0
    outputs: frozenset[str] = frozenset()
    top_k: int = 0
    learns: bool = False
    entropy_learns: bool = False
    has_labels: bool | None = None  # This is None until a call has had its first pass.
    has_pieces: bool = False  # More than one read has brought labels.
    has_two_labels: bool = False  # Two reads have brought different labels for one token.
    has_ids: bool = False
    # Once the kernels have cost the program more GEMMs than the stock head would, this says how, and they stay out.
    given_up: str | None = None

    def note(self, read: Read) -> None:
        self.outputs, self.top_k = self.outputs | read.outputs, max(self.top_k, read.top_k)
        self.learns |= read.learns
        self.has_ids |= read.ids is not None
        self.has_labels = True if read.has_targets else self.has_labels

    @property
    def needs_all_tokens(self) -> bool:
        return bool(self.outputs or self.top_k or self.has_ids)

    @property
    def is_one_loss(self) -> bool:
        return not (self.needs_all_tokens or self.has_pieces)


@dataclasses.dataclass
class Forward:
    """The call of a model in which its head is called.

    Attributes:
        has_labels: The model takes a loss of its own.
        may_raise: A strict patch raises now if these logits have to be computed.
        saved_tensor_hooks: Those that were in effect when the model was called.
        is_running: The model has not returned yet, so a read is the model's own.
        calls: How often it has called the head.
    """

    has_labels: bool = False
    may_raise: bool = True
    saved_tensor_hooks: Any = None
    is_running: bool = False
    calls: int = 0
