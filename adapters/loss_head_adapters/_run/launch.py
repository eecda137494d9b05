"""Replaces this process with the program, in an environment that its child processes inherit."""

from __future__ import annotations

import itertools
import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._common.errors import LoadError
from .libraries import LIBRARIES

_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def environment(options: dict[str, Any]) -> dict[str, str]:
    """Returns the variables under which each Python process patches with `options`, the keywords of every adapter."""
    if os.pathsep in _STARTUP:
        raise LoadError(f"PYTHONPATH cannot name {_STARTUP}. Install loss-head in a folder without {os.pathsep!r}")
    given = os.environ.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry != _STARTUP] if given else []
    request = {"modules": sorted({library.module for library in LIBRARIES}), "options": options}
    return {**os.environ, "PYTHONPATH": os.pathsep.join([_STARTUP, *others]), "LOSS_HEAD_RUN": json.dumps(request)}


def execute(command: Sequence[str], variables: dict[str, str]) -> int:
    """Returns only if the program cannot start, with the status that a shell would give."""
    _require_startup_file(command)
    program = os.path.expanduser(command[0])
    # Python ignores these two signals at its start, and the program would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(program, [program, *command[1:]], variables)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        status, why = (127, _missing(program)) if isinstance(error, FileNotFoundError) else (126, error.strerror)
        print(f"loss-head: cannot run {command[0]}: {why}", file=sys.stderr)
        return status


def _require_startup_file(command: Sequence[str]) -> None:
    """Refuses a Python that would run the whole program unpatched, and so could not even say so."""
    if re.fullmatch(r"python[\d.]*", os.path.basename(command[0])):
        for word in itertools.takewhile(lambda word: re.fullmatch(r"-[bBdEiIOPqsSuv]+", word), command[1:]):
            if flag := re.search("[EIS]", word):
                raise ValueError(f"-{flag[0]} makes Python ignore the file that patches it. Leave that flag out")


def _missing(program: str) -> str:
    """The system gives the same error for a missing program and for a script whose interpreter is missing."""
    if shutil.which(program) is not None:
        return "the interpreter on its first line does not exist"
    if program.endswith(".py") and os.path.isfile(program):
        return f"command not found. For a Python script, write: python {program}"
    return "command not found"
