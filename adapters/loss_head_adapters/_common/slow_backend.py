"""Decides when a patch leaves a library's own fused head in place, because our backend has fallen back to torch."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch.compiler import is_compiling

from .device import expects_triton

SLOWER = "the library's own fused kernels are faster than loss-head's torch backend"
_VOTES = 2  # The check of the Triton kernels runs in the first call, so the second knows its result.


class SlowBackend:
    """Tells whether Triton should serve this process, and does not.

    The stock head and ours make different collectives, so the ranks that share a head must all take the same one.
    They vote in their first two calls, and then keep that answer, which costs no further wait for the GPU.
    """

    def __init__(self) -> None:
        self._expects_triton = expects_triton()
        self._votes: dict[str, tuple[int, bool]] = {}  # For each group, the number of votes so far and their result.

    def applies(self, backend: str, group: Any = None) -> bool:
        """`group` holds the ranks that share the head, which must all make this call."""
        is_slow = self._expects_triton and backend == "torch"
        if group is None or group.size() == 1:
            return is_slow
        count, result = self._votes.get(group.group_name, (0, False))
        if count < _VOTES and not is_compiling():
            answers = [False] * group.size()
            dist.all_gather_object(answers, is_slow, group)
            result = any(answers)
            self._votes[group.group_name] = count + 1, result
        return result
