"""Python imports this file at the start of each process under `loss-head run`, which puts its folder on PYTHONPATH.

Most of those processes never train, and some are of another Python. So this file needs only the standard library, and
imports loss-head only once the program has imported a library that loss-head can patch.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Finder:
    """Lets the other finders find a watched module, and gives it a loader that reports the end of its import."""

    def __init__(self, names: list[str], options: dict[str, Any]) -> None:
        self._names, self._options = set(names), options

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        self._names.remove(name)  # Another tool's finder may ask all the finders in turn, as this one does.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            self._names.add(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)
        return spec

    def imported(self, module: ModuleType) -> None:
        try:
            from loss_head_adapters._run import on_import
        except ImportError as error:
            fault = f"{sys.executable} cannot import loss-head ({error})"
            if self._options["strict"]:
                raise RuntimeError(f"{fault}. --strict does not allow the stock path") from error
            print(f"loss-head: this process is not patched, because {fault}", file=sys.stderr)
        else:
            on_import(module, self._options)


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._finder.imported(module)


def _watch_imports(settings: str) -> None:
    import json

    request = json.loads(settings)
    finder = _Finder(request["modules"], request["options"])
    sys.meta_path.insert(0, finder)
    for name in request["modules"]:
        if name in sys.modules:  # A `.pth` file has imported it.
            finder.imported(sys.modules[name])


def _give_way() -> None:
    """Leaves `sys.path` as the program expects it, and imports the `sitecustomize` that this one has hidden."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours  # The import that is running this file expects to find a module there.


if __name__ == "sitecustomize":
    if "LOSS_HEAD_RUN" in os.environ:
        _watch_imports(os.environ["LOSS_HEAD_RUN"])
    _give_way()
