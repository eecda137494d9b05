"""Making, verifying and loading snapshots."""

import json
import os
import shutil
from pathlib import Path

import pytest

from hub import REPO, build
from loss_head_adapters import LoadError, load
from loss_head_adapters._cli import main
from loss_head_adapters._loading import packing
from processes import run

NO_NETWORK = """
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "os.fork"), event
sys.addaudithook(refuse)
"""


@pytest.fixture
def snapshot(tmp_path):
    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    return tmp_path / "pinned"


@pytest.mark.parametrize("kernels", ["working", "missing", "failing"])
def test_a_snapshot_runs_triton_with_no_network(snapshot, tmp_path, kernels):
    pytest.importorskip("triton")
    moved = snapshot.rename(tmp_path / "on another machine")
    code = f"""
if {kernels == "missing"}:
    sys.modules["kernels"] = None
import loss_head_adapters
warnings.simplefilter("error", loss_head_adapters.FallbackWarning)
loaded = loss_head_adapters.load({REPO!r}, warm_up={kernels == "working"})
assert (loaded.source, loaded.backend) == ("snapshot", "triton"), loaded
check(loaded.kernels.linear_cross_entropy)
assert "loss_head._triton" not in sys.modules
print(*[module.__file__ for name, module in sys.modules.items() if name.endswith("._triton.projection")])
assert loss_head_adapters.load(revision=loaded.revision, warm_up=False).kernels._module is loaded.kernels._module
"""
    variables = {"LOSS_HEAD_SNAPSHOT": moved, "LOCAL_KERNELS": "malformed" if kernels == "failing" else None}
    assert run(NO_NETWORK + code, tmp_path, **variables).startswith(str(moved))
    assert main(["verify", str(moved)]) == 0


def edit_manifest(folder, **fields):
    path = folder / "snapshot.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda s: (s / "build/torch-cpu/_engine/plan.py").write_text("1 / 0"),
            "cpu/_engine/plan.py was altered",
        ),
        (lambda s: (s / "build/torch-rocm/_triton/rows.py").unlink(), "torch-rocm/_triton/rows.py is missing"),
        (lambda s: (s / "build/torch-cuda/metadata.json").write_text("{}"), "torch-cuda/metadata.json was altered"),
        (lambda s: (s / "build/torch-cpu/_engine/plan.so").touch(), "plan.so was added"),
        (lambda s: (s / "build/torch-cpu/_engine/plan").symlink_to(s.parent), "plan was added"),
        (lambda s: shutil.rmtree(s / "build"), r"is missing, and \d+ more"),
        (lambda s: (s / "snapshot.json").write_text('{"format": 1, "ver'), "snapshot.json cannot be read"),
        (lambda s: (s / "snapshot.json").write_text("[]"), "snapshot.json cannot be read"),
        (lambda s: edit_manifest(s, revision="0" * 40), "snapshot.json was altered"),
        (lambda s: edit_manifest(s, files={}), "snapshot.json was altered"),
        (lambda s: edit_manifest(s, format=2), "has format 2"),
        (shutil.rmtree, "pinned/snapshot.json is missing"),
    ],
)
def test_a_damaged_snapshot_is_an_error_and_never_a_fallback(snapshot, capsys, damage, message):
    damage(snapshot)
    with pytest.raises(LoadError, match=message) as raised:
        load(snapshot=snapshot)
    assert main(["verify", str(snapshot)]) == 1
    assert capsys.readouterr().err == f"loss-head: {raised.value}\n"


def test_a_tampered_snapshot_stops_a_program_before_its_code_runs(snapshot, tmp_path):
    for path in snapshot.glob("build/*/__init__.py"):
        path.write_text("open('ran', 'w')")
    outcome = json.loads(run(f"report({REPO!r})", tmp_path, LOSS_HEAD_SNAPSHOT=snapshot))
    assert "__init__.py was altered" in outcome["error"]
    assert not (tmp_path / "ran").exists()


def test_a_snapshot_of_another_version_or_revision_is_an_error(snapshot):
    with pytest.raises(LoadError, match=r"is version 1 of the kernels, not version 2"):
        load(snapshot=snapshot, version=2)
    assert main(["verify", str(snapshot), "--version", "2"]) == 1
    with pytest.raises(LoadError, match=r"is revision bundled-\w+, not revision abcdef0"):
        load(snapshot=snapshot, revision="abcdef0")


def test_a_snapshot_is_written_whole_or_not_at_all(snapshot, tmp_path, monkeypatch, capsys):
    assert main(["snapshot", str(snapshot)]) == 1
    assert "is not an empty folder" in capsys.readouterr().err
    assert main(["verify", str(snapshot)]) == 0
    umask = os.umask(0)
    os.umask(umask)
    assert snapshot.stat().st_mode & 0o777 == 0o777 & ~umask

    write = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: write(path, data[: None if "rocm" in str(path) else 9]))
    assert main(["snapshot", str(tmp_path / "short")]) == 1
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: write(Path("/dev/full"), data))
    assert main(["snapshot", str(tmp_path / "full")]) == 1
    assert "No space left" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["pinned"]


def test_a_snapshot_fills_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["snapshot", "."]) == 0
    assert sorted(os.listdir()) == ["build", "snapshot.json"]
    assert main(["verify", "."]) == 0


def test_a_snapshot_from_the_hub_holds_every_variant(hub, tmp_path):
    pytest.importorskip("kernels")
    files = build("MARK = 1")
    old, new = hub.publish(files | {"README.md": b"A card."}), hub.publish(build("MARK = 2"))
    code = f"""
from loss_head_adapters._cli import main
def snapshot(folder, *options):
    return main(["snapshot", folder, "--repo-id", {REPO!r}, "--timeout", "inf", *options])
assert snapshot("new", "--version", "1") == 0
assert snapshot("old", "--revision", {old[:8]!r}) == 0
assert snapshot("unknown", "--version", "2") == 1
assert snapshot("unwanted", "--version", "2", "--revision", "v1") == 1
import os, kernels, loss_head_adapters
for folder, revision, mark in (("old", {old!r}, 1), ("new", "v1", 2)):
    loaded = loss_head_adapters.load(snapshot=folder, revision=revision, warm_up=False)
    assert loaded.kernels._module.MARK == mark
    check(loaded.kernels.linear_cross_entropy)
assert loaded.revision == {new!r}
assert kernels.get_kernel({REPO!r}, version=1, trust_remote_code=True).MARK == 2
"""
    run(code, tmp_path, HF_ENDPOINT=hub.url)
    assert {name: (tmp_path / "old" / name).read_bytes() for name in files} == files
    assert not any(path.is_symlink() for path in (tmp_path / "old").rglob("*"))

    # The cache holds an earlier answer, which is not what was asked for.
    for hub.fault in (503, "silent"):
        code = f"""
from loss_head_adapters._cli import main
assert main(["snapshot", "stale", "--repo-id", {REPO!r}, "--timeout", "0.5"]) == 1
"""
        run(code, tmp_path, HF_ENDPOINT=hub.url)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["hf", "new", "old"]


def test_format_1_still_opens(tmp_path):
    """Its bytes are frozen: users keep such folders. It names a Hub commit, and its four functions are stubs."""
    files = json.loads(Path(__file__).with_name("snapshot_format_1.json").read_text())
    packing.write_files(tmp_path, {name: text.encode() for name, text in files.items()})
    loaded = load(snapshot=tmp_path, warm_up=False)
    assert (loaded.source, loaded.revision) == ("snapshot", "0123456789abcdef0123456789abcdef01234567")
    assert loaded.kernels.linear_jsd(backend="torch") == {"backend": "torch"}
