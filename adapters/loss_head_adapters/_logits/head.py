"""Decides, for each call of a model's head, whether it returns `Logits`."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional

from .._common.errors import LoadError
from .._patching.patch import Patch
from .._patching.wrapping import forward_slot
from .call import Call, finish_kept_logits, finish_reads
from .graph import is_checkpointed
from .history import Forward, History
from .layers import Dense, head_fault, operands_of_layers, operands_of_linear
from .peft_heads import Layers
from .tensor import deferred_logits

_replacing = threading.Lock()


class Head:
    """What a patch knows of one head. `allows_dense` is False under `logits="never"`.

    An adapter that knows what its trainer reads gives that as `expected`, which spares the first step its extra passes.
    """

    def __init__(self, patch: Patch, allows_dense: bool = True, expected: History | None = None) -> None:
        self.patch, self._allows_dense = patch, allows_dense
        # Evaluation reads other things than training does, and a model that gets labels reads its logits itself.
        self._histories: dict[tuple[bool, bool], History] = collections.defaultdict(
            lambda: dataclasses.replace(expected or History())
        )

    @torch.compiler.disable
    def call(
        self, module: Any, layers: Layers | None, own: Callable[..., Tensor], hidden: Any, forward: Forward
    ) -> Tensor:
        """Takes the place of the module's `own` forward. `layers` are the module's, if the caller has them."""
        forward.calls += 1
        is_training = torch.is_grad_enabled()
        if not _has_rows(hidden) or (not is_training and hidden.shape[-2] == 1):
            return own(hidden)  # Generation asks for one token's logits.
        history = self._histories[is_training, forward.has_labels]
        finish_reads(learning=False)  # In an evaluation, no optimizer's step would finish these reads.
        finish_kept_logits(history)
        history.calls += 1
        # Backward repeats a model that is inside a checkpoint, and must find the head as the first run did.
        given_up = None if is_checkpointed(None) else history.given_up
        if given_up and not self._allows_dense:
            raise LoadError(
                f"{given_up}, and logits='never' forbids that. Call the model inside `with patch.logits():`"
            )
        if why := given_up or _mode_fault(forward):
            self.patch.decline(why, may_raise=forward.may_raise and not given_up)
            return own(hidden)
        if (layers := layers or Layers.of(module)).wrappers:
            found = operands_of_layers(module, layers, own, hidden, self.patch.loaded)
        else:
            found = operands_of_linear(module, hidden)
        if not isinstance(found, Dense):
            return deferred_logits(Call(self.patch, history, forward, self._allows_dense, found.operands), *found)
        if found.why is not None:
            self.patch.decline(found.why, may_raise=forward.may_raise)
        return found.logits

    @torch.compiler.disable
    def replace_forward(self, module: Any, forward: Forward) -> Callable[[], None] | None:
        """Makes the module return `Logits` in this thread, and returns the function that ends that.

        It returns None if the module is declined, or if an outer patch has replaced its forward already.
        """
        with _replacing:
            current = getattr(module, forward_slot(module), None) if isinstance(module, nn.Module) else None
            if isinstance(current, _Replacement):
                if current.thread != threading.get_ident():
                    self.patch.decline("another thread is calling the model", may_raise=False)
                return None
            if (fault := head_fault(module)) is None:
                return _Replacement(self, module, forward).remove
        self.patch.decline(fault, may_raise=forward.may_raise)
        return None


class _Replacement:
    """Is a head's forward for the length of one call of its model. The head's class and hooks stay as they are."""

    def __init__(self, head: Head, module: nn.Module, forward: Forward) -> None:
        self._head, self._module, self._forward, self.thread = head, module, forward, threading.get_ident()
        self._layers, self._slot = Layers.of(module), forward_slot(module)
        self._own, self._was_set = getattr(module, self._slot), self._slot in vars(module)
        vars(module)[self._slot] = self

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self.thread or kwargs or len(args) != 1:
            return self._own(*args, **kwargs)
        return self._head.call(self._module, self._layers, self._own, args[0], self._forward)

    @torch.compiler.disable
    def remove(self) -> None:
        if self._was_set:
            vars(self._module)[self._slot] = self._own
        else:
            del vars(self._module)[self._slot]


def _has_rows(hidden: Any) -> bool:
    return isinstance(hidden, Tensor) and hidden.ndim >= 2 and hidden.numel() > 0 and not hidden.is_meta


def _mode_fault(forward: Forward) -> str | None:
    if is_checkpointed(forward.saved_tensor_hooks):
        return "the model calls it inside a checkpoint"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "it is called under torch.func or forward-mode differentiation"
    if torch.jit.is_tracing() or get_proxy_mode() is not None:
        return "it is being traced"
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return "it is called in the capture of a CUDA graph"
    # Torch would hand a tensor subclass's call to the replacement again, which would then apply twice.
    if getattr(functional.cross_entropy, "__globals__", None) is not vars(functional):
        return "other code has replaced torch's cross_entropy"
    return None
