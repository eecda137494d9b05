"""What the engine asks of a backend, and the values that pass between them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ._table import Wanted


class Transform(NamedTuple):
    """The way from a projection plus bias to a logit: `softcap * tanh(logit_scale * raw / softcap) / temperature`."""

    logit_scale: float
    softcap: float | None
    temperature: float

    @property
    def squash(self) -> float | None:
        """`level = tanh(squash * raw)`; None where `level = raw`."""
        return None if self.softcap is None else self.logit_scale / self.softcap

    @property
    def gain(self) -> float:
        """`logit = gain * level`."""
        return (self.logit_scale if self.softcap is None else self.softcap) / self.temperature

    @property
    def chain(self) -> float:
        """d logit / d raw, apart from the softcap's 1 - level²."""
        return self.logit_scale / self.temperature


class Picks(NamedTuple):
    """`[tokens, P]` each, sorted by column within a token. A run of equal columns starts with its support's entries."""

    columns: Tensor  # int32; NO_COLUMN for padding and in ignored rows
    slots: Tensor  # int32: the place in `ids`, or SUPPORT_SLOT or LABEL_SLOT
    levels: Tensor  # FP32

    def of(self, rows: slice) -> Picks:
        return Picks(*(values[rows] for values in self))


class Block(NamedTuple):
    """Some tokens and some consecutive columns of a head."""

    hidden: Tensor  # [rows, H], contiguous
    weight: Tensor  # [cols, H], any strides
    bias: Tensor | None  # [cols], FP32
    targets: Tensor  # [rows], int32 columns of this rank's head
    first: int  # the column of weight[0]
    first_row: int  # of the call's listing
    device_count: Tensor | None  # a projection may skip the rows from this one on, as `first_row` counts them
    vocab: int  # of all ranks
    transform: Transform
    workspace: int  # bytes of token-by-vocabulary temporaries that a primitive may hold
    picks: Picks | None = None  # `score_block` writes the levels of those in its columns


class Logits(NamedTuple):
    """Logits that the caller has made."""

    values: Tensor  # [..., columns], any strides
    targets: Tensor  # [tokens], int32; `score_logits` writes them
    columns: int  # those from here on are padding
    vocab: int  # of all ranks
    transform: Transform


class Levels(NamedTuple):
    """Whole rows of one model of a divergence."""

    values: Tensor  # [rows, this rank's columns], FP32; perhaps with further columns of -inf
    parts: Tensor  # [sets of columns, the table's first rows, pitch]: their totals
    wanted: Wanted
    transform: Transform


class Upstream(NamedTuple):
    """Per-token gradients of the scores; None where a score was not differentiated."""

    logprobs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logprob: Tensor | None = None

    @property
    def is_row_scale(self) -> bool:
        """Whether, off the target, the gradient is the softmax times one number per token."""
        return self.entropy is None and self.mean_logprob is None


class Terms(NamedTuple):
    """Per-token coefficients of the gradient with respect to the raw logits.

    With `d = gain * (level - ref)`, a column's entry is `(e^d * (linear + slope * d) + constant) * (1 - level²)`,
    the last factor only under a softcap. The target's entry is `target`. A missing `linear` is 1; the rest are 0.
    """

    ref: Tensor
    linear: Tensor | None = None
    slope: Tensor | None = None
    constant: Tensor | None = None
    target: Tensor | None = None

    def of(self, rows: slice | Tensor) -> Terms:
        return Terms(self.ref[rows], *(None if term is None else term[rows] for term in self[1:]))


class Kept(NamedTuple):
    """The exponentials of the first tokens at hand, in the columns from `first` on."""

    exps: Tensor
    targets: Tensor
    first: int


class WeightRows(NamedTuple):
    """`Σ_k entries[i, k] * weight[columns[i, k]]`: what a few columns add to dX.

    A column that is negative or NO_COLUMN adds nothing.
    """

    entries: Tensor
    weight: Tensor
    columns: Tensor


class Scored(NamedTuple):
    """Tokens whose table is finished."""

    table: Tensor
    targets: Tensor
    transform: Transform
    supported: bool  # picks are normalised over the support, not the vocabulary


