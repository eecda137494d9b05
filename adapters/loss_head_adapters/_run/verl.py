"""When `loss-head run` and `loss_head_adapters.verl` patch verl, and how the command's options reach Ray's workers."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._patching.replacing import replace
from .._verl import VERL, patch_verl
from .patcher import Patcher
from .startup.sitecustomize import _Finder

MODULE = "loss_head_adapters.verl"
_IMPORTED_BY_VERL = "VERL_USE_EXTERNAL_MODULES"


@functools.cache  # A worker may come here both through the command and through `MODULE`.
def hook_engines(module: Any, patcher: Patcher) -> None:
    """Waits for the program to import the engines. That takes seconds, and most of verl's processes have no engine."""
    if not Path(module.__file__).parent.joinpath("workers/engine/base.py").is_file():
        patcher.refused("patch_verl does not know this verl, which has no workers.engine.base", has_substitute=False)
        return
    when_imported("verl.workers.engine.base", functools.partial(_hook, patcher))
    if (request := os.environ.get("LOSS_HEAD_RUN")) is not None:
        replace(importlib.import_module("ray"), "init", functools.partial(_init_ray, request), lambda: True)


def when_imported(name: str, hook: Callable[[Any], object]) -> None:
    """Calls `hook` with that module, now or at the end of its import."""

    class Finder(_Finder):
        def imported(self, module: Any) -> None:
            hook(module)

    if name in sys.modules:
        hook(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder([name], {}))


def _hook(patcher: Patcher, base: Any) -> None:
    """Patches when an engine is built, and looks again before each batch, since the program may patch later."""
    reported: set[str] = set()

    def build(theirs: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        _patch(patcher, engine)
        theirs(engine, *args, **kwargs)

    def choose_mode(theirs: Any, context: Any, /, engine: Any, *args: Any, **kwargs: Any) -> None:
        _patch(patcher, engine)
        theirs(context, engine, *args, **kwargs)

    def run_batch(method: str, theirs: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = theirs(engine, *args, **kwargs)
        # Ray kills its workers, so they never print the line at exit.
        if method not in reported and not _is_critic(engine) and importlib.import_module("ray").is_initialized():
            reported.add(method)
            patcher.report()
        return result

    try:
        seams = [(base.BaseEngine, "__init__", build), (base.BaseEngineCtx, "__init__", choose_mode)]
        seams += [
            (base.BaseEngine, name, functools.partial(run_batch, name)) for name in ("train_batch", "infer_batch")
        ]
        for seam in seams:
            replace(*seam, lambda: True)
    except AttributeError as error:
        patcher.refused(f"patch_verl does not know the engines of this verl: {error}", has_substitute=False)


def _patch(patcher: Patcher, engine: Any) -> None:
    if _is_critic(engine):
        return
    patcher.ensure_library(VERL, patch_verl)


def _is_critic(engine: Any) -> bool:
    return any(base.__name__.endswith("WithValueHead") for base in type(engine).__mro__)


def _init_ray(request: str, theirs: Any, /, *args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
    """The workers of a cluster that is running already inherit no variable of ours, so the job must carry them."""
    variables = dict((runtime_env or {}).get("env_vars") or {})
    modules = variables.get(_IMPORTED_BY_VERL, os.environ.get(_IMPORTED_BY_VERL, "")).split(",")
    variables[_IMPORTED_BY_VERL] = ",".join(dict.fromkeys(filter(None, [*modules, MODULE])))
    variables["LOSS_HEAD_RUN"] = request
    return theirs(*args, runtime_env={**(runtime_env or {}), "env_vars": variables}, **kwargs)
