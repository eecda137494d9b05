"""Where torch can use no GPU, each program gives torch's own reason."""

import importlib
import sys

import pytest
import torch

from loss_head_adapters._cli import main

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="torch can use this machine's GPU")


@pytest.fixture
def reason(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises((AssertionError, RuntimeError)) as raised:
        torch.cuda.init()
    return " ".join(str(raised.value).split()[:5])


@pytest.mark.parametrize(
    ("devices", "visible", "status"), [([], "0", 0), (["/dev/nvidia0"], "0", 1), (["/dev/nvidia0"], "", 0)]
)
def test_doctor_finds_a_fault_only_if_the_machine_has_a_gpu(reason, devices, visible, status, monkeypatch, capsys):
    monkeypatch.setattr("loss_head_adapters._cli.doctor.glob", lambda _: devices)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert main(["doctor"]) == status
    assert capsys.readouterr().out.count(reason) == 1 + status


def test_warmup(reason, capsys):
    assert main(["warmup"]) == 1
    assert reason in capsys.readouterr().err


def test_the_examples(reason, capsys):
    setting = pytest.importorskip("setting", exc_type=ImportError)
    assert setting.choose_device() == torch.device("cpu")
    assert reason in capsys.readouterr().err


@pytest.mark.parametrize("name", ["race", "sweep"])
def test_the_benchmarks(reason, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    with pytest.raises(SystemExit, match="1"):
        importlib.import_module(name).main()
    assert reason in capsys.readouterr().err
