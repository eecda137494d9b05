"""The check of the Triton kernels, the fall back to torch, and warming up for a model."""

import copy
import errno
import json
import pickle
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import loss_head
from harness import DEVICE, assert_fields, assert_gradients, expect, gradients, head, logits, pair
from hub import build
from loss_head_adapters import FallbackWarning, LoadError, load
from loss_head_adapters._common import device as _device
from loss_head_adapters._loading.snapshot import Origin, write_snapshot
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


@pytest.fixture
def projections(monkeypatch):
    """Lists the width of each projection that the Triton backend is asked for."""
    from loss_head import _triton

    launched, real = [], _triton.score_block
    monkeypatch.setattr(
        _triton, "score_block", lambda block, *args: (launched.append(block.weight.shape[1]), real(block, *args))[1]
    )
    return launched


def test_only_the_first_call_of_a_kind_is_checked_and_loading_runs_nothing(projections):
    loaded, inputs = load(strict=True), head(5, vocab=40, width=24)
    assert (loaded.source, loaded.backend, projections) == ("bundled", "triton", [])
    counts = []
    for mode in (torch.no_grad, torch.no_grad, torch.enable_grad, torch.enable_grad):
        with mode():
            loaded.kernels.linear_cross_entropy(**inputs)
        assert set(projections) == {24}
        counts.append(len(projections))
        projections.clear()
    assert (counts[1], counts[3]) == (1, 1)
    assert min(counts[0], counts[2]) > 1


def test_the_check_is_hidden_from_the_caller(projections):
    """It may come in a checkpoint, whose second run has to save the same tensors, and under a tool that counts."""
    inputs, outcomes = head(5, vocab=40, dtype=torch.float32), []
    for warm_up in (False, True):
        kernels, before = load(strict=True, warm_up=warm_up).kernels, random_states()
        with FlopCounterMode(display=False) as counter, torch.autocast(DEVICE.type, torch.bfloat16):
            loss = checkpoint(lambda k=kernels: k.linear_cross_entropy(**inputs).loss, use_reentrant=False)
        assert random_states() == before
        outcomes.append((counter.get_total_flops(), torch.autograd.grad(loss, inputs["weight"])[0].tolist()))
    assert outcomes[0] == outcomes[1]
    assert len(projections) > 4


def test_a_first_call_may_come_in_backward():
    """Reentrant checkpointing enables gradients only in its second run, which is in autograd's thread on a GPU."""
    kernels, (hidden, weight, labels) = load(strict=True).kernels, head(5, vocab=40).values()
    expected = torch.autograd.grad(
        loss_head.linear_cross_entropy(hidden, weight, labels, backend="triton").loss, weight
    )
    checkpoint(lambda x: kernels.linear_cross_entropy(x, weight, labels).loss, hidden, use_reentrant=True).backward()
    assert torch.equal(weight.grad, expected[0])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"labels": [1]}, {"weight": None}, {"colour": 1}], ids=str)
def test_a_bad_first_call_gets_its_own_error_and_no_fallback(options):
    loaded = load()
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        loaded.kernels.linear_logprobs(**head(5, vocab=40) | options)
    assert loaded.backend == "triton"


def test_the_check_leaves_an_iterator_to_the_call():
    scores = load().kernels.linear_logprobs(**head(5, vocab=40, train=()), outputs=iter(["logsumexp"]))
    assert (scores.logsumexp is None, scores.entropy is None) == (False, True)


@pytest.mark.parametrize("first", ["eager", "compiled"])
def test_a_kernel_that_fails_to_compile(tmp_path, first):
    snapshot = snapshot_with(tmp_path, UNCOMPILABLE)
    loaded = load(snapshot=snapshot)
    functions = {"eager": loaded.kernels.linear_cross_entropy}
    functions["compiled"] = torch.compile(functions["eager"], fullgraph=True, backend="aot_eager")
    with pytest.warns(FallbackWarning, match=r"slower torch backend: linear_\w+ failed") as caught:
        check_cross_entropy(functions[first])
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
    assert (loaded.source, loaded.backend) == ("snapshot", "torch")
    for function in functions.values():
        check_cross_entropy(function)
    torch.compiler.reset()


def test_strict_refuses_every_call_of_a_kernel_that_fails(tmp_path):
    loaded = load(snapshot=snapshot_with(tmp_path, UNCOMPILABLE), strict=True)
    for _ in range(2):
        with pytest.raises(LoadError, match=r"linear_cross_entropy failed.*strict=True"):
            check_cross_entropy(loaded.kernels.linear_cross_entropy)


