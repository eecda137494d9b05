"""Runs a call that may never return.

The Hub's client cannot be interrupted, and its download threads keep an interpreter from exiting. So the call gets a
process that can be killed. That process is forked, since a new one can take longer to import torch than the whole wait.
"""

from __future__ import annotations

import contextlib
import gc
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from ._errors import describe

# Windows has no fork, and macOS's system libraries do not survive one.
_FORKS = sys.platform == "linux"

# Held while kernels are imported. A child forked meanwhile would wait for ever on the locks that an import takes.
importing = threading.Lock()


class Answer(NamedTuple):
    """One of the two is None."""

    value: str | None = None
    failure: str | None = None


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def left(self) -> float:
        """At most a day, which every system call can take."""
        return min(max(self._end - time.monotonic(), 0.0), 86400.0)

    @property
    def missed(self) -> Answer:
        return Answer(failure=f"no complete answer within the timeout of {self.seconds:g} s")


def call_before(deadline: Deadline, call: Callable[[], str]) -> Answer:
    if deadline.left == 0:
        return deadline.missed
    try:
        return _in_a_process(deadline, call) if _FORKS else _in_a_thread(deadline, call)
    except OSError as error:
        return Answer(failure=describe(error))


def _answer(call: Callable[[], str]) -> Answer:
    try:
        return Answer(call())
    except Exception as error:
        return Answer(failure=describe(error))


def _in_a_thread(deadline: Deadline, call: Callable[[], str]) -> Answer:
    answers: list[Answer] = []
    thread = threading.Thread(target=lambda: answers.append(_answer(call)), daemon=True)
    thread.start()
    thread.join(deadline.left)
    return answers[0] if answers else deadline.missed


def _in_a_process(deadline: Deadline, call: Callable[[], str]) -> Answer:
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader:
        with writer:
            if not importing.acquire(timeout=deadline.left):
                return deadline.missed
            try:
                with warnings.catch_warnings():
                    # Python warns that other threads' locks may stay held in the child. That too ends at the deadline.
                    warnings.simplefilter("ignore", DeprecationWarning)
                    child = os.fork()
                if child == 0:
                    _serve(writer, deadline, call)
            finally:
                importing.release()
        ended = False
        try:
            ended = reader.poll(deadline.left)
            return reader.recv() if ended else deadline.missed
        except EOFError:
            return Answer(failure="the process that asked for it died")
        finally:
            _end(child, kill=not ended)


def _serve(writer: Connection, deadline: Deadline, call: Callable[[], str]) -> NoReturn:
    try:
        gc.disable()  # The parent's garbage is not ours to finalise: it may hold GPU memory or temporary files.
        # The child ends by itself if its parent is killed.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(math.ceil(deadline.left) + 1)
        for handled in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(handled, signal.SIG_DFL)  # A trainer's handler would save a checkpoint from here.
        _release_descriptors(keep=writer.fileno())
        writer.send(_answer(call))
    finally:
        os._exit(0)


def _release_descriptors(keep: int) -> None:
    """The child holds none of its parent's locks, sockets or logs. Their numbers stay taken, for objects own them."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor not in (keep, null):
            with contextlib.suppress(OSError):
                os.dup2(null, descriptor)


def _end(child: int, kill: bool) -> None:
    def reap() -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)

    if kill:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
    # A child that waits on a network disk may not die soon.
    reaper = threading.Thread(target=reap, daemon=True)
    reaper.start()
    reaper.join(0.2)
