"""Decides whether the kernels serve a micro-batch of verl's FSDP engine, and puts them in for its length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._patch import Patch, shadowed
from .._seams import Seam
from .._transformers.head_module import HeadModule
from .._transformers.models import language_model
from .._transformers.stand_ins import wrapper_fault
from . import idle, student_logits
from .batches import batch_fault, is_written_in
from .micro_batch import MicroBatch
from .own_forward import own_forward

_MODULE, _ENGINE = "verl.workers.engine.fsdp.transformer_impl", "FSDPEngineWithLMHead"
_FORWARD_IS_LOST = "use_fused_kernels has replaced the model's own forward. Turn that setting off"


def _forward_step(
    patch: Patch, theirs: Callable[..., Any], engine: Any, micro_batch: Any, loss_function: Any, forward_only: bool
) -> Any:
    def step() -> Any:
        return theirs(engine, micro_batch, loss_function, forward_only)

    if patch is not idle.patches[-1] or not idle.has_head(engine):
        return step()
    model = language_model(engine.module)
    fault = _engine_fault(patch, engine, model) or batch_fault(micro_batch)
    if fault is not None or (forward := own_forward(model)) is None:
        patch._decline(fault or _FORWARD_IS_LOST)
        return step()
    ours = MicroBatch(patch, model, forward)
    with (
        shadowed(engine, "prepare_model_inputs", functools.partial(ours.inputs, engine.prepare_model_inputs, engine)),
        shadowed(model, "forward", ours.forward),
        shadowed(
            engine, "prepare_model_outputs", functools.partial(ours.outputs, engine.prepare_model_outputs, engine)
        ),
    ):
        return step()


def _engine_fault(patch: Patch, engine: Any, model: Any) -> str | None:
    """Finds what it can before the forward, so that a declined engine with `use_fused_kernels` keeps verl's head."""
    if not is_written_in(_MODULE, engine.prepare_model_outputs):
        return f"{type(engine).__name__} has a prepare_model_outputs of its own, which may need the logits"
    if model is None:
        return "the engine's model is no transformers model with a language-model head"
    head = model.get_output_embeddings()
    if is_written_in("verl.utils.activation_offload", head.forward):
        return "enable_activation_offload has wrapped the head, as under FSDP2 without tied weights. Turn that off"
    return wrapper_fault(engine.module, model) or HeadModule(head, patch).fault


SEAMS = (
    Seam(_MODULE, f"{_ENGINE}.forward_step", _forward_step, uses=("prepare_model_inputs", "prepare_model_outputs")),
    *student_logits.SEAMS,
)
# Each micro-batch replaces these two for its own length.
CHECKED_SEAMS = (
    Seam(_MODULE, f"{_ENGINE}.prepare_model_inputs", MicroBatch.inputs),
    Seam(_MODULE, f"{_ENGINE}.prepare_model_outputs", MicroBatch.outputs, uses=("_gather_and_unpad_packed",)),
)