@pytest.mark.parametrize(
    ("edit", "name", "message"),
    [
        (
            ("_triton/logits.py", "tl.where(scored, values, 0.0)", "tl.where(scored, values * 1.1, 0.0)"),
            "token_logprobs",
            "gradient of logits",
        ),
        (("_triton/projection.py", "opaque(raw), ", "opaque(raw) * 0.97, "), "linear_logprobs", "is wrong"),
        (
            ("_triton/statistics.py", "exps *= tl.exp2(", "exps *= 1.1 * tl.exp2("),
            "linear_cross_entropy",
            "its gradient of",
        ),
        (("_triton/divergence.py", "(1 - beta, beta)", "(math.nan, beta)"), "linear_jsd", "is wrong.*nan"),
    ],
)
def test_a_kernel_that_disagrees_gives_no_result(tmp_path, edit, name, message):
    loaded = load(snapshot=snapshot_with(tmp_path, edit))
    inputs = {"token_logprobs": logits, "linear_jsd": pair}.get(name, head)()
    with pytest.warns(FallbackWarning, match=f"{name}.*{message}") as caught:
        result = getattr(loaded.kernels, name)(**inputs)
    assert [warning.filename for warning in caught if warning.category is FallbackWarning] == [__file__]
    assert loaded.backend == "torch"
    field = "logprobs" if name.endswith("logprobs") else "loss"
    upstream = {field: torch.ones_like(getattr(result, field))}
    expected, expected_gradients = expect(name, inputs, upstream)
    assert_fields(result, expected, 1e-4)
    assert_gradients(gradients(result, upstream, inputs), expected_gradients, inputs)


def test_a_fault_is_found_with_the_calls_own_options_though_its_batch_would_hide_it(tmp_path):
    line = "    tl.assume(width > 0)\n"
    edit = ("_triton/projection.py", line, f"{line}    tl.static_assert(transform.tanh_scale is None)\n")
    loaded, inputs = load(snapshot=snapshot_with(tmp_path, edit)), head(0, vocab=40)
    with torch.no_grad():
        loaded.kernels.linear_cross_entropy(**inputs, softcap=None)
        with pytest.warns(FallbackWarning, match="linear_cross_entropy failed"):
            loaded.kernels.linear_cross_entropy(**inputs, softcap=30.0)


@pytest.mark.parametrize("way", ["under autocast", "after a warm-up", "compiled", "by the backend's name"])
def test_a_fault_in_one_dtype_gets_out_by_no_way(way, monkeypatch):
    from loss_head import _triton

    def score_block(block, *args, real=_triton.score_block):
        real(block._replace(weight=block.weight / 2) if block.weight.dtype == torch.float16 else block, *args)

    monkeypatch.setattr(_triton, "score_block", score_block)
    loaded, inputs = load(), head(5, vocab=40, dtype=torch.float32, train=())
    function, halves = loaded.kernels.linear_cross_entropy, {name: inputs[name].half() for name in ("hidden", "weight")}
    expected = loss_head.linear_cross_entropy(**inputs | halves, backend="torch").loss
    function(**inputs)
    if way == "after a warm-up":
        loaded.warm_up(16, 40, functions=["linear_cross_entropy"], frozen=True)
    function = torch.compile(function, fullgraph=True, backend="eager") if way == "compiled" else function

    def call():
        if way == "by the backend's name":
            with pytest.raises(LoadError, match="backend='triton' cannot serve"):
                function(**inputs, backend="triton")
        return function(**inputs).loss

    with pytest.warns(FallbackWarning, match="is wrong"), torch.autocast(DEVICE.type, torch.float16):
        loss = call()
    torch.compiler.reset()
    assert torch.equal(loss, expected)


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 4), reason="this Python starts no thread at that time")
def test_a_first_call_may_come_after_the_main_thread_has_ended(tmp_path):
    code = """
import threading, loss_head_adapters
def train():
    threading.main_thread().join()
    loaded = loss_head_adapters.load(strict=True)
    with torch.no_grad():
        loaded.kernels.linear_cross_entropy(hidden, weight, labels)
    print(loaded.backend)
import loss_head, loss_head._triton, torch._dynamo
threading.Thread(target=train).start()
"""
    assert run(code, tmp_path).strip() == "triton"


def test_a_slow_check_says_what_it_is_doing(monkeypatch, capsys):
    def slow_check(*_):
        for timer in [thread for thread in threading.enumerate() if isinstance(thread, threading.Timer)]:
            timer.join()

    monkeypatch.setattr("loss_head_adapters._common.progress._SILENT_SECONDS", 0.0)
    monkeypatch.setattr("loss_head_adapters._warmup.warm_up._first_fault", slow_check)
    check_cross_entropy(load().kernels.linear_cross_entropy)
    assert "loss-head is compiling and checking the kernels of linear_cross_entropy." in capsys.readouterr().err


