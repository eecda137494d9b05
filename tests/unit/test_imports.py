"""Each folder imports only from the layers below its own, as docs/architecture.md draws them."""

import ast
import graphlib
from pathlib import Path

import pytest

from build_variants import ROOT

# From the top down. The names in one set are peers, which may not import each other.
LAYERS = {
    "torch-ext/loss_head": [
        {"__init__"},
        {"_api"},
        {"_autograd"},
        {"_engine"},
        {"_triton", "_torch"},
        {"_common", "_ops"},
    ],
    "adapters/loss_head_adapters": [
        {"__init__", "__main__"},
        {"_cli", "torchtitan", "verl"},
        {"_run"},
        {"_trl", "_verl", "_torchtitan", "_head_patch"},
        {"_transformers", "_megatron"},
        {"_logits"},
        {"_patching"},
        {"_loading"},
        {"_warmup"},
        {"_common"},
    ],
}


def imported_modules(source, package):
    """Dotted names from the root of the package, for relative imports too. `package` is the importing file's."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, [*base, node.module, alias.name])) for alias in node.names)


def upward_imports(folder, path, source):
    depth = {name: index for index, peers in enumerate(LAYERS[folder]) for name in peers}
    root, own = Path(folder).name, path.with_suffix("").parts[0]
    assert own in depth, f"{path} is in no layer"
    names = [name.split(".") for name in imported_modules(source, (root, *path.parent.parts))]
    layers = {[*parts, "__init__"][1] for parts in names if parts[0] == root}
    return {layer for layer in layers - {own} if depth.get(layer, 0) <= depth[own]}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder):
    paths = [path.relative_to(ROOT / folder) for path in (ROOT / folder).rglob("*.py")]
    found = {str(path): upward_imports(folder, path, (ROOT / folder / path).read_text()) for path in paths}
    assert len(found) > 30
    assert {path: layers for path, layers in found.items() if layers} == {}


@pytest.mark.parametrize(
    ("source", "wrong"),
    [
        ("from .._engine.plan import Plan", {"_engine"}),
        ("def late():\n    from .. import _torch", {"_torch"}),
        ("import loss_head._api.checks", {"_api"}),
        ("from .. import linear_jsd", {"linear_jsd"}),
        ("from .._common import tiling\nfrom .gemm import main_loop", set()),
    ],
)
def test_a_wrong_import_is_found(source, wrong):
    assert upward_imports("torch-ext/loss_head", Path("_triton/rows.py"), source) == wrong


def test_the_adapters_import_no_kernels_and_the_tests_no_other_tests():
    """The adapters may serve with another revision, and the tests share only `support`."""
    for folder, prefix in (("adapters", "loss_head."), ("tests", "test_")):
        for path in (ROOT / folder).rglob("*.py"):
            assert not [name for name in imported_modules(path.read_text(), ()) if f"{name}.".startswith(prefix)], path


@pytest.mark.parametrize("folder", LAYERS)
def test_no_modules_import_each_other_in_a_circle(folder):
    """A package's `__init__` gathers its modules, so importing one of those does not count as importing it."""
    root = (ROOT / folder).parent
    files = {".".join(path.relative_to(root).with_suffix("").parts): path for path in (ROOT / folder).rglob("*.py")}
    graph = {}
    for module, path in files.items():
        names = list(imported_modules(path.read_text(), tuple(module.split(".")[:-1])))
        graph[module] = {name if name in files else name.rpartition(".")[0] for name in names} & files.keys() - {module}
    assert sum(map(len, graph.values())) > 100
    graphlib.TopologicalSorter(graph).prepare()


def test_few_files_look_at_the_call_stack():
    """A warning points at the program's line, and TRL's own heads are told from other readers of an adapted head."""
    folder = ROOT / "adapters/loss_head_adapters"
    words = ("currentframe", "_getframe", "_current_frames", "inspect.stack")
    found = {
        str(path.relative_to(folder)) for path in folder.rglob("*.py") if any(w in path.read_text() for w in words)
    }
    assert found == {"_common/errors.py", "_trl/adapted_heads.py"}
