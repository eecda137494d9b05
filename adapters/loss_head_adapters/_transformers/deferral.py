"""Defers the head during one forward: the head returns `LazyLogits` instead of computing logits."""

from __future__ import annotations

import numbers
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._patch import Patch
from .head_module import HeadModule
from .lazy_logits import Projection, map_stand_ins, real
from .models import path_to
from .on_demand import with_logits_on_demand
from .trainer import trainer_may_read_logits

_NOT_CALLED = (
    "the model does not call it with hidden states alone. "
    "TRL's loss_type='chunked_nll' has a head of its own, so there use patch_trl"
)
WHOLE_GRAPH = "deferring it breaks the graph, which fullgraph=True and torch.export forbid"
ANOTHER_THREAD = "another thread is calling the model"
_swapping = threading.Lock()


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]


class _DeferredHead:
    """Replaces the head in its parent module, so that the head's hooks fire only when something is computed."""

    def __init__(self, head: HeadModule, projections: list[Projection], lasts: bool) -> None:
        self._head, self._projections, self._thread = head, projections, threading.get_ident()
        self._saving, self._takes_operands = _saved_tensor_hooks(), lasts or head.is_adapted

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return self._head.module(*args, **kwargs)
        projection = Projection(self._head, args[0])
        self._projections.append(projection)
        logits = projection.logits()
        # New saved-tensor hooks mean a checkpoint. Backward will rerun this code with the real head, so forward must
        # use it too.
        if _saved_tensor_hooks() != self._saving:
            projection.make_real("the model calls it inside a checkpoint")
        elif self._takes_operands:
            projection.take_operands()
        return logits if logits._real is None else logits._real

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        return getattr(self._head.module, name)


class Deferral:
    def __init__(self, head: HeadModule, lasts: bool) -> None:
        self._patch, self._head, self._on_demand = head.patch, head, False
        self._projections: list[Projection] = []
        head.replace_with(_DeferredHead(head, self._projections, lasts))

    @staticmethod
    @torch.compiler.disable
    def begin(model: Any, patch: Patch, on_demand: bool) -> Deferral | None:
        """Swaps the head out. Returns None if it is unsupported, or if another patch or thread has swapped it."""
        if (deferral := Deferral._swap(model, patch, _loss_fault(model), lasts=False)) is not None:
            deferral._on_demand = on_demand or trainer_may_read_logits(model)
        return deferral

    @staticmethod
    def begin_lasting(model: Any, patch: Patch, has_labels: bool) -> Deferral | None:
        """Does the same for logits that the kernels may still be given after the forward."""
        return Deferral._swap(model, patch, _loss_fault(model) if has_labels else None, lasts=True)

    @staticmethod
    def begin_unlabelled(model: Any, patch: Patch, lasts: bool) -> Deferral | None:
        """Does the same for a forward that takes no loss. Only if `lasts` can its logits be used after it."""
        return Deferral._swap(model, patch, None, lasts)

    @staticmethod
    def _swap(model: Any, patch: Patch, fault: str | None, lasts: bool) -> Deferral | None:
        with _swapping:
            module = model.get_output_embeddings()
            if isinstance(module, _DeferredHead):
                if module._thread != threading.get_ident():
                    (patch._decline if lasts else patch._count_declined)(ANOTHER_THREAD)
                return None
            path, name = path_to(model, module)
            if (fault := fault or _path_fault(path)) is None:
                head = HeadModule(module, patch, path[-1], name)
                if (fault := head.fault) is None:
                    return Deferral(head, lasts)
        patch._decline(fault)
        return None

    @torch.compiler.disable
    def restore_head(self) -> None:
        self._head.replace_with(None)

    def make_real(self, why: str) -> None:
        """Computes the logits of each call of the head that the kernels have not scored."""
        for projection in self._projections:
            if not projection.scored:
                projection.make_real(why)

    def report(self) -> str | None:
        """Declines the forward if it has computed logits or never called the head. Returns why logits were computed."""
        faults = [projection.why_real for projection in self._projections if projection.why_real is not None]
        if faults or not self._projections:
            self._patch._decline(faults[0] if faults else _NOT_CALLED)
        return faults[0] if faults else None

    @torch.compiler.disable
    def finish(self, outputs: Any) -> tuple[Any, str | None]:
        """Returns the outputs, and the reason if work was wasted.

        Logits that were never computed are None in the outputs, or are computed on demand. Work is wasted when the
        model needs real logits after the kernels have computed their loss.
        """
        projections = self._projections
        self.make_real("the model takes no cross entropy of its logits")
        fault = self.report()
        wasted = fault and any(projection.scored and projection.why_real is not None for projection in projections)
        if self._on_demand and fault is None:
            for projection in projections:
                projection.keep_open()
            return with_logits_on_demand(outputs), None
        outputs = map_stand_ins(real if self._on_demand else lambda logits: logits._real, outputs)
        for projection in projections:
            projection.close()
        return outputs, fault if wasted else None


def without_zero_count(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model divides the summed loss by `num_items_in_batch`. As in the kernels, a count of 0 divides by 1."""
    count = kwargs.get("num_items_in_batch")
    if not isinstance(count, (Tensor, numbers.Real)):
        return kwargs
    return {**kwargs, "num_items_in_batch": count + (count == 0)}  # A branch on a tensor would wait for the GPU.


def _path_fault(path: list[nn.Module]) -> str | None:
    if not path:
        return "get_output_embeddings() returns none of the model's modules"
    if hooked := [module for module in path[1:] if module._forward_hooks]:
        return f"it is inside a {type(hooked[0]).__name__}, whose hooks may need its logits"
    return None


def _loss_fault(model: Any) -> str | None:
    """Reports a loss function that other code has replaced. It is probably a kernel that needs real logits."""
    losses = {"torch.nn.functional": functional.cross_entropy, "transformers.": vars(model).get("_loss_function")}
    for home, loss in losses.items():
        if loss is not None and not (getattr(loss, "__module__", None) or "").startswith(home):
            return f"the model's loss has been replaced by {getattr(loss, '__qualname__', type(loss).__name__)}"
    return None