@pytest.mark.parametrize("how", ["missing", "broken"])
def test_without_triton(tmp_path, how):
    (tmp_path / "triton.py").write_text("raise ImportError('libtriton is for another Python')")
    code = f"""
if {how == "missing"}:
    sys.modules["triton"] = None
import loss_head_adapters
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    loaded = loss_head_adapters.load(warm_up={how != "missing"})
    check(loaded.kernels.linear_cross_entropy)
try:
    check(loss_head_adapters.load(warm_up={how != "missing"}, strict=True).kernels.linear_cross_entropy)
except loss_head_adapters.LoadError as error:
    print(json.dumps([loaded.backend, [str(warning.message) for warning in caught], str(error)]))
"""
    backend, messages, error = json.loads(run(code, tmp_path))
    why = "Triton is not installed" if how == "missing" else "libtriton is for another Python"
    assert backend == "torch"
    assert [why in text for text in messages if "loss-head" in text] == [True]
    assert why in error


def test_torch_is_no_fallback_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(_device, "device_type", lambda: "cpu")
    loaded = load(strict=True)
    loaded.warm_up(8192, 256000)
    assert loaded.backend == "torch"


def test_a_models_warm_up_checks_its_own_kernels_and_rebinds_the_functions(tmp_path):
    """Only a softcap reaches this fault."""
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
@pytest.mark.parametrize("after", ["warm-up", "first calls"])
def test_steps_find_nothing_left_to_compile(tmp_path, after):
    command = [sys.executable, SUPPORT / "first_steps.py", after]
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


def test_copies_and_pickles():
    loaded = load(warm_up=False)
    assert copy.deepcopy(loaded) is copy.copy(loaded) is loaded
    assert copy.deepcopy(loaded.kernels) is loaded.kernels
    assert pickle.loads(pickle.dumps(loaded.kernels))._module is loss_head


@pytest.mark.parametrize(
    ("current", "reserved", "rank", "index"), [(0, 0, "3", 3), (1, 0, "3", 1), (0, 512, "3", 0), (0, 0, "4", 0)]
)
@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"])
def test_a_rank_that_has_chosen_no_gpu_warms_up_its_own(monkeypatch, variable, current, reserved, rank, index):
    gpus = SimpleNamespace(
        device_count=lambda: 4, current_device=lambda: current, memory_reserved=[reserved].__getitem__
    )
    monkeypatch.setattr(_device, "torch", SimpleNamespace(cuda=gpus, device=torch.device))
    monkeypatch.setenv("SLURM_LOCALID", "0")  # srun has started one launcher on each node.
    monkeypatch.setenv(variable, rank)
    assert _device.current_device() == torch.device("cuda", index)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot start CUDA")
def test_a_gpu_that_is_listed_but_does_not_start(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.warns(FallbackWarning, match="could not be checked on this device"):
        loaded = load()
    assert loaded.backend == "torch"
    check_cross_entropy(loaded.kernels.linear_cross_entropy)


def test_a_gpu_from_before_ampere_is_known_at_load(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    with pytest.warns(FallbackWarning, match="compute capability 8.0"):
        assert load().backend == "torch"


def test_cpu_tensors_beside_a_gpu_are_no_fallback_even_if_strict(monkeypatch, projections):
    monkeypatch.setattr("loss_head_adapters._loading.loaded.device_type", lambda: "cuda")
    hidden, weight, labels = torch.randn(5, 16), torch.randn(40, 16), torch.arange(5)
    loss = load(strict=True, warm_up=False).kernels.linear_cross_entropy(hidden, weight, labels).loss
    torch.testing.assert_close(loss, torch.nn.functional.cross_entropy(hidden @ weight.T, labels))
    assert projections == []


def test_the_line_at_exit_names_the_backend_that_served_cpu_tensors(monkeypatch):
    from loss_head_adapters import patch_head
    from loss_head_adapters._run.patcher import Patcher

    monkeypatch.setattr("loss_head_adapters._loading.loaded.device_type", lambda: "cuda")
    monkeypatch.setattr(Patcher, "report_at_exit", lambda _: None)
    patcher, linear = Patcher({"strict": True}), torch.nn.Linear(16, 40)
    with patcher.count(patch_head(linear, strict=True, warm_up=False), "patch_head") as patch:
        torch.nn.functional.cross_entropy(linear(torch.randn(5, 16)), torch.arange(5)).backward()
    assert patch.loaded.backend == "triton"
    assert patcher.summary().text == "served 1 with patch_head on torch"
