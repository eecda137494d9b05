"""Builds the Hub variants that build.toml names, without Nix: pure Python needs only a copy and two generated files.

python tools/build_variants.py            writes build/torch-<backend>/
python tools/build_variants.py --source   writes the _ops.py that a source checkout needs
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "torch-ext" / "loss_head"


def ops_module(namespace: str) -> str:
    return f'''"""Generated: the namespace of this build's ops."""

import torch

ops = torch.ops.{namespace}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{namespace}::{{op_name}}"
'''


def _sources() -> dict[str, bytes]:
    paths = sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyi") and path.name != "_ops.py")
    return {path.relative_to(PACKAGE).as_posix(): path.read_bytes() for path in paths}


def _digests(files: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(hashlib.sha256(data).digest()).decode() for name, data in files.items()}


def _revision() -> str:
    """Part of every op namespace. Two builds may not share one, and torch.compile's cache knows an op by name alone."""
    return hashlib.sha256(json.dumps(_digests(_sources())).encode()).hexdigest()[:12]


def write_source_ops() -> Path:
    """For the copy that pip installs. Its namespace is no Hub build's, so both can live in one process."""
    path, text = PACKAGE / "_ops.py", ops_module(f"_loss_head_bundled_{_revision()}")
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def _variant_files(general: dict[str, Any], backend: str) -> dict[str, bytes]:
    files = _sources()
    build_id = f"_{general['name'].replace('-', '_')}_{backend}_{_revision()}"
    files["_ops.py"] = ops_module(build_id).encode()
    metadata = {
        "name": general["name"],
        "id": build_id,
        "version": general["version"],
        "license": general["license"],
        "kernels-minver": "0.14.0",
        "python-depends": [],
        "backend": {"type": backend},
        "digest": {"algorithm": "sha256", "files": _digests(files)},
    }
    return {**files, "metadata.json": (json.dumps(metadata, indent=2) + "\n").encode()}


def build_variants(repo: Path) -> list[Path]:
    """Writes `repo/build/torch-<backend>/`, replacing earlier builds and nothing else."""
    general = tomllib.loads((ROOT / "build.toml").read_text())["general"]
    variants = {backend: repo / "build" / f"torch-{backend}" for backend in general["backends"]}
    for variant in variants.values():
        if variant.exists() and not (variant / "metadata.json").is_file():
            raise FileExistsError(f"{variant} exists and is not a built variant; move it or choose another folder")
    (repo / "build").mkdir(parents=True, exist_ok=True)
    for backend, variant in variants.items():
        with tempfile.TemporaryDirectory(dir=variant.parent) as staging:
            staged = Path(staging) / variant.name
            for name, data in _variant_files(general, backend).items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(data)
            shutil.rmtree(variant, ignore_errors=True)
            staged.rename(variant)
    return list(variants.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repo", nargs="?", type=Path, default=ROOT, help="where to put build/ (default: this checkout)")
    parser.add_argument("--source", action="store_true", help="only write torch-ext/loss_head/_ops.py")
    arguments = parser.parse_args()
    try:
        written = [write_source_ops()] if arguments.source else build_variants(arguments.repo)
    except OSError as error:
        parser.exit(1, f"error: {error}\n")
    print(*written, sep="\n")


if __name__ == "__main__":
    main()
