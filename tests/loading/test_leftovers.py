"""What a killed command or an earlier import left on the disk, and paths as users write them."""

import importlib.util
import itertools
import marshal
import os
import signal
from pathlib import Path

import pytest

import build_variants
from hub import REPO, build
from loss_head_adapters import LoadError, load
from loss_head_adapters._cli import main
from processes import Program, run

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def interrupt_snapshot(folder, method, call, signal_number=signal.SIGKILL):
    """Runs `loss-head snapshot` in a forked process, which gets the signal before that call of a method of `Path`."""
    child = os.fork()
    if child == 0:
        real, calls = getattr(Path, method), itertools.count(1)

        def interrupted(*arguments):
            if next(calls) == call:
                signal.raise_signal(signal_number)
            return real(*arguments)

        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            setattr(Path, method, interrupted)
            main(["snapshot", str(folder)])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert main(["verify", str(folder)]) == 1


@pytest.mark.parametrize(
    ("exists", "interruptions"),
    [
        (True, [("write_bytes", 20)]),
        (True, [("rename", 1)]),
        (True, [("rename", 2)]),
        (True, [("rename", 2), ("rename", 2), ("rename", 2)]),
        (True, [("rename", 2, signal.SIGINT)]),
        (False, [("write_bytes", 20), ("rename", 1)]),
    ],
)
def test_a_killed_snapshot_can_be_retried(tmp_path, exists, interruptions):
    folder = tmp_path / "pinned"
    if exists:
        folder.mkdir()
    for interruption in interruptions:
        interrupt_snapshot(folder, *interruption)
    assert main(["snapshot", str(folder)]) == 0
    assert main(["verify", str(folder)]) == 0
    assert (os.listdir(tmp_path), sorted(os.listdir(folder))) == (["pinned"], ["build", "snapshot.json"])


@pytest.mark.parametrize("name", ["notes.txt", "build/notes.txt", ".loss-head-notes/notes.txt"])
def test_a_retry_removes_no_file_of_the_users(tmp_path, name, capsys):
    interrupt_snapshot(tmp_path, "rename", 2)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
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


@pytest.mark.parametrize(("kernels", "cut"), [("installed", False), ("missing", True)])
def test_a_snapshots_bytecode_is_never_run(tmp_path, kernels, cut):
    pytest.importorskip("triton")
    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    leave_bytecode(tmp_path / "pinned", cut)
    assert main(["verify", str(tmp_path / "pinned")]) == 0
    code = f"""
if {kernels == "missing"}:
    sys.modules["kernels"] = None
import loss_head_adapters
check(loss_head_adapters.load(snapshot="pinned", warm_up=False).kernels.linear_cross_entropy, backend="triton")
"""
    run(code, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_bytecode_in_the_cache_or_a_local_build_is_never_run(hub, tmp_path):
    pytest.importorskip("kernels")
    commit = hub.publish(build("MARK = 1"))
    run(f"report({REPO!r}, timeout=120)", tmp_path, HF_ENDPOINT=hub.url)
    build_variants.build_variants(tmp_path / "local")
    leave_bytecode(tmp_path / "local")
    (variant,) = tmp_path.glob("hf/hub/kernels--*/snapshots/*/build/*")
    bytecode = leave_bytecode(variant)
    (variant / "_engine/plan").mkdir()  # A package takes precedence over plan.py, and needs no source.
    (variant / "_engine/plan/__init__.pyc").write_bytes(bytecode)
    with Program(tmp_path, HF_ENDPOINT=hub.url, LOCAL_KERNELS=f"org/local={tmp_path / 'local'}") as program:
        for repo_id, revision in ((REPO, commit), ("org/local", "local-")):
            outcome = program.load(repo_id, timeout=120, strict=True)
            assert outcome.get("revision", "").startswith(revision), outcome
            program.run("check(loaded.kernels.linear_cross_entropy)")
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
    pytest.importorskip("kernels", "0.19")  # Earlier releases read the variable once, when they are imported.
    hub.publish()
    with Program(tmp_path, "import os", HF_ENDPOINT=hub.url) as program:
        for cache in ("~/kernels", ""):
            program.run(f"os.environ['KERNELS_CACHE'] = {cache!r}")
            assert program.load(REPO, timeout=120, strict=True).get("source") == "hub"
        in_home = set(os.listdir(home)) - {".nv"}  # NVIDIA's driver keeps a cache of its own.
        assert (sorted(os.listdir()), in_home) == (["hf", "home"], {"kernels"})

        os.symlink("loop", "loop")
        for cache, why in (("loop", "loop of symbolic links"), ("~no-such-user/kernels", "KERNELS_CACHE")):
            program.run(f"os.environ['KERNELS_CACHE'] = {cache!r}")
            outcome = program.load(REPO, timeout=120)
            assert (outcome["source"], why in outcome["warnings"][0]) == ("bundled", True)


COMMANDS = (["snapshot"], ["verify"], ["warmup", "--snapshot"], ["warmup", "--cache-dir"], ["doctor", "--snapshot"])


@pytest.mark.parametrize("path", ["loop", "loop/s"])
@pytest.mark.usefixtures("home")
def test_a_loop_of_links_is_named(path, capsys):
    os.symlink("loop", "loop")
    with pytest.raises(LoadError, match=f"{path} leads into a loop of symbolic links") as raised:
        load(snapshot=path)
    for command in COMMANDS:
        assert main([*command, path]) == 1
        assert str(raised.value) in "".join(capsys.readouterr())
    assert sorted(os.listdir()) == ["home", "loop"]


@pytest.mark.parametrize(
    ("path", "why"), [("", "must be the path"), ("~no-such-user/s", "starts with an unknown home")]
)
@pytest.mark.usefixtures("home")
def test_a_path_that_names_no_folder_is_a_bad_argument(path, why, capsys):
    with pytest.raises(ValueError, match=f"snapshot {why}"):
        load(snapshot=path)
    for command in COMMANDS:
        with pytest.raises(SystemExit, match="2"):
            main([*command, path])
        assert why in capsys.readouterr().err
    assert os.listdir() == ["home"]
