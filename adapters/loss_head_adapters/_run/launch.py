"""Replaces this process with the program, in an environment that its child processes inherit."""

from __future__ import annotations

import contextlib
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
from .libraries import HOOKS
from .saving import SAVERS

_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def enclosing_options() -> dict[str, Any]:
    """Returns the options of the `loss-head run` that has started this process, if one has."""
    request = os.environ.get("LOSS_HEAD_RUN")
    return json.loads(request)["options"] if request else {}


def environment(options: dict[str, Any]) -> dict[str, str]:
    """Returns the variables under which each Python process patches with `options`, the keywords of every adapter."""
    if os.pathsep in _STARTUP:
        raise LoadError(f"PYTHONPATH cannot name {_STARTUP}. Install loss-head in a folder without {os.pathsep!r}")
    given = os.environ.get("PYTHONPATH")
    others = [entry for entry in given.split(os.pathsep) if entry != _STARTUP] if given else []
    request = {"modules": sorted({*dict(HOOKS), *SAVERS}), "options": options}
    return {**os.environ, "PYTHONPATH": os.pathsep.join([_STARTUP, *others]), "LOSS_HEAD_RUN": json.dumps(request)}


def execute(command: Sequence[str], variables: dict[str, str]) -> int:
    """Returns only if the program cannot start, with the status that a shell would give."""
    require_startup_file(command)
    program = os.path.expanduser(command[0])
    # Python ignores these two signals at its start, and the program would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(program, [program, *command[1:]], variables)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        print(f"loss-head: {why_not_started(command, error)}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def why_not_started(command: Sequence[str], error: OSError) -> str:
    why = _missing(os.path.expanduser(command[0])) if isinstance(error, FileNotFoundError) else error.strerror
    return f"cannot run {command[0]}: {why}"


def require_startup_file(command: Sequence[str]) -> None:
    """Refuses a Python that would run the whole program unpatched, and so could not even say so."""
    if flag := _isolating_flag(command):
        raise ValueError(f"-{flag} makes Python ignore the file that patches it. Leave that flag out")
    script = shutil.which(os.path.expanduser(command[0]))
    if script is not None and (flag := _isolating_flag(_interpreter(script))):
        # This is no error, because the script may be a launcher such as Poetry, whose child processes are patched.
        why = f"its first line gives Python -{flag}. To patch it, start it as: python {script}"
        print(f"loss-head: only the child processes of {command[0]} are patched, because {why}", file=sys.stderr)


def _interpreter(script: str) -> list[str]:
    """Returns the command on the script's `#!` line, if it has one."""
    with contextlib.suppress(OSError), open(script, "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline()).split()
    return []


def _isolating_flag(command: Sequence[str]) -> str | None:
    """Returns "E", "I" or "S" if the command gives Python that flag, also behind a launcher such as `env` or `srun`."""
    words = iter(command)
    for word in words:
        if word.endswith(".py"):
            return None  # What follows is the script's own arguments.
        if re.fullmatch(r"python[\d.]*t?", os.path.basename(word)):
            break
    for word in words:
        # Flags can share a word, which ends with the first one that takes a value: -uIc CODE, or -IWignore.
        option = re.fullmatch(r"-([bBdEiIOPqRsSuvx]*)([cmWX]?)(.*)", word, re.DOTALL)
        if option is None or word in ("-", "--"):
            break
        flags, with_value, value = option.groups()
        if found := re.search("[EIS]", flags):
            return found[0]
        if with_value in ("c", "m"):
            break
        if (with_value and not value) or word == "--check-hash-based-pycs":
            next(words, None)
    return None


def _missing(program: str) -> str:
    """The system gives the same error for a missing program and for a script whose interpreter is missing."""
    if shutil.which(program) is not None:
        return "the interpreter on its first line does not exist"
    if program.endswith(".py") and os.path.isfile(program):
        return f"command not found. For a Python script, write: python {program}"
    return "command not found"
