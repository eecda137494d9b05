"""The check of the Triton kernels, the fall back to torch, and warming up for a model."""

import copy
import errno
import functools
import json
import pickle
import random
import subprocess
import sys
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import loss_head
from harness import DEVICE
from hub import build
from loss_head_adapters import FallbackWarning, LoadError, load
from loss_head_adapters._common import device as _device
from loss_head_adapters._common.operands import transform_fault
from loss_head_adapters._loading.snapshot import Origin
from loss_head_adapters._loading.staging import write_snapshot
from processes import SUPPORT, environment, run

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")

UNCOMPILABLE = ("_triton/projection.py", "    tl.assume(width > 0)\n", "    tl.static_assert(False, 'no such GPU')\n")
SMALL = {"hidden_size": 16, "vocab_size": 1024}


def snapshot_with(folder, edit):
    write_snapshot(folder / "edited", Origin(1, "0" * 40), build(edit=edit))
    return folder / "edited"


def check_cross_entropy(function):
    hidden, weight, labels = torch.randn(5, 16), torch.randn(40, 16), torch.arange(5)
    expected = torch.nn.functional.cross_entropy(hidden.double() @ weight.double().T, labels)
    loss = function(hidden.to(DEVICE), weight.to(DEVICE), labels.to(DEVICE)).loss
    torch.testing.assert_close(loss.cpu(), expected.float())


def random_states():
    return [random.getstate(), *(s.tolist() for s in [torch.get_rng_state(), *torch.cuda.get_rng_state_all()])]


def test_loading_runs_triton_and_leaves_the_callers_state_alone(monkeypatch):
    from loss_head import _triton

    launched, real = [], _triton.score_block
    monkeypatch.setattr(_triton, "score_block", lambda *args: (launched.append(1), real(*args))[1])
    before = random_states()
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.float16), torch.device("meta"):
        loaded = load(strict=True)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled(DEVICE.type)
    assert random_states() == before
    assert (loaded.source, loaded.backend) == ("bundled", "triton")
    assert launched
    launched.clear()
    check_cross_entropy(loaded.kernels.linear_cross_entropy)
    assert launched


def test_a_kernel_that_fails_to_compile(tmp_path):
    code = """
report(warm_up=True)
check(loaded.kernels.linear_cross_entropy)
check(torch.compile(loaded.kernels.linear_cross_entropy, fullgraph=True, backend="aot_eager"))
report(warm_up=True, strict=True)
report()
"""
    output = run(code, tmp_path, LOSS_HEAD_SNAPSHOT=snapshot_with(tmp_path, UNCOMPILABLE))
    fell_back, refused, unchecked = map(json.loads, output.splitlines())
    assert (fell_back["source"], fell_back["backend"]) == ("snapshot", "torch")
    (warning,) = [text for text in fell_back["warnings"] if "loss-head" in text]
    assert "slower torch backend: linear_logprobs failed" in warning
    assert "linear_logprobs failed" in refused["error"]
    assert unchecked["backend"] == "triton"
    assert unchecked["late"] < 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            ("_triton/logits.py", "tl.where(scored, values, 0.0)", "tl.where(scored, values * 1.1, 0.0)"),
            "token_logprobs.*gradient of logits",
        ),
        (("_triton/projection.py", "opaque(raw), ", "opaque(raw) * 0.97, "), "linear_logprobs is wrong"),
        (
            ("_triton/statistics.py", "exps *= tl.exp2(", "exps *= 1.1 * tl.exp2("),
            # A GPU's generator draws other inputs, on which the gradient of hidden may show it first.
            "linear_logprobs.*" + ("away from the labels" if DEVICE.type == "cpu" else "its gradient of"),
        ),
        (("_triton/divergence.py", "(1 - beta, beta)", "(math.nan, beta)"), "linear_jsd is wrong.*nan"),
    ],
)
def test_a_kernel_that_disagrees(tmp_path, edit, message):
    with pytest.warns(FallbackWarning, match=message) as caught:
        loaded = load(snapshot=snapshot_with(tmp_path, edit))
    assert [warning.filename for warning in caught if warning.category is FallbackWarning] == [__file__]
    assert loaded.backend == "torch"
    check_cross_entropy(loaded.kernels.linear_cross_entropy)


@pytest.mark.parametrize("how", ["missing", "broken"])
def test_without_triton(tmp_path, how):
    (tmp_path / "triton.py").write_text("raise ImportError('libtriton is for another Python')")
    code = f"""
if {how == "missing"}:
    sys.modules["triton"] = None
report(warm_up={how != "missing"})
check(loaded.kernels.linear_cross_entropy)
report(warm_up={how != "missing"}, strict=True)
"""
    fell_back, refused = map(json.loads, run(code, tmp_path).splitlines())
    why = "Triton is not installed" if how == "missing" else "libtriton is for another Python"
    assert fell_back["backend"] == "torch"
    assert [why in text for text in fell_back["warnings"] if "loss-head" in text] == [True]
    assert why in refused["error"]
    assert how == "broken" or max(fell_back["late"], refused["late"]) < 2


