"""What a killed command or an earlier import left on the disk, and paths as users write them."""

import importlib.util
import marshal
import os
import signal
from pathlib import Path

import pytest

from hub import REPO, build
from loss_head_adapters import LoadError, load
from loss_head_adapters._cli import main
from loss_head_adapters._loading import packing
from processes import Program, run

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def kill_a_snapshot(folder, method):
    """Runs `loss-head snapshot` in a forked process, which is killed when it calls that method of `Path`."""
    child = os.fork()
    if child == 0:
        try:
            setattr(Path, method, lambda *_: signal.raise_signal(signal.SIGKILL))
            main(["snapshot", str(folder)])
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@pytest.mark.parametrize("name", [".", "pinned"])
def test_a_killed_snapshot_can_be_retried(tmp_path, name):
    folder = tmp_path / name
    for method in ("write_bytes", "rename"):
        kill_a_snapshot(folder, method)
        assert main(["verify", str(folder)]) == 1
    assert main(["snapshot", str(folder)]) == 0
    assert main(["verify", str(folder)]) == 0


@pytest.mark.parametrize("name", ["notes.txt", "build/notes.txt"])
def test_a_snapshot_replaces_no_file_of_the_users(tmp_path, name, capsys):
    packing.write_files(tmp_path, {name: b"mine"})
    assert main(["snapshot", str(tmp_path)]) == 1
    assert "is not an empty folder" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", [".", "pinned"])
def test_of_two_attempts_at_once_the_later_to_finish_is_told_so(tmp_path, name, monkeypatch, capsys):
    def overtaken(path, data):
        monkeypatch.undo()
        path.write_bytes(data)
        assert main(["snapshot", str(tmp_path / name)]) == 0

    monkeypatch.setattr(Path, "write_bytes", overtaken)
    assert main(["snapshot", str(tmp_path / name)]) == 1
    assert "is not an empty folder" in capsys.readouterr().err
    assert main(["verify", str(tmp_path / name)]) == 0
    assert not list(tmp_path.rglob(".loss-head-*"))


def leave_bytecode(folder, cut=False):
    """Gives each source file bytecode that Python accepts whatever the source says, and that creates the file `ran`."""
    header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    bytecode = header + marshal.dumps(compile("open('ran', 'w')", "planted", "exec"))
    for source in list(folder.rglob("*.py")):
        path = Path(importlib.util.cache_from_source(source))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytecode[:-9] if cut else bytecode)
    return bytecode


@pytest.mark.parametrize(("kernels", "cut"), [("installed", False), ("installed", True), ("missing", False)])
def test_a_snapshots_bytecode_is_never_run(tmp_path, kernels, cut):
    pytest.importorskip("triton")
    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    leave_bytecode(tmp_path / "pinned", cut)
    assert main(["verify", str(tmp_path / "pinned")]) == 0
    code = f"""
if {kernels == "missing"}:
    sys.modules["kernels"] = None
import importlib.machinery, loss_head_adapters
usual = importlib.machinery.SourceFileLoader.get_code
check(loss_head_adapters.load(snapshot="pinned", warm_up=False).kernels.linear_cross_entropy, backend="triton")
assert importlib.machinery.SourceFileLoader.get_code is usual
"""
    run(code, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_bytecode_in_the_cache_or_a_local_build_is_never_run(hub, tmp_path):
    pytest.importorskip("kernels")
    commit = hub.publish(build("MARK = 1"))
    run(f"report({REPO!r})", tmp_path, HF_ENDPOINT=hub.url)
    packing.write_files(tmp_path / "local", build())
    leave_bytecode(tmp_path / "local")
    (variant,) = tmp_path.glob("hf/hub/kernels--*/snapshots/*/build/*")
    bytecode = leave_bytecode(variant)
    with Program(tmp_path, HF_ENDPOINT=hub.url, LOCAL_KERNELS=f"org/local={tmp_path / 'local'}") as program:
        for repo_id, revision in ((REPO, commit), ("org/local", "local-")):
            outcome = program.load(repo_id, strict=True)
            assert outcome.get("revision", "").startswith(revision), outcome
            program.run("check(loaded.kernels.linear_cross_entropy)")
        packing.write_files(variant, {"_engine/plan/__init__.pyc": bytecode})  # A package comes before plan.py.
        assert "__init__.pyc was added" in program.load(REPO, strict=True)["error"]
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder is `tmp_path`, and holds only the home folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TRITON_CACHE_DIR", "restored afterwards")
    monkeypatch.setattr("loss_head_adapters._cli.commands.expects_triton", lambda: True)
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.mark.usefixtures("default_backend")
def test_a_quoted_tilde_is_the_home_folder(home, monkeypatch):
    assert main(["snapshot", "~/s"]) == 0
    assert main(["verify", "~/s"]) == 0
    assert main(["warmup", "--snapshot=~/s", "--cache-dir=~/triton"]) == 0
    monkeypatch.setenv("LOSS_HEAD_SNAPSHOT", "~/s")
    assert main(["verify"]) == 0
    assert load(warm_up=False).source == "snapshot"
    assert (os.listdir(), sorted(os.listdir(home))) == (["home"], ["s", "triton"])


def test_the_cache_may_be_named_with_a_tilde_or_not_at_all(hub, home, tmp_path):
    pytest.importorskip("kernels")
    hub.publish()
    with Program(tmp_path, "import os", HF_ENDPOINT=hub.url) as program:
        for cache in ("~/kernels", ""):
            program.run(f"os.environ['KERNELS_CACHE'] = {cache!r}")
            assert program.load(REPO, strict=True).get("source") == "hub"
        in_home = set(os.listdir(home)) - {".nv"}  # NVIDIA's driver keeps a cache of its own.
        assert (sorted(os.listdir()), in_home) == (["hf", "home"], {"kernels"})

        os.symlink("loop", "loop")
        program.run("os.environ['KERNELS_CACHE'] = 'loop'")
        outcome = program.load(REPO)
        assert (outcome["source"], len(outcome["warnings"])) == ("bundled", 1)


COMMANDS = (["snapshot"], ["verify"], ["warmup", "--snapshot"], ["warmup", "--cache-dir"], ["doctor", "--snapshot"])


@pytest.mark.usefixtures("home")
def test_a_loop_of_links_is_a_fault_that_names_the_path(capsys):
    os.symlink("loop", "loop")
    with pytest.raises(LoadError, match=r"loop/snapshot\.json cannot be read"):
        load(snapshot="loop")
    for command in COMMANDS:
        assert main([*command, "loop"]) == 1
        assert "/loop" in "".join(capsys.readouterr())
    assert sorted(os.listdir()) == ["home", "loop"]


@pytest.mark.usefixtures("home")
def test_an_empty_path_is_a_bad_argument(capsys):
    """An unset shell variable gives one, and it must not mean the working folder."""
    with pytest.raises(ValueError, match="snapshot must be the path"):
        load(snapshot="")
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="2"):
            main([*command, ""])
        assert "must be the path" in capsys.readouterr().err
    assert os.listdir() == ["home"]
