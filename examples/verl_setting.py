"""What verl's engines need in order to run without a GPU. Importing this module sets it up, before the engines."""

from __future__ import annotations

import contextlib
import functools
import os
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

# Ray reads this when it is imported. It then listens on loopback, and asks no outside address for its own.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray
import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.utils import distributed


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


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    """Runs a Ray of its own in a temporary folder. It talks to no other machine, and its workers import this module."""
    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("import verl_setting before ray and verl, or Ray will not stay on loopback")
    workers = {"VERL_USE_EXTERNAL_MODULES": __name__, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Without this file in its home, Ray asks the clouds' metadata servers where it runs, even with no usage stats.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        variables = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": path}
        options = {"include_dashboard": False, "object_store_memory": 2**27, "runtime_env": {"env_vars": workers}}
        with (
            mock.patch.dict(os.environ, variables, RAY_USAGE_STATS_ENABLED="0"),
            ray.init("local", num_cpus=cpus, num_gpus=0, _temp_dir=folder, **options),
        ):
            yield


def _nothing(*_: Any, **__: Any) -> int:
    return 0


set_platform(CpuPlatform())
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # verl registers its engines under that name.
# verl asks its device for these, which torch's CPU module lacks.
for _name in ("empty_cache", "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"):
    setattr(torch.cpu, _name, _nothing)
# FSDP1 refuses to broadcast the first rank's weights from the CPU, although gloo can.
_init_utils._check_module_states_for_sync_module_states = _nothing  # type: ignore[assignment]
# verl would name a backend for the CPU twice.
distributed.initialize_global_process_group_ray = functools.partial(
    distributed.initialize_global_process_group_ray, backend="gloo"
)
if "WG_PREFIX" in os.environ:  # This is a Ray worker. Its group meets in a file, since torch's store listens to all.
    os.environ["DIST_INIT_METHOD"] = (Path.home() / f"store-{os.environ['WG_PREFIX']}").as_uri()
