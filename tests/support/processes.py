"""Runs code as a user's program would run: in a process of its own, which must exit cleanly."""

import json
import os
import re
import subprocess
import sys
import threading

from build_variants import ROOT
from hub import closed_port

SUPPORT = ROOT / "tests" / "support"
RUN = [sys.executable, "-m", "loss_head_adapters", "run"]
# No test measures time. This limit only turns a process that would never end into a failure.
HANG_SECONDS = 900
PRELUDE = """
import gc, json, sys, warnings
import torch
gc.freeze()  # The process would spend a fifth of its time collecting torch's objects as it exits.
device = "cuda" if torch.cuda.is_available() else "cpu"
hidden, weight = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (5, 40))
labels = torch.arange(5, device=device)

def check(function, **options):
    expected = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, labels)
    loss = function(hidden, weight, labels, **options).loss
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight))

def report(*args, **options):
    global loaded
    import loss_head_adapters
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loaded = loss_head_adapters.load(*args, **{"warm_up": False, "timeout": float("inf"), **options})
            outcome = {"source": loaded.source, "revision": loaded.revision, "backend": loaded.backend}
        except loss_head_adapters.LoadError as error:
            outcome = {"error": str(error)}
    print(json.dumps(outcome | {"warnings": [str(warning.message) for warning in caught]}), flush=True)
"""
STATEMENT_LOOP = """
import loss_head_adapters
print("ready", flush=True)
for line in sys.stdin:
    exec(json.loads(line))
"""


def environment(folder, **variables):
    """No Hub but the one that a test names, and no cache but the one in `folder`. None unsets a variable."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "LOSS_HEAD_"))}
    own = {
        "HF_ENDPOINT": closed_port(),
        "HF_HOME": folder / "hf",
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT / "torch-ext"), str(ROOT / "adapters"), os.environ.get("PYTHONPATH", "")]
        ),
        "NO_PROXY": "127.0.0.1",
        **dict.fromkeys(("KERNELS_CACHE", "LOCAL_KERNELS")),
    }
    return {name: str(value) for name, value in (inherited | own | variables).items() if value is not None}


def reports(errors):
    """Returns loss-head's lines of stderr, without those of progress, which come only on a slow machine."""
    return [line for line in errors.splitlines() if re.search(r"loss-head(?! is (compiling|fetching))[: ]", line)]


def start(code, folder, **variables):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, cwd=folder, env=environment(folder, **variables), text=True, **pipes)


def finish(process):
    try:
        output, errors = process.communicate(timeout=HANG_SECONDS)
    finally:
        process.kill()
    assert process.returncode == 0, errors[-4000:]
    assert "Traceback" not in errors, errors[-4000:]
    return output


def run(code, folder, **variables):
    return finish(start(code, folder, **variables))


class Program:
    """A process that runs one statement at a time, so that a test can change the Hub between them."""

    def __init__(self, folder, setup="", **variables):
        self.process, self.ready = start(setup + STATEMENT_LOOP, folder, **variables), False

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure is None:
            finish(self.process)
        self.process.kill()

    def line(self, stream="stdout"):
        watchdog = threading.Timer(HANG_SECONDS, self.process.kill)
        watchdog.start()
        try:
            line = getattr(self.process, stream).readline()
        finally:
            watchdog.cancel()
        assert line, self.process.stderr.read()[-4000:]
        return line

    def wait_until_ready(self):
        self.ready = self.ready or self.line() == "ready\n"

    def send(self, code):
        self.wait_until_ready()
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def run(self, code):
        self.send(f"{code}\nprint(flush=True)")
        return self.line().strip()

    def begin_load(self, *args, **options):
        self.send(f"report(*{args!r}, **{options!r})")

    def outcome(self):
        return json.loads(self.line())

    def load(self, *args, **options):
        self.begin_load(*args, **options)
        return self.outcome()
