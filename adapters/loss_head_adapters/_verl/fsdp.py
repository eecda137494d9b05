"""Decides whether the kernels serve a micro-batch of verl's FSDP engine, and puts them in for its length."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from .._common.old_gpus import SLOWER, has_old_gpus
from .._logits import Head, Layers, head_fault
from .._patching.patch import Patch
from .._patching.replacing import shadowed
from .._patching.seams import Seam
from .._transformers.forward import deferring
from .._transformers.models import language_model
from . import idle
from .batches import batch_fault, is_written_in, setting, suits_verls_fused_head
from .micro_batch import MicroBatch, in_chunks
from .own_forward import own_forward

_MODULE, _ENGINE = "verl.workers.engine.fsdp.transformer_impl", "FSDPEngineWithLMHead"
_FORWARD_IS_LOST = "use_fused_kernels has replaced the model's own forward. Turn that setting off"
_KERNELS = ("triton", "liger")  # verl's third fused head, "torch", is made of torch's ops, as our torch backend is.


class _Seen:
    """What a patch has learned from the earlier micro-batches of one engine."""

    def __init__(self, patch: Patch) -> None:
        self.head, self.has_plain_head = Head(patch), False
        self.fault: str | None = None


class _UnknownParameter(Exception):
    """Ends a served step, in which verl has called one of the engine's methods with a parameter that is new to us."""


_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()  # For each engine, the latest patch's.


def _forward_step(
    patch: Patch, theirs: Callable[..., Any], engine: Any, micro_batch: Any, loss_function: Any, forward_only: bool
) -> Any:
    def step() -> Any:
        return theirs(engine, micro_batch, loss_function, forward_only)

    if not patch.is_latest or not idle.has_head(engine):
        return step()
    if engine not in _seen or _seen[engine].head.patch is not patch:
        _seen[engine] = _Seen(patch)
    model, seen = language_model(engine.module), _seen[engine]
    fault = seen.fault or _engine_fault(engine, model) or batch_fault(micro_batch)
    if fault is None and _is_slower(model, micro_batch, seen):
        fault = SLOWER
    if fault is not None or (forward := own_forward(model)) is None:
        patch.decline(fault or _FORWARD_IS_LOST)
        return step()
    ours = MicroBatch(patch)
    try:
        with (
            _served(engine, _INPUTS, ours.inputs),
            deferring(engine.module, seen.head, forward),
            _served(engine, _OUTPUTS, ours.outputs),
        ):
            result = step()
    except _UnknownParameter as error:
        # The forward may have run without logits, so the step starts again. Later ones are spared that second forward.
        seen.fault = str(error)
    else:
        seen.has_plain_head = ours.has_plain_head
        return result
    patch.decline(seen.fault)
    return step()


def _served(engine: Any, seam: Seam, ours: Callable[..., Any]) -> AbstractContextManager[None]:
    """Replaces a method of this engine, which may be a subclass's, for the length of the block."""
    name = seam.path.rpartition(".")[2]
    method = getattr(engine, name)

    def theirs(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs)

    return shadowed(engine, name, functools.partial(seam.fitted(ours, _give_up), theirs, engine))


def _give_up(why: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise _UnknownParameter(why)


def _is_slower(model: Any, batch: Any, seen: _Seen) -> bool:
    """Returns whether verl's Triton or Liger head would serve this batch faster, and give the same result.

    Those heads leave out a scale, a softcap, a bias and LoRA. Only a served forward shows that a model has none.
    """
    is_fused = setting(batch, "use_fused_kernels") and getattr(model, "_verl_fused_kernels_backend", None) in _KERNELS
    if not (is_fused and seen.has_plain_head and has_old_gpus() and suits_verls_fused_head(batch)):
        return False
    # An adapter may have been off in that forward, as it is for a reference policy.
    return not Layers.of(model.get_output_embeddings()).wrappers


def _engine_fault(engine: Any, model: Any) -> str | None:
    """Finds what it can before the forward, so that a declined engine with `use_fused_kernels` keeps verl's head."""
    if not is_written_in(_MODULE, engine.prepare_model_outputs):
        return f"{type(engine).__name__} has a prepare_model_outputs of its own, which may need the logits"
    if model is None:
        return "the engine's model is no transformers model with a language-model head"
    head = model.get_output_embeddings()
    if is_written_in("verl.utils.activation_offload", head.forward):
        return "enable_activation_offload has wrapped the head, as under FSDP2 without tied weights. Turn that off"
    return head_fault(head)


SEAMS = (
    Seam(_MODULE, f"{_ENGINE}.forward_step", _forward_step, uses=("prepare_model_inputs", "prepare_model_outputs")),
    Seam("verl.trainer.distillation.fsdp.losses", "_chunked_topk_log_probs", in_chunks, further=("chunk_size",)),
)
# Each micro-batch replaces these two for its own length.
_INPUTS = Seam(_MODULE, f"{_ENGINE}.prepare_model_inputs", MicroBatch.inputs)
_OUTPUTS = Seam(_MODULE, f"{_ENGINE}.prepare_model_outputs", MicroBatch.outputs, uses=("_gather_and_unpad_packed",))
CHECKED_SEAMS = _INPUTS, _OUTPUTS
