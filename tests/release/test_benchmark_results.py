"""The committed figures, and what reads them."""

import argparse
from pathlib import Path

import pytest

import command_line
import results
import sweep

ROOT = Path(__file__).resolve().parents[2]


def point(tokens, ms, trl_ms=1e3, gib=1.0, head="gpt2"):
    return results.Point(head, "bfloat16", "logprobs", tokens, ms, trl_ms, gib, trl_gib=1.0, allowed_gib=1.4)


@pytest.mark.parametrize(
    ("points", "found"),
    [
        ([point(100, 1.0), point(1000, 10.9), point(1000, 20.0, head="gemma")], []),
        ([point(100, 1.0), point(1000, 11.2)], ["11.2 times the time of 100 tokens"]),
        ([point(100, 3.0, trl_ms=2.0)], ["1.50 of TRL's time"]),
        ([point(100, 1.0, gib=1.45)], ["1.45 GiB; TRL takes 1.00, 1.40 is allowed"]),
    ],
)
def test_the_sweep_names_each_cliff(points, found):
    assert [cliff.partition(": ")[2] for cliff in sweep.cliffs(points)] == found


def test_a_file_for_the_results_is_checked_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command_line.output_file("~/race.json") == tmp_path / "race.json"
    (tmp_path / "loop").symlink_to("loop")
    for path in ("~", "", "~/loop", "~/loop/race.json", "~/missing/race.json"):
        with pytest.raises(argparse.ArgumentTypeError):
            command_line.output_file(path)


def test_the_readme_and_the_chart_show_the_committed_results(tmp_path):
    chart = pytest.importorskip("chart", exc_type=ImportError)
    saved = results.load(ROOT / "benchmarks/figures/race.json")
    chart.draw(saved, tmp_path / "chart.svg")
    for drawing in (tmp_path / "chart.svg", ROOT / "docs/chart.svg"):
        assert results.describe(saved) in drawing.read_text()
    steps = results.load(ROOT / "benchmarks/figures/steps.json")
    chart.draw(steps, tmp_path / "steps.svg")
    for drawing in (tmp_path / "steps.svg", ROOT / "docs/steps.svg"):
        assert all(f" {row['stock_gib']:.0f}</text>" in drawing.read_text() for row in steps["rows"])
    readme = (ROOT / "README.md").read_text()
    for job in chart.PANELS:
        times = [
            min(row["of_floor"] for row in saved["rows"] if row["job"] == job and row["name"].startswith(family))
            for family in ("loss-head", "TRL", "Liger", "torch.compile")
        ]
        assert "| **{:.2f}** | {:.2f} | {:.2f} | {:.2f} |".format(*times) in readme
    of_floor = {(row["job"], row["name"]): row["of_floor"] for row in saved["rows"]}
    for job in chart.DEFAULT_PANELS:
        times = [of_floor[job, name] for name in ("loss-head", "TRL", "eager torch")]
        assert "| **{:.2f}** | {:.2f} | {:.2f} |".format(*times) in readme
