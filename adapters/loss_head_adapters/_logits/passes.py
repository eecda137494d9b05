"""Answers all the reads of one call of the head with one pass of the kernels.

Trainers read their logits several times, in any order, and often in pieces. So a read waits until its value is needed,
and then runs with all the others. A head also remembers which scores its earlier calls were asked for, and its pass
computes those too, for the reads that come after it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._common.operands import Modes
from .._patching.patch import Patch
from .deferred import Buffer, compute_all
from .form import Transform
from .graph import without_saved_tensor_hooks
from .held import Held
from .history import Forward, History
from .operands import Operands
from .reads import NO_LABEL, Read

_BESIDE_KL = "the program reads its logits beside a kl_div of them. `divergence` takes such a mixture in one pass"


@dataclasses.dataclass
class Pass:
    """One call of `linear_logprobs`, with its `TokenScores`.

    `labels` has one for each token. `ids` has a read's own, and then with `has_two_labels` each token's other label.
    """

    transform: Transform
    history: History  # This is a copy of the head's, from when the pass ran.
    labels: Tensor
    ids: Tensor | None
    scores: Any


class Passes:
    """The reads of one call, and the kernels' results for them. It owns the buffers of the reads that wait."""

    def __init__(self, patch: Patch, history: History, held: Held, modes: Modes, forward: Forward) -> None:
        self._forward = forward
        self._patch, self._history, self._held, self._modes = patch, history, held, modes
        self._is_inference = torch.is_inference_mode_enabled()
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.waiting: list[Read] = []
        self.answered: list[Read] = []
        self._done: list[Pass] = []
        self._was_needed = False  # The program has used a result, and so no later labels can join its pass.
        self._are_more_coming = self._has_divergence = False
        # The kernels' graph starts at these leaves. The head's node runs its backward, once for all the reads.
        self._leaves = [
            tensor.detach().requires_grad_() if tensor is not None and modes.grad and learns else None
            for tensor, learns in zip(held.tensors, held.learn)
        ]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """The reads that are added inside this block take one pass, at its end."""
        self._are_more_coming = True
        try:
            yield
        finally:
            self._are_more_coming = False
        self._run_waiting()
        compute_all(self.buffers)

    def follow_held(self) -> None:
        """Points the leaves at the call's operands again, once those have been copied."""
        for leaf, tensor in zip(self._leaves, self._held.tensors):
            if leaf is not None and tensor is not None:
                leaf.data = tensor

    def backward(self, reached: list[tuple[Read, Tensor]]) -> tuple[Tensor | None, ...]:
        """Takes reads with their upstream gradients, and returns the gradient of each operand."""
        self._history.entropy_learns |= any("entropy" in read.outputs for read, _ in reached)
        values: list[Any] = [read.value for read, _ in reached]
        upstream = [gradient.to(value.dtype) for value, (_, gradient) in zip(values, reached)]
        wanted = [leaf for leaf in self._leaves if leaf is not None]
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        found = iter(torch.autograd.grad(values, wanted, upstream, retain_graph=keeps_graph, allow_unused=True))
        for read, value in () if keeps_graph else zip((read for read, _ in reached), values):
            read.value = value.detach()  # Its graph would keep the operands.
        return tuple(None if leaf is None else next(found) for leaf in self._leaves)

    def add(self, read: Read) -> bool:
        """Answers the read, or lets it wait. Returns False if it needs a pass that the head can no longer afford."""
        history = self._history
        history.given_up = history.given_up or self._lack_of(read)
        if history.given_up is None:
            history.note(read)
        if any(self._answers(done, read) for done in reversed(self._done)):
            return True
        history.given_up = history.given_up or self._waste_of(read)
        if history.given_up is not None:
            return False
        if read.has_targets:
            history.has_pieces |= any(other.has_targets for other in (*self.answered, *self.waiting))
        self.waiting.append(read)
        if self._are_more_coming:
            return True
        if not self._modes.grad:
            # Without a gradient a read waits only for targets that earlier calls have brought. A pass of all the tokens
            # can score labels that come later, though not to the same last bit.
            history.top_k = max(history.top_k, int(history.has_pieces and self._patch.loaded.kernels.takes("top_k")))
            reads = *self.answered, *self.waiting
            lacks_ids = history.has_ids and all(other.ids is None for other in reads)
            if not lacks_ids and (not history.has_labels or any(other.has_targets for other in reads)):
                self._run_waiting()
        elif not self._expects_labels(read):
            self._run_waiting()
        return True

    def add_divergence(self) -> bool:
        """Returns False if the head is also read in another way. A divergence shares its pass with no other read."""
        history = self._history
        if self._has_divergence or self.answered or self.waiting:
            history.given_up = history.given_up or _BESIDE_KL
        self._has_divergence = True
        return history.given_up is None

    def _expects_labels(self, latest: Read) -> bool:
        """Returns whether this call may yet get labels that have to be in its pass."""
        if self._history.has_pieces:
            return latest.has_targets or not self._done
        has_had_labels = any(read.has_targets for read in (*self.answered, latest))
        return not has_had_labels and self._history.has_labels is not False

    def _lack_of(self, read: Read) -> str | None:
        """Kernels from before `top_k` also lack a temperature for each token."""
        is_new = read.top_k or read.rows.transform.temperature is not None
        if is_new and not self._patch.loaded.kernels.takes("top_k"):
            return f"the kernels of revision {self._patch.loaded.revision} are too old for this read of the logits"
        return None

    def _waste_of(self, read: Read) -> str | None:
        """Returns why this read would need a pass of its own in every step, or None if later steps can share one."""
        if self._has_divergence:
            return _BESIDE_KL
        for other in (*self.answered[:1], *self.waiting[:1]):
            if other.rows.transform.key != read.rows.transform.key:
                return "the program reads its logits at two scales"
            if other.is_smoothed or read.is_smoothed:
                return "the program reads its logits beside a loss with label smoothing"
        if read.ids is not None and any(other.ids is not None for other in (*self.answered, *self.waiting)):
            return "the program gathers two sets of entries from its logits"
        is_late = self._was_needed and (read.has_targets if self._modes.grad else read.ids is not None)
        return "the program brings new labels after it has used another result of its logits" if is_late else None

    def compute(self, why: str = "") -> None:
        """Gives each result that waits its values, and each tensor that has been made from one."""
        self._was_needed |= bool(self.waiting)
        self._run_waiting()
        compute_all(self.buffers)

    def _run_waiting(self) -> None:
        def run() -> None:
            # The labels of earlier passes come too, so that this one can answer all that is asked afterwards.
            while not self._run(self.waiting, [*self.answered, *self.waiting]):
                if self._history.has_two_labels:
                    self._history.given_up = "the program scores one token with three labels"
                    for read in self.waiting:
                        self._run([read], [read])
                    return
                self._history.has_two_labels = True

        if self.waiting:
            with torch.inference_mode(self._is_inference), self._modes.restored():
                without_saved_tensor_hooks(run)
            self.answered, self.waiting = [*self.answered, *self.waiting], []
            self._history.has_labels = bool(self._history.has_labels)

    def _run(self, reads: list[Read], labelled: list[Read]) -> bool:
        """Returns False, and answers none of the reads, if `labelled` have too many labels for one token."""
        history, first, device = self._history, reads[0], self._modes.device
        (labels, ids, faults), transform = _joined(labelled, history.has_two_labels, device), first.rows.transform
        # The quick check is enough while the model's own forward runs, because nothing swaps its weights then.
        check = self._held.start_check(*faults, is_quick=self._forward.is_running)
        with torch.set_grad_enabled(self._modes.grad and history.learns):
            if len(labelled) == 1 and first.loss is not None and (first.is_smoothed or history.is_one_loss):
                loss = self._call_kernels("linear_cross_entropy", transform, labels, **first.loss).loss
                check()
                first.value = loss.to(first.rows.tokens.device)
                return True
            # A token without a label is left out, unless the program asks for its other scores.
            if labels is None:
                labels = first.rows.tokens.new_zeros(first.rows.total).to(device)
            elif history.needs_all_tokens:
                labels = labels.masked_fill(labels == NO_LABEL, 0)
            outputs = sorted(history.outputs | ({"logsumexp"} if history.needs_all_tokens else set()))
            top_k = min(history.top_k, transform.columns) or None
            options: dict[str, Any] = {"outputs": outputs, "ids": ids, "top_k": top_k}
            if history.entropy_learns and self._patch.loaded.kernels.takes("differentiate"):
                options["differentiate"] = ("entropy",)
            scores = self._call_kernels("linear_logprobs", transform, labels, **options)
        if any(check()):
            return False
        has_second = history.has_two_labels and bool(faults)
        done = Pass(transform, dataclasses.replace(history, has_two_labels=has_second), labels, ids, scores)
        for read in reads:
            self._finish(read, done)
        self._done.append(done)
        return True

    def _call_kernels(self, function: str, transform: Transform, labels: Tensor | None, **options: Any) -> Any:
        chosen = (held if leaf is None else leaf for leaf, held in zip(self._leaves, self._held.tensors))
        operands = Operands._make(chosen).of_tokens(lambda rows: rows)
        temperature = 1.0 if transform.temperature is None else transform.temperature.to(self._modes.device)
        options |= {"temperature": temperature, "ignore_index": NO_LABEL, **transform.keywords(operands)}
        return self._patch.run(function, operands.hidden, operands.weight, labels, **options)

    def _finish(self, read: Read, done: Pass, logprobs: Tensor | None = None) -> None:
        def of_rows(name: str) -> Tensor:
            scores = read.rows.of(getattr(done.scores, name)) if name != "logprobs" or logprobs is None else logprobs
            if name == "id_logprobs" and read.ids is not None:
                scores = scores[..., : read.ids.shape[-1]]
            elif name == "logprobs" and logprobs is None and done.history.has_two_labels:
                assert read.labels is not None
                is_first = read.labels.to(scores.device) == read.rows.of(done.labels)
                scores = torch.where(is_first, scores, read.rows.of(done.scores.id_logprobs)[..., -1])
            return scores.to(read.rows.tokens.device)

        with torch.set_grad_enabled(read.learns), torch.autocast(self._modes.device.type, enabled=False):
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
        elif read.has_targets and (self._has_waiting_labels() or not _has_targets(done, read)):
            return False
        without_saved_tensor_hooks(self._finish, read, done, logprobs)
        return True

    def _has_waiting_labels(self) -> bool:
        return any(read.has_targets for read in self.waiting)

    def _late_logprobs(self, done: Pass, read: Read) -> Tensor:
        """Scores labels that came after the pass, with no gradient. Each takes one row of the head, and no GEMM."""
        assert read.labels is not None
        rows, transform, scores, device = read.rows, done.transform, done.scores, self._modes.device
        check, labels = self._held.start_check(), read.labels.masked_fill(read.labels == NO_LABEL, 0).to(device)

        def products(states: Tensor, weight: Tensor) -> Tensor:
            pair = states, functional.embedding(labels, weight[: transform.columns])
            left, right = (values.to(self._modes.autocast or values.dtype).float() for values in pair)
            return (left * right).sum(-1)

        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            hidden, weight, bias, low_hidden, low_weight = self._held.tensors.of_tokens(rows.of).plus_bias(
                transform.bias
            )
            logits = products(hidden, weight)
            logits = logits if low_hidden is None or low_weight is None else logits + products(low_hidden, low_weight)
            logits = (logits if bias is None else logits + bias[labels]) * transform.scale
            logits = logits if transform.softcap is None else logits.tanh() * transform.softcap
            logits = logits if transform.temperature is None else logits / rows.of(transform.temperature).to(device)
            logprobs = (logits - rows.of(scores.logsumexp)).clamp_max(0)
            # That difference loses the digits of a confident token, which the pass has kept for these two.
            logprobs = torch.where(labels == rows.of(done.labels), rows.of(scores.logprobs), logprobs)
            if done.history.top_k:
                is_top = labels == rows.of(scores.top_ids)[..., 0]
                logprobs = torch.where(is_top, rows.of(scores.top_logprobs)[..., 0], logprobs)
        check()
        return logprobs


