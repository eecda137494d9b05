"""Every kernel compiles for each GPU family, within its shared memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The portable tiles also serve sm86, sm89 and sm120, which have 99 KiB.
SHARED_KIB = {"sm80": 99, "sm90": 227, "sm100": 227, "gfx942": 64}


@pytest.mark.parametrize("target", SHARED_KIB)
def test_kernels_compile(target):
    script = Path(__file__).with_name("ahead_of_time.py")
    process = subprocess.run([sys.executable, script, target], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout.splitlines()[-1])

    assert {kernel["name"] for kernel in report["kernels"]} == set(report["defined"])
    assert [kernel for kernel in report["kernels"] if kernel["shared"] > SHARED_KIB[target] * 1024] == []
    assert report["recompiled"] == []
    assert "divergence_kernel" in report["hooked"]
    if target == "sm90":
        tuned = [kernel for kernel in report["kernels"] if "overlaps_mmas" in kernel]
        assert len(tuned) >= 5
        assert [kernel for kernel in tuned if not kernel["overlaps_mmas"]] == []
        assert [kernel for kernel in tuned if kernel["common"] and kernel["spilled"] > 64] == []
