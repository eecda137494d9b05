"""All that describes a call, apart from its tensors and its number of tokens."""

from __future__ import annotations

import functools
from typing import NamedTuple

from torch import Tensor

from .token_stats import Wanted

# Scales, softcaps and temperatures lie in this range, so that their products and quotients fit in FP32.
LEAST_FACTOR, MOST_FACTOR = 1e-12, 1e12


class Transform(NamedTuple):
    """How a raw logit, the projection plus the bias, becomes a logit. Kernels take this record whole.

    The unscaled logit is `tanh(tanh_scale * raw)` where the logits are capped, and otherwise the raw one.
    """

    logit_factor: float = 1.0  # The logit is this times the unscaled logit.
    log2_factor: float = 1.0  # This is `logit_factor * log2(e)`, since the hardware's exponential has base 2.
    grad_factor: float = 1.0  # This is d logit / d raw, apart from the tanh's derivative.
    tanh_scale: float | None = None
    # Under a temperature for each token, the engine adds this FP32 vector. It multiplies each of the three factors.
    inverse_temperature: Tensor | None = None

    def of(self, rows: slice) -> Transform:
        """Returns the transform of these tokens. Their vector stays aligned, or Triton would compile again for it."""
        if self.inverse_temperature is None:
            return self
        inverse = self.inverse_temperature[rows]
        return self._replace(inverse_temperature=inverse.clone() if rows.start % 4 else inverse)

    def tempered(self, factor: float) -> float | Tensor:
        """Returns one of the three factors, for each token if their temperatures differ."""
        return factor if self.inverse_temperature is None else factor * self.inverse_temperature

    @property
    def logit_factors(self) -> float | Tensor:
        return self.tempered(self.logit_factor)


class Sharding(NamedTuple):
    """How the vocabulary is split. It is the same on every rank, but for `start` and `rows`."""

    vocab: int  # The whole head has this many columns, without padding.
    widest: int  # The first rank has this many of them, or under `vocab_start` the average rank. Plans follow from it.
    group: str = ""  # An op can take a process group only by its name.
    ranks: int = 1
    sequence_parallel: bool = False
    reduces_hidden: bool = True  # The ranks sum dX.
    # Under `vocab_start`, these are this rank's first column and the rows of its head, padding included.
    start: int | None = None
    rows: int = 0

    @property
    def room(self) -> int:
        """This rank's buffers have this many columns."""
        return max(self.widest, self.rows)

    def own_span(self, rank: int) -> tuple[int, int]:
        """Returns this rank's first column and the one after its last. They are equal if it holds only padding."""
        start, rows = (rank * self.widest, self.widest) if self.start is None else (self.start, self.rows)
        return min(start, self.vocab), min(start + rows, self.vocab)

    @property
    def token_slices(self) -> int:
        return self.ranks if self.sequence_parallel else 1


class Options(NamedTuple):
    """The checked keywords of a call. They are hashable, so what follows from them is worked out once and cached."""

    sharding: Sharding
    transform: Transform
    backend: str
    ignore_index: int
    outputs: tuple[str, ...]  # These are the per-token fields of `Outputs` that the call returns.
    supported: bool = False  # Scores are normalised over a support.
    mixes_support: bool = False  # That holds only in the rows that `use_support` marks.
    top_k: int = 0
    many_selected: bool = False  # See `plan.are_many`.
    # The softmax leaves out the columns of `ids`, which must be distinct, and `id_logprobs` gets their logits.
    excludes_ids: bool = False
    inplace_backward: bool = False

    # Grad mode is off inside an op, so the op has to be told which gradients backward will want.
    hidden_grad: bool = True
    weight_grad: bool = False
    bias_grad: bool = False
    low_hidden_grad: bool = False
    low_weight_grad: bool = False

    # These apply to the functions that project.
    width: int = 0
    low_rank: int = 0
    low_width: int = 0  # This is the width of the low-rank factors as the kernels get them, split and padded.
    itemsize: int = 0  # This is the size of the GEMMs' operands, after any cast.
    fp32_head: bool = False  # The caller's weight is FP32, whatever autocast made of it.
    donates: bool = False  # A graph's last backward may return dW in the memory of a tensor that forward saved.
    entropy_grad: bool = False  # The caller expects to differentiate the entropy. This only chooses the plan.
    budget: int | None = None
    skip_ignored: bool = False
    grad_samples: int = 0  # With 0, dX is exact.
    grad_tolerance: float = 0.0  # With 0, backward keeps every row.

    # These apply to the losses.
    reduction: str | None = None
    weighted: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    # These apply to distillation. Under `weighted`, the three weights are in `token_weights` instead.
    beta: float = 0.0
    jsd_weight: float = 1.0
    tv_weight: float = 0.0
    ce_weight: float = 0.0
    temperature: float = 1.0  # The transforms include it, and the cross entropy leaves it out again.
    teacher_transform: Transform = Transform()

    @property
    def grads(self) -> tuple[bool, bool, bool, bool, bool]:
        """Which fields of `Gradients` backward will want."""
        return self.hidden_grad, self.weight_grad, self.bias_grad, self.low_hidden_grad, self.low_weight_grad

    def without_gradients(self) -> Options:
        return self._replace(
            hidden_grad=False, weight_grad=False, bias_grad=False, low_hidden_grad=False, low_weight_grad=False
        )

    @property
    def head_grad(self) -> bool:
        """Whether some gradient other than dX is wanted, and so needs dZ itself."""
        return any(self.grads[1:])

    @property
    def summed(self) -> bool:
        """Whether the loss is one number, so that forward knows the upstream gradient up to a factor."""
        return self.reduction in ("sum", "mean")

    @property
    def is_mixture(self) -> bool:
        """Whether distillation's loss or metrics are more than the divergence and the entropy."""
        return self.weighted or self.jsd_weight != 1 or "logprobs" in self.outputs or "total_variation" in self.outputs

    @property
    def narrows_head(self) -> bool:
        """Whether the GEMMs read our own 16-bit copy of an FP32 head."""
        return self.fp32_head and self.itemsize < 4

    @property
    def selects(self) -> bool:
        """Whether each token has selected columns: any of `ids`, a support and its top k."""
        return self.supported or self.top_k > 0 or "id_logprobs" in self.outputs

    @property
    def selects_from_vocab(self) -> bool:
        """Whether the score of some selected column is normalised over the whole vocabulary."""
        return self.selects and (not self.supported or self.mixes_support or self.top_k > 0)

    @property
    def stores_logits(self) -> bool:
        """Whether the workspace holds FP32 logits, in which the top k are found. The argmax needs none."""
        return self.top_k > 1

    @property
    def wanted(self) -> Wanted:
        return _wanted(self.outputs, self.selects_from_vocab, self.label_smoothing > 0)


@functools.cache
def _wanted(outputs: tuple[str, ...], selects_from_vocab: bool, smoothed: bool) -> Wanted:
    needed = {
        Wanted.ENTROPY: "entropy" in outputs,
        Wanted.TOP1: "is_top1" in outputs,
        Wanted.MEAN: "mean_logits" in outputs or smoothed,
        Wanted.SQUARES: "log_sum_sq_probs" in outputs,
        Wanted.TAIL: selects_from_vocab,
    }
    return Wanted(sum(flag for flag, is_needed in needed.items() if is_needed))
