import importlib.util
import os

import pytest
import torch

import build_variants

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
build_variants.write_source_ops()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure():
    """The interpreter patches all of `triton.language` again at each nested call, which is half of its time."""
    if HAS_GPU or not HAS_TRITON:
        return
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def once_for_each_module_in_a_launch(function):
        if function.__name__.endswith("_kernel"):
            patched.clear()
        elif function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter._patch_lang = once_for_each_module_in_a_launch


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """On the CPU, `torch.empty` gives NaN, so that reading what nothing wrote fails a test."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(not HAS_GPU)
    yield
    torch.use_deterministic_algorithms(False)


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
    from loss_head import _backend, _backward, _divergence, _forward, _head
    from loss_head._primitives import Terms

    counted = []

    def projected(block, *rest):
        rows, width = block.hidden.shape
        if isinstance(rest[0], Terms) and rest[2] is not None and not rest[2].any():
            return 0
        if block.device_count is not None and backend == "triton":
            rows = min(rows, block.device_count.item() - block.first_row)
        return rows * width * len(block.weight)

    def count(owner, name, work):
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: (counted.append(work(*args)), real(*args, **kwargs))[1]
        )

    for name in ("score_block", "project_gradient"):
        count(_backend.choose_backend(backend, DEVICE), name, projected)
    count(
        _backend.choose_backend(backend, DEVICE), "score_divergence", lambda a, b, *_: projected(a, 0) + projected(b, 0)
    )
    for module in (_forward, _backward, _head, _divergence):
        count(module, "matmul", lambda out, a, b: a.numel() * b.shape[1] * (b.shape[1] > 1))
    return lambda inputs: sum(counted) / (inputs["hidden"].numel() * len(inputs["weight"]))


@pytest.fixture
def hub():
    from hub import Hub

    with Hub() as server:
        yield server
