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
