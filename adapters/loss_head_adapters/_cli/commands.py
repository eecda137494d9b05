"""The `loss-head` command. It exits with 1 for a fault that it found, and with 2 for bad arguments."""

from __future__ import annotations

import argparse
import ast
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .. import _run
from .._common.arguments import check_count, check_folder, check_fraction
from .._common.device import expects_triton, is_interpreted, why_no_gpu
from .._common.errors import LoadError
from .._common.functions import FUNCTIONS
from .._loading import snapshot as snapshots
from .._loading.download import Timeout
from .._loading.hub import repo_files
from .._loading.load import (
    Request,
    check_repo_id,
    check_revision,
    check_timeout,
    check_version,
    load,
    repo_or_default,
    snapshot_folder,
)
from .._loading.loaded import Loaded
from . import doctor
from .compare import compare

_FAST = {"grad_tolerance": 0.003, "grad_samples": 3000, "memory_budget": "auto"}
_DTYPES = ("bfloat16", "float16", "float32")
# A single letter is a binary unit, as it is for Docker and Slurm.
_UNITS = {"": 1, "b": 1} | {
    f"{letter}{ending}": (1000 if ending == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", start=1)
    for ending in ("", "i", "ib", "b")
}


def _source(arguments: argparse.Namespace) -> tuple[str | None, int, str | None, Timeout]:
    repo_id, revision = check_repo_id("--repo-id", arguments.repo_id), check_revision(arguments.revision)
    return repo_id, check_version(arguments.version), revision, check_timeout(arguments.timeout)


def _make_snapshot(arguments: argparse.Namespace) -> int:
    repo_id, version, revision, timeout = _source(arguments)
    if repo_id is None and revision is not None:
        raise ValueError("--revision needs --repo-id")
    folder = check_folder("DIR", arguments.folder)
    snapshots.require_vacant(folder)
    origin, files = repo_files(repo_id, version, revision, timeout) if repo_id else snapshots.bundled_files(version)
    snapshots.write_snapshot(folder, origin, files)
    print(f"Wrote {folder}: {origin}.\nJobs use it with LOSS_HEAD_SNAPSHOT={folder}")
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    folder = snapshot_folder("DIR", arguments.folder)
    if folder is None:
        raise ValueError("name a snapshot's folder, or set LOSS_HEAD_SNAPSHOT")
    print(f"{folder} is intact: {snapshots.verify_snapshot(folder, arguments.version)}.")
    return 0


def _loader(arguments: argparse.Namespace) -> Callable[..., Loaded]:
    repo_id, version, revision, timeout = _source(arguments)
    snapshot = snapshot_folder("--snapshot", arguments.snapshot)
    return partial(load, repo_id, version=version, revision=revision, snapshot=snapshot, timeout=timeout)


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    if (name, value) == ("temperature", "tensor"):
        return name, torch.ones(())
    if name == "memory_budget" and value != "None":
        return name, _budget(value)
    if value in _DTYPES:
        return name, getattr(torch, value)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, float(value) if value == "inf" else value


def _timeout(text: str) -> Timeout:
    try:
        return "auto" if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected seconds or auto, got {text!r}") from None


def _warm_up(arguments: argparse.Namespace) -> int:
    sizes = (arguments.hidden_size, arguments.vocab_size)
    options = dict(arguments.option) | ({"functions": arguments.functions} if arguments.functions else {})
    if None in sizes and (sizes != (None, None) or options or arguments.dtype):
        raise ValueError("a model needs both --hidden-size and --vocab-size")
    if not is_interpreted() and (why := why_no_gpu()):
        raise LoadError(f"nothing was compiled, because torch can use no GPU here ({why})")
    if not expects_triton():
        raise LoadError("there is no GPU here, so nothing was compiled. Run this on the kind of GPU that the job uses")
    if arguments.cache_dir is not None:
        cache = check_folder("--cache-dir", arguments.cache_dir)
        cache.mkdir(parents=True, exist_ok=True)
        os.environ["TRITON_CACHE_DIR"] = str(cache)
    started = time.perf_counter()
    loaded = _loader(arguments)(strict=True)
    loaded._check_defaults()
    print(f"Loaded and checked {loaded.revision} ({loaded.source}) in {time.perf_counter() - started:.1f} s.")
    if None not in sizes:
        started = time.perf_counter()
        dtype = getattr(torch, arguments.dtype or "bfloat16")
        loaded.warm_up(arguments.hidden_size, arguments.vocab_size, dtype, **options)
        print(f"Warmed up the model's calls in {time.perf_counter() - started:.1f} s.")
    print("The interpreter compiles nothing." if is_interpreted() else f"Triton's cache is {doctor.triton_cache()}")
    return 0


def _diagnose(arguments: argparse.Namespace) -> int:
    report = doctor.diagnose(_loader(arguments))
    print(json.dumps(report, indent=2) if arguments.json else doctor.as_text(report))
    return 1 if report["problems"] else 0


def _budget(text: str) -> float | str:
    plain = text.strip().lower()
    if plain in ("auto", "inf"):
        return "auto" if plain == "auto" else math.inf
    size = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) *([a-z]*)", plain.replace("_", ""), re.ASCII)
    if size is None or size[2] not in _UNITS:
        raise argparse.ArgumentTypeError(f"expected a size such as 512MiB or 2GB, inf or auto, got {text!r}")
    # So few bytes are no useful budget, and the user has most likely left out the unit.
    if not size[2] and 0 < float(size[1]) < _UNITS["mb"]:
        raise argparse.ArgumentTypeError(f"add a unit, as in {size[1]}GiB, {size[1]}MiB or {size[1]}B")
    return float(size[1]) * _UNITS[size[2]]


