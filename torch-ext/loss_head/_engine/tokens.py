"""Decides which rows the GEMMs see, and in which order."""

from __future__ import annotations

import array
import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._common.backend import Backend
from .._common.options import Options
from .._common.records import Inputs, Saved
from .._common.tiling import rows_in
from .._common.token_stats import IGNORED, Count
from .readback import start_reading
from .selected import token_ids
from .temperature import is_out_of_range


def _outside(ids: Tensor, vocab: int) -> Tensor:
    return (ids < -1) | (ids >= vocab)


def _masked_labels(options: Options, inputs: Inputs) -> Tensor | None:
    """Returns the labels, which are ignored outside any mask, and outside the vocabulary where that is negative."""
    labels, mask, ignore_index = inputs.labels, inputs.mask, options.ignore_index
    if mask is None:
        return labels
    if labels is None:  # The label 0 only marks a row as scored, and -1 as ignored.
        return mask.int() - 1
    return labels.long().masked_fill(mask == 0, ignore_index).masked_fill_(mask < 0, _bad_label(ignore_index))


def _bad_label(ignore_index: int) -> int:
    return -3 if ignore_index == -2 else -2


def marked_labels(options: Options, inputs: Inputs) -> Tensor:
    """Returns the labels. A token with a bad id or temperature gets one outside the vocabulary: an error or NaN."""
    labels, ignore_index = _masked_labels(options, inputs), options.ignore_index
    assert labels is not None
    faults = [_outside(ids, options.sharding.vocab).any(1) for ids in token_ids(inputs).values()]
    if inputs.temperature is not None:
        faults.append(is_out_of_range(inputs.temperature))
    for fault in faults:
        labels = labels.masked_fill(fault & (labels.long() != ignore_index), _bad_label(ignore_index))
    return labels


def reject_invalid(options: Options, inputs: Inputs) -> None:
    """Raises if a scored token's label, id, mask or temperature is out of range. It reads them on the host."""
    if inputs.mask is not None:
        _reject_negative("mask", inputs.mask < 0)
    inputs = inputs._replace(labels=_masked_labels(options, inputs))
    if inputs.temperature is not None:
        wrong = is_out_of_range(inputs.temperature)
        wrong = wrong if inputs.labels is None else wrong & (inputs.labels.long() != options.ignore_index)
        _reject("temperature", "be positive and finite, from 1e-12 to 1e12", inputs.temperature, wrong)
    if inputs.labels is None:
        return
    labels, vocab, ignore_index = inputs.labels.long(), options.sharding.vocab, options.ignore_index
    scored = labels != ignore_index
    if inputs.use_support is not None and inputs.support is not None:
        _reject_negative("use_support", (inputs.support < -1).any(1) & ~inputs.use_support & scored)
    checks = [(name, ids, _outside(ids, vocab) & scored[:, None], "-1") for name, ids in token_ids(inputs).items()]
    checks.append(("labels", labels, ((labels < 0) | (labels >= vocab)) & scored, f"ignore_index ({ignore_index})"))
    ranks = options.sharding.ranks
    split = f". All {ranks} ranks of vocab_group must hold slices of the same size, or pass vocab_start"
    split = split if ranks > 1 and options.sharding.start is None else ""
    for name, values, wrong, padding in checks:
        _reject(name, f"be in [0, {vocab}) or equal {padding}", values, wrong, split)


def _reject_negative(name: str, wrong: Tensor) -> None:
    if count := int(wrong.sum()):
        raise ValueError(
            f"{name} must not be negative, but {count} of its {len(wrong)} entries are. "
            "If it holds labels, pass labels != -100"
        )


def _reject(name: str, demand: str, values: Tensor, wrong: Tensor, advice: str = "") -> None:
    if len(invalid := values[wrong]):
        raise ValueError(
            f"{name} must {demand}, "
            f"but {len(invalid)} of {values.numel()} are not, the first being {invalid[0].item()}{advice}"
        )


