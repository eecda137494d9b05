"""What the benchmarks check before they start, so that a long run does not fail at its end."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch

from loss_head_adapters._common.device import why_no_gpu


def input_file(text: str) -> Path:
    path = os.path.expanduser(text)
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return Path(path)


def output_file(text: str) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(text)))
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if os.path.lexists(path) and not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"{path} exists and is not a file")
    return path


def require_gpu(parser: argparse.ArgumentParser) -> None:
    if not torch.cuda.is_available():
        parser.exit(1, f"error: the benchmark needs a CUDA or ROCm GPU ({why_no_gpu() or 'torch finds none'})\n")