def _head(text: str) -> str:
    """Takes an attribute's name, or a path such as `model.output.0.weight` whose last name that is."""
    names = [name for name in text.strip().removesuffix(".weight").split(".") if not name.isdecimal()]
    if not names or not all(name.isidentifier() for name in names):
        raise argparse.ArgumentTypeError(f"expected the name of an attribute, such as lm_head, got {text!r}")
    return names[-1]


def _run_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if not arguments.command or not arguments.command[0]:
        raise ValueError(f"name the command to run, as in: {arguments.parser.prog} -- python train.py")
    repo_id, version, revision, timeout = _source(arguments)
    repo_id = repo_or_default("--repo-id", repo_id)
    snapshot = snapshot_folder("--snapshot", arguments.snapshot)
    request = Request(repo_id, version, revision, snapshot, timeout)
    request.check()  # The program may work for minutes before it loads the kernels.
    flags = {"warm_up": arguments.warm_up, "strict": arguments.strict, "memory_budget": arguments.memory_budget}
    flags["head"] = arguments.head
    if arguments.grad_samples is not None:
        flags["grad_samples"] = check_count("--grad-samples", arguments.grad_samples, 1)
    if arguments.grad_tolerance is not None:
        flags["grad_tolerance"] = check_fraction("--grad-tolerance", arguments.grad_tolerance)
    flags |= {name: value for name, value in _FAST.items() if arguments.fast and flags.get(name) is None}
    return request._asdict() | flags | {"snapshot": snapshot and str(snapshot)}


def _run_program(arguments: argparse.Namespace) -> int:
    return _run.execute(arguments.command, _run.environment(_run_options(arguments)))


def _compare(arguments: argparse.Namespace) -> int:
    options, steps = _run_options(arguments), check_count("--steps", arguments.steps, 1)
    return compare(arguments.command, options, steps, arguments.json)


