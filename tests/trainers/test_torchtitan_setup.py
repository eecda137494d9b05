"""The ways into torchtitan: the override's configs, the check of the release, and `loss-head run`."""

import dataclasses
import os
import re
import subprocess
import sys

import pytest

from build_variants import ROOT
from loss_head_adapters import FallbackWarning, LoadError, _torchtitan, patch_torchtitan
from processes import RUN, environment, run

torchtitan = pytest.importorskip("torchtitan")

from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss  # noqa: E402

from loss_head_adapters.torchtitan import FusedLoss, fused_loss  # noqa: E402


@dataclasses.dataclass(kw_only=True, slots=True)
class OwnConfig(ChunkedLossWrapper.Config):
    pass


def test_the_override_keeps_the_config_and_adds_its_options():
    stock = ChunkedLossWrapper.Config(num_chunks=3, loss_fn=CrossEntropyLoss.Config(global_vocab_size=7))
    config = fused_loss(fused_loss(stock, warm_up=False), memory_budget=1024)
    assert config.to_dict() == stock.to_dict() | {"options": {"warm_up": False, "memory_budget": 1024}}
    loss = config.build(compile_config=None)
    with loss.patch:
        assert (type(loss), loss.patch._memory_budget) == (FusedLoss, 1024)


@pytest.mark.parametrize(
    ("config", "cause"), [(CrossEntropyLoss.Config(), "is CrossEntropyLoss"), (OwnConfig(), "the subclass OwnConfig")]
)
def test_the_override_names_a_loss_that_it_leaves(config, cause):
    with pytest.warns(FallbackWarning, match=cause):
        assert fused_loss(config) is config
    with pytest.raises(LoadError, match=cause):
        fused_loss(config, strict=True)


@pytest.mark.parametrize("options", [{"memory_budget": "1 GiB"}, {"skip_ignored": "no"}, {"memory_bugdet": 1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        fused_loss(ChunkedLossWrapper.Config(), **options).build()
    assert _torchtitan.active_patches() == []


def test_a_release_with_other_parameters_is_refused(monkeypatch):
    """These are the parameters of 0.4."""

    def later(self, pred, labels, global_loss_token_counts=None, **loss_inputs):
        pass

    monkeypatch.setattr(ChunkedLossWrapper, "__call__", later)
    for start in (patch_torchtitan, FusedLoss.Config().build):
        with pytest.raises(LoadError, match=r"__call__ takes \(self, pred, labels, global_loss_token_counts"):
            start()
    assert ChunkedLossWrapper.__call__ is later


def test_an_untested_release_with_the_same_parameters_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torchtitan, "__version__", "0.30.1")
    with pytest.warns(UserWarning, match=r"0\.30\.1 is untested"):
        patch_torchtitan(warm_up=False).undo()


def test_importing_the_adapters_imports_no_torchtitan(tmp_path):
    assert run("import loss_head_adapters._cli\nprint('torchtitan' in sys.modules)", tmp_path).strip() == "False"


@pytest.mark.parametrize("has_override", [False, True])
def test_the_example_under_loss_head_run(tmp_path, has_override):
    code = (ROOT / "examples" / "torchtitan_llama.py").read_text()
    if not has_override:
        code = re.sub(r"\*OVERRIDE, |print\(f.rank .*", "", code)
    (tmp_path / "program.py").write_text(code)
    variables = environment(tmp_path, TRITON_INTERPRET=None, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="")
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'examples'}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    command = [*RUN, "--strict", "--", *torchrun, "program.py", "--training.steps=2"]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr[-4000:]
    name = "the program's own patch_torchtitan" if has_override else "patch_torchtitan"
    lines = [line for line in process.stderr.splitlines() if re.search(r"loss-head[: ]", line)]
    assert lines == [f"loss-head (rank 0): served 2 with {name} on torch"]
