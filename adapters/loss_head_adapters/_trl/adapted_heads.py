"""Lets TRL's own heads take a head with LoRA or trainable tokens.

They read `get_output_embeddings().weight`, which would drop an adapter, so TRL refuses such a model. We show TRL's
trainers a plain head instead. Its weight is no tensor, so nothing can compute with it but our replacements.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._common.errors import LoadError
from .._logits import Operands, head_fault, operands_of_call
from .._patching.patch import Patch
from .._patching.replacing import replace
from .._transformers.idle import is_from_trl
from .._transformers.models import language_model

_patches: weakref.WeakSet[Patch] = weakref.WeakSet()  # Any of these serves an adapted head while it is active.
_untrained: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Backward has not reached these heads in this run.
_UNPATCHED = (
    "this model has a PEFT adapter on its head, which TRL's own head would drop, and patch_trl has been undone. "
    "Call patch_trl again, or merge the adapter"
)


class AdaptedWeight:
    """Stands for the weight of an adapted head. Its `device`, `shape` and the like are the base layer's."""

    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __getattr__(self, name: str) -> Any:
        if name == "ds_status":  # The head's own call gathers it under ZeRO-3, so TRL has nothing to gather.
            from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

            return ZeroParamStatus.AVAILABLE
        if name not in ("device", "dtype", "shape", "numel"):
            raise AttributeError(f"the weight of an adapted head has no attribute {name!r}")
        if name == "device":  # An offloaded weight is on "meta" until Accelerate's hook brings it to this device.
            hooks: Any = (getattr(module, "_hf_hook", None) for module in self.head.modules())
            if devices := [hook.execution_device for hook in hooks if getattr(hook, "offload", False)]:
                return torch.device(devices[0])
        return getattr(next(self.head.parameters()), name)

    def operands(self, hidden: Tensor, patch: Patch) -> Operands:
        """Calls the head. Raises if the kernels cannot serve it, because TRL cannot include the adapter."""
        if (fault := head_fault(self.head)) is not None:
            raise refusal(fault)
        if isinstance(found := operands_of_call(self.head, hidden, patch.loaded), str):
            raise refusal(found)
        return found


class _PlainLooking:
    bias = None  # Any bias comes with the operands.

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    @property
    def weight(self) -> AdaptedWeight:
        if not any(patch.is_active for patch in _patches):
            raise LoadError(_UNPATCHED)
        return AdaptedWeight(self._head)


def refusal(why: str) -> LoadError:
    return LoadError(f"loss-head cannot serve this adapted head, and TRL's own head would drop the adapter: {why}")


def adopting(patch: Patch) -> Callable[..., bool]:
    """Returns a replacement for `is_peft_model`, which a trainer's `__init__` calls before it looks at the head."""

    def is_peft_model(theirs: Callable[..., bool], model: Any) -> bool:
        is_peft = theirs(model)
        if is_peft and not torch.compiler.is_compiling() and _caller().f_code.co_name == "__init__":
            _adopt(model)
        return is_peft

    _patches.add(patch)
    return is_peft_model


def adopting_at_start(theirs: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the start of training or evaluation, to find the adapted heads that TRL's own check misses.

    Those are a teacher's, one from transformers' `add_adapter`, and one that was added after the trainer was built.
    """
    if is_from_trl(trainer):
        models = [getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")]
        for model in (*models, *getattr(trainer, "teacher_models", {}).values()):
            _adopt(model)
    return theirs(trainer, *args, **kwargs)


def watching_the_adapter(theirs: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps training, to learn whether backward reaches an adapter on the head. `check_adapter` asks for that."""
    inner = language_model(trainer.model) if is_from_trl(trainer) else None
    head = None if inner is None else inner.get_output_embeddings()
    if head is None or not _is_adapted(head) or not any(each.requires_grad for each in head.parameters()):
        return theirs(trainer, *args, **kwargs)

    @torch.compiler.disable
    def watch(module: nn.Module, inputs: Any, output: Tensor) -> None:
        if output.grad_fn is not None and head in _untrained:
            output.grad_fn.register_prehook(lambda _: _untrained.discard(head))

    _untrained.add(head)
    try:
        with head.register_forward_hook(watch):
            return theirs(trainer, *args, **kwargs)
    finally:
        _untrained.discard(head)


def check_adapter(trainer: Any) -> None:
    """Raises after a step whose loss has read the head's weight and dropped the adapter, as stock TRL would have."""
    if any(head in _untrained for head in trainer.model.modules()):
        raise LoadError(
            f"the adapter on the head gets no gradient, because {type(trainer).__name__} does not call the head. "
            "Call it in place of reading its weight, or take the adapter off the head"
        )


def _adopt(model: Any) -> None:
    inner = language_model(model)
    if inner is not None and _is_adapted(inner.get_output_embeddings()):
        inner.get_output_embeddings = MethodType(get_output_embeddings, inner)


@torch.compiler.disable
def get_output_embeddings(model: Any) -> Any:
    """Replaces the model's method, and outlives the patch so that the adapter is never dropped in silence.

    It has the method's name, so a pickle of the model opens with the stock method.
    """
    head, caller = type(model).get_output_embeddings(model), _caller()
    if not caller.f_globals.get("__name__", "").startswith("trl.trainer.") or not _is_adapted(head):
        return head
    if caller.f_code.co_name == "__init__":  # This is TRL's check, which we lift only for a head that we serve.
        if not any(patch.is_active for patch in _patches):
            return head
        if (fault := head_fault(head)) is not None:
            raise refusal(fault)
    return _PlainLooking(head)


def _is_adapted(head: Any) -> bool:
    """Goes by the classes' names, because PEFT may not be installed."""
    return any(base.__name__ in ("BaseTunerLayer", "TrainableTokensWrapper") for base in type(head).__mro__)


def _caller() -> FrameType:
    """Returns the frame that has called this file, past the wrappers of `replace` and of torch's compiler."""
    frame, skipped = inspect.currentframe(), (__name__, replace.__module__, "torch._dynamo.")
    assert frame is not None
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(skipped):
        frame = frame.f_back
    return frame
