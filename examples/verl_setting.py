"""What verl's engines need in order to run without a GPU. Importing this module sets it up, before the engines."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    """verl has no platform for the CPU."""

    device_name = "cpu"

    @property
    def device_module(self) -> ModuleType:
        return torch.cpu

    def current_device(self) -> Any:
        return "cpu"

    def communication_backend_name(self) -> str:
        return "gloo"


def _nothing(*_: Any, **__: Any) -> int:
    return 0


set_platform(CpuPlatform())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # verl registers its engines under that name.
# verl asks its device for these, which torch's CPU module lacks.
vars(torch.cpu).update(dict.fromkeys(("empty_cache", "max_memory_allocated", "max_memory_reserved"), _nothing))
# FSDP1 refuses to broadcast the first rank's weights from the CPU, although gloo can.
_init_utils._check_module_states_for_sync_module_states = _nothing