@dataclasses.dataclass
class Tokens:
    """The rows of a call. The active ones, which go through the GEMMs, come first.

    Their count may still be on its way to the host. Kernels read it on the device and so can start meanwhile, which
    keeps the GPU busy while the host waits.
    """

    order: Tensor  # int32: each row's position in the caller's tensors
    targets: Tensor  # int32, in that order
    counts: Tensor  # int32, one for each `Count`
    total: int
    active: int  # This is `total` until the count has arrived.
    holds_ignored: bool  # Ignored rows may be among the active ones.
    receive_count: Callable[[], int] | None = None
    reordered: bool = False  # Rows have moved, so their order may differ even if all are active.
    overwritten: bool = False  # An earlier backward has overwritten the saved E.

    @property
    def scored_count(self) -> Tensor:
        return self.counts[Count.SCORED]

    def wait(self) -> None:
        """Waits for the count. This is a call's one host sync."""
        if self.receive_count is not None:
            self.active, self.receive_count = self.receive_count(), None

    def active_part(self, rows: slice) -> slice:
        self.wait()
        return slice(rows.start, max(min(rows.stop, self.active), rows.start))

    def launchable_part(self, rows: slice) -> slice:
        """Like `active_part`, but the first rows of a call do not wait for the count, and so may include others."""
        return slice(0, min(rows.stop, self.active)) if rows.start == 0 else self.active_part(rows)

    @property
    def in_callers_order(self) -> bool:
        return self.active == self.total and self.receive_count is None and not self.reordered

    def reorder(self, rows: slice, order: Tensor) -> None:
        """Permutes these rows. `order` counts from the first of them."""
        self.order, self.targets = (
            torch.cat((values[: rows.start], values[rows].index_select(0, order), values[rows.stop :]))
            for values in (self.order, self.targets)
        )
        self.reordered = True

    def take(self, values: Tensor, rows: slice) -> Tensor:
        """Returns these rows of a tensor that is in the caller's order. A scalar stands for the same value in each row.

        Ignored rows become 0 by selection, not by a product, since they may hold NaN.
        """
        if values.ndim == 0:
            values = values.expand(rows.stop - rows.start)
        else:
            values = (
                rows_in(values, rows) if self.in_callers_order else values.index_select(0, rows_in(self.order, rows))
            )
        if not self.holds_ignored:
            return values
        scored = rows_in(self.targets, rows) != IGNORED
        return torch.where(scored[:, None] if values.ndim == 2 else scored, values, False)

    def spread(self, values: Tensor, fill: int = 0) -> Tensor:
        """Returns a new tensor with the active rows' `values` in the caller's order, and `fill` in the others."""
        if self.active == self.total and not self.reordered:
            return values.clone()
        return values.new_full((self.total, *values.shape[1:]), fill).index_put_((self.order[: self.active],), values)


def list_tokens(options: Options, inputs: Inputs, backend: Backend) -> tuple[Tokens, Tensor]:
    """Returns the tokens and their initial `token_stats`."""
    hidden, labelled = inputs.hidden, inputs.labels is not None or inputs.mask is not None
    total, vocab, is_cuda = hidden.shape[0], options.sharding.vocab, hidden.is_cuda
    labels = marked_labels(options, inputs) if labelled else hidden.new_zeros(total, dtype=torch.int32)
    skips = labelled and options.skip_ignored and not (is_cuda and torch.cuda.is_current_stream_capturing())
    token_stats, order, targets, counts = backend.list_tokens(labels, vocab, options.ignore_index, skips)
    if not skips:
        if hidden.is_cpu:
            reject_invalid(options, inputs)
        return Tokens(order, targets, counts, total, total, holds_ignored=labelled), token_stats

    read_counts = start_reading(counts) if is_cuda else counts.tolist

    def receive_count() -> int:
        values = read_counts()
        if values[Count.INVALID]:
            reject_invalid(options, inputs)
        return values[Count.ACTIVE]

    tokens = Tokens(order, targets, counts, total, total, False, receive_count)
    if not backend.READS_DEVICE_COUNT:
        tokens.wait()
    return tokens, token_stats


def new_host_state(tokens: Tokens) -> Tensor:
    """`torch.tensor` would take twice as long."""
    return torch.frombuffer(
        array.array("q", (tokens.active, tokens.holds_ignored, tokens.reordered, False)), dtype=torch.int64
    )


def mark_overwritten(saved: Saved) -> None:
    """A later backward will then project again. `.data` keeps the write from autograd's version counter."""
    assert saved.host_state is not None
    saved.host_state.data[-1].fill_(1)


def saved_tokens(saved: Saved) -> Tokens:
    order, targets, counts, host_state = saved.token_order, saved.targets, saved.counts, saved.host_state
    assert order is not None and counts is not None and host_state is not None  # noqa: PT018
    active, holds_ignored, reordered, overwritten = host_state.tolist()
    flags = bool(holds_ignored), None, bool(reordered), bool(overwritten)
    return Tokens(order, targets, counts, targets.shape[0], active, *flags)
