"""The seconds that a patch and the first three steps take, on an empty Triton cache and on a full one.

Each figure comes from a new process, which has imported its libraries and built its trainer before the clock starts.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import command_line

JOBS = ("trainer", "sft")
_SIZES = argparse.Namespace(batch_size=8, length=1024, layers=2, width=1024, steps=1)


def first_steps(name: str, is_patched: bool, cache: str) -> float:
    os.environ["TRITON_CACHE_DIR"] = cache
    import datasets
    import torch
    import transformers

    import steps

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        trainer = steps.new_trainer(steps.JOBS[name], _SIZES, folder)
        trainer.args.max_steps = 3
        trainer.remove_callback(transformers.PrinterCallback)
        torch.cuda.synchronize()
        started = time.perf_counter()
        if is_patched:
            steps.patch_for(steps.JOBS[name], trainer, strict=True)
        trainer.train()
        torch.cuda.synchronize()
        return time.perf_counter() - started


def in_new_process(name: str, is_patched: bool, cache: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(first_steps, name, is_patched, cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--patched-only", action="store_true", help="leave out the stock trainers")
    options = parser.parse_args()
    command_line.require_gpu(parser)

    print("| job | head | empty cache, s | full cache, s |\n" + "| --- " * 4 + "|")
    for name in options.jobs:
        for is_patched in (True,) if options.patched_only else (False, True):
            with tempfile.TemporaryDirectory() as cache:
                empty, full = (in_new_process(name, is_patched, cache) for _ in range(2))
            print(f"| {name} | {'patched' if is_patched else 'stock'} | {empty:.1f} | {full:.1f} |", flush=True)


if __name__ == "__main__":
    main()