def _joined(reads: list[Read], takes_two: bool, device: torch.device) -> tuple[Any, Tensor | None, list[Tensor]]:
    """Returns a pass's `labels` and `ids`, and if several reads have labels, whether any of those has been left out."""
    total = reads[0].rows.total
    labelled = [(read.rows, read.labels.to(device)) for read in reads if read.labels is not None]
    ids = [
        read.rows.put(torch.full((total, read.ids.shape[-1]), -1, device=device), read.ids)
        for read in reads
        if read.ids is not None
    ]
    labels, faults = None, []
    if len(labelled) == 1:
        rows, own = labelled[0]
        is_whole = rows.start == 0 and own.numel() == total
        labels = own.reshape(-1) if is_whole else rows.put(own.new_full((total,), NO_LABEL), own)
    elif labelled:
        tokens = torch.cat([rows.tokens.reshape(-1).to(device) for rows, _ in labelled])
        given = torch.cat([own.reshape(-1) for _, own in labelled])
        labels = given.new_full((total,), NO_LABEL).scatter_reduce_(0, tokens, given, "amax")
        left_out = given.masked_fill(labels[tokens] == given, NO_LABEL)
        if takes_two:
            second = given.new_full((total,), NO_LABEL).scatter_reduce_(0, tokens, left_out, "amax")
            left_out = left_out.masked_fill(second[tokens] == left_out, NO_LABEL)
            # In `ids`, -1 is padding. So a label of -1, which is an error, becomes another bad one.
            ids.append(second.masked_fill(second == -1, -2).masked_fill(second == NO_LABEL, -1)[:, None])
        faults = [(left_out != NO_LABEL).any()]
    return labels, torch.cat(ids, -1) if ids else None, faults


def _has_targets(done: Pass, read: Read) -> bool:
    """Returns whether the pass had the read's labels or ids. The host waits for the answer."""
    if read.ids is not None:
        had = None if done.ids is None else read.rows.of(done.ids)[..., : read.ids.shape[-1]]
        return had is not None and torch.equal(had, read.ids.to(had.device))
    assert read.labels is not None
    labels = read.labels.to(done.labels.device)
    is_known = (read.rows.of(done.labels) == labels) | (labels == NO_LABEL)
    if done.history.has_two_labels and done.ids is not None:
        is_known |= read.rows.of(done.ids)[..., -1] == labels
    return bool(is_known.all())
