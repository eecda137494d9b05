"""One call of a patched head: its operands, its dense logits if anything needs them, and its node in the graph."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._common.errors import LoadError
from .._common.operands import Modes
from .._patching.patch import Patch
from .deferred import Buffer, compute_all
from .entries import Entries
from .held import Held
from .history import Forward, History
from .operands import Operands
from .passes import Passes
from .reads import Read

_DENSE_TOO = "the program needs dense logits as well as the kernels' scores"
# For each thread, the calls and the passes that something still refers to. A result that waits has only its passes.
_open = threading.local()


def _open_in_this_thread(name: str) -> weakref.WeakSet[Any]:
    return vars(_open).setdefault(name, weakref.WeakSet())


def finish_reads(learning: bool = True) -> None:
    """Computes the reads that still wait, while their head has the values that they are about.

    Without `learning`, it runs no pass, since further reads of a call that learns may be yet to come.
    """
    for passes in list(_open_in_this_thread("passes")):
        if len(passes.buffers) and (learning or not passes.waiting):
            with contextlib.suppress(LoadError):  # If it is too late, the use of such a result will say so.
                passes.compute()


def finish_kept_logits(history: History) -> None:
    """Computes what the program has kept of a head's calls before its last, where that frees more than it takes.

    A loop's variables may still hold a part of the last call's logits, which nothing will read again.
    """
    for call in list(_open_in_this_thread("calls")):
        is_done = call.history is history and call.number < history.calls and not call.awaits_backward
        if is_done and (shares := call.kept_shares()) and sum(shares) < 0.5:
            call.compute_kept()


@torch.compiler.disable
def _before_optimizer_step(*_: Any) -> None:
    """A program that takes its own loss may go on to read the logits after the step, so those keep the old head.

    Where the model has taken the loss, that holds only if the program has kept a copy of a small part of them.
    """
    finish_reads()
    copies: dict[Any, Tensor] = {}
    for call in list(_open_in_this_thread("calls")):
        if not (shares := call.kept_shares()) or (call.forward.has_labels and min(shares) >= 0.5):
            continue
        if not call.held.has_copies:
            call.held.copy_parameters(copies)
            call.passes.follow_held()
        elif call.history.calls > call.number + 1:  # Otherwise each step whose logits are kept would keep a head.
            call.compute_kept()


_watch_optimizers = functools.cache(lambda: register_optimizer_step_pre_hook(_before_optimizer_step))


class Gradients:
    """What the reads of one call leave for the head's node. It outlives the call's operands."""

    def __init__(self) -> None:
        self.is_served = False  # A read will give its gradient to the kernels, past the logits.
        # Each entry has the number of the backward that it belongs to.
        self.of_reads: list[tuple[int, Read, Tensor]] = []
        self.of_operands: list[tuple[int, tuple[Tensor | None, ...]]] = []

    def refuse(self, use: str) -> None:
        """Raises if the gradient of the logits, which `use` needs, is going to lack a served read's part."""
        if self.is_served:
            raise LoadError(
                f"{use} needs the gradient of the logits, but the kernels have scored them, and give theirs "
                "straight to the head. Call the model inside `with patch.logits():`"
            )


