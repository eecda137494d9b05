"""Lets the processes of a node share one call's answer, with no collective and no wait past their own deadlines."""

from __future__ import annotations

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import filelock

from ._deadline import Answer, Deadline


def replace_text(path: Path, text: str) -> None:
    """A reader sees the old text or the new. A folder that cannot be written is no error."""
    staged = path.with_name(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            staged.write_text(text)
            os.replace(staged, path)
        finally:
            staged.unlink(missing_ok=True)


def _answer_since(record: Path, started: float, deadline: Deadline) -> Answer | None:
    """Only an answer that came during our own wait is fresh. A less patient process's failure is not ours."""
    try:
        finished, patience, value, failure = json.loads(record.read_text())
        usable = started <= finished <= time.time() and (failure is None or patience >= deadline.seconds)
    except (OSError, ValueError, TypeError):
        return None
    return Answer(value, failure) if usable else None


def share(record: Path, started: float, deadline: Deadline, call: Callable[[], Answer]) -> Answer:
    """One process calls, and those that wait meanwhile get its answer. If it dies, the next one calls."""
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(record.with_suffix(".lock"))
        lock.acquire(timeout=deadline.left, poll_interval=0.02)
    except filelock.Timeout:
        return _answer_since(record, started, deadline) or deadline.missed
    except (OSError, NotImplementedError):  # A read-only cache, or a disk without locks: each process asks for itself.
        return call()
    try:
        answer = _answer_since(record, started, deadline)
        if answer is None:
            answer = call()
            replace_text(record, json.dumps([time.time(), deadline.seconds, *answer]))
        return answer
    finally:
        lock.release()
