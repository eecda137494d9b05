"""The values that pass between the engine and a backend."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .options import Transform
from .token_stats import Wanted


class Selected(NamedTuple):
    """The columns that each token's support, ids, top k and label name. Each field is `[tokens, P]`.

    A token's entries are sorted by column. In a run of equal columns, the support's entries come first.
    """

    columns: Tensor  # int32; NO_COLUMN for padding and in ignored rows
    slots: Tensor  # int32: the place among the top k and then `ids`, or SUPPORT_SLOT or LABEL_SLOT
    unscaled_logits: Tensor  # FP32

    def of(self, rows: slice) -> Selected:
        return Selected(*(values[rows] for values in self))


class LowRank(NamedTuple):
    """Two contiguous factors, whose product `hidden @ weight.T` is added to the projection."""

    hidden: Tensor
    weight: Tensor


class Block(NamedTuple):
    """Some tokens and some consecutive columns of a head."""

    hidden: Tensor  # [rows, H], contiguous
    weight: Tensor  # [cols, H], any strides
    bias: Tensor | None  # [cols], FP32
    targets: Tensor  # [rows], int32 columns of this rank's head
    first: int  # The block's first column has this number in this rank's head.
    first_row: int
    device_count: Tensor  # A projection may skip the rows from `device_count[0] - first_row` on.
    vocab: int  # of all ranks
    transform: Transform
    workspace: int  # A backend may hold this many bytes of token-by-vocabulary temporaries.
    low_rank: LowRank | None = None
    selected: Selected | None = None  # `score_block` writes the logits of those that lie in the block's columns.
    excludes_selected: bool = False  # It also leaves them out of the totals and of E, but for the target.
    top_keys: Tensor | None = None  # [rows, k]: `score_block` merges the block's columns into these. See `top_keys.py`.

    def of(self, rows: slice) -> Block:
        return self._replace(
            hidden=self.hidden[rows],
            targets=self.targets[rows],
            first_row=self.first_row + rows.start,
            transform=self.transform.of(rows),
            low_rank=None if self.low_rank is None else self.low_rank._replace(hidden=self.low_rank.hidden[rows]),
            selected=None if self.selected is None else self.selected.of(rows),
            top_keys=None if self.top_keys is None else self.top_keys[rows],
        )


class Logits(NamedTuple):
    """Logits that the caller has made."""

    values: Tensor  # [..., columns], any strides
    targets: Tensor  # [tokens], int32; `score_logits` writes them
    columns: int  # Columns from this one on are padding.
    vocab: int  # of all ranks
    transform: Transform


class UnscaledLogits(NamedTuple):
    """Whole rows of the student's or the teacher's unscaled logits."""

    values: Tensor  # [rows, this rank's columns], FP32; perhaps with further columns of -inf
    parts: Tensor  # [sets of columns, totals, pitch]: the softmax's totals over each set
    wanted: Wanted
    transform: Transform
    # With these, `values` are the caller's raw logits, of which the rows are at these positions and have `columns`.
    positions: Tensor | None = None
    columns: int = 0


class HardLabels(NamedTuple):
    """The cross entropy's part of distillation's dZ, apart from the tanh's derivative. Each field is `[rows]`.

    It is `linear * 2^(log2_factor * (unscaled_logit - exp_offset))` off the target, and `target` at it.
    """

    exp_offset: Tensor
    linear: Tensor
    target: Tensor
    log2_factor: float


class Mixture(NamedTuple):
    """How distillation's dZ adds up its terms. The weights are `[rows]`, and include the logits' factors."""

    divergence: Tensor
    total_variation: Tensor | None  # Without this, the total variation is not computed either.
    hard_labels: HardLabels | None


class Scored(NamedTuple):
    """Tokens whose `token_stats` are finished."""

    token_stats: Tensor
    targets: Tensor  # These are columns of the whole head.
    transform: Transform
    supported: bool  # The selected columns are normalised over the support, not over the vocabulary.

    def of(self, rows: slice) -> Scored:
        return Scored(self.token_stats[:, rows], self.targets[rows], self.transform.of(rows), self.supported)


class Upstream(NamedTuple):
    """Per-token gradients of the scores. A score that was not differentiated has None."""

    logprobs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logprob: Tensor | None = None

    @property
    def is_row_scale(self) -> bool:
        """Whether, off the target, a row of dZ is the softmax times one number."""
        return self.entropy is None and self.mean_logprob is None


class LossUpstream(NamedTuple):
    """The gradient of a plain cross entropy's sum or mean. A kernel expands it, which saves several launches."""

    value: Tensor  # a scalar
    counts: Tensor  # int32, one for each `Count`
    is_mean: bool

    @property
    def is_row_scale(self) -> bool:
        return True


class Terms(NamedTuple):
    """Per-token coefficients of dZ, the gradient of the raw logits.

    With `d = logit_factor * (unscaled_logit - exp_offset)`, a column's entry is
    `e^d * (linear + slope * d) + constant`, times the tanh's derivative if the logits are capped. The target's entry is
    `target`. A missing `linear` is 1, and any other missing term is 0.
    """

    exp_offset: Tensor
    linear: Tensor | None = None
    slope: Tensor | None = None
    constant: Tensor | None = None
    target: Tensor | None = None

    def of(self, rows: slice | Tensor) -> Terms:
        return Terms(self.exp_offset[rows], *(None if term is None else term[rows] for term in self[1:]))


class Kept(NamedTuple):
    """A stored block of E. It has the first of the tokens at hand, and the columns from `first` on."""

    exps: Tensor
    targets: Tensor
    first: int


class Gather(NamedTuple):
    """Asks a kernel that visits each token anyway to fill `out[i]` from `source[positions[i]]` as well.

    `out` has a row for each token, or none. The data may decide which, so both cases run the same compiled kernel.
    """

    source: Tensor
    positions: Tensor
    out: Tensor


class WeightRows(NamedTuple):
    """What a few columns add to dX: `Σ_k entries[i, k] * weight[columns[i, k]]`.

    A column that is negative or NO_COLUMN adds nothing.
    """

    entries: Tensor
    weight: Tensor
    columns: Tensor


class Sample(NamedTuple):
    """How the columns of a block of dZ are to be sampled."""

    rates: Tensor  # [rows], FP32: `grad_samples` over the row's size; 0 in a row that may hold anything
    targets: Tensor  # [rows], int32 columns of the whole head, which are always kept
    seed: Tensor
    first_row: int  # This is a multiple of TILE_ROWS.
    first_col: int  # The block's first column has this number in the whole head.
    scratch: int  # A backend may hold this many bytes.

    def of(self, rows: slice, cols: slice) -> Sample:
        firsts = self.first_row + rows.start, self.first_col + cols.start
        return Sample(self.rates[rows], self.targets[rows], self.seed, *firsts, self.scratch)
