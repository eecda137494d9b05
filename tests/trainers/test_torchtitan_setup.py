"""The ways into torchtitan: the override's configs, the check of the release, and `loss-head run`."""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch

from build_variants import ROOT
from loss_head_adapters import FallbackWarning, LoadError, _torchtitan, patch_torchtitan
from processes import HANG_SECONDS, RUN, environment, reports, run
from torchtitan_runs import is_0_3

torchtitan = pytest.importorskip("torchtitan")

from torchtitan.components import loss as losses  # noqa: E402
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss  # noqa: E402

from loss_head_adapters.torchtitan import FusedLoss, fused_loss  # noqa: E402


@dataclasses.dataclass(kw_only=True, slots=True)
class OwnConfig(ChunkedLossWrapper.Config):
    pass


def test_the_override_keeps_the_config_and_adds_its_options():
    stock = ChunkedLossWrapper.Config(num_chunks=3, loss_fn=CrossEntropyLoss.Config(global_vocab_size=7))
    config = fused_loss(fused_loss(stock, warm_up=False), memory_budget=1024)
    assert config.to_dict() == stock.to_dict() | {"options": {"warm_up": False, "memory_budget": 1024}}
    loss = config.build()
    with loss.patch:
        assert (type(loss), loss.patch.options.memory_budget) == (FusedLoss, 1024)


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
    assert _torchtitan.TORCHTITAN.patches == []


def test_a_release_with_other_parameters_is_refused(monkeypatch):
    def later(self, hidden_states, labels, **loss_inputs):
        pass

    monkeypatch.setattr(ChunkedLossWrapper, "__call__", later)
    for start in (patch_torchtitan, FusedLoss.Config().build):
        with pytest.raises(LoadError, match=r"__call__ takes \(wrapper, hidden_states, labels\)"):
            start()
    assert ChunkedLossWrapper.__call__ is later


def edit_source(monkeypatch, owner, name, *edits):
    """Puts in the place of one of torchtitan's functions what a later release could make of it."""
    source = textwrap.dedent(inspect.getsource(getattr(owner, name)))
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    exec(source, vars(losses), defined := {})
    monkeypatch.setattr(owner, name, defined[name])


def results_of(loss, **keywords):
    torch.manual_seed(0)
    head, shape = torch.nn.Linear(8, 50, bias=False), (1, 16) if is_0_3() else (16,)
    hidden = torch.randn(*shape, 8, requires_grad=True)
    loss.set_lm_head(head)
    (value := loss(hidden, torch.randint(50, shape), torch.tensor(16), **keywords)[0]).backward()
    return value.detach(), hidden.grad, head.weight.grad


@pytest.mark.parametrize("has_override", [False, True])
@pytest.mark.parametrize("gains_it", ["the wrapper", "the loss"])
def test_a_new_parameter_declines_only_the_calls_that_set_it(monkeypatch, gains_it, has_override):
    reads = ("ignore_index=", "label_smoothing=smoothing, ignore_index=")
    edit_source(monkeypatch, losses, "cross_entropy_loss", ("    *,\n", "    *,\n    smoothing=0.0,\n"), reads)
    passes = ("self.fn(pred, labels,", "self.fn(pred, labels, **kwargs,")
    edit_source(monkeypatch, CrossEntropyLoss, "__call__", ("del kwargs", "pass"), passes)
    if gains_it == "the wrapper":
        takes = ("    **loss_inputs: Any,\n", "    smoothing=0.0,\n    **loss_inputs: Any,\n")
        passes = ("    num_chunks = self", "    loss_inputs['smoothing'] = smoothing\n    num_chunks = self")
        edit_source(monkeypatch, ChunkedLossWrapper, "__call__", takes, passes)
    loss = ChunkedLossWrapper.Config().build()
    plain, smoothed = results_of(loss), results_of(loss, smoothing=0.5)
    assert not torch.allclose(plain[0], smoothed[0])
    if has_override:
        loss = FusedLoss.Config(options={"warm_up": False}).build()
    with loss.patch if has_override else patch_torchtitan(warm_up=False) as patch:
        torch.testing.assert_close(results_of(loss), plain)
        torch.testing.assert_close(results_of(loss, smoothing=0.0), plain)
        with pytest.warns(FallbackWarning, match="the call sets smoothing"):
            torch.testing.assert_close(results_of(loss, smoothing=0.5), smoothed, rtol=0, atol=0)
    assert (patch.stats.served, sum(patch.stats.declined.values())) == (2, 1)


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
        code = re.sub(r'"--override[.a-z]*", OVERRIDE, |patch = .*|print\(f.rank .*', "", code)
    (tmp_path / "program.py").write_text(code)
    variables = environment(tmp_path, TRITON_INTERPRET=None, OMP_NUM_THREADS=1, CUDA_VISIBLE_DEVICES="")
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'examples'}"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    command = [*RUN, "--strict", "--", *torchrun, "program.py"]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert process.returncode == 0, process.stderr[-4000:]
    name = "the program's own patch_torchtitan" if has_override else "patch_torchtitan"
    lines = reports(process.stderr)
    assert lines == [f"loss-head (rank 0): served 10 with {name} on torch"]
