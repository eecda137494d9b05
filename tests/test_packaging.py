"""The Hub build, the wheel, and life without Triton. Each runs in a process of its own, as a user's would."""

import ast
import os
import subprocess
import sys
import zipfile

import pytest

import build_variants
from build_variants import PACKAGE, ROOT

PRELUDE = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
hidden, weight = (torch.randn(rows, 16, device=device, requires_grad=True) for rows in (5, 40))
labels = torch.arange(5, device=device)
expected = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, labels)
expected_gradient, = torch.autograd.grad(expected, weight)

def check(function, **options):
    loss = function(hidden, weight, labels, **options).loss
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0], expected_gradient)
"""


def run(code, folder, **variables):
    environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
    process = subprocess.run(
        [sys.executable, "-c", PRELUDE + code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def test_get_kernel_loads_the_build_beside_the_source(tmp_path):
    pytest.importorskip("kernels")
    pytest.importorskip("triton")
    variants = build_variants.build_variants(tmp_path)
    assert [path.name for path in variants] == ["torch-cpu", "torch-cuda", "torch-rocm", "torch-xpu"]
    code = """
import kernels, loss_head
hub = kernels.get_kernel("org/loss-head", version=1, trust_remote_code=["org/loss-head"])
assert hub.__all__ == loss_head.__all__
for module in (hub, loss_head):
    for backend in ("torch", "triton"):
        check(module.linear_cross_entropy, backend=backend)
check(torch.compile(hub.linear_cross_entropy, fullgraph=True, backend="aot_eager"))
print(hub.__file__)
"""
    variables = {"LOCAL_KERNELS": f"org/loss-head={tmp_path}", "HF_HUB_OFFLINE": "1"}
    assert str(tmp_path) in run(code, PACKAGE.parent, **variables)


def test_build_toml_parses():
    assert pytest.importorskip("kernels._rust").Build.open(ROOT) is not None


def test_a_build_replaces_only_builds(tmp_path):
    stale = build_variants.build_variants(tmp_path)[0] / "stale.py"
    stale.touch()
    build_variants.build_variants(tmp_path)
    assert not stale.exists()
    (stale.parent / "metadata.json").unlink()
    with pytest.raises(FileExistsError, match="not a built variant"):
        build_variants.build_variants(tmp_path)
    assert (stale.parent / "__init__.py").exists()


def test_the_package_keeps_to_the_hubs_rules():
    imported = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                imported.add(node.module.partition(".")[0])
    assert imported - sys.stdlib_module_names == {"torch", "triton"}


def test_the_wheel_works(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path)
    assert str(tmp_path) in run(
        "import loss_head\ncheck(loss_head.linear_cross_entropy)\nprint(loss_head.__file__)", tmp_path
    )


def test_without_triton():
    code = """
import sys, warnings, pytest
sys.modules["triton"] = None
import loss_head
with warnings.catch_warnings(record=True) as caught:
    check(loss_head.linear_cross_entropy)
print(sum("slower torch backend" in str(warning.message) for warning in caught) == (device != "cpu"))
with pytest.raises(ValueError, match="backend='triton'.*could not be imported"):
    check(loss_head.linear_cross_entropy, backend="triton")
with pytest.warns(RuntimeWarning, match="slower torch backend on cuda"):
    loss_head._backend.choose_backend("auto", torch.device("cuda"))
"""
    assert run(code, PACKAGE.parent).strip() == "True"


def test_triton_on_the_cpu_needs_the_interpreter():
    pytest.importorskip("triton")
    code = """
import loss_head
try:
    loss_head.token_logprobs(hidden.cpu(), labels.cpu(), backend="triton")
except ValueError as error:
    print(error)
"""
    assert "TRITON_INTERPRET=1" in run(code, PACKAGE.parent, TRITON_INTERPRET=None)
