"""Answers all the reads of one call of the head with one pass of the kernels.

Trainers read their logits several times, in any order, and often in pieces. So a read waits until its value is needed,
and then runs with all the others. A head also remembers which scores its earlier calls were asked for, and its pass
computes those too, for the reads that come after it.
"""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._common.operands import Modes
from .._patch import Patch
from .deferred import Buffer, compute_all
from .form import Transform
from .graph import without_saved_tensor_hooks
from .operands import Operands
from .reads import NO_LABEL, Read


@dataclasses.dataclass
class History:
    """What the program has asked of a head's earlier calls."""

    outputs: frozenset[str] = frozenset()
    top_k: int = 0
    learns: bool = False
    entropy_learns: bool = False
    has_labels: bool | None = None  # This is None until a call has had its first pass.
    has_pieces: bool = False  # More than one read has brought labels.
    # Once the kernels have cost the program more GEMMs than the stock head would, this says how, and they stay out.
    given_up: str | None = None

    def note(self, read: Read) -> None:
        self.outputs, self.top_k = self.outputs | read.outputs, max(self.top_k, read.top_k)
        self.learns |= read.learns
        self.has_labels = True if read.labels is not None else self.has_labels

    @property
    def needs_all_tokens(self) -> bool:
        return bool(self.outputs or self.top_k)

    @property
    def is_one_loss(self) -> bool:
        return not (self.needs_all_tokens or self.has_pieces)


@dataclasses.dataclass
class Pass:
    """One call of `linear_logprobs`. `labels` has one for each token, and `scores` is its `TokenScores`."""

    transform: Transform
    history: History  # This is a copy of the head's, from when the pass ran.
    labels: Tensor | None
    scores: Any


