"""Checks the numbers and paths that users give, so that every function and command reads them in the same way."""

from __future__ import annotations

import math
import numbers
import os
from pathlib import Path
from typing import Any

_LARGEST_COUNT = 2**31 - 1


def as_float(number: numbers.Real) -> float:
    """Returns the nearest float. An integer or a fraction beyond the range of floats becomes an infinity."""
    try:
        return float(number)
    except OverflowError:
        return -math.inf if number < 0 else math.inf


def check_count(name: str, value: Any, least: int) -> int:
    """Returns an integer of any type, such as numpy's, as an `int`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if abs(int(value)) > _LARGEST_COUNT:  # It is left out, because Python refuses to print thousands of digits.
        bound = f"at least {least}" if int(value) < 0 else f"at most {_LARGEST_COUNT}"
        raise ValueError(f"{name} must be {bound}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_folder(name: str, path: Any) -> Path:
    """Returns the absolute path, with `~` expanded and symbolic links resolved. The folder need not exist.

    A shell leaves `~` alone in quotes and after `--flag=`, and so does a job's configuration file.
    """
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise TypeError(f"{name} must be the path of a folder, got {path!r}")
    if text == "" or "\0" in text:
        raise ValueError(f"{name} must be the path of a folder, got {text!r}")
    return Path(os.path.realpath(os.path.expanduser(text)))


def check_fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number between 0 and 1, got {value!r}")
    if not 0 < as_float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, got {value!r}")
    return float(value)
