"""Reports an engine whose first batch went past the kernels, or whose first step took no gradient from them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from .._idle import has_warned
from .._patch import Patch
from .._seams import Seam

_SERVED_ENGINES = ("FSDPEngineWithLMHead", "MegatronEngineWithLMHead")
patches: list[Patch] = []  # Those that are not undone. The last one is in effect.
# For each patch, the engines that it has checked, with whether that was in training.
_checked: weakref.WeakKeyDictionary[Patch, weakref.WeakKeyDictionary[Any, set[bool]]] = weakref.WeakKeyDictionary()


def _train_batch(patch: Patch, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(patch, engine, lambda: theirs(engine, *args, **kwargs), trains=True)


def _infer_batch(patch: Patch, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _watched(patch, engine, lambda: theirs(engine, *args, **kwargs), trains=False)


def _watched(patch: Patch, engine: Any, run: Callable[[], Any], *, trains: bool) -> Any:
    checked = _checked.setdefault(patch, weakref.WeakKeyDictionary()).setdefault(engine, set())
    if patch is not patches[-1] or trains in checked or not has_head(engine):
        return run()
    served, declined = patch.stats.served, dict(patch.stats.declined)
    patch._served_gradient = False
    result = run()
    checked.add(trains)
    was_called = patch.stats.served > served
    if not (patch._served_gradient if trains else was_called) and not has_warned(patch, declined):
        _report(patch, engine, "step" if trains else "batch", was_called)
    return result


def run_stock_step(
    patch: Patch, why: str, theirs: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Runs verl's own `forward_step`, and declines it if this patch would have served it."""
    if patch is patches[-1] and has_head(engine):
        patch._decline(why)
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


def _report(patch: Patch, engine: Any, unit: str, was_called: bool) -> None:
    if was_called:
        cause = "its loss function takes no gradient from the head's outputs"
    elif any(base.__name__ in _SERVED_ENGINES for base in type(engine).__mro__):
        cause = "it never reaches the patched functions, which a subclass overrides or other code has replaced"
    else:
        cause = "patch_verl serves only the strategies fsdp, fsdp2 and megatron"
    patch._report_idle(f"loss-head did not serve the head in the first {unit} of {type(engine).__name__}: {cause}")


SEAMS = (
    Seam("verl.workers.engine.base", "BaseEngine.train_batch", _train_batch),
    Seam("verl.workers.engine.base", "BaseEngine.infer_batch", _infer_batch),
)
