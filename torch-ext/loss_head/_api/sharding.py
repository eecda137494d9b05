"""Checks the keywords that split a vocabulary over ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._common.options import Sharding
from .._common.token_stats import NO_COLUMN
from .._engine.groups import name_of
from .._engine.shard import total_rows
from . import checks as check


def vocab_size_within(value: Any, columns: int) -> int:
    if value is None:
        return columns
    if not 1 <= check.integer("vocab_size", value) <= columns:
        raise ValueError(f"vocab_size must be between 1 and the head's {columns} columns, got {value}")
    return int(value)


def check_group(group: Any) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"vocab_group must be a process group that this rank belongs to, or None, got {group!r}")


def sharding_of(
    rows: int,
    device: torch.device,
    vocab_size: Any,
    group: Any,
    vocab_start: Any,
    sequence_parallel: Any,
    reduce_hidden_grad: Any = True,
) -> Sharding:
    """`rows` are those of this rank's head."""
    sequence_parallel = check.flag("sequence_parallel", sequence_parallel)
    reduces = check.flag("reduce_hidden_grad", reduce_hidden_grad)
    if group is None and sequence_parallel:
        raise ValueError("sequence_parallel=True needs a vocab_group, got None")
    if sequence_parallel and not reduces:
        raise ValueError(
            "reduce_hidden_grad=False cannot go with sequence_parallel=True: a rank's part of dX covers all tokens, "
            "and hidden has only a slice of them"
        )
    check_group(group)
    ranks = 1 if group is None else group.size()
    start = None if vocab_start is None else check.integer("vocab_start", vocab_start)
    if start is not None and (group is None or start < 0 or (start > 0 and ranks == 1)):
        expected = "needs a vocab_group" if group is None else "must be 0 on the first rank, and negative on none"
        raise ValueError(f"vocab_start {expected}, got vocab_start={start}")
    if ranks == 1:
        vocab = vocab_size_within(vocab_size, rows)
        return Sharding(vocab, vocab)
    if start is None:
        vocab = vocab_size_within(vocab_size, rows * ranks)
        return Sharding(vocab, vocab if vocab <= rows else rows, name_of(group), ranks, sequence_parallel, reduces)
    vocab = _whole_vocab(vocab_size, rows, group, device)
    return Sharding(vocab, (vocab + ranks - 1) // ranks, name_of(group), ranks, sequence_parallel, reduces, start, rows)


def _whole_vocab(vocab_size: Any, rows: int, group: Any, device: torch.device) -> int:
    """Unequal slices do not imply their sum. The ranks' first message shows whether a given one is right."""
    if vocab_size is not None:
        if not 1 <= check.integer("vocab_size", vocab_size) <= NO_COLUMN:
            raise ValueError(f"vocab_size must be between 1 and the ranks' columns in all, got {vocab_size}")
        return int(vocab_size)
    if (
        torch.compiler.is_compiling()
        or device.type == "meta"
        or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    ):
        raise ValueError("vocab_start needs vocab_size under torch.compile, in a CUDA graph and on meta, got None")
    return total_rows(rows, group, device)


def all_tokens(hidden: Tensor, sharding: Sharding) -> tuple[str, Tensor]:
    """Returns a name for errors, and a tensor with the shape of all the tokens that labels, masks and results cover."""
    if not sharding.sequence_parallel:
        return "hidden", hidden
    if hidden.ndim < 2:
        raise ValueError(f"sequence_parallel=True needs hidden of shape [tokens, ..., H], got {list(hidden.shape)}")
    shape = hidden.shape[0] * sharding.ranks, *hidden.shape[1:]
    return f"the {sharding.ranks} ranks' hidden, joined along its first dimension,", hidden.new_empty(()).expand(shape)
