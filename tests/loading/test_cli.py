"""`loss-head doctor` and `warmup`. test_snapshots.py and test_run.py have the other commands."""

import importlib.util
import json
import sysconfig

import pytest
import torch

from harness import DEVICE
from loss_head_adapters import Loaded
from loss_head_adapters._cli import main
from loss_head_adapters._common import device as _device
from processes import run

triton = pytest.importorskip("triton")


@pytest.fixture
def cpu_alone(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(_device, "device_type", lambda: "cpu")


def test_doctor_on_a_sound_machine(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["triton"].startswith(triton.__version__)
    assert report["device"].startswith(DEVICE.type)
    assert [report[name] for name in ("source", "backend", "self_check")] == ["bundled", "triton", "passed"]
    assert report["problems"] == []


@pytest.mark.usefixtures("cpu_alone")
def test_doctor_lists_the_installed_trainers(monkeypatch, capsys):
    trl, transformers = pytest.importorskip("trl"), pytest.importorskip("transformers")
    assert main(["doctor", "--json"]) == 0
    trainers = json.loads(capsys.readouterr().out)["trainers"]
    assert trainers["trl"] == {"version": trl.__version__, "served": True, "adapter": "patch_trl", "reason": None}
    assert ("megatron-core" in trainers) == (importlib.util.find_spec("megatron") is not None)

    monkeypatch.delattr("trl.trainer.utils._ChunkedLogProbFunction")
    assert main(["doctor"]) == 0
    rows = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert rows["transformers"] == f"{transformers.__version__}, served by patch_transformers"
    assert rows["trl"].startswith(f"{trl.__version__}, served by patch_trl, but the fused head")
    assert "_ChunkedLogProbFunction" in rows["trl"]


def test_doctor_names_what_triton_lacks(monkeypatch, tmp_path, capsys):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("loss_head._triton.score_logits", no_compiler)
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    assert main(["doctor"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"backend torch", "self check failed", "c compiler not found", "python headers not found"} < set(lines)
    problems = [line for line in lines if line.startswith("problem")]
    assert all(part in line for part, line in zip(("Failed to find C", "set CC", "Python.h"), problems, strict=True))


@pytest.mark.usefixtures("cpu_alone")
def test_doctor_checks_the_torch_backend_too(monkeypatch, capsys):
    assert main(["doctor"]) == 0
    monkeypatch.setattr("loss_head._api.linear_cross_entropy.given_divisor", lambda *_: 47)
    assert main(["doctor"]) == 1
    assert "the torch backend is off FP64" in capsys.readouterr().out


def test_doctor_reports_a_source_that_does_not_load(tmp_path, capsys):
    assert main(["doctor", "--json", "--snapshot", str(tmp_path)]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["source"], report["self_check"]) == (None, "not run")
    assert "snapshot.json is missing" in report["problems"][0]


def test_warmup_passes_on_a_model(monkeypatch, tmp_path, capsys):
    calls = []
    monkeypatch.setenv("TRITON_CACHE_DIR", "restored afterwards")
    monkeypatch.setattr(Loaded, "warm_up", lambda _, *args, **options: calls.append((args, options)))
    model = "--hidden-size 64 --vocab-size 999 --dtype float16 --functions linear_jsd -o softcap=30 -o frozen=True"
    options = "-o teacher_dtype=float32 -o reduction=sum -o memory_budget=inf"
    assert main(["warmup", "--cache-dir", str(tmp_path), *model.split(), *options.split()]) == 0
    expected = {"functions": ["linear_jsd"], "softcap": 30, "frozen": True, "teacher_dtype": torch.float32}
    assert calls == [((64, 999, torch.float16), expected | {"reduction": "sum", "memory_budget": float("inf")})]
    assert triton.knobs.cache.dir == str(tmp_path)


@pytest.mark.usefixtures("cpu_alone")
def test_warmup_fails_where_it_can_fill_no_cache(capsys):
    assert main(["warmup"]) == 1
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "COMMAND"),
        ("verify", "set LOSS_HEAD_SNAPSHOT"),
        ("snapshot x --revision main", "--revision needs --repo-id"),
        ("snapshot x --repo-id nobody", "--repo-id must name a Hub repository"),
        ("warmup --hidden-size 64", "both --hidden-size and --vocab-size"),
        ("doctor --timeout 0", "timeout must be over 0"),
        ("warmup -o memory_budget=2", "add a unit"),
        ("warmup -o softcap", "expected NAME=VALUE"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_warmup_fills_the_cache_that_a_snapshots_job_reads(tmp_path):
    def cached():
        return {path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".cubin", ".hsaco", ".spv")}

    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    variables = {"LOSS_HEAD_SNAPSHOT": tmp_path / "pinned"}
    run(
        "from loss_head_adapters._cli import main\nassert main(['warmup', '--cache-dir=cache']) == 0",
        tmp_path,
        **variables,
    )
    filled = cached()
    assert filled
    job = "report(warm_up=True)\nloaded._check_defaults()"
    outcome = json.loads(run(job, tmp_path, TRITON_CACHE_DIR=tmp_path / "cache", **variables))
    assert (outcome["source"], outcome["backend"], cached()) == ("snapshot", "triton", filled)
