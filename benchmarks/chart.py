"""Draws a file that `race.py --save` or `steps.py --save` wrote. It needs no GPU."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

import command_line
import jobs
import results

PANELS = ("ce", "logprobs", "jsd")
# These are the heads of smaller models, of mixed precision and of LoRA, where the work between the GEMMs shows more.
DEFAULT_PANELS = ("ce-narrow", "ce-autocast", "logprobs-frozen-narrow")
_COLUMNS = 3
_STEP_PANELS = {"gib": "peak memory, GiB", "ms": "time, ms"}
# By the start of a contestant's name: its colour and marker.
STYLES = {
    "loss-head": ("#d55e00", "*"),
    "TRL": ("#0072b2", "o"),
    "Liger": ("#009e73", "s"),
    "torch.compile": ("#cc79a7", "D"),
    "eager torch": ("#666666", "^"),
}


def _draw_job(axes: Any, job: jobs.Job, entries: list[results.Entry]) -> None:
    axes.axhline(1, color="#999999", linestyle="--", linewidth=1)
    for family, (colour, marker) in STYLES.items():
        own = [entry for entry in entries if entry.name.partition(",")[0] == family]
        size = 260 if family == "loss-head" else 45
        axes.scatter([e.gib for e in own], [e.of_floor for e in own], size, colour, marker=marker, zorder=3)
    axes.set_title(f"{job.title}\n{job.tokens} x {job.width} x {job.vocab}", fontsize=10)
    axes.set(xlabel="peak GiB above the inputs", xlim=(0, None), ylim=(0.85, None))
    axes.spines[["top", "right"]].set_visible(False)


def draw(saved: dict[str, Any], out: Path) -> None:
    figure = (_steps_figure if any("stock_ms" in row for row in saved["rows"]) else _race_figure)(saved)
    with matplotlib.rc_context({"svg.hashsalt": "loss-head", "svg.fonttype": "none"}):
        figure.savefig(out, metadata={"Date": None} if out.suffix == ".svg" else None)


def _steps_figure(saved: dict[str, Any]) -> Figure:
    steps = [results.Step(**row) for row in saved["rows"]]
    figure, places = Figure(figsize=(10, 1.1 + 0.5 * len(steps)), layout="constrained"), range(len(steps))
    for axes, (unit, title) in zip(figure.subplots(1, 2, sharey=True), _STEP_PANELS.items()):
        for side, shift, colour in (("stock", -0.2, "#999999"), ("patched", 0.2, STYLES["loss-head"][0])):
            sizes, label = [getattr(step, f"{side}_{unit}") for step in steps], side.replace("patched", "loss-head")
            axes.bar_label(axes.barh([y + shift for y in places], sizes, 0.4, color=colour, label=label), fmt=" %.0f")
        axes.set(title=title, yticks=places, yticklabels=[step.title for step in steps], xticks=[])
        axes.set_ylim(len(steps) - 0.5, -0.5)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    title = f"One training step of a Qwen3-0.6B-shaped model. {saved['card']}"
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False, title=title)
    return figure


def _race_figure(saved: dict[str, Any]) -> Figure:
    entries = [results.Entry(**row) for row in saved["rows"]]
    if not (shown := [name for name in (*PANELS, *DEFAULT_PANELS) if any(entry.job == name for entry in entries)]):
        raise ValueError(f"the results have none of the jobs {', '.join((*PANELS, *DEFAULT_PANELS))}")
    rows = math.ceil(len(shown) / _COLUMNS)
    figure = Figure(figsize=(10, 0.9 + 2.4 * rows), layout="constrained")
    for place, name in enumerate(shown):
        axes = figure.add_subplot(rows, min(len(shown), _COLUMNS), place + 1)
        _draw_job(axes, jobs.JOBS[name], [entry for entry in entries if entry.job == name])
        axes.set_ylabel("" if place % _COLUMNS else "time / cuBLAS GEMMs alone")
    keys = [
        Line2D([], [], color=c, marker=m, linestyle="", markersize=13 if m == "*" else 7) for c, m in STYLES.values()
    ]
    title = f"Forward and backward in bf16; lower is faster. {results.describe(saved)}"
    figure.legend(
        keys, list(STYLES), loc="outside lower center", ncols=len(keys), frameon=False, title=title, title_fontsize=9
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=command_line.input_file)
    parser.add_argument("out", type=command_line.output_file, help="an SVG or PNG file")
    arguments = parser.parse_args()
    try:
        draw(results.load(arguments.results), arguments.out)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
