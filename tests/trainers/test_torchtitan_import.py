"""What importing the override's module does beside a torchtitan that we cannot serve. This needs no torchtitan."""

import importlib
import sys

import pytest

from loss_head_adapters import LoadError, patch_torchtitan

VERSION = "__version__ = '9.0.0'"
# The files of the installed package, and what the error says about it.
INSTALLED = {
    "none": (None, r"and torchtitan does not import \(ModuleNotFoundError"),
    "no Trainer": ({"__init__": VERSION}, r"torchtitan 9\.0\.0 does not import .*torchtitan\.trainer"),
    "another torch": ({"__init__": "raise RuntimeError('Unsupported torch')"}, "does not import .*Unsupported torch"),
    "no loss": ({"__init__": VERSION, "trainer": ""}, r"torchtitan 9\.0\.0 differs: .*torchtitan\.components"),
}


@pytest.fixture
def no_imported_torchtitan():
    def take_out():
        names = [name for name in sys.modules if name.split(".")[0] == "torchtitan"]
        return {
            name: sys.modules.pop(name) for name in [*names, "loss_head_adapters.torchtitan"] if name in sys.modules
        }

    before = take_out()
    yield
    take_out()
    sys.modules.update(before)


@pytest.mark.usefixtures("no_imported_torchtitan")
@pytest.mark.parametrize("installed", INSTALLED)
def test_a_torchtitan_that_is_not_served_is_a_load_error(monkeypatch, tmp_path, installed):
    files, cause = INSTALLED[installed]
    if files is None:
        sys.modules["torchtitan"] = None
    else:
        (tmp_path / "torchtitan").mkdir()
        for name, source in files.items():
            (tmp_path / "torchtitan" / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LoadError, match=cause):
        importlib.import_module("loss_head_adapters.torchtitan")
    with pytest.raises(LoadError, match=cause):
        patch_torchtitan()
