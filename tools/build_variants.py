"""Writes the _ops.py that the installed copy of the kernels needs. kernel-builder writes that of a Hub variant."""

from __future__ import annotations

import runpy
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "torch-ext" / "loss_head"

# By its path: its package imports torch, which a wheel's build environment lacks.
packing = SimpleNamespace(**runpy.run_path(str(ROOT / "adapters" / "loss_head_adapters" / "_loading" / "packing.py")))


def write_source_ops() -> Path:
    """For the copy that pip installs. Its namespace is no Hub build's, so both can live in one process."""
    path = PACKAGE / "_ops.py"
    text = packing.ops_module(f"_loss_head_bundled_{packing.fingerprint(packing.read_sources(PACKAGE))}")
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


if __name__ == "__main__":
    print(write_source_ops())
