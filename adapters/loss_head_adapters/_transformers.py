"""`patch_transformers`: wraps one model's forward, and tells when its logits are wanted."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

from torch import nn

from ._errors import LoadError, describe
from ._patch import Patch, replace

_REPLICATE = "_replicate_for_data_parallel"
_serials = itertools.count()
# One entry for each block that wants logits. It is not per thread, because DataParallel's threads must see it.
_wanting_logits: list[None] = []
_live: weakref.WeakSet[ModelPatch] = weakref.WeakSet()
_trainer_cleanups: list[Callable[[], None]] = []
# Each wrapper's patch, and the attribute under which a model keeps the forward that it had as an instance.
_wrappers: weakref.WeakKeyDictionary[Any, tuple[ModelPatch, str]] = weakref.WeakKeyDictionary()


class ModelPatch(Patch):
    """Made by `patch_transformers`. It also governs deep copies of the model."""

    _gave_up = False

    @staticmethod
    @contextlib.contextmanager
    def logits() -> Iterator[None]:
        """Inside, every patched model takes its stock path, and so returns logits."""
        _wanting_logits.append(None)
        try:
            yield
        finally:
            _wanting_logits.pop()


def patch_transformers(
    model: nn.Module, repo_id: str | None = None, *, memory_budget: float | None = None, **load_options: Any
) -> ModelPatch:
    """Makes `model`, when it is called with `labels`, compute its loss without logits and return None for them.

    Args:
        model: A transformers language model, or a wrapper of one such as PEFT's or DDP.
        memory_budget: Bytes of scratch for each call of the head, as in `linear_cross_entropy`.
        load_options: `load`'s keywords. It also gets `repo_id`.
    """
    target = _language_model(model)
    patch = ModelPatch(repo_id, memory_budget, load_options)
    _wrap_forward(target, patch)
    _serve_the_trainer(patch)
    return patch


def _language_model(model: Any) -> Any:
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise LoadError(f"patch_transformers needs transformers, which does not import ({describe(error)})") from error

    def outermost(module: nn.Module) -> list[Any]:
        """One inside another may never see the labels."""
        is_model = isinstance(module, PreTrainedModel)
        return [module] if is_model else [inner for child in module.children() for inner in outermost(child)]

    candidates = outermost(model) if isinstance(model, nn.Module) else []
    found = next((candidate for candidate in candidates if candidate.get_output_embeddings() is not None), None)
    if found is None:
        raise TypeError(
            "model must be a transformers model with a language-model head, such as AutoModelForCausalLM gives, "
            f"got {type(model).__name__}"
        )
    return found


def _wrap_forward(model: Any, patch: ModelPatch) -> None:
    """The wrapper holds no model, so a deep copy runs on its own weights and a pickle opens as a stock model."""
    from ._deferral import Deferral  # It imports the compiler, which takes seconds.

    signature, key = inspect.signature(model.forward), f"_forward_before_loss_head_{next(_serials)}"
    positional = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    place = positional.index("labels") if "labels" in positional else None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(self, key, None)
        if inner is None:
            inner = functools.partial(type(self).forward, self)
        labels = args[place] if place is not None and place < len(args) else kwargs.get("labels")
        # `fused_lm_head` is TRL's own way around the logits.
        if labels is None or kwargs.get("fused_lm_head") or not patch._active or patch._gave_up or _wanting_logits:
            return inner(*args, **kwargs)
        deferral = Deferral.begin(self, patch)
        if deferral is None:
            return inner(*args, **kwargs)
        try:
            outputs = inner(*args, **kwargs)
        finally:
            deferral.restore_head()
        outputs, patch._gave_up = deferral.finish(outputs)
        return outputs

    # No `__wrapped__`: Accelerate follows that when it unwraps its own autocast, and would drop this too.
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[receiver, *signature.parameters.values()])
    forward.__doc__, _wrappers[forward] = model.forward.__doc__, (patch, key)
    if "forward" in vars(model):
        vars(model)[key] = model.forward
    vars(model).update(
        {"forward": MethodType(forward, model), _REPLICATE: MethodType(_replicate_for_data_parallel, model)}
    )
    reference = weakref.ref(model)
    patch._cleanups.append(lambda: _unwrap_forward(reference()))


def _unwrap_forward(model: Any) -> None:
    """A wrapper that has been wrapped since stays, and passes its calls on."""
    attributes = {} if model is None else vars(model)
    while (function := getattr(attributes.get("forward"), "__func__", None)) is not None and function in _wrappers:
        patch, key = _wrappers[function]
        if patch._active:
            return
        del attributes["forward"]
        if key in attributes:
            attributes["forward"] = attributes.pop(key)
    if "forward" not in attributes:
        attributes.pop(_REPLICATE, None)


def _replicate_for_data_parallel(model: Any) -> Any:
    """DataParallel copies a model's attributes as they are, and so would run every replica on the first GPU."""
    replica = getattr(type(model), _REPLICATE)(model)
    methods = {name: value for name, value in vars(replica).items() if isinstance(value, MethodType)}
    vars(replica).update({name: MethodType(m.__func__, replica) for name, m in methods.items() if m.__self__ is model})
    return replica


def _serve_the_trainer(patch: ModelPatch) -> None:
    """`compute_metrics` and `predict` need logits, and the Trainer does not tell the model."""
    from transformers import Seq2SeqTrainer, Trainer

    def prediction_step(
        theirs: Any, trainer: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with contextlib.nullcontext() if prediction_loss_only else ModelPatch.logits():
            return theirs(trainer, model, inputs, prediction_loss_only, *args, **kwargs)

    def leave() -> None:
        _live.discard(patch)
        while _trainer_cleanups and not _live:
            _trainer_cleanups.pop()()

    _live.add(patch)
    patch._cleanups.append(leave)
    if not _trainer_cleanups:
        for trainer in (Trainer, Seq2SeqTrainer):
            _trainer_cleanups.append(replace(trainer, "prediction_step", prediction_step, lambda: bool(_live)))
