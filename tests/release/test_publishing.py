"""The repository as kernel-builder and the Hub will meet it. Neither is run: these repeat their steps and rules."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jinja2
import pytest
import torch
import yaml

from build_variants import PACKAGE, ROOT, packing
from hub import REPO, build
from loss_head_adapters._loading.builds import torch_backend
from processes import HANG_SECONDS, environment, run

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

REGISTRATIONS = {"custom_op", "triton_op", "register_kernel", "register_fake", "register_vmap"}


def broken_rules(source):
    try:
        tree = ast.parse(source, feature_version=(3, 9))
    except SyntaxError:
        return {"Python 3.9 syntax"}
    broken, nodes = set(), list(ast.walk(tree))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0]
    if {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"torch", "triton"}:
        broken.add("imports")
    hints = [getattr(node, field, None) for node in nodes for field in ("annotation", "returns")]
    if "__future__" not in imported and any("|" in ast.unparse(hint) for hint in hints if hint):
        broken.add("deferred annotations")  # `int | None` parses in 3.9, but cannot be evaluated.
    for node in nodes:
        # `feature_version` lets this through, though without parentheses it needs Python 3.10.
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.NamedExpr):
            broken.add("Python 3.9 syntax")
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in REGISTRATIONS:
            name = ast.unparse(node.args[0]) if node.args else ""
            broken |= set() if name.startswith("add_op_namespace_prefix(") else {"op namespace"}
        if isinstance(node, ast.Try) and re.search(r"from \.+_ops import", ast.unparse(node)):
            broken.add("no fallback for _ops")
    return broken


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("match x:\n    case 1: pass", "Python 3.9 syntax"),
        ("x[y := 1]", "Python 3.9 syntax"),
        ("import numpy.linalg", "imports"),
        ("from loss_head._engine.plan import Job", "imports"),
        ("def f(x: int | None): pass", "deferred annotations"),
        ("@torch.library.register_fake(NAME)\ndef f(): pass", "op namespace"),
        ("try:\n    from ._ops import ops\nexcept ImportError: pass", "no fallback for _ops"),
    ],
)
def test_each_rule_catches_its_fault(source, rule):
    assert broken_rules(source) == {rule}


def test_the_package_keeps_to_the_hubs_rules():
    sources = packing.read_sources(PACKAGE)
    assert {name: broken for name, source in sources.items() if (broken := broken_rules(source))} == {}
    shipped = {path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts}
    assert shipped == {PACKAGE / name for name in [*sources, "_ops.py"]}
    assert "/torch-ext/loss_head/_ops.py" in (ROOT / ".gitignore").read_text().splitlines()


def test_builds_without_nix_say_what_build_toml_says():
    general = tomllib.loads((ROOT / "build.toml").read_text())["general"]
    ours = [packing.NAME, packing.VERSION, packing.LICENSE, list(packing.BACKENDS)]
    assert [general[name] for name in ("name", "version", "license", "backends")] == ours


def publishing_steps():
    return yaml.safe_load((ROOT / ".github/workflows/publish.yml").read_text())["jobs"]["publish"]["steps"]


def filled_in_build_toml(source):
    text = re.sub(r"^# (\S+ = )", r"\1", (ROOT / "build.toml").read_text(), flags=re.MULTILINE)
    text = re.sub(r"^source = .*", f'source = "{source}"', text, flags=re.MULTILINE)
    return re.sub(r"repo-id = .*", f'repo-id = "{REPO}"', text)


def test_build_toml_parses_as_it_is_and_as_a_publisher_fills_it_in(tmp_path):
    parser = pytest.importorskip("kernels._rust").Build
    assert parser.open(ROOT) is not None
    (tmp_path / "build.toml").write_text(filled_in_build_toml("https://example.org/a/b"))
    assert parser.open(tmp_path) is not None
    (tmp_path / "build.toml").write_text(filled_in_build_toml("nonsense"))
    with pytest.raises(ValueError, match="invalid git URL"):  # So the key is one that the parser reads.
        parser.open(tmp_path)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the workflow's step needs tomllib")
@pytest.mark.parametrize("repository", ["a/b", "a/fork"])
def test_the_workflow_publishes_only_from_the_repository_that_build_toml_names(tmp_path, repository):
    (tmp_path / "build.toml").write_text(filled_in_build_toml("https://example.org/a/b"))
    (tmp_path / "flake.lock").touch()
    (step,) = [step for step in publishing_steps() if step.get("name") == "Check the set-up"]
    variables = {"GITHUB_SERVER_URL": "https://example.org", "GITHUB_REPOSITORY": repository, "GITHUB_ENV": "variables"}
    variables = environment(tmp_path, HAS_TOKEN="true", **variables)
    command = [sys.executable, "-c", step["run"]]
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    if repository == "a/b":
        assert (process.returncode, (tmp_path / "variables").read_text()) == (0, f"KERNEL_REPO_ID={REPO}\n")
    else:
        assert process.returncode == 1
        assert process.stdout.startswith('::error::Commit source = "https://example.org/a/fork" in build.toml')


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_the_job_builds_the_pushed_commit_unedited(tmp_path):
    """Runs the job's script on a local repository. In place of Nix, a script prints what the builder would record."""
    pushed = tmp_path / "pushed"
    packing.write_files(pushed, {"build.toml": (ROOT / "build.toml").read_bytes()})
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
        subprocess.run(["git", *command.split()], cwd=pushed, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=pushed, text=True).strip()
    packing.write_files(tmp_path, {"nix": b"#!/bin/sh\necho built $(git describe --always --dirty --abbrev=40)\n"})
    (tmp_path / "nix").chmod(0o755)
    script = publishing_steps()[-1]["env"]["SCRIPT"].replace("/tmp/source", str(tmp_path / "source"))
    variables = {"SOURCE_URL": pushed, "SOURCE_COMMIT": commit, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(
        ["sh", "-c", script], env=environment(tmp_path, KERNEL_REPO_ID=REPO, **variables), text=True
    )
    assert re.findall(r"built (.*)", output) == [commit] * 2


def test_the_job_gets_the_token_only_as_a_secret_and_has_room_for_the_build(hub, tmp_path):
    """Runs the workflow's last step with the real `hf`. The stand-in Hub records the job and refuses it."""
    step = publishing_steps()[-1]
    variables = {name: value.replace("${{ secrets.HF_TOKEN }}", "hf_secret") for name, value in step["env"].items()}
    variables |= {"GITHUB_SERVER_URL": "https://example.org", "GITHUB_REPOSITORY": "a/b", "GITHUB_SHA": "c" * 40}
    variables |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "IMAGE": "builder"}
    variables = environment(
        tmp_path, HF_ENDPOINT=hub.url, HF_HUB_DISABLE_UPDATE_CHECK=1, KERNEL_REPO_ID=REPO, **variables
    )
    process = subprocess.run(
        ["bash", "-ec", step["run"]], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert process.returncode != 0
    assert [path for path, _ in hub.posted] == ["/api/jobs/org"], process.stderr[-4000:]
    job = hub.posted[0][1]
    assert job.pop("secrets") == {"HF_TOKEN": "hf_secret"}
    assert "hf_secret" not in json.dumps(job) + process.stdout + process.stderr
    assert (job["flavor"], job["timeoutSeconds"]) == ("cpu-xl", 345 * 60)
    assert job["command"] == ["sh", "-c", step["env"]["SCRIPT"]]
    assert job["environment"] == {
        "KERNEL_REPO_ID": REPO,
        "SOURCE_URL": "https://example.org/a/b",
        "SOURCE_COMMIT": "c" * 40,
    }
    assert set(re.findall(r"\$(\w+)", step["env"]["SCRIPT"])) == set(job["environment"])


@pytest.fixture
def built(tmp_path):
    pytest.importorskip("kernels")
    packing.write_files(tmp_path / "built", build())
    return {"LOCAL_KERNELS": f"{REPO}={tmp_path / 'built'}"}


def test_the_cards_example_runs(built, tmp_path):
    card = jinja2.Template((ROOT / "CARD.md").read_text(), undefined=jinja2.StrictUndefined).render(repo_id=REPO)
    (example,) = re.findall(r"```python\n(.*?)```", card, re.DOTALL)
    assert run(f"{example}assert weight.grad.any()", tmp_path, **built).startswith("tensor(")


def test_kernels_ci_passes_with_the_tests_alone(built, tmp_path):
    shutil.copytree(ROOT / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("__pycache__", "*.json"))
    # The project may be installed here, which it is not there.
    runner = "import sys, pytest; sys.modules.update(loss_head=None, loss_head_adapters=None); sys.exit(pytest.main())"
    command = [sys.executable, "-c", runner, "tests", "-m", "kernels_ci", "-p", "no:cacheprovider"]
    variables = environment(tmp_path, TRITON_INTERPRET=None, **built)
    process = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    assert re.search(r"= 4 passed", process.stdout)


@pytest.mark.skipif(
    torch_backend() != "cpu" and not torch.accelerator.is_available(),
    reason="its runner needs the GPU of torch's build",
)
def test_kernels_benchmark_runs_and_verifies(built, tmp_path):
    pytest.importorskip("tabulate")
    (tmp_path / "built/benchmarks").mkdir()
    for path in (ROOT / "benchmarks").glob("benchmark*.py"):
        shutil.copy(path, tmp_path / "built/benchmarks")
    code = """
from importlib.metadata import entry_points
sys.argv = "kernels benchmark ./built --iterations 2 --warmup 1 --output results.json".split()
entry_points(group="console_scripts")["kernels"].load()()
"""
    run(code, tmp_path)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [result["verified"] for result in results] == [True] * 3
