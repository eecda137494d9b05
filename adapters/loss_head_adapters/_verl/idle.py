"""Has the idle check look at the first step of each of verl's engines, and at its first batch without a step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .._patching.idle import begin_step, check_step
from .._patching.patch import Patch
from .._patching.seams import Seam

_SERVED_ENGINES = ("FSDPEngineWithLMHead", "MegatronEngineWithLMHead")
# For each patch, the engines that it has checked, with whether that was in training.
_checked: weakref.WeakKeyDictionary[Patch, weakref.WeakKeyDictionary[Any, set[bool]]] = weakref.WeakKeyDictionary()


def _train_batch(patch: Patch, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(patch, engine, lambda: theirs(engine, *args, **kwargs), trains=True)


def _infer_batch(patch: Patch, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(patch, engine, lambda: theirs(engine, *args, **kwargs), trains=False)


def _watched(patch: Patch, engine: Any, run: Callable[[], Any], *, trains: bool) -> Any:
    checked = _checked.setdefault(patch, weakref.WeakKeyDictionary()).setdefault(engine, set())
    if not patch.is_latest or trains in checked or not has_head(engine):
        return run()
    begin_step([patch])
    result = run()
    checked.add(trains)
    what = f"the head in the first {'step' if trains else 'batch'} of {type(engine).__name__}"
    check_step([patch], what, lambda _: _cause(engine, patch.step.is_served), trains)
    return result


def run_stock_step(
    patch: Patch, why: str, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs verl's own `forward_step`, and declines it if this patch would have served it."""
    if patch.is_latest and has_head(engine):
        patch.decline(why)
    return theirs(engine, *args, **kwargs)


def has_head(engine: Any) -> bool:
    """A critic has no logits to save, and an earlier stage of Megatron's pipeline has no head."""
    # verl's base class promises neither attribute, and a plugin may bring an engine of its own.
    config, module = getattr(engine, "model_config", None), getattr(engine, "module", None)
    if getattr(config, "model_type", None) == "value_model":
        return False
    chunks = module if isinstance(module, list) else [module]
    return any(getattr(_unwrapped(chunk), "post_process", True) for chunk in chunks)


def _unwrapped(model: Any) -> Any:
    while hasattr(model, "module"):
        model = model.module
    return model


def _cause(engine: Any, was_called: bool) -> str:
    if was_called:
        return "its loss function takes no gradient from the head's outputs"
    if any(base.__name__ in _SERVED_ENGINES for base in type(engine).__mro__):
        return "it never reaches the patched functions, which a subclass overrides or other code has replaced"
    return "patch_verl serves only the strategies fsdp, fsdp2 and megatron"


SEAMS = (
    Seam("verl.workers.engine.base", "BaseEngine.train_batch", _train_batch),
    Seam("verl.workers.engine.base", "BaseEngine.infer_batch", _infer_batch),
)
