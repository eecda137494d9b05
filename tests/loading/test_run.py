"""What `loss-head run` keeps of a program that trains nothing. tests/trainers/test_run_trainers.py has the patches."""

import json
import os
import signal
import subprocess
import sys
import venv

import pytest

from loss_head_adapters import _run
from loss_head_adapters._cli import main
from processes import HANG_SECONDS, RUN, environment

SHOW = """
import json, os, sys, sitecustomize
heavy = sorted({"torch", "loss_head_adapters"} & set(sys.modules))
print(json.dumps([sys.argv[1:], sys.stdin.read(), sys.path, getattr(sitecustomize, "OWNER", None), heavy]))
"""


def completed(command, folder, variables, **options):
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS, **options
    )


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """Returns the command and the variables that `run` would exec, which spares a test the import of torch."""

    def launch(*arguments, **variables):
        calls = []
        with monkeypatch.context() as patches:
            patches.setattr(os, "environ", environment(tmp_path, **variables))
            patches.setattr(_run, "execute", lambda *given: calls.append(given) or 0)
            assert main(["run", *map(str, arguments)]) == 0
        return calls[0]

    return launch


def test_a_program_keeps_its_arguments_input_path_and_exit_status(tmp_path):
    words = ["--", "a b", "$HOME", "*", "", "--strict", "--", "~", ";"]
    program, variables = [sys.executable, "-c", f"{SHOW}sys.exit(7)", *words], environment(tmp_path)
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'the program'\nprint('customised', end=' ')")
    variables["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    plain, ours = (completed([*start, *program], tmp_path, variables, input="typed") for start in ([], [*RUN, "--"]))
    assert (ours.returncode, ours.stderr) == (7, "")
    assert ours.stdout.endswith(plain.stdout)
    arguments, typed, _, owner, heavy = json.loads(plain.stdout.removeprefix("customised "))
    assert (arguments, typed, owner, heavy) == (words, "typed", "the program", [])


def test_a_program_keeps_its_process_and_its_signals(tmp_path):
    # A shell cannot trap a signal that was ignored when it started, and Python ignores SIGPIPE.
    script = "trap 'echo $$; kill -TERM $$' PIPE; kill -PIPE $$; exit 3"
    process = subprocess.Popen([*RUN, "--", "sh", "-c", script], env=environment(tmp_path), stdout=subprocess.PIPE)
    output, _ = process.communicate(timeout=HANG_SECONDS)
    assert (process.returncode, output) == (-signal.SIGTERM, f"{process.pid}\n".encode())


@pytest.mark.parametrize(
    ("words", "command"),
    [("python a.py --strict", "python a.py --strict"), ("--strict python a.py -- b", "python a.py -- b")],
)
def test_the_first_separator_is_optional(launched, words, command):
    assert launched(*words.split())[0] == command.split()


@pytest.mark.parametrize("path", [None, ""])
def test_an_empty_pythonpath_does_not_become_the_current_folder(launched, tmp_path, path):
    command, variables = launched("--", sys.executable, "-c", "import sys; print(sys.path)", PYTHONPATH=path)
    plain = completed(command, tmp_path, environment(tmp_path, PYTHONPATH=path))
    ours = completed(command, tmp_path, variables)
    assert (ours.stdout, ours.stderr) == (plain.stdout, "")


def test_the_error_of_a_programs_sitecustomize_is_shown(launched, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import not_installed")
    command, variables = launched("--", sys.executable, "-c", "pass", PYTHONPATH=tmp_path)
    assert "No module named 'not_installed'" in completed(command, tmp_path, variables).stderr


@pytest.mark.parametrize("strict", [False, True])
def test_a_python_without_loss_head_says_so(launched, tmp_path, strict):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers" / "trainer.py").touch()
    program = [tmp_path / "bare" / "bin" / "python", "-c", "import transformers.trainer"]
    command, variables = launched(*["--strict"][:strict], "--", *program, PYTHONPATH=None)
    process = completed(command, tmp_path, variables)
    assert process.returncode == strict
    assert "cannot import loss-head" in process.stderr.splitlines()[-1]


def options_of(launch):
    return json.loads(launch[1]["LOSS_HEAD_RUN"])["options"]


BUDGETS = {
    "auto": "auto",
    "Inf": float("inf"),
    "0": 0,
    "4096B": 4096,
    "2e9": 2e9,
    "2_000_000_000": 2e9,
    "2GB": 2e9,
    "2 gb": 2e9,
    "2g": 2**31,
    "2Gi": 2**31,
    "1.5GiB": 3 * 2**29,
    ".5G": 2**29,
    "512M": 2**29,
    "500MB": 5e8,
}


@pytest.mark.parametrize("text", BUDGETS)
def test_a_budget_is_read_as_people_mean_it(launched, text):
    assert options_of(launched("--memory-budget", text, "--", "true"))["memory_budget"] == BUDGETS[text]


@pytest.mark.parametrize("budget", ["2GiB", "inf", "auto"])
def test_a_run_inside_another_keeps_the_options_that_it_does_not_set(launched, tmp_path, budget):
    flags = f"--strict --no-warm-up --memory-budget {budget} --grad-samples 9 --timeout 3 --repo-id a/b --revision main"
    outer = launched(*flags.split(), "--", "true")

    def inner(*words):
        return launched(*words, **{name: outer[1][name] for name in ("LOSS_HEAD_RUN", "PYTHONPATH")})

    assert (options_of(inner("true")), inner("true")[1]["PYTHONPATH"]) == (options_of(outer), outer[1]["PYTHONPATH"])
    changed = inner("--grad-samples", 5, "--timeout", "auto", "--", "true", "--strict")
    assert changed[0] == ["true", "--strict"]
    assert options_of(changed) == options_of(outer) | {"grad_samples": 5, "timeout": "auto"}

    # The outer revision belongs to the outer repository, and an outer snapshot would hide an inner repository.
    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    expected = options_of(outer) | {"repo_id": None, "revision": None}
    outer = inner("--snapshot", tmp_path / "pinned", "true")
    assert options_of(outer) == expected | {"snapshot": str(tmp_path / "pinned")}
    assert options_of(inner("--repo-id", "c/d", "true")) == expected | {"repo_id": "c/d"}


def test_options_reach_the_program(launched, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["snapshot", "~/pinned"]) == 0
    options = options_of(launched("--snapshot=~/pinned", "--no-warm-up", "--timeout", "3", "--", "true", HOME=tmp_path))
    expected = {"snapshot": str(tmp_path / "pinned"), "warm_up": False, "timeout": 3}
    assert expected.items() <= options.items()


@pytest.mark.parametrize(
    ("command", "status", "why"),
    [
        ("no-such-trainer", 127, "command not found"),
        ("train.py", 127, "command not found. For a Python script, write: python train.py"),
        ("~/train.py", 126, "Permission denied"),
        ("./orphan", 127, "the interpreter on its first line does not exist"),
    ],
)
def test_a_command_that_cannot_start_gets_one_line(monkeypatch, tmp_path, capsys, command, status, why):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "train.py").touch()
    (tmp_path / "orphan").write_text(f"#!{tmp_path}/removed/python\n")
    (tmp_path / "orphan").chmod(0o755)
    assert main(["run", "--", command, "--epochs", "1"]) == status
    assert capsys.readouterr() == ("", f"loss-head: cannot run {command}: {why}\n")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("", 2, "name the command"),
        ("--strict --", 2, "name the command"),
        ("--memory-budget 2GX -- absent", 2, "such as 512MiB"),
        ("--memory-budget 2 -- absent", 2, "add a unit, as in 2GiB"),
        ("--memory-budget 4096 -- absent", 2, "4096MiB"),
        ("--memory-budget 2 GB -- absent", 2, "add a unit"),
        ("--grad-samples 0 -- absent", 2, "--grad-samples must be at least 1"),
        ("--memory-budget=-1 -- absent", 2, "such as 512MiB"),
        ("--budget=1 -- absent", 2, "unrecognized arguments"),
        ("--revision main -- absent", 2, "needs a repo_id"),
        ("--snapshot nowhere -- absent", 1, "snapshot.json is missing"),
        ("--version 9 -- absent", 1, "version 9"),
        ("-- absent/python -I train.py", 2, "-I makes Python ignore"),
        ("-- absent/python3.12 -uE train.py", 2, "-E makes Python ignore"),
        ("-- absent/python -Ic pass", 2, "-I makes Python ignore"),
        ("-- absent/python3.13t -uSmtrain", 2, "-S makes Python ignore"),
        ("-- absent/python -W ignore -X dev -I train.py", 2, "-I makes Python ignore"),
        ("-- absent/python --check-hash-based-pycs always -Wignore -E train.py", 2, "-E makes Python ignore"),
        ("-- absent/srun -n 8 python -I train.py", 2, "-I makes Python ignore"),
        ("-- absent/python -Wignore::ImportWarning -m train -I", 127, "command not found"),
        ("-- absent/python -c pass -I", 127, "command not found"),
        ("-- absent/torchrun train.py --language python -E 3", 127, "command not found"),
        ("-- absent/python -u train.py -I", 127, "command not found"),
        ("-- absent/python -mIPython", 127, "command not found"),
    ],
)
def test_bad_options_stop_before_the_program_starts(capsys, arguments, status, message):
    try:
        returned = main(["run", *arguments.split()])
    except SystemExit as error:
        returned = error.code
    assert returned == status
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("line", ["absent/python -E", "absent/env -S python3 -I"])
def test_a_script_whose_first_line_isolates_python_is_told_so(tmp_path, capsys, line):
    (tmp_path / "train").write_text(f"#!{tmp_path}/{line}\n")
    (tmp_path / "train").chmod(0o755)
    assert main(["run", "--", str(tmp_path / "train")]) == 127
    assert f"are patched, because its first line gives Python {line[-2:]}" in capsys.readouterr().err