class Summary(NamedTuple):
    """What a cross entropy reports. The first three have one entry for each row of the call."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    nll_sum: Tensor
    # Over the scored tokens. They share no memory, since a caller may edit each in place.
    mean_nll: Tensor
    mean_entropy: Tensor
    accuracy: Tensor
    num_tokens: Tensor

    @classmethod
    def empty(cls, table: Tensor, total: int) -> Summary:
        new = table.new_empty
        scalars = new(()), new(()), new(()), new(()), new((), dtype=torch.int64)
        return cls(new(total), new(total), new(total, dtype=torch.bool), *scalars)


def student_share(beta: float) -> float:
    """The weight of the student's KL in a divergence, which its gradient carries."""
    return 1.0 if beta == 1 else 1 - beta


def exponentials_dtype(operands: torch.dtype) -> torch.dtype:
    """fp16 lacks the range for an exponential."""
    return torch.float32 if operands == torch.float32 else torch.bfloat16


def top_tolerance(dtype: torch.dtype) -> float:
    """A stored exponential whose d is this close to 0 is taken to be TOP's, and gets d = 0 exactly.

    Where one of the others has nearly all the mass, its logprob plus the entropy is smaller than E's rounding.
    """
    return max(torch.finfo(dtype).eps * 0.51, 2.0**-18)


