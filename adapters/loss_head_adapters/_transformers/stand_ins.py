"""Makes any model's forward return a stand-in for its logits, which the caller can slice and hand to the kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._compiling import needs_whole_graph
from .._patch import Patch, shadowed
from .anchors import anchor_of
from .deferral import ANOTHER_THREAD, WHOLE_GRAPH, Deferral, without_zero_count
from .head_module import hook_fault
from .lazy_logits import LazyLogits, Operations, map_stand_ins
from .models import checked_language_model, path_to
from .on_demand import with_logits_on_demand

# The wrappers from these modules pass a model's outputs on without reading them.
_WRAPPERS = ("deepspeed.", "peft.", "torch._dynamo.", "torch.distributed.", "torch.nn.parallel.distributed")
# Wrappers copy and cast an anchor but keep its shape, `(0, _MARK, index of the stand-in)`, so we find it by that.
_MARK = 7919
_threads: dict[nn.Module, int] = {}  # For each model that is inside a block, the thread that opened it.


@contextlib.contextmanager
def stand_in_logits(model: nn.Module, patch: Patch, operations: Operations | None = None) -> Iterator[None]:
    """Inside this block, `model(...)` returns `LazyLogits` in the place of its logits, and they outlive the block.

    `model` is a language model, patched or not, or a wrapper of one. With labels, its own loss comes from the kernels.
    What cannot be served is declined on `patch`, and gives real logits. `operations` serves the caller's other
    uses of the stand-ins, such as "argmax".
    """
    inner, thread = checked_language_model(model), threading.get_ident()
    if inner in _threads and _threads[inner] == thread:  # An outer block serves these calls already.
        yield
    elif _threads.setdefault(inner, thread) != thread:
        patch._decline(ANOTHER_THREAD)
        yield
    else:
        try:
            with _Interception(model, inner, patch, operations or {}).installed():
                yield
        finally:
            del _threads[inner]


def with_readable_outputs(result: Any) -> Any:
    """Takes what a Trainer's `compute_loss` returns. Any outputs beside the loss get their logits on demand."""

    def kept_open(logits: LazyLogits) -> LazyLogits:
        logits._projection.keep_open()
        return logits

    if not isinstance(result, tuple) or hasattr(result[1], "_stock_class"):  # A stacked patch has seen to it already.
        return result
    return result[0], with_logits_on_demand(map_stand_ins(kept_open, result[1]))


def wrapper_fault(model: nn.Module, inner: nn.Module) -> str | None:
    """Returns why the wrappers or the hooks of the language model `inner` may read its logits, or None."""
    wrappers = path_to(model, inner)[0]
    for wrapper in wrappers:
        # FSDP2 gives a module a class of its own, so we ask which class has written the forward.
        bases = (base for base in type(wrapper).__mro__ if "forward" in vars(base) and base is not nn.Module)
        if not next(bases, type(wrapper)).__module__.startswith(_WRAPPERS):
            return f"the model is inside a {type(wrapper).__name__}, whose forward may need its logits"
    return hook_fault(hook for module in (*wrappers, inner) for hook in module._forward_hooks.values())


class _Interception:
    """Swaps each stand-in for an anchor as it leaves the language model, and back as it leaves the last wrapper."""

    def __init__(self, model: nn.Module, inner: Any, patch: Patch, operations: Operations) -> None:
        self._model, self._inner, self._patch, self._stock = model, inner, patch, inner.forward
        self._operations, self._thread = operations, threading.get_ident()
        self._is_called = False  # A call that passes the wrappers by, such as generation's, must get real logits.
        self._stand_ins: list[LazyLogits] = []
        self._ran_whole_graph = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        if fault := wrapper_fault(self._model, self._inner):
            self._patch._decline(fault)
            yield
            return
        # PEFT calls the language model's `forward` directly, so a hook on that model would not run.
        with (
            shadowed(self._inner, "forward", self._forward),
            self._model.register_forward_pre_hook(self._before),
            self._model.register_forward_hook(self._after, always_call=True),
        ):
            yield
        if self._ran_whole_graph:
            self._patch._decline(WHOLE_GRAPH)

    def _before(self, *_: Any) -> None:
        if not needs_whole_graph():
            self._enter()

    def _after(self, module: nn.Module, args: Any, outputs: Any) -> Any:
        return None if needs_whole_graph() else self._leave(outputs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if needs_whole_graph():
            self._ran_whole_graph = True  # A graph cannot warn, but it repeats this assignment in each run.
            return self._stock(*args, **kwargs)
        if (deferral := self._begin(args, kwargs)) is None:
            return self._stock(*args, **kwargs)
        try:
            outputs = self._stock(*args, **without_zero_count(kwargs))
        finally:
            deferral.restore_head()
        return self._with_anchors(deferral, outputs)

    @torch.compiler.disable
    def _enter(self) -> None:
        self._is_called |= threading.get_ident() == self._thread

    @torch.compiler.disable
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Deferral | None:
        # With `fused_lm_head`, TRL's own forward already avoids the logits.
        if not self._is_called or threading.get_ident() != self._thread or kwargs.get("fused_lm_head"):
            return None
        return Deferral.begin_lasting(self._inner, self._patch, kwargs.get("labels") is not None or len(args) > 2)

    @torch.compiler.disable
    def _with_anchors(self, deferral: Deferral, outputs: Any) -> Any:
        def anchor(logits: LazyLogits) -> Tensor:
            if logits._real is not None:
                return logits._real
            operands = logits._projection.operands
            assert operands is not None
            self._stand_ins.append(logits)
            return anchor_of(*operands, logits._form.bias, shape=(0, _MARK, len(self._stand_ins))).to(logits.dtype)

        deferral.report()
        return map_stand_ins(anchor, outputs)

    @torch.compiler.disable
    def _leave(self, outputs: Any) -> Any:
        def stand_in(tensor: Tensor) -> Any:
            if tensor.shape[:-1] != (0, _MARK):
                return tensor
            logits = stand_ins[tensor.shape[-1] - 1]
            logits._projection.hand_over(tensor, self._operations)
            return logits if tensor.dtype == logits.dtype else logits.to(tensor.dtype)

        if threading.get_ident() != self._thread:
            return None
        stand_ins, self._stand_ins, self._is_called = self._stand_ins, [], False
        return map_stand_ins(stand_in, outputs, Tensor) if stand_ins else None
