"""One forward of a model with labels, during which its head answers with stand-ins."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._head_module import HeadModule, head_fault
from ._lazy_logits import Projection, map_stand_ins
from ._patch import Patch

_swapping = threading.Lock()


def _saved_tensor_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]


class _DeferredHead:
    """Takes the head's place in its parent, so that the head's hooks fire only around real work."""

    def __init__(self, head: HeadModule, projections: list[Projection]) -> None:
        self._head, self._projections, self._thread = head, projections, threading.get_ident()
        self._saving = _saved_tensor_hooks()

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return self._head.module(*args, **kwargs)
        projection = Projection(self._head, args[0])
        self._projections.append(projection)
        if _saved_tensor_hooks() == self._saving:
            return projection.logits
        # Backward will run this part of the forward again, with the real head.
        projection.make_real("the model calls it inside a checkpoint")
        return projection.logits._real

    @torch.compiler.disable
    def __getattr__(self, name: str) -> Any:
        return getattr(self._head.module, name)


class Deferral:
    def __init__(self, patch: Patch, head: nn.Module, parent: Any, name: str) -> None:
        self._patch, self._head, self._parent, self._name = patch, head, parent, name
        self._projections: list[Projection] = []
        # Among the modules, and not as a plain attribute: that is where a graph compiled without the patch looks.
        parent._modules[name] = _DeferredHead(HeadModule(head, patch), self._projections)

    @staticmethod
    @torch.compiler.disable
    def begin(model: Any, patch: Patch) -> Deferral | None:
        """None where the stock path serves, or where another patch or thread has the head already."""
        with _swapping:
            head = model.get_output_embeddings()
            if isinstance(head, _DeferredHead):
                return None
            path, name = _path_to(model, head)
            fault = _loss_fault(model) or _path_fault(path) or head_fault(head)
            if fault is None:
                return Deferral(patch, head, path[-1], name)
        patch._decline(fault)
        return None

    @torch.compiler.disable
    def restore_head(self) -> None:
        self._parent._modules[self._name] = self._head

    @torch.compiler.disable
    def finish(self, outputs: Any) -> tuple[Any, bool]:
        """The outputs with None for logits that were never made, and whether any were made after their loss."""
        for projection in self._projections:
            if not projection.scored:
                projection.make_real("the model takes no cross entropy of its logits")
        outputs = map_stand_ins(lambda logits: logits._real, outputs)
        faults = [projection.why_real for projection in self._projections if projection.why_real is not None]
        wasted = any(projection.scored and projection.why_real is not None for projection in self._projections)
        for projection in self._projections:
            projection.close()
        if faults or not self._projections:
            self._patch._decline(faults[0] if faults else "the model does not call it with hidden states alone")
        return outputs, wasted


def _path_to(model: nn.Module, head: Any) -> tuple[list[nn.Module], str]:
    """The modules from `model` down to the head's parent, and the head's name there."""
    for named in (model.named_children, model.named_modules):
        for path, module in named():  # type: ignore[operator]
            if module is head and path:
                parts = path.split(".")
                return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))], parts[-1]
    return [], ""


def _path_fault(path: list[nn.Module]) -> str | None:
    if not path:
        return "get_output_embeddings() returns none of the model's modules"
    if hooked := [module for module in path[1:] if module._forward_hooks]:
        return f"it is inside a {type(hooked[0]).__name__}, whose hooks may need its logits"
    return None


def _loss_fault(model: Any) -> str | None:
    """Such a loss is likely a kernel, which needs real logits."""
    losses = {"torch.nn.functional": functional.cross_entropy, "transformers.": vars(model).get("_loss_function")}
    for home, loss in losses.items():
        if loss is not None and not (getattr(loss, "__module__", None) or "").startswith(home):
            return f"the model's loss has been replaced by {getattr(loss, '__qualname__', type(loss).__name__)}"
    return None