class Backend(Protocol):
    """`table` is always the columns of the per-token table that belong to the tokens at hand."""

    # Whether `score_block` skips rows by `Block.device_count`, and so can start before the host knows it.
    READS_DEVICE_COUNT: bool

    def parallel_tiles(self, device: torch.device, dtype: torch.dtype) -> int:
        """How many tiles of the projection run at a time.

        Backward must find forward's plan again, so strides do not count: offloading returns a head with others.
        """

    def list_tokens(
        self, labels: Tensor, vocab: int, ignore_index: int, scored_first: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A table that has seen no column, `Tokens.listing`, and the int32 counts of active and of invalid rows.

        Without `scored_first` all rows are active and in order, and invalid ones need not be counted.
        A target is a column, IGNORED or INVALID: no label is ever used as an index.
        """

    def choose_ref(self, block: Block, table: Tensor) -> None:
        """Sets REF to HEADROOM_NATS above a lower bound of the target's level. `block` has all the columns.

        A token without a target gets a REF above every level.
        """

    def score_block(
        self, block: Block, table: Tensor, wanted: Wanted, exps: Tensor | None = None, summed: Tensor | None = None
    ) -> None:
        """Projects `block` and merges it into the totals. A token's blocks must come in column order.

        `exps` receives the exponentials about REF times the softcap's derivative, and 0 at the target. Where a level
        seen so far is over SAFE_NATS above REF, REF is first raised, and that row of `summed` rescaled to match.
        """

    def score_logits(self, logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted) -> Tensor:
        """Returns the finished table."""

    def join(self, parts: Tensor, table: Tensor, gain: float, wanted: Wanted, owners: Tensor | None = None) -> None:
        """Writes the totals of the union of `parts`, which is `[sets of columns in order, rows of the table, pitch]`.

        With `owners`, the part that has each token's target, it also writes TARGET and EARLIER.
        """

    def raise_ref(self, table: Tensor, stored: Tensor, gain: float) -> None:
        """Where a joined level is over SAFE_NATS above REF, raises REF to it and rescales that row of `stored`."""

    def finish(self, table: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
        """Turns complete totals into scores, 0 for ignored tokens. A REF not yet chosen becomes the highest level."""

    def sum_up(self, table: Tensor, listing: Tensor, total: int) -> Summary:
        """`table` and `listing` are the whole call's."""

    def row_scale_terms(
        self,
        table: Tensor,
        upstream: Upstream,
        transform: Transform,
        largest: Tensor | None = None,
        kept: Kept | None = None,
    ) -> tuple[Terms, Tensor]:
        """The gradient as the exponentials about REF with one entry replaced, and their row scales.

        It writes those entries into `kept`. Where picks will overwrite them, their `largest` stands in.
        """

    def normalised_terms(
        self,
        table: Tensor,
        upstream: Upstream,
        vocab: int,
        transform: Transform,
        largest: Tensor | None = None,
        reach: Tensor | None = None,
    ) -> tuple[Terms, Tensor]:
        """The gradient as rows that fill fp16's range, and their scales: powers of two, which cost no rounding.

        Where picks will overwrite the target's entry, the size of their `largest` stands in for it, and `reach` bounds
        e^d and -d e^d in the columns that they leave.
        """

    def project_gradient(self, block: Block, terms: Terms, out: Tensor, only: Tensor | None = None) -> None:
        """Projects `block` again, to the same bits, and writes its gradient. Rows not in `only` may be skipped."""

    def exps_to_gradient(
        self, kept: Kept, table: Tensor, transform: Transform, terms: Terms, out: Tensor, workspace: int
    ) -> None:
        """Writes the gradient over the memory of the exponentials about REF. `terms.ref` is TOP."""

    def logits_gradient(self, logits: Logits, table: Tensor, upstream: Upstream, out: Tensor) -> None:
        """Writes the gradient, 0 in padding and ignored rows. `out` is contiguous or is `logits.values`."""

    def read_picks(self, logits: Logits, picks: Picks) -> None:
        """Fills in their levels, at least at the start of each run. Those of -1 and NO_COLUMN stay 0."""

    def score_picks(self, scored: Scored, picks: Picks, id_logprobs: Tensor) -> None:
        """Writes the log-probability of each id, and LOGPROBS. `id_logprobs` starts as zeros."""

    def picks_gradient(
        self, scored: Scored, picks: Picks, upstream: Upstream, grad_ids: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The picks' whole entries of dZ, each at the start of its run and 0 in the rest of it.

        Then for each token the largest size of an entry, and the sum of its picks' upstream gradients.
        """

    def put_picks(self, out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
        """Writes each run's entry, or 0, into `[..., cols]`, whose first column is `first`."""

    def project_levels(self, block: Block, wanted: Wanted) -> Levels:
        """`block` has all the columns."""

    def sum_divergence(self, block: Block, student: Levels, teacher: Levels, beta: float, sums: Tensor) -> None:
        """Writes these columns' part of three sums for each token: the loss, w where p is at most 0.75, and other w."""

    def score_divergence(
        self,
        block: Block,
        student: Levels,
        teacher: Levels,
        beta: float,
        table: Tensor,
        gradient: Tensor | None,
        sums: Tensor | None = None,
    ) -> None:
        """Writes DIVERGENCE, ENTROPY, and dZ over FORMED_SCALE. `sums` are all ranks', where there are others.

        With p the student's probabilities and q the teacher's, KL(a‖b) is summed as `b - a - a * log(b / a)`: no term
        is negative, and a series keeps their digits near agreement. dZ is `p - q` for forward KL. Otherwise it is
        `w - p * Σw`, with `w = p * log(p / q)` for reverse KL and `(1 - beta) * p * log(p / mixture)` between.
        Ignored rows get zeros.
        """

    def multiply(
        self,
        out: Tensor,
        a: Tensor,
        b: Tensor,
        *,
        add: bool = False,
        factor: Tensor | None = None,
        scatter: Tensor | None = None,
        count: Tensor | None = None,
    ) -> None:
        """`out[scatter] = factor * (a @ b)`, or `+=` into an FP32 `out`, rounded once. `a` is a block of dZ, or dZᵀ.

        `factor` is a scalar, or one for each row. `scatter` needs the latter, and no `add`; a factor of 0 then gives 0.
        The tokens from `count` on may hold anything: they add nothing to a sum over tokens.
        """

    def skips_rows(self, weight: Tensor, out: Tensor | None, rows: int, cols: int, add: bool) -> bool:
        """Whether `multiply` may get a `count` for blocks of this size, and gains by it. `out` is dW, if wanted.

        A backend that says so is `Skipping`.
        """

    def scale_rows(
        self,
        source: Tensor,
        scale: Tensor,
        out: Tensor,
        *,
        gather: Tensor | None = None,
        scatter: Tensor | None = None,
        plus: WeightRows | None = None,
    ) -> None:
        """`out[scatter[i]] = scale[i] * (source[gather[i]] + plus[i])`, in FP32; a scale of 0 gives 0, also of NaN."""


class Skipping(Protocol):
    def list_live(self, scale: Tensor, height: int) -> tuple[Tensor, Tensor]:
        """An order of the tokens, and for each block of `height` a count before which it has all whose scale is not 0.

        A count is a positive multiple of TILE_ROWS, or the whole block. The order swaps tokens in pairs across it.
        """

    def move_rows(self, values: Tensor, order: Tensor) -> None:
        """Applies `order` to the first block, in place, as far as its count."""
