"""Megatron-Core's example under `loss-head run`, without its own patch and with it."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from build_variants import ROOT
from processes import HANG_SECONDS, RUN, environment, reports

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

OWN_PATCH = "say(patch_megatron().loaded)"
# Stands for a later release, whose method needs another argument.
CHANGE = """
    from megatron.core.models.common.language_module.language_module import LanguageModule
    stock = LanguageModule.compute_language_model_loss
    LanguageModule.compute_language_model_loss = lambda self, targets, logits: stock(self, targets, logits)
"""


def run_example(folder, ranks, edits):
    """Returns the lines of stderr that name loss-head. The example takes one forward and then two steps."""
    code = (ROOT / "examples" / "megatron_gpt.py").read_text()
    for old, new in edits.items():
        assert old in code
        code = code.replace(old, new)
    (folder / "program.py").write_text(code)
    variables = environment(folder, TRITON_INTERPRET=None, OMP_NUM_THREADS=1)
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'examples'}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*RUN, "--", *torchrun, "program.py", "--steps=2"]
    process = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert process.returncode == 0, process.stderr[-4000:]
    lines = reports(process.stderr)
    return sorted(re.sub(r" on (torch|triton)", "", line) for line in lines)


def test_each_rank_is_served(tmp_path):
    lines = run_example(tmp_path, 2, {OWN_PATCH: "", "from loss_head_adapters import patch_megatron": ""})
    assert lines == [f"loss-head (rank {rank}): served 3 with patch_megatron" for rank in range(2)]


def test_a_later_patch_of_the_programs_takes_over(tmp_path):
    """Only the first forward is left to us. If our patch stayed, it would fuse the head that the program has not."""
    own = "own = patch_megatron(fused_linear_cross_entropy=False)"
    edits = {OWN_PATCH: own, "dist.destroy_process_group()": "assert own.stats.served == 2"}
    expected = "loss-head (rank 0): served 3 with patch_megatron and the program's own patch_megatron"
    assert run_example(tmp_path, 1, edits) == [expected]


def test_a_refused_release_trains_unpatched_with_one_warning(tmp_path):
    started = "parser.parse_args().steps, start()\n"
    warning, report = run_example(tmp_path, 1, {OWN_PATCH: "", started: started + CHANGE})
    assert "FallbackWarning: loss-head leaves this library unpatched" in warning
    assert report.startswith("loss-head (rank 0): served 0; ")
    assert report.endswith(
        "compute_language_model_loss takes (model, targets, logits), not (model, labels, logits, return_argmax)"
    )
