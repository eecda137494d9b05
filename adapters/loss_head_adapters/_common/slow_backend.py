"""Decides when a patch leaves a library's own fused head in place, because our backend has fallen back to torch."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from .device import current_device, expects_triton

SLOWER = "the library's own fused kernels are faster than loss-head's torch backend"
_VOTES = 2  # The check of the Triton kernels runs in the first call, so the second knows its result.


class SlowBackend:
    """Tells whether Triton should serve this process, and does not.

    The stock head and ours make different collectives, so the ranks that share a head must all take the same one.
    They vote in their first two calls, and then keep that answer, which costs no further wait for the GPU.
    """

    def __init__(self) -> None:
        self._expects_triton = expects_triton()
        # For the `id` of each group, the number of votes so far and their result. A trainer's own group has no name.
        self._votes: dict[int, tuple[int, bool]] = {}
        self._latest = False

    def applies(self, backend: str, group: Any = None) -> bool:
        """`group` holds the ranks that share the head, which must all make this call. A graph takes no vote."""
        is_slow = self._expects_triton and backend == "torch"
        if group is None or group.size() == 1:
            return is_slow
        if is_compiling():
            return self._latest
        count, self._latest = self._votes.get(id(group), (0, False))
        if count < _VOTES and not _is_capturing(device := current_device()):
            slow_ranks = torch.tensor([int(is_slow)], device=device)
            dist.all_reduce(slow_ranks, group=group)
            self._latest = bool(slow_ranks)
            self._votes[id(group)] = count + 1, self._latest
        return self._latest


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