def test_torch_is_no_fallback_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(_device, "device_type", lambda: "cpu")
    loaded = load(strict=True)
    loaded.warm_up(8192, 256000)
    assert loaded.backend == "torch"


def test_a_models_warm_up_checks_its_own_kernels_and_rebinds_the_functions(tmp_path):
    """Only a softcap reaches this fault, so `load`'s own check would pass."""
    line = "    tl.assume(width > 0)\n"
    edit = ("_triton/projection.py", line, f"{line}    tl.static_assert(transform.tanh_scale is None)\n")
    snapshot = snapshot_with(tmp_path, edit)
    loaded = load(snapshot=snapshot, warm_up=False)
    function, before = loaded.kernels.linear_cross_entropy, random_states()
    loaded.warm_up(**SMALL, functions=["linear_cross_entropy"], temperature=0.01, z_loss=1e-4, bias=True)
    assert (loaded.backend, random_states()) == ("triton", before)

    with pytest.raises(LoadError, match="strict=True"):
        load(snapshot=snapshot, warm_up=False, strict=True).warm_up(**SMALL, functions=["linear_jsd"], softcap=30)
    with pytest.warns(FallbackWarning, match="linear_cross_entropy failed"):
        loaded.warm_up(**SMALL, functions=["linear_cross_entropy"], softcap=30)
    assert loaded.backend == "torch"
    check_cross_entropy(lambda *args: function(*args, softcap=1e6))
    with pytest.warns(FallbackWarning, match="linear_cross_entropy failed"):
        assert pickle.loads(pickle.dumps(loaded)).backend == "torch"


@pytest.mark.skipif(
    triton.__version__.startswith("3.4."), reason="this Triton has no step to watch before its compiler"
)
def test_warm_up_leaves_nothing_to_compile(tmp_path):
    command = [sys.executable, SUPPORT / "first_steps.py"]
    process = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-4000:]
    report = json.loads(process.stdout.splitlines()[-1])
    assert {name: stages["steps"] for name, stages in report.items() if stages["steps"]} == {}
    assert min(stages["warm-up"] for stages in report.values()) > 0


@pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
def test_temperatures_the_top_k_and_a_low_rank_agree_with_the_torch_backend():
    loaded, options = load(warm_up=False), {"support": 3, "use_support": True, "top_k": 3, "low_rank": 2}
    loaded.warm_up(**SMALL, functions=["linear_logprobs"], frozen=True, temperature=torch.ones(7), **options)
    assert loaded.backend == "triton"


@pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
def test_sampling_is_no_disagreement_and_leaves_the_generator_alone():
    loaded, before = load(warm_up=False), random_states()
    loaded.warm_up(**SMALL, functions=["linear_logprobs", "token_logprobs"], frozen=True, grad_samples=1)
    assert (loaded.backend, random_states()) == ("triton", before)


