"""A benchmark's figures as JSON, with the card and the versions that gave them."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

FORMAT = 1


class Entry(NamedTuple):
    """One contestant in one job of the race."""

    job: str
    name: str
    ms: float
    of_floor: float
    gib: float | None = None
    error: float | None = None
    gradient_error: float | None = None


class Point(NamedTuple):
    """One size of the sweep."""

    head: str
    dtype: str
    task: str
    tokens: int
    ms: float
    trl_ms: float
    gib: float
    trl_gib: float
    allowed_gib: float


class Step(NamedTuple):
    """One job's whole step, stock and patched."""

    job: str
    title: str
    stock_ms: float
    patched_ms: float
    stock_gib: float
    patched_gib: float


def setting(peers: Sequence[str] = ("trl", "liger-kernel", "unsloth-zoo", "verl", "fla-core")) -> dict[str, Any]:
    versions = {}
    for package in ("torch", "triton", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"card": torch.cuda.get_device_name(), "versions": versions}


def describe(saved: dict[str, Any]) -> str:
    return ", ".join([saved["card"], *(f"{package} {version}" for package, version in saved["versions"].items())])


def save(path: Path, rows: Sequence[Entry | Point | Step]) -> None:
    """One row on each line, so that a diff shows which figures moved."""
    rounded = (
        {key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in row._asdict().items()} for row in rows
    )
    lines = ",\n".join(map(json.dumps, rounded))
    path.write_text(f'{json.dumps({"format": FORMAT, **setting()})[:-1]}, "rows": [\n{lines}\n]}}\n')


def load(path: Path) -> dict[str, Any]:
    saved = json.loads(path.read_text())
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} is no results file of format {FORMAT}")
    return saved