def _parser() -> argparse.ArgumentParser:
    purpose = "Runs a program with loss-head's kernels, and pins, checks and warms them up."
    parser = argparse.ArgumentParser(prog="loss-head", description=purpose)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run, parser=added)
        return added

    run = command("run", _run_program, "run an unedited program with its trainers patched, in child processes too")
    compare = command("compare", _compare, "run a program's first steps stock and patched, and compare the two")
    snapshot = command("snapshot", _make_snapshot, "write the kernels to a folder, for use with no network")
    verify = command("verify", _verify, "check a snapshot against its digests")
    warmup = command("warmup", _warm_up, "compile the kernels into Triton's cache, on this machine's GPU")
    doctor = command("doctor", _diagnose, "report what a job here would load, and check it")

    snapshot.add_argument("folder", metavar="DIR", help="a new or empty folder")
    verify.add_argument("folder", nargs="?", metavar="DIR", help="default: LOSS_HEAD_SNAPSHOT")
    verify.add_argument("--version", type=int, help="the API version that it must have")
    for loading in (run, compare, snapshot, warmup, doctor):
        repo, timeout = ("the installed copy", 120) if loading is snapshot else ("LOSS_HEAD_REPO", "auto")
        loading.add_argument("--repo-id", metavar="ORG/NAME", help=f"a Hub repository (default: {repo})")
        loading.add_argument("--version", type=int, default=1, help="the kernels' API version (default: 1)")
        loading.add_argument("--revision", help="a commit, branch or tag, instead of that version's latest commit")
        loading.add_argument("--timeout", type=_timeout, default=timeout, help=f"seconds, or auto (default: {timeout})")
    for loading in (run, compare, warmup, doctor):
        loading.add_argument("--snapshot", metavar="DIR", help="default: LOSS_HEAD_SNAPSHOT")

    compare.add_argument("--steps", type=int, default=5, metavar="N", help="optimizer steps of each run (default: 5)")
    compare.add_argument("--json", action="store_true", help="end with a line of JSON")
    for running in (run, compare):
        running.usage, add = "%(prog)s [options] -- COMMAND...", running.add_argument
        add("--fast", action="store_true", help="--grad-tolerance 0.003 --grad-samples 3000 --memory-budget auto")
        add("--memory-budget", type=_budget, metavar="SIZE", help="scratch for each call: 2GiB, inf or auto")
        add("--grad-tolerance", type=float, metavar="ERROR", help="leave confident tokens out of backward; try 0.003")
        add("--grad-samples", type=int, metavar="N", help="sample the hidden states' gradient; try 3000")
        add("--head", type=_head, metavar="NAME", help="the attribute that holds the head (default: lm_head)")
        add("--strict", action="store_true", help="fail if the kernels or the model's own loss fall back")
        add("--no-warm-up", dest="warm_up", action="store_false", help="skip the check of each first call")
        add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")

    warmup.add_argument("--cache-dir", metavar="DIR", help="default: TRITON_CACHE_DIR, or Triton's own")
    model = warmup.add_argument_group("a model", "without one, only the kernels of default calls in bf16 are compiled")
    model.add_argument("--hidden-size", type=int)
    model.add_argument("--vocab-size", type=int)
    model.add_argument("--dtype", choices=_DTYPES, help="default: bfloat16")
    model.add_argument(
        "--functions",
        nargs="+",
        choices=FUNCTIONS,
        metavar="NAME",
        help=f"any of {', '.join(FUNCTIONS)} (default: all)",
    )
    model.add_argument(
        *("--option", "-o"),
        type=_option,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any other keyword of warm_up(), such as softcap=30 or frozen=True",
    )
    doctor.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] not in (["run"], ["compare"]):
        return _parser().parse_args(words)
    # Releases of argparse differ in which `--` they drop, and the program must get each of its own.
    end = words.index("--") if "--" in words else len(words)
    arguments = _parser().parse_args(words[:end])
    if outer := _run.enclosing_options():
        # A `run` inside another takes the outer one's options as its defaults, unless it names other kernels.
        if arguments.repo_id is not None or arguments.snapshot is not None:
            outer |= dict.fromkeys(("repo_id", "snapshot", "revision"))
        arguments.parser.set_defaults(**outer)
        arguments = arguments.parser.parse_args(words[1:end])
    arguments.command += words[end:] if arguments.command else words[end + 1 :]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return int(arguments.run(arguments))
    except (ValueError, TypeError) as error:
        arguments.parser.error(str(error))
    except (LoadError, OSError, torch.OutOfMemoryError) as error:
        print(f"loss-head: {error}", file=sys.stderr)
    return 1
