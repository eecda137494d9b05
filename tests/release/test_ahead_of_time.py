"""Every kernel compiles for each GPU family, within its shared memory, and is cached by all that it depends on."""

import ast
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from processes import SUPPORT

pytest.importorskip("triton")

# The tiles of sm80 also serve sm86 and sm89, which have 99 KiB.
SHARED_KIB = {"sm80": 99, "sm89": 99, "sm90": 227, "sm100": 227, "sm120": 99, "gfx942": 64}
TENSOR_MEMORY_COLUMNS = 512


def compiled_for(target):
    """Returns the report, once it has passed the checks that all targets share."""
    script = SUPPORT / "ahead_of_time.py"
    process = subprocess.run([sys.executable, script, target], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout.splitlines()[-1])
    kernels = report["kernels"]

    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[target] * 1024] == []
    assert [kernel for kernel in kernels if kernel.get("tensor_columns", 0) > TENSOR_MEMORY_COLUMNS] == []
    assert [kernel for kernel in kernels if kernel.get("spills_in_loop")] == []
    with_descriptors = {kernel["name"] for kernel in kernels if kernel.get("descriptors")}
    assert ("project_kernel" in with_descriptors) == (target in ("sm90", "sm100", "sm120"))
    assert ("product_kernel" in with_descriptors) == (target == "sm90")
    return report


@pytest.mark.parametrize("target", ["sm89", "sm120"])
def test_the_riskiest_projections_compile(target):
    assert len(compiled_for(target)["kernels"]) >= 4


@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
def test_kernels_compile(target):
    report = compiled_for(target)
    assert {kernel["name"] for kernel in report["kernels"]} == set(report["defined"])
    assert report["recompiled"] == []
    assert "divergence_kernel" in report["hooked"]
    if target == "sm90":
        tuned = [kernel for kernel in report["kernels"] if "overlaps_mmas" in kernel]
        assert len(tuned) >= 5
        assert [kernel for kernel in tuned if not kernel["overlaps_mmas"]] == []
        assert [kernel for kernel in tuned if kernel["common"] and kernel["spilled"] > 64] == []


def test_a_changed_constant_changes_the_cache_key():
    """Revisions share a user's Triton cache, whose key has only the constants that a kernel's body names directly."""
    unseen, functions = [], 0
    for path in Path(importlib.import_module("loss_head._triton").__file__).parent.glob("[!_]*.py"):
        scope = vars(importlib.import_module(f"loss_head._triton.{path.stem}"))
        ours = {name for name, value in scope.items() if getattr(value, "__name__", "").startswith("loss_head.")}
        for function in ast.parse(path.read_text()).body:
            if any("triton.jit" in ast.unparse(line) for line in getattr(function, "decorator_list", ())):
                functions += 1
                attributes = [node for node in ast.walk(function) if isinstance(node, ast.Attribute)]
                hidden = [node for node in attributes if ast.unparse(node.value) in ours]
                hidden += [node for node in function.args.defaults if not isinstance(node, ast.Constant)]
                unseen += [(function.name, ast.unparse(node)) for node in hidden]
    assert functions > 50
    assert unseen == []