def test_a_stale_cache_file_and_a_full_gpu_are_not_tritons_faults(monkeypatch):
    from loss_head import _triton

    errors = [torch.OutOfMemoryError("full"), OSError(errno.ESTALE, "Stale file handle")]

    def fail(*_):
        raise errors.pop()

    monkeypatch.setattr(_triton, "score_logits", fail)
    loaded = load(warm_up=False)
    with pytest.raises(torch.OutOfMemoryError):
        loaded.warm_up(**SMALL, functions=["token_logprobs"])
    assert loaded.backend == "triton"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hidden_size": 0}, ValueError, "hidden_size must be at least 1, got 0"),
        ({"hidden_size": 10**400}, ValueError, "hidden_size must be at most"),
        ({"top_k": 5000}, ValueError, "top_k must be None, or between 1 and"),
        ({"use_support": True}, ValueError, "use_support=True needs the width of a support"),
        ({"ids": -(10**5000)}, ValueError, "ids must be at least 0"),
        ({"support": 10**400}, ValueError, "support must be at most"),
        ({"ignore_index": 10**400}, ValueError, "ignore_index"),
        ({"vocab_size": Fraction(1024)}, TypeError, "vocab_size must be an integer"),
        ({"vocab_size": 3.0}, TypeError, "vocab_size must be an integer"),
        ({"padded_vocab_size": 1000}, ValueError, "padded_vocab_size must be at least 1024"),
        ({"dtype": "bf16"}, TypeError, "dtype must be torch.bfloat16"),
        ({"bias": torch.zeros(3)}, TypeError, "bias must be True or False"),
        ({"functions": "linear_jsd"}, TypeError, "functions must be a list"),
        ({"functions": []}, ValueError, "functions must name at least one"),
        ({"functions": ["jsd"]}, ValueError, "functions may name .* got 'jsd'"),
        ({"functions": ["linear_logprobs"], "beta": 1}, TypeError, "option 'beta'"),
        ({"backend": "torch"}, TypeError, "option 'backend'"),
        ({"differentiate": ["entropy"], "outputs": []}, ValueError, "outputs must name it too"),
        ({"temperature": 0}, ValueError, "temperature"),
        ({"grad_samples": 0}, ValueError, "grad_samples must be a positive integer"),
        ({"memory_budget": "1GB"}, TypeError, "memory_budget"),
    ],
)
def test_a_bad_argument_to_warm_up_is_no_fallback(arguments, error, message):
    loaded = load(warm_up=False)
    with pytest.raises(error, match=message):
        loaded.warm_up(**SMALL | arguments)
    assert loaded.backend == "triton"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"repo_id": "loss-head"}, ValueError, "repo_id must name a Hub repository"),
        ({"repo_id": "../loss-head"}, ValueError, "repo_id must name a Hub repository"),
        ({"repo_id": Path("org/loss-head")}, TypeError, "A folder goes in snapshot="),
        ({"version": 10**5000}, ValueError, "version must be at most"),
        ({"version": Fraction(1)}, TypeError, "version must be an integer"),
        ({"timeout": -(10**400)}, ValueError, "timeout must be over 0"),
        ({"version": "1"}, TypeError, "version must be an integer"),
        ({"version": 2}, LoadError, "the bundled copy is version 1"),
        ({"revision": "a/../b"}, ValueError, "revision must be a commit"),
        ({"revision": "main"}, ValueError, "needs a repo_id or a snapshot"),
        ({"revision": "bundled-000000000000"}, LoadError, "not revision bundled-000000000000"),
        ({"snapshot": ""}, ValueError, "snapshot must be the path"),
        ({"timeout": float("nan")}, ValueError, "timeout must be over 0"),
        ({"timeout": None}, TypeError, "timeout must be a number"),
        ({"strict": "no"}, TypeError, "strict must be True or False"),
    ],
)
def test_a_bad_argument_to_load(arguments, error, message):
    with pytest.raises(error, match=message):
        load(**arguments)


@pytest.mark.parametrize("timeout", [10**400, Fraction(1, 2), np.float16(3)], ids=["huge", "Fraction", "numpy"])
def test_load_takes_numbers_of_other_types(timeout):
    assert load(version=np.int64(1), timeout=timeout, warm_up=False).source == "bundled"


@pytest.mark.parametrize("ignore_index", [np.int64(-1), 2**40 + 5000])
def test_warm_up_takes_numbers_of_other_types(ignore_index, monkeypatch):
    """The torch backend takes Triton's calls, for speed. A label that is invalid would still fail the check, as NaN."""
    loaded, real = load(warm_up=False, strict=True), loss_head.token_logprobs
    monkeypatch.setattr(
        loss_head,
        "token_logprobs",
        functools.wraps(real)(lambda *a, **options: real(*a, **options | {"backend": "torch"})),
    )
    options = {"functions": ["token_logprobs"], "ignore_index": ignore_index, "temperature": Fraction(1, 2)}
    loaded.warm_up(np.uint8(16), np.int16(32), **options)
    assert loaded.backend == "triton"


def test_a_patch_declines_a_scale_beyond_the_floats():
    assert transform_fault(Fraction(1, 2), np.float16(30), None) is None
    assert "no number from 1e-12 to 1e12" in transform_fault(10**400)


def test_copies_and_pickles():
    loaded = load(warm_up=False)
    assert copy.deepcopy(loaded) is copy.copy(loaded) is loaded
    assert copy.deepcopy(loaded.kernels) is loaded.kernels
    assert pickle.loads(pickle.dumps(loaded.kernels))._module is loss_head


@pytest.mark.parametrize(
    ("current", "reserved", "rank", "index"), [(0, 0, "3", 3), (1, 0, "3", 1), (0, 512, "3", 0), (0, 0, "4", 0)]
)
def test_a_rank_that_has_chosen_no_gpu_warms_up_its_own(monkeypatch, current, reserved, rank, index):
    gpus = SimpleNamespace(
        device_count=lambda: 4, current_device=lambda: current, memory_reserved=[reserved].__getitem__
    )
    monkeypatch.setattr(_device, "torch", SimpleNamespace(cuda=gpus, device=torch.device))
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert _device.current_device() == torch.device("cuda", index)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot start CUDA")
def test_a_gpu_that_is_listed_but_does_not_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(FallbackWarning, match="could not be checked on this device"):
        loaded = load()
    assert loaded.backend == "torch"
    check_cross_entropy(loaded.kernels.linear_cross_entropy)
