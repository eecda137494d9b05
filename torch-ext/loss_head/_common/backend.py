"""What the engine asks of a backend. `_triton` and `_torch` each implement it as a module."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from .blocks import (
    Block,
    Gather,
    Kept,
    Logits,
    LossUpstream,
    Mixture,
    Sample,
    Scored,
    Selected,
    Terms,
    UnscaledLogits,
    Upstream,
    WeightRows,
)
from .options import Transform
from .records import Outputs
from .token_stats import Wanted


class Backend(Protocol):
    """An argument `token_stats` has one column for each of the tokens at hand."""

    # Whether `score_block` skips rows by `Block.device_count`, and so can start before the host knows the count.
    READS_DEVICE_COUNT: bool

    def parallel_tiles(self, device: torch.device, itemsize: int) -> int:
        """Returns how many tiles of the projection run at a time.

        Strides must not count. Backward has to find forward's plan again, and offloading may change a head's strides.
        """

    def list_tokens(
        self, labels: Tensor, vocab: int, ignore_index: int, scored_first: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns initial `token_stats`, the token order, the targets in that order, and an int32 for each `Count`.

        Without `scored_first` all rows are active and keep their order. A target is a column, IGNORED or INVALID, so no
        label is ever used as an index.
        """

    def choose_exp_offset(self, block: Block, token_stats: Tensor, gather: Gather | None = None) -> None:
        """Sets EXP_OFFSET to HEADROOM_NATS above a lower bound of the target's logit. `block` has all the columns.

        A token without a target gets an offset above every logit. With `gather` the hidden states come from its source,
        and its `out` gets zeros in ignored rows.
        """

    def score_block(
        self,
        block: Block,
        token_stats: Tensor,
        wanted: Wanted,
        exps: Tensor | None = None,
        summed: Tensor | None = None,
        finishes: bool = False,
    ) -> None:
        """Projects `block` and merges it into the totals. A token's blocks must come in column order.

        `exps` receives E: the exponentials about EXP_OFFSET times the tanh's derivative, and 0 at the target. Where a
        logit seen so far is over SAFE_NATS above the offset, the offset is first raised, and that row of `summed`
        rescaled to match. `finishes` says that these are the last columns, and adds the work of `finish`.
        """

    def score_logits(self, logits: Logits, labels: Tensor, ignore_index: int, wanted: Wanted) -> Tensor:
        """Returns finished `token_stats`."""

    def join(
        self, parts: Tensor, token_stats: Tensor, transform: Transform, wanted: Wanted, owners: Tensor | None = None
    ) -> None:
        """Merges `parts`, which is `[sets of columns in order, totals, pitch]`, into the totals of their union.

        `owners` names the part that has each token's target. With it, TARGET and EARLIER are written too.
        """

    def raise_exp_offset(self, token_stats: Tensor, stored: Tensor, transform: Transform) -> None:
        """Raises EXP_OFFSET to the highest logit where that is over SAFE_NATS above it, and rescales `stored`."""

    def finish(self, token_stats: Tensor, targets: Tensor, vocab: int, transform: Transform, wanted: Wanted) -> None:
        """Turns complete totals into scores, which are 0 for ignored tokens.

        An EXP_OFFSET that has not been chosen becomes the highest unscaled logit.
        """

    def write_outputs(
        self, token_stats: Tensor, token_order: Tensor | None, targets: Tensor, outputs: Outputs, is_mean: bool = False
    ) -> None:
        """Copies the whole call's scores to `outputs`, in the caller's order. Selected columns have none there.

        If `outputs` has a loss, that becomes the sum or mean of the negative logprobs, and the metrics are written too.
        """

    def row_scale_terms(
        self,
        scored: Scored,
        upstream: Upstream | LossUpstream,
        largest: Tensor | None = None,
        kept: Kept | None = None,
        scaled_states: Gather | None = None,
    ) -> tuple[Terms, Tensor]:
        """Expresses dZ as E with the target's entry replaced, times a scale for each row. Returns terms and scales.

        The targets' entries are written into `kept`. Where selected entries will overwrite them, the `largest` of those
        stands in. `scaled_states` receives `scale * X`, the right operand of dW.
        """

    def normalised_terms(
        self,
        scored: Scored,
        upstream: Upstream | LossUpstream,
        vocab: int,
        largest: Tensor | None = None,
        unselected_bound: Tensor | None = None,
    ) -> tuple[Terms, Tensor]:
        """Expresses dZ as rows that fill fp16's range, times powers of two, which cost no rounding.

        Where selected entries will overwrite the target's, the `largest` of those stands in for it, and
        `unselected_bound` bounds e^d and -d e^d in the other columns.
        """

    def project_gradient(self, block: Block, terms: Terms, out: Tensor, only: Tensor | None = None) -> None:
        """Projects `block` again, to the same bits, and writes its dZ. Rows that are not in `only` may be skipped."""

    def exps_to_gradient(
        self, kept: Kept, token_stats: Tensor, transform: Transform, terms: Terms, out: Tensor, workspace: int
    ) -> None:
        """Turns E into dZ, in `out`, which is the same memory. `terms.exp_offset` must be TOP."""

    def logits_gradient(self, logits: Logits, token_stats: Tensor, upstream: Upstream, out: Tensor) -> None:
        """Writes the gradient, with 0 in padding and in ignored rows. `out` is contiguous or is `logits.values`."""

    def read_selected(self, logits: Logits, selected: Selected) -> None:
        """Fills in the selected logits, at least at the start of each run. Those of -1 and NO_COLUMN stay 0."""

    def find_top(self, logits: Logits, top_keys: Tensor) -> None:
        """Merges all the columns into `top_keys`. A row that is ignored or holds NaN may get any keys."""

    def score_selected(self, scored: Scored, selected: Selected, id_logprobs: Tensor) -> None:
        """Writes the log-probability of each id, and under a support LOGPROBS. `id_logprobs` must start as zeros."""

    def selected_gradient(
        self, scored: Scored, selected: Selected, upstream: Upstream, grad_ids: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the selected entries of dZ, each at the start of its run and with 0 in the rest of it.

        It also returns, for each token, the size of the largest entry and the sum of the upstream gradients.
        """

    def put_selected(self, out: Tensor, columns: Tensor, entries: Tensor | None, first: int) -> None:
        """Writes each run's entry, or 0, into `out`, whose first column is `first`."""

    def project_logits(self, block: Block, wanted: Wanted) -> UnscaledLogits:
        """Projects `block`, which has all the columns, and keeps its FP32 logits."""

    def sum_divergence(
        self,
        block: Block,
        student: UnscaledLogits,
        teacher: UnscaledLogits,
        beta: float,
        mixture: Mixture | None,
        sums: Tensor,
    ) -> None:
        """Writes this rank's part of three sums for each token: the loss, w where p is at most 0.75, and other w.

        The total variation adds three more: its own value, p where that is at most q, and other p.
        """

    def score_divergence(
        self,
        block: Block,
        student: UnscaledLogits,
        teacher: UnscaledLogits,
        beta: float,
        mixture: Mixture | None,
        token_stats: Tensor,
        gradient: Tensor | None,
        sums: Tensor | None = None,
    ) -> None:
        """Writes DIVERGENCE, ENTROPY, ROW_SCALE, and dZ divided by that scale. With other ranks, `sums` cover them all.

        With p the student's probabilities and q the teacher's, KL(a‖b) is summed as `b - a - a * log(b / a)`: no term
        is negative, and a series keeps their digits near agreement. dZ is `w - p * Σw`. Here w is `p - q` for forward
        KL, `p * log(p / q)` for reverse KL and `(1 - beta) * p * log(p / mixture)` between. Ignored rows get zeros.

        Near agreement all of this follows from `d = log(p / q)`, the difference of the logits less that of the
        log-normalisers. The first is exact for close logits. The second is off by some ε near 1e-7, the same in every
        column. To first order ε adds a multiple of p to w, which `- p * Σw` removes. It also adds ε²/2 to a KL, and
        `beta * (1 - beta)` times that between. Σw reveals ε, so that excess is subtracted.

        A `mixture` may add TOTAL_VARIATION. Its dZ is `-p * Σ[p > q] p` where p ≤ q, and `p * Σ[p ≤ q] p` elsewhere.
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
        shares_device: bool = False,
        is_sparse: bool = False,
    ) -> None:
        """`out[scatter] = factor * (a @ b)`, or `+=` into an FP32 `out`, rounded once. `a` is a block of dZ, or dZᵀ.

        `factor` is a scalar, or has one entry for each row. `scatter` needs the latter and no `add`, and then acts as
        in `scale_rows`. The tokens from `count` on may hold anything: they add nothing to a sum over tokens.
        `shares_device` says that a collective may be holding some of the multiprocessors. `is_sparse` says that
        `count` is likely to be far below the number of tokens.
        """

    def multiply_sampled(
        self, out: Tensor, a: Tensor, b: Tensor, sample: Sample, add: bool = False, factor: Tensor | None = None
    ) -> None:
        """Writes or adds an unbiased estimate of `factor[:, None] * (a @ b)` to an FP32 `out`. `b` has contiguous rows.

        Each tile of TILE_ROWS rows keeps column j with the probability `q = min(1, ‖rates * a[:, j]‖)`, and divides it
        by q. A column with q < 1 adds under `a[i, j]² ‖b[j]‖² / q` to the variance of row i, and q is at least
        `rates[i] * |a[i, j]|`. So that variance is at most `Σ_j |a[i, j]| ‖b[j]‖² / rates[i]`.
        Its rows' targets have q = 1. A tile that would keep most of its columns may get the exact product.
        """

    def skips_rows(self, weight: Tensor, exact: tuple[Tensor | None, int, int, bool] | None = None) -> bool:
        """Whether `multiply` may get a `count`. A backend that returns True also implements `Skipping`.

        With `exact`, a count that covers all rows must also cost no time. That holds a tensor with dW's layout if that
        is wanted, a block's rows and columns, and whether products are added.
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
        """`out[scatter[i]] = scale[i] * (source[gather[i]] + plus[i])`, in FP32. A scale of 0 gives 0, even from NaN.

        `scatter` may be longer than `scale`. The further rows that it names get zeros.
        """

    def widen(self, values: Tensor) -> Tensor:
        """Returns an FP32 copy of a 16-bit matrix."""

    def scale_into_fp16(self, states: Gather, scale: Tensor) -> Tensor:
        """Fills `states.out` with `scale * X / factor`. Returns the factor, a power of two that fills fp16's range."""


class Skipping(Protocol):
    """Moves the rows that have a gradient, the live rows, to the front of their block."""

    def list_live(self, scale: Tensor, height: int) -> tuple[Tensor, Tensor]:
        """Returns an order of the tokens and, for each block of `height`, a count of rows that covers its live ones.

        A count is a positive multiple of TILE_ROWS, or the whole block. The order swaps tokens in pairs across it.
        """

    def move_rows(self, values: Tensor, order: Tensor) -> None:
        """Applies `order` to the first block, in place, as far as its count."""
