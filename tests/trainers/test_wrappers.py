"""`patch_transformers` and Accelerate's wrappers of `forward` go on and come off in any order."""

import copy
import itertools

import pytest
import torch

import tiny
from harness import BF16, DEVICE
from patching import is_deferred, patched

accelerate = pytest.importorskip("accelerate")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


@pytest.fixture
def accelerator():
    """Accelerate keeps its precision in a state that the whole process shares."""
    accelerate.state.AcceleratorState._reset_state(True)
    yield accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")
    accelerate.state.AcceleratorState._reset_state(True)


def assert_stock(model):
    assert model.forward.__func__ is type(model).forward
    assert not [name for name in vars(model) if "loss_head" in name or "replicate" in name]


def orders(*pairs):
    """Yields every order of the actions in which the first of each pair comes before the second."""
    for order in itertools.permutations(dict.fromkeys(itertools.chain(*pairs))):
        if all(order.index(first) < order.index(second) for first, second in pairs):
            yield order


@pytest.mark.parametrize("order", list(orders(("patch", "undo"), ("prepare", "unwrap"))), ids="-".join)
def test_autocast(order, accelerator):
    model, patches, dtypes = tiny.model(), [], []
    expected = model(**tiny.batch()).loss
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    actions = {
        "patch": lambda: patches.append(patched(model)),
        "undo": lambda: patches.pop().undo(),
        "prepare": lambda: accelerator.prepare(model),
        "unwrap": lambda: accelerator.unwrap_model(model, keep_fp32_wrapper=False),
    }
    for count, action in enumerate(order, 1):
        actions[action]()
        outputs, autocast = model(**tiny.batch()), "prepare" in order[:count] and "unwrap" not in order[:count]
        assert (is_deferred(outputs.logits), dtypes.pop() == BF16) == (bool(patches), autocast)
        torch.testing.assert_close(outputs.loss, expected, rtol=1e-2 if autocast else 1e-6, atol=0)


def test_autocast_comes_off_two_patches_and_off_a_copy(accelerator):
    model = accelerator.prepare(tiny.model())
    expected = tiny.model()(**tiny.batch()).loss
    with patched(model) as first, patched(model) as second:
        twin = copy.deepcopy(model)
        for each in (model, twin):
            torch.testing.assert_close(accelerator.unwrap_model(each, False)(**tiny.batch()).loss, expected)
            torch.nn.init.zeros_(each.lm_head.weight)
        second.undo()
        assert is_deferred(model(**tiny.batch()).logits)
    assert (first.stats.served, second.stats.served) == (1, 2)
    assert_stock(model)


@pytest.mark.parametrize(
    "order", list(orders(("patch", "undo"), ("dispatch", "again"), ("again", "remove"))), ids="-".join
)
def test_a_layer_on_disk(order, tmp_path):
    model, patches = tiny.model(), []
    expected, device = model(**tiny.batch()).loss, DEVICE.index or 0 if DEVICE.type != "cpu" else "cpu"
    places = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    device_map = dict.fromkeys(places, device) | {"model.layers.1": "disk"}

    def dispatch():
        accelerate.hooks.remove_hook_from_submodules(model.model)  # The layer's weights come back from the disk.
        accelerate.dispatch_model(model, device_map, offload_dir=str(tmp_path))

    actions = {
        "patch": lambda: patches.append(patched(model, strict=True)),
        "undo": lambda: patches.pop().undo(),
        "dispatch": dispatch,
        "again": dispatch,
        "remove": lambda: accelerate.hooks.remove_hook_from_submodules(model),
    }
    for action in order:
        actions[action]()
        with torch.no_grad():
            outputs = model(**tiny.batch())
        assert (is_deferred(outputs.logits)) == bool(patches)
        torch.testing.assert_close(outputs.loss, expected)
    assert_stock(model)
