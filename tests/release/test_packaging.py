"""The local build, the installed package, and life without Triton. Each runs in a process of its own."""

import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from build_variants import ROOT
from hub import build
from processes import PRELUDE, environment, run


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
def test_make_build_replaces_the_variants_and_nothing_else(tmp_path):
    for name in ("build/torch-cpu/stale.py", "build/notes.txt", ".venv/installed-hub", "pyproject.toml"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    command = ["make", "-f", ROOT / "Makefile", "-o", ".venv/installed-hub", "build"]
    command += ["VENV=.venv", f"BIN={Path(sys.executable).parent}"]
    subprocess.run(command, cwd=tmp_path, env=environment(tmp_path), check=True)
    files = {path.relative_to(tmp_path).as_posix(): path for path in (tmp_path / "build").rglob("*") if path.is_file()}
    assert {name: path.read_bytes() for name, path in files.items()} == build() | {"build/notes.txt": b""}


def committed_copy(folder):
    """A repository of what git would take from this tree, so without the generated _ops.py."""
    ignored = shutil.ignore_patterns("__pycache__", "_ops.py")
    for name in ("torch-ext", "adapters", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_from_another_folder(tmp_path, route):
    pytest.importorskip("hatchling")
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    source, home = committed_copy(tmp_path / "source"), tmp_path / "env"
    # The new environment borrows torch, pip and hatchling. Their folder's .pth files, and so this project, stay out.
    venv.create(home, symlinks=True)
    borrowed = [path for path in sys.path if "site-packages" in path or not Path(path).resolve().is_relative_to(ROOT)]
    next(home.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(borrowed))

    def call(program, *arguments, **more):
        variables = environment(tmp_path, PYTHONPATH=None, TRITON_INTERPRET=None, **more)
        command = [home / "bin" / program, *arguments]
        process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr[-4000:]
        return process

    offline, wanted = ["--no-deps", "--no-index", "--no-build-isolation"], f"git+{source.as_uri()}"
    if route == "wheel":
        call("python", "-m", "pip", "wheel", *offline, source)
        (wanted,) = tmp_path.glob("*.whl")
    call("python", "-m", "pip", "install", "--ignore-installed", *offline, wanted)
    shutil.rmtree(source)

    call("loss-head", "snapshot", "pinned")
    code = """
for snapshot in (None, "pinned"):
    report(snapshot=snapshot, strict=True)
    check(loaded.kernels.linear_cross_entropy)
import loss_head, loss_head_adapters
assert all(module.__file__.startswith(sys.prefix) for module in (loss_head, loss_head_adapters))
"""
    bundled, pinned = map(json.loads, call("python", "-c", PRELUDE + code).stdout.splitlines())
    assert (bundled["source"], pinned["source"], pinned["revision"]) == ("bundled", "snapshot", bundled["revision"])

    if route == "wheel":
        pytest.importorskip("trl")
        command = "run", "--strict", "--", home / "bin" / "python", *trl_sft(tmp_path)
        errors = call("loss-head", *command, CUDA_VISIBLE_DEVICES="").stderr  # Each GPU would get a rank.
        (line,) = [line for line in errors.splitlines() if line.startswith("loss-head")]
        assert line.startswith("loss-head: served 2 with patch_trl")


def trl_sft(folder):
    """Python's arguments for `trl sft`, which starts another process to train a tiny model for two steps."""
    import tiny

    tiny.model().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    tiny.dataset("completions").to_json(folder / "data" / "train.jsonl")
    options = "--model_name_or_path model --dataset_name data --output_dir out --max_steps 2 --report_to none"
    return ["-c", "from trl.cli import main; raise SystemExit(main())", "sft", *options.split(), "--use_cpu"]


def test_without_triton(tmp_path):
    code = """
import pytest
sys.modules["triton"] = None
import loss_head
with warnings.catch_warnings(record=True) as caught:
    check(loss_head.linear_cross_entropy)
print(sum("slower torch backend" in str(warning.message) for warning in caught) == (device != "cpu"))
with pytest.raises(ValueError, match="backend='triton'.*could not be imported"):
    check(loss_head.linear_cross_entropy, backend="triton")
with pytest.warns(RuntimeWarning, match="slower torch backend on cuda"):
    loss_head._engine.backend.choose_backend("auto", torch.device("cuda"))
"""
    assert run(code, tmp_path).strip() == "True"


def test_triton_on_the_cpu_needs_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    code = """
import loss_head
try:
    loss_head.token_logprobs(hidden.cpu(), labels.cpu(), backend="triton")
except ValueError as error:
    print(error)
"""
    assert "TRITON_INTERPRET=1" in run(code, tmp_path, TRITON_INTERPRET=None)
