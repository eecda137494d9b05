"""Races loss-head against the GEMM floor and its peers: time, peak memory and error against FP64."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import torch

import answers
import command_line
import jobs
import providers
import results
import timing


def _entries(job: jobs.Job, inputs: jobs.Inputs, names: list[str]) -> jobs.Entries:
    entries: jobs.Entries = {}
    for name in names:
        if name not in providers.GENERAL and (job.tempered or job.top_k or job.rank or job.tail or job.is_mixture):
            continue
        try:
            entries |= providers.PROVIDERS[name](job, inputs)
        except ImportError as error:
            print(f"  {name}: skipped, {error}")
    return entries


def race(name: str, job: jobs.Job, provider_names: list[str], rounds: int) -> list[results.Entry]:
    torch.compiler.reset()
    inputs = jobs.make_inputs(job, torch.device("cuda"))
    sizes = (*inputs.rows.shape, *(() if inputs.weight is None else inputs.weight.shape[:1]))
    print(f"\n{name}: {job.title}, {' x '.join(map(str, sizes))}", flush=True)
    exact = answers.exact_answer(job, inputs)
    floor_name, floor_step = jobs.floor(inputs)
    floor_step()

    steps: dict[str, timing.Step] = {floor_name: floor_step}
    details: dict[str, Any] = {floor_name: ()}
    for entry, forward in _entries(job, inputs, provider_names).items():
        step = functools.partial(providers.run, forward, job, inputs)
        try:
            answer = step()
            errors = () if entry == providers.WITHOUT_IDS else answers.errors(job, answer, exact)
            del answer
            details[entry], steps[entry] = (timing.peak_gib(step), *errors), step
        except Exception as error:
            if entry.startswith("loss-head"):
                raise
            print(f"  {entry}: failed, {type(error).__name__}: {str(error).partition(chr(10))[0][:240]}")
    del exact

    times = timing.median_ms(steps, rounds)
    rows = [results.Entry(name, entry, ms, ms / times[floor_name], *details[entry]) for entry, ms in times.items()]
    print(f"  {'':30}{'ms':>9}{'x floor':>9}{'GiB':>9}{'error':>10}{'gradient':>10}")
    for row in rows:
        cells = zip(row[2:], ("9.2f", "9.3f", "9.2f", "10.1e", "10.2%"))
        print(
            f"  {row.name:30}" + "".join(format(value, form) for value, form in cells if value is not None), flush=True
        )
    return rows


def take_pointers(family: str) -> None:
    """Makes a Hopper card take the tile that it has for heads without descriptors, or Ampere's."""
    from loss_head._triton import tiles

    tiles._PROJECTION_TILES["pointers"] = (tiles.HOPPER_POINTERS if family == "hopper" else tiles.AMPERE,) * 2
    processor = tiles.processor(torch.device("cuda"))._replace(family="pointers")
    tiles.processor = lambda device: processor  # type: ignore[assignment]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_providers = [name for name in providers.PROVIDERS if name != "loss-head-torch"]
    parser.add_argument("--jobs", nargs="+", choices=jobs.JOBS, metavar="JOB", help=f"any of: {', '.join(jobs.JOBS)}")
    parser.add_argument("--providers", nargs="+", choices=providers.PROVIDERS, default=default_providers)
    parser.add_argument(
        "--head", type=command_line.input_file, help="race on a file from examples/quickstart.py --save-head"
    )
    parser.add_argument(
        "--pointers", choices=("hopper", "ampere"), help="load by pointers, with this family's tile, on a Hopper card"
    )
    parser.add_argument("--rounds", type=int, default=7, help="the median is over this many turns (default: 7)")
    parser.add_argument(
        "--save", type=command_line.output_file, help="a JSON file for the results, which chart.py can draw"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    command_line.require_gpu(parser)
    if arguments.pointers:
        take_pointers(arguments.pointers)

    chosen = {name: jobs.JOBS[name] for name in arguments.jobs or (() if arguments.head else jobs.JOBS)}
    if arguments.head:
        chosen["head-logprobs"] = jobs.Job(arguments.head.name, "logprobs", file=arguments.head)
        chosen["head-ce"] = jobs.Job(arguments.head.name, "cross_entropy", file=arguments.head)
    print(f"{results.describe(results.setting())}, bf16")
    print("error: of the worst logprob, or of the mean loss")
    print("gradient: the worse of dX and dW; in norm, or for a divergence the largest error over the largest entry")
    rows = []
    for name, job in chosen.items():
        rows += race(name, job, arguments.providers, arguments.rounds)
        if arguments.save:
            results.save(arguments.save, rows)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
