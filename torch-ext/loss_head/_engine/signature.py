"""What the ranks of a `vocab_group` must agree on, as a few numbers that travel with their totals."""

from __future__ import annotations

import functools
import zlib

import torch
from torch import Tensor

from .._common.options import Options
from .._common.records import Inputs
from .selected import token_ids

# The first SHARED entries are the same on every rank, and start with these. Under `vocab_start`, the next two are the
# span of the rank's columns. The rest are zeros, which keep the totals behind them aligned.
_ENTRIES = (
    "their numbers of columns",
    "their numbers of tokens, ids or temperatures",
    "which inputs need a gradient",
    "how memory_budget cuts the tokens",
    "an option",
    "labels or mask",
    "num_items_in_batch",
)
SHARED, _LENGTH = 8, 16
_ODD_MULTIPLIER = 0x2545F491


def _digest(value: object) -> int:
    """Returns 31 bits that are the same in every process, as Python's own hash of a string is not."""
    return zlib.crc32(repr(value).encode()) >> 1


@functools.lru_cache(maxsize=1024)
def _known_entries(options: Options, sizes: tuple[int, ...], cuts: tuple[int, ...]) -> tuple[int, ...]:
    """Ranks may differ in the fields that are blanked here. What chooses the plan matters only through `cuts`."""
    sharding, grads = options.sharding, options.grads
    common = sharding._replace(group="", start=None if sharding.start is None else 0, rows=0)
    shared = options._replace(sharding=common, backend="", inplace_backward=False)
    shared = shared._replace(budget=None, donates=False, entropy_grad=False)
    return sharding.widest, *map(_digest, (sizes, grads, cuts, shared))


def new_signature(
    options: Options, inputs: Inputs, targets: Tensor, order: Tensor, cuts: tuple[int, ...] = ()
) -> Tensor:
    """`targets` are those of the tokens at the positions `order`. `cuts` has what collectives follow of a plan."""
    sizes = len(targets), int(inputs.temperature is None), *(ids.shape[1] for ids in token_ids(inputs).values())
    known, signature = _known_entries(options, sizes, cuts), targets.new_zeros(_LENGTH)
    # A copy from the host would be a sync, so the numbers are filled in, two to a launch.
    for pair, low, high in zip(signature.view(torch.int64), known[::2], (*known[1::2], 0)):
        pair.fill_(high << 32 | low)
    # This checksum is not linear in a token's position or its target, so moving labels about does not cancel in it.
    mixed = torch.add(order, targets, alpha=_ODD_MULTIPLIER)
    torch.sum(mixed.square().bitwise_xor_(mixed), 0, dtype=torch.int32, out=signature[len(known)])
    if inputs.divisor is not None:
        signature.view(torch.float32)[len(known) + 1].fill_(inputs.divisor)
    if options.sharding.start is not None:
        start, stop = options.sharding.own_span(0)
        signature.view(torch.int64)[SHARED // 2].fill_(stop << 32 | start)
    return signature


def leaves_gaps(starts: Tensor, stops: Tensor, vocab: int) -> Tensor:
    """Whether the ranks' spans fail to cover the vocabulary once, in rank order."""
    return (torch.nn.functional.pad(starts, (0, 1), value=vocab) != torch.nn.functional.pad(stops, (1, 0))).any()


def reject_gaps(starts: Tensor, stops: Tensor, vocab: int) -> None:
    if leaves_gaps(starts, stops, vocab):
        spans = ", ".join(f"{start} to {stop}" for start, stop in zip(starts.tolist(), stops.tolist()))
        raise ValueError(f"vocab_start must make the ranks' slices cover 0 to {vocab} in rank order, got {spans}")


def reject_differences(signatures: Tensor) -> None:
    """Raises unless all ranks' signatures are equal. It reads them on the host."""
    first, *others = rows = signatures.tolist()
    for rank, other in enumerate(others, 1):
        if other[0] != first[0]:
            raise ValueError(
                f"the ranks of vocab_group must hold equal slices of one vocabulary, but they have "
                f"{[row[0] for row in rows]} columns. Pass vocab_start or pad the head, and pass every rank the "
                "same vocab_size"
            )
        for name, ours, theirs in zip(_ENTRIES, first, other):
            if ours != theirs:
                raise ValueError(f"the ranks of vocab_group must make the same call, but 0 and {rank} differ in {name}")
