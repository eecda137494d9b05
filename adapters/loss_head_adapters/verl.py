"""The module that gives a verl job this head, with no edit:

    actor_rollout_ref.model.external_lib=loss_head_adapters.verl

Importing it loads no kernels, because the driver and the rollout servers import it too. A process calls `patch_verl`
when it builds an engine, with the options of `loss-head run` if the job was started by that.
"""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable
from typing import Any

from ._common.errors import LoadError, describe
from ._patching.replacing import replace
from ._run import on_import
from ._run.verl import when_imported

__all__: list[str] = []


def _reduced(theirs: Callable[..., Any], config: Any, protocol: int) -> Any:
    """verl imports `external_lib` only where a config is made, and its SFT trainer sends the workers a finished one."""
    build, args, *rest = theirs(config, protocol)
    names = config.external_lib if isinstance(config.external_lib, list) else [config.external_lib]
    return (_rebuilt, (build, args), *rest) if __name__ in names else (build, args, *rest)


def _rebuilt(build: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """A pickle that names this function imports this module."""
    return build(*args)


def _reach_workers(configs: Any) -> None:
    if not hasattr(configs, "HFModelConfig"):
        raise LoadError(f"{__name__} does not know this verl, which has no HFModelConfig")
    replace(configs.HFModelConfig, "__reduce_ex__", _reduced, lambda: True)


try:
    _verl = importlib.import_module("verl")
except Exception as error:  # verl fails in several ways beside another release of transformers.
    raise LoadError(f"{__name__} needs verl, which does not import ({describe(error)})") from error
_request = os.environ.get("LOSS_HEAD_RUN")
on_import(_verl, json.loads(_request)["options"] if _request else {"strict": False})
when_imported("verl.workers.config.model", _reach_workers)
