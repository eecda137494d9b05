"""Runs the first steps of a program for `loss-head compare`, and then ends all of its processes."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._common.errors import LoadError
from .._run.launch import environment, why_not_started
from .._run.recorder import VARIABLE, Record, Settings

# Once one process has stopped, the others get this long to end the same step. They may be waiting for that one.
_GRACE_SECONDS = 10.0
_QUIET_SECONDS = 30.0
_SHOWN_LINES = 30


def run_steps(name: str, command: Sequence[str], options: dict[str, Any], steps: int, started: float) -> list[Record]:
    """Returns the record of each process that has trained, by rank. No file from before `started` is replaced."""
    with tempfile.TemporaryDirectory(prefix="loss-head-") as folder, tempfile.TemporaryFile() as output:
        settings = json.dumps(Settings(folder, steps, name == "patched", os.getpid(), started))
        variables = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", **environment(options), VARIABLE: settings}
        _say(f"{name} run: starting")
        try:
            process = subprocess.Popen(
                [os.path.expanduser(command[0]), *command[1:]],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise LoadError(why_not_started(command, error)) from None
        try:
            status, records = _follow(name, process, Path(folder), steps)
        finally:
            _kill(process, f"{VARIABLE}={settings}")
        action = next((record.action for record in records if record.action), None)
        records = [record._replace(action=action) for record in records if record.losses]
        if action and not records:
            raise LoadError(f"the program was about to {action}, and had taken no optimizer step to compare")
        if status or not records:
            output.seek(0)
            lines = output.read().decode(errors="replace").splitlines()[-_SHOWN_LINES:]
            print(*lines, sep="\n", file=sys.stderr)
            what = (
                f"failed with status {status}" if status else "took no optimizer step, so there is nothing to compare"
            )
            raise LoadError(f"the program {what}{f' in the {name} run' if status else ''}")
        return records


def _say(text: str) -> None:
    print(f"loss-head: {text}", file=sys.stderr, flush=True)


def _follow(name: str, process: subprocess.Popen[bytes], folder: Path, steps: int) -> tuple[int | None, list[Record]]:
    """Returns when the program has ended or stopped. The status is None in the second case."""
    shown, stopped_at, started = 0, None, time.monotonic()
    spoke_at = started
    while True:
        status, now = process.poll(), time.monotonic()
        paths = sorted(folder.glob("*.json"), key=lambda path: int(path.stem))
        records = sorted((Record(*json.loads(path.read_text())) for path in paths), key=lambda record: record.rank)
        done = max((len(record.losses) for record in records), default=0)
        if done > shown or now - spoke_at > _QUIET_SECONDS:
            _say(f"{name} run: {done} of {steps} steps after {now - started:.0f} s")
            shown, spoke_at = done, now
        if any(record.is_stopped for record in records):
            stopped_at = stopped_at or now
            # A rank that has yet to write its first record gets a second to do so.
            if now - stopped_at > (1.0 if all(record.is_stopped for record in records) else _GRACE_SECONDS):
                return None, records
        elif status is not None:
            return status, records
        time.sleep(0.1)


def _kill(process: subprocess.Popen[bytes], marker: str) -> None:
    """Uses SIGKILL, because some programs save a checkpoint on SIGTERM.

    A launcher may start its ranks in sessions of their own, so we also look for the variable that they have inherited.
    """
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    is_left = True
    while is_left:  # The next run needs their memory and their ports.
        is_left = False
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if os.fsencode(marker) in path.read_bytes().split(b"\0"):
                    os.kill(int(path.parent.name), signal.SIGKILL)
                    is_left = True
        time.sleep(0.2)
