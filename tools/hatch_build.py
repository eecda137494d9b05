"""A build hook: kernel-builder refuses a committed _ops.py, so wheels and editable installs generate theirs."""

from __future__ import annotations

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class OpsModuleHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        written = runpy.run_path(str(Path(self.root) / "tools" / "build_variants.py"))["write_source_ops"]()
        build_data["artifacts"].append(f"/torch-ext/loss_head/{written.name}")
