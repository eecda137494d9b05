"""Tells the user what a slow step is doing."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

_SILENT_SECONDS = 2.0


@contextlib.contextmanager
def announced(activity: str) -> Iterator[None]:
    """Writes "loss-head is" and the activity to stderr, if the block takes more than a moment."""
    timer = threading.Timer(_SILENT_SECONDS, lambda: sys.stderr.write(f"loss-head is {activity}.\n"))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