class Passes:
    """The reads of one call, and the kernels' results for them. It owns the buffers of the reads that wait."""

    def __init__(self, patch: Patch, history: History, operands: Operands, modes: Modes) -> None:
        self._patch, self._history, self._operands, self._modes = patch, history, operands, modes
        self.device, self._is_inference = modes.device, torch.is_inference_mode_enabled()
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.waiting: list[Read] = []
        self.answered: list[Read] = []
        self._done: list[Pass] = []
        self._was_needed = False  # The program has used a result, and so no later labels can join its pass.
        # The kernels' graph starts at these leaves. The head's node runs its backward, once for all the reads.
        self.leaves = [
            tensor.detach().requires_grad_() if tensor is not None and modes.grad and learns else tensor
            for tensor, learns in zip(operands.tensors, operands.learn)
        ]

    def add(self, read: Read) -> bool:
        """Answers the read, or lets it wait. Returns False if it needs a pass that the head can no longer afford."""
        history = self._history
        history.note(read)
        if any(self._answers(done, read) for done in reversed(self._done)):
            return True
        history.given_up = history.given_up or self._waste_of(read)
        if history.given_up is not None:
            return False
        if read.labels is not None:
            history.has_pieces |= any(other.labels is not None for other in (*self.answered, *self.waiting))
        self.waiting.append(read)
        if not self._modes.grad:
            # Without a gradient nothing has to wait: one pass of all the tokens can score any labels that come later.
            history.top_k = max(history.top_k, int(history.has_pieces))
            self._run_waiting()
        elif not self._expects_labels(read):
            self._run_waiting()
        return True

    def _expects_labels(self, latest: Read) -> bool:
        """Returns whether this call may yet get labels that have to be in its pass."""
        if self._history.has_pieces:
            return latest.labels is not None or not self._done
        has_had_labels = any(read.labels is not None for read in (*self.answered, latest))
        return not has_had_labels and self._history.has_labels is not False

    def _waste_of(self, read: Read) -> str | None:
        """Returns why this read would need a pass of its own in every step. The history spares any other read that."""
        for other in (*self.answered[:1], *self.waiting[:1]):
            if other.rows.transform.key != read.rows.transform.key:
                return "the program reads its logits at two scales"
            if other.is_smoothed or read.is_smoothed:
                return "the program reads its logits beside a loss with label smoothing"
        if read.labels is not None and self._was_needed and self._modes.grad:
            return "the program brings new labels after it has used another result of its logits"
        return None

    def compute(self, why: str = "") -> None:
        """Gives each result that waits its values, and each tensor that has been made from one."""
        self._was_needed |= bool(self.waiting)
        self._run_waiting()
        compute_all(self.buffers)

    def _run_waiting(self) -> None:
        def run() -> None:
            # The labels of earlier passes come too, so that this one can answer all that is asked afterwards.
            if not self._run(self.waiting, [*self.answered, *self.waiting]):
                self._history.given_up = "the program scores one token with two labels"
                for read in self.waiting:
                    self._run([read], [read])

        if self.waiting:
            with torch.inference_mode(self._is_inference), self._modes.restored():
                without_saved_tensor_hooks(run)
            self.answered, self.waiting = [*self.answered, *self.waiting], []
            self._history.has_labels = bool(self._history.has_labels)

    def _run(self, reads: list[Read], labelled: list[Read]) -> bool:
        """Returns False, and answers none of the reads, if two of `labelled` have different labels for one token."""
        history, first = self._history, reads[0]
        (labels, faults), transform = _joined_labels(labelled), first.rows.transform
        check = self._operands.start_check(*faults)
        with torch.set_grad_enabled(self._modes.grad and history.learns):
            if len(labelled) == 1 and first.loss is not None and (first.is_smoothed or history.is_one_loss):
                loss = self._call_kernels("linear_cross_entropy", transform, labels, **first.loss).loss
                check()
                first.value = loss
                return True
            # A token without a label is left out, unless the program asks for its other scores.
            if labels is not None and history.needs_all_tokens:
                labels = labels.masked_fill(labels == NO_LABEL, 0)
            outputs = sorted(history.outputs | ({"logsumexp"} if history.needs_all_tokens else set()))
            options = {"outputs": outputs, "top_k": min(history.top_k, transform.columns) or None}
            options["differentiate"] = ["entropy"] if history.entropy_learns else []
            scores = self._call_kernels("linear_logprobs", transform, labels, **options)
        if any(check()):
            return False
        for read in reads:
            self._finish(read, vars(scores))
        self._done.append(Pass(transform, dataclasses.replace(history), labels, scores))
        return True

    def _call_kernels(self, function: str, transform: Transform, labels: Tensor | None, **options: Any) -> Any:
        hidden, weight, _ = self.leaves
        assert hidden is not None
        result = getattr(self._patch.loaded.kernels, function)(
            hidden.reshape(-1, hidden.shape[-1]),
            weight,
            labels,
            bias=self._whole_bias(transform),
            logit_scale=transform.logit_scale,
            softcap=transform.softcap,
            temperature=1.0 if transform.temperature is None else transform.temperature,
            vocab_size=transform.columns,
            ignore_index=NO_LABEL,
            memory_budget=self._patch._memory_budget,
            grad_samples=self._patch._grad_samples,
            **options,
        )
        self._patch._count_served()
        return result

    def _whole_bias(self, transform: Transform) -> Tensor | None:
        """Returns the head's bias plus any that the program has added, summed in FP32 so that neither is rounded."""
        _, weight, bias = self.leaves
        if transform.bias is None or weight is None:
            return bias
        added = functional.pad(transform.bias, (0, len(weight) - len(transform.bias)))
        return added if bias is None else bias.float() + added

    def _finish(self, read: Read, scores: dict[str, Any], logprobs: Tensor | None = None) -> None:
        def of_rows(name: str) -> Tensor:
            return logprobs if name == "logprobs" and logprobs is not None else read.rows.of(scores[name])

        with torch.set_grad_enabled(read.learns), torch.autocast(self.device.type, enabled=False):
            read.value = read.result(of_rows).reshape(read.shape)

    def _answers(self, done: Pass, read: Read) -> bool:
        """Gives the read its value from an earlier pass, if that has all that it needs."""
        had = done.history
        if read.is_smoothed or done.transform.key != read.rows.transform.key:
            return False
        if not (read.outputs <= had.outputs and read.top_k <= had.top_k and read.learns <= had.learns):
            return False
        logprobs = None
        if read.labels is not None and not read.learns and had.needs_all_tokens:
            logprobs = self._late_logprobs(done, read)
        elif read.labels is not None and (self._has_waiting_labels() or not _has_labels(done, read)):
            return False
        without_saved_tensor_hooks(self._finish, read, vars(done.scores), logprobs)
        return True

    def _has_waiting_labels(self) -> bool:
        return any(read.labels is not None for read in self.waiting)

    def _late_logprobs(self, done: Pass, read: Read) -> Tensor:
        """Scores labels that came after the pass, with no gradient. Each takes one row of the head, and no GEMM."""
        assert read.labels is not None
        (hidden, weight, _), rows, transform, scores = self._operands.tensors, read.rows, done.transform, done.scores
        assert hidden is not None and weight is not None  # noqa: PT018
        check, labels = self._operands.start_check(), read.labels.masked_fill(read.labels == NO_LABEL, 0)
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            pairs = (
                rows.of(hidden.reshape(-1, hidden.shape[-1])),
                functional.embedding(labels, weight[: transform.columns]),
            )
            left, right = (values.to(self._modes.autocast or values.dtype).float() for values in pairs)
            logits, bias = (left * right).sum(-1), self._whole_bias(transform)
            logits = (logits if bias is None else logits + bias[labels]) * transform.scale
            logits = logits if transform.softcap is None else logits.tanh() * transform.softcap
            logits = logits if transform.temperature is None else logits / rows.of(transform.temperature)
            logprobs = (logits - rows.of(scores.logsumexp)).clamp_max(0)
            # That difference loses the digits of a confident token, which the pass has kept for these two.
            if done.labels is not None:
                logprobs = torch.where(labels == rows.of(done.labels), rows.of(scores.logprobs), logprobs)
            if scores.top_ids is not None:
                is_top = labels == rows.of(scores.top_ids)[..., 0]
                logprobs = torch.where(is_top, rows.of(scores.top_logprobs)[..., 0], logprobs)
        check()
        return logprobs


def _joined_labels(reads: list[Read]) -> tuple[Tensor | None, list[Tensor]]:
    """Returns a label for each token, and if several reads have labels, whether they disagree about a token."""
    labelled = [(read.rows, read.labels) for read in reads if read.labels is not None]
    if not labelled:
        return None, []
    rows, own = labelled[0]
    if len(labelled) == 1 and rows.start == 0 and own.numel() == rows.total:
        return own.reshape(-1), []
    labels = own.new_full((rows.total,), NO_LABEL)
    if len(labelled) == 1:
        return rows.put(labels, own), []
    tokens = torch.cat([rows.tokens.reshape(-1) for rows, _ in labelled])
    given = torch.cat([own.reshape(-1) for _, own in labelled])
    labels.scatter_reduce_(0, tokens, given, "amax")
    return labels, [((labels[tokens] != given) & (given != NO_LABEL)).any()]


def _has_labels(done: Pass, read: Read) -> bool:
    """Returns whether the pass had the read's labels. The host waits for the answer."""
    if done.labels is None or read.labels is None:
        return False
    return bool(((read.rows.of(done.labels) == read.labels) | (read.labels == NO_LABEL)).all())
