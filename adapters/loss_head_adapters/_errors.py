"""What loading raises and warns."""

from __future__ import annotations

import inspect
import warnings

_LONGEST_CAUSE = 400


class LoadError(RuntimeError):
    """The kernels that were asked for cannot be had, and no fallback is allowed."""


class FallbackWarning(RuntimeWarning):
    """Another source, backend or head serves than the one that was asked for."""


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, got {flag!r}")


def describe(error: BaseException) -> str:
    """One line. Triton's errors quote the source first and name the fault last, so a long one keeps both ends."""
    text = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, LoadError):
        return text
    if len(text) > _LONGEST_CAUSE:
        text = f"{text[: _LONGEST_CAUSE // 2]} ... {text[-_LONGEST_CAUSE // 2 :]}"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def warn_of_fallback(message: str) -> None:
    warn_at_caller(message, FallbackWarning)


def warn_at_caller(message: str, category: type[Warning]) -> None:
    """Points at the first caller outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