class Call:
    """It owns the buffers of the head's output, and of every tensor that has been made from that and still waits."""

    def __init__(
        self, patch: Patch, history: History, forward: Forward, allows_dense: bool, operands: Operands
    ) -> None:
        self.patch, self.history, self.forward, self.allows_dense = patch, history, forward, allows_dense
        self.held, self.modes, self.name = Held(operands), Modes.now(operands.hidden.device), object()
        self.learns = self.modes.grad and any(self.held.learn)
        self.passes = Passes(patch, history, self.held, self.modes._replace(grad=self.learns), forward)
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.gradients = Gradients()
        self.has_given_operands = False  # The kernels have been called directly, past `passes`.
        self.number, self.awaits_backward = history.calls, self.learns
        self.entries: list[Entries] = []
        _watch_optimizers()
        _open_in_this_thread("calls").add(self)
        _open_in_this_thread("passes").add(self.passes)

    def kept_shares(self) -> list[float]:
        """Returns, for each buffer that the program still has, its share of the call's rows on the head's device."""
        kind = self.modes.device.type
        return [
            buffer.form.rows.tokens.numel() / buffer.form.rows.total if buffer.device.type == kind else 0
            for buffer in self.buffers
            if buffer.step is not None and buffer.live_tensors()
        ]

    def compute_kept(self) -> None:
        with contextlib.suppress(LoadError):  # If they cannot be computed now, their use will say so.
            self.compute("keeping them over later calls of the head")

    def compute_for_generation(self) -> None:
        """A sampling loop reads the last position first, with no gradient. It gets the stock logits, and no warning."""
        is_unread = not (self.passes.answered or self.passes.waiting or self.has_given_operands)
        if self.allows_dense and is_unread and not self.modes.grad:
            self.held.start_check()()
            compute_all(self.buffers)

    def compute(self, why: str) -> None:
        """Computes the dense logits. `why` names the use that needs them, or is a sentence that starts with "the"."""
        reason = why if why.startswith("the ") else f"{why} needs dense logits"
        if not self.allows_dense:
            raise LoadError(f"{reason}, and logits='never' forbids them. Call the model inside `with patch.logits():`")
        self.held.start_check()()
        self.patch.decline(self.history.given_up or reason, may_raise=self.forward.may_raise)
        if self.passes.answered or self.passes.waiting or self.has_given_operands:
            self.history.given_up = self.history.given_up or reason
        if self.entries:
            self.passes.compute()
        entries = [(each, buffer) for each in self.entries if (buffer := each.unchanged_buffer()) is not None]
        compute_all(self.buffers)
        for each, buffer in entries:
            each.write_into(buffer)

    def served_gradients(self) -> list[Tensor | None]:
        """Runs the kernels' backward for the reads that this one has reached, and returns each operand's gradient."""
        task, gradients = torch._C._current_graph_task_id(), self.gradients
        reached = [(read, gradient) for number, read, gradient in gradients.of_reads if number == task]
        parts = [part for number, part in gradients.of_operands if number == task]
        gradients.of_reads.clear()
        gradients.of_operands.clear()
        self.awaits_backward = False
        if self.passes.waiting or len(self.passes.buffers):
            self.passes.compute()
        if (reached or parts) and torch.is_grad_enabled():
            raise LoadError("the kernels have no second derivatives. Call the model inside `with patch.logits():`")
        if reached:
            parts.append(self.passes.backward(reached))
        return [_sum_of(*terms) for terms in zip([None] * len(Operands._fields), *parts)]

    def note_both_gradients(self) -> None:
        if self.history.given_up is None:
            self.history.given_up = _DENSE_TOO
            self.patch.decline(_DENSE_TOO, may_raise=self.forward.may_raise)


def _sum_of(*terms: Tensor | None) -> Tensor | None:
    given = [term for term in terms if term is not None]
    return functools.reduce(torch.add, given) if given else None


class HeadNode(torch.autograd.Function):
    """Its output has no gradient unless something has used the dense logits. That part is then `nn.Linear`'s."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, new_logits: Callable[[], Tensor], hooked: Tensor | None, *operands: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.call, ctx.call_name = call, call.name
        return new_logits()

    @staticmethod
    def backward(ctx: Any, dense: Tensor | None) -> tuple[Tensor | None, ...]:
        operands, call = Operands(*ctx.saved_tensors), ctx.call
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call  # The graph may outlive the step, and must not keep the operands.
        gradients = call.served_gradients()
        if dense is not None:
            if any(gradient is not None for gradient in gradients):
                call.note_both_gradients()
            gradients = list(map(_sum_of, gradients, _dense_gradients(dense, operands, ctx.needs_input_grad[3:])))
        return None, None, None, *gradients


def _dense_gradients(dense: Tensor, operands: Any, needed: tuple[bool, ...]) -> list[Tensor | None]:
    rows = dense.reshape(-1, len(operands.weight))

    def of_input(states: Tensor, weight: Tensor) -> Tensor:
        return (rows @ weight.to(rows.dtype)).view(states.shape)

    def of_weight(states: Tensor) -> Tensor:
        return rows.T @ states.reshape(-1, states.shape[-1]).to(rows.dtype)

    products = (
        lambda: of_input(operands.hidden, operands.weight),
        lambda: of_weight(operands.hidden),
        lambda: rows.sum(0),
        lambda: of_input(operands.low_hidden, operands.low_weight),
        lambda: of_weight(operands.low_hidden),
    )
    return [product() if is_needed else None for product, is_needed in zip(products, needed)]


class OperandsNode(torch.autograd.Function):
    """Gives the head's operands to code that has its logits. Their gradient waits for the head's node to pass it on."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, call: Call) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.call_name = call.gradients, None
        operands = [None if tensor is None else tensor.detach() for tensor in call.held.tensors]
        constants = (tensor for tensor, learns in zip(operands, call.held.learn) if not learns)
        ctx.mark_non_differentiable(*(tensor for tensor in constants if tensor is not None))
        return tuple(operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        ctx.gradients.of_operands.append((torch._C._current_graph_task_id(), gradients))
        return None, None
