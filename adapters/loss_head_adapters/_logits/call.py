"""One call of a patched head: its operands, its dense logits if anything needs them, and its node in the graph."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._common.errors import LoadError
from .._common.operands import Modes
from .._patch import Patch
from .deferred import Buffer, compute_all
from .operands import Operands
from .passes import History, Passes
from .reads import Read

_DENSE_TOO = "the program needs dense logits as well as the kernels' scores"


class Head:
    """What the calls of one head share. `allows_dense` is False under `logits="never"`."""

    def __init__(self, patch: Patch, allows_dense: bool) -> None:
        self.patch, self.allows_dense = patch, allows_dense
        # Evaluation reads other things than training does, so calls with and without a gradient each have a history.
        self.histories = {False: History(), True: History()}
        self.open_passes: weakref.WeakSet[Passes] = weakref.WeakSet()

    def finish_reads(self, learning: bool = True) -> None:
        """Computes the reads that still wait, while the head has the values that they are about.

        Without `learning`, it runs no pass, since further reads of a call that learns may be yet to come.
        """
        for passes in [
            passes for passes in self.open_passes if len(passes.buffers) and (learning or not passes.waiting)
        ]:
            with contextlib.suppress(LoadError):  # If it is too late, the use of such a result will say so.
                passes.compute()


class Gradients:
    """What the reads of one call leave for the head's node. It outlives the call's operands."""

    def __init__(self) -> None:
        self.is_served = False  # A read will give its gradient to the kernels, past the logits.
        # Each entry has the number of the backward that it belongs to.
        self.of_reads: list[tuple[int, Read, Tensor]] = []

    def refuse(self, use: str) -> None:
        """Raises if the gradient of the logits, which `use` needs, is going to lack a served read's part."""
        if self.is_served:
            raise LoadError(
                f"{use} needs the gradient of the logits, but the kernels have scored them, and give theirs "
                "straight to the head. Call the model inside `with patch.logits():`"
            )


class Call:
    """It owns the buffers of the head's output, and of every tensor that has been made from that and still waits."""

    def __init__(self, head: Head, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.head, self.device, self.name = head, hidden.device, object()
        self.operands, modes = Operands(hidden, weight, bias), Modes.now(hidden.device)
        self.dtype, self.learns = modes.autocast or hidden.dtype, modes.grad and any(self.operands.learn)
        self._history = head.histories[self.learns]
        self.passes = Passes(head.patch, self._history, self.operands, modes._replace(grad=self.learns))
        head.open_passes.add(self.passes)
        self.buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self.gradients = Gradients()

    def compute(self, why: str) -> None:
        """Computes the dense logits. `why` names the use that needs them."""
        reason = f"{why} needs dense logits"
        if not self.head.allows_dense:
            raise LoadError(f"{reason}, and logits='never' forbids them. Call the model inside `with patch.logits():`")
        self.operands.start_check()()
        self.head.patch._decline(self._history.given_up or reason)
        if self.passes.answered or self.passes.waiting:
            self._history.given_up = self._history.given_up or reason
        compute_all(self.buffers)

    def served_gradients(self) -> list[Tensor | None]:
        """Runs the kernels' backward for the reads that this one has reached, and returns each operand's gradient."""
        task, leaves = torch._C._current_graph_task_id(), self.passes.leaves
        reached = [(read, gradient) for number, read, gradient in self.gradients.of_reads if number == task]
        self.gradients.of_reads.clear()
        self.passes.compute()
        if not reached:
            return [None] * len(leaves)
        if torch.is_grad_enabled():
            raise LoadError("the kernels have no second derivatives. Call the model inside `with patch.logits():`")
        self.head.patch._served_gradient = True
        self._history.entropy_learns |= any("entropy" in read.outputs for read, _ in reached)
        values: list[Any] = [read.value for read, _ in reached]
        upstream = [gradient.to(value.dtype) for value, (_, gradient) in zip(values, reached)]
        wanted: list[Any] = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        found = iter(torch.autograd.grad(values, wanted, upstream, retain_graph=keeps_graph, allow_unused=True))
        for read, _ in () if keeps_graph else reached:
            read.value = read.value.detach()  # type: ignore[union-attr]  # Its graph would keep the operands.
        return [next(found) if leaf is not None and leaf.requires_grad else None for leaf in leaves]

    def note_both_gradients(self) -> None:
        self._history.given_up = self._history.given_up or _DENSE_TOO


class HeadNode(torch.autograd.Function):
    """Its output has no gradient unless something has used the dense logits. That part is then `nn.Linear`'s."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, call: Call, new_logits: Callable[[], Tensor]
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        ctx.call, ctx.call_name = call, call.name
        return new_logits()

    @staticmethod
    def backward(ctx: Any, dense: Tensor | None) -> tuple[Tensor | None, ...]:
        (hidden, weight), call = ctx.saved_tensors, ctx.call
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call  # The graph may outlive the step, and must not keep the operands.
        gradients = call.served_gradients()
        if dense is None:
            return *gradients, None, None
        if any(gradient is not None for gradient in gradients):
            call.note_both_gradients()
        rows, states = dense.reshape(-1, len(weight)), hidden.reshape(-1, hidden.shape[-1])
        products = (
            lambda: (rows @ weight.to(rows.dtype)).view(hidden.shape),
            lambda: rows.T @ states.to(rows.dtype),
            lambda: rows.sum(0),
        )
        for place, product in enumerate(products):
            if ctx.needs_input_grad[place]:
                gradients[place] = product() if gradients[place] is None else gradients[place] + product()
        return *gradients, None, None
