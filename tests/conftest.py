import contextlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

# kernel-builder runs the tests without pyproject.toml, so its `pythonpath` cannot name this folder.
sys.path.insert(0, str(Path(__file__).with_name("support")))

SLOWEST = (
    "test_kernels_compile",
    "test_two_ranks_learn_what_one_process_learns",
    "test_a_chain_gives_what_it_gives_on_dense_logits",
)
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
for variable in ("LOSS_HEAD_REPO", "LOSS_HEAD_SNAPSHOT"):
    os.environ.pop(variable, None)


def is_kernels_ci(config):
    """kernel-builder's run has the tests and a build, but not this project or its settings."""
    return config.option.markexpr == "kernels_ci"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="a skipped test or module is a failure")


def refuse_skips(report, config):
    if report.skipped and config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skips((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skips((yield), collector.config)


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels_ci: tests a Hub build, and runs only under `-m kernels_ci`")
    if config.getoption("numprocesses", None):
        # The workers fill the cores. They inherit this before torch and the interpreter's NumPy start their threads.
        os.environ["OMP_NUM_THREADS"] = "1"
    if is_kernels_ci(config):
        return
    import build_variants

    build_variants.write_source_ops()
    if HAS_TRITON and not HAS_GPU:
        speed_up_the_interpreter()


def pytest_terminal_summary(terminalreporter, config):
    if is_kernels_ci(config):
        return
    from loss_head_adapters._common.device import why_no_gpu

    if not HAS_GPU and (why := why_no_gpu()):
        terminalreporter.section("no test ran on the GPU", yellow=True, bold=True)
        terminalreporter.line(f"{why}.")


def pytest_ignore_collect(collection_path, config):
    if collection_path.suffix == ".py" and (collection_path.name == "test_kernels_ci.py") != is_kernels_ci(config):
        return True
    return None


def speed_up_the_interpreter():
    import fast_interpreter

    fast_interpreter.install()


def pytest_collection_modifyitems(config, items):
    # These take minutes each. Started last, one of them would leave the other workers idle. Each worker begins with an
    # equal run of the list, so they are spread over the starts of those runs.
    slow = [item for item in items if item.originalname in SLOWEST]
    items[:] = [item for item in items if item.originalname not in SLOWEST]
    workers, total = getattr(config, "workerinput", {}).get("workercount", 1), len(items) + len(slow)
    for worker in range(workers):
        start = worker * total // workers
        items[start:start] = slow[worker::workers]
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def imports_frozen():
    from garbage import freeze_imports

    freeze_imports()


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """On the CPU, `torch.empty` gives NaN, so that reading what nothing wrote fails a test."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(not HAS_GPU)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def tf32_left_off():
    """TF32 is a setting of the process. A test that left it on would fail the later ones, and only on a GPU."""
    yield
    if getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32":
        torch.backends.cuda.matmul.allow_tf32 = False
        pytest.fail("this test has left TF32 on")


@pytest.fixture(autouse=True)
def thread_left_plain():
    """A mode or a dispatch key that stays on would send all later calls through the registered ops."""

    def state():
        return torch._C._dispatch_tls_local_include_set(), torch._C._len_torch_function_stack()

    before = state()
    yield
    assert state() == before, "this test has left a mode or a dispatch key on"


@pytest.fixture
def compiling_keeps_fp32(monkeypatch):
    """On a GPU, the Trainer's arguments and Accelerate's state each turn TF32 on when torch.compile is asked for."""
    from accelerate.state import AcceleratorState

    def init(*args, theirs=AcceleratorState.__init__, **kwargs):
        theirs(*args, **kwargs)
        torch.backends.cuda.matmul.allow_tf32 = False

    monkeypatch.setattr(AcceleratorState, "__init__", init)
    monkeypatch.setattr("transformers.training_args.enable_tf32", lambda _: None)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    if request.param == "triton" and not HAS_TRITON:
        pytest.skip("Triton is not installed")
    return request.param


@pytest.fixture
def triton_tiles():
    return pytest.importorskip("loss_head._triton.tiles")


@pytest.fixture
def gemms(backend, monkeypatch):
    """Counts multiply-adds on their way to the real primitives. Products with one column, for dbias, are left out."""
    from harness import DEVICE
    from loss_head._common.blocks import Terms
    from loss_head._engine import backend as _backend

    counted = []

    def projected(block, *rest):
        rows, width = block.hidden.shape
        if isinstance(rest[0], Terms) and len(rest) > 2 and not rest[2].any():
            return 0
        if backend == "triton":
            rows = min(rows, block.device_count[0].item() - block.first_row)
        return rows * width * len(block.weight)

    def multiplied(out, a, b, count=None, **_):
        tokens, vocab = a.shape if a.stride(1) == 1 else a.T.shape
        return (tokens if count is None else count.item()) * vocab * b.shape[1] * (b.shape[1] > 1)

    def count(owner, name, work):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: (counted.append(work(*args, **kwargs)), real(*args, **kwargs))[1]
        )

    for name in ("score_block", "project_gradient", "project_logits"):
        count(_backend.choose_backend(backend, DEVICE), name, projected)
    count(_backend.choose_backend(backend, DEVICE), "multiply", multiplied)
    return lambda inputs: sum(counted) / (inputs["hidden"].numel() * len(inputs["weight"]))


@pytest.fixture
def hub():
    from hub import Hub

    with Hub() as server:
        yield server


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    from ranks import Ranks

    with contextlib.closing(Ranks(lambda: tmp_path_factory.mktemp("ranks"))) as processes:
        yield processes


@pytest.fixture
def default_backend(monkeypatch):
    """`load` chooses as for a user: Triton on a GPU, and on the CPU torch, which is quicker than the interpreter."""
    monkeypatch.setattr("loss_head_adapters._common.device.is_interpreted", lambda: False)
