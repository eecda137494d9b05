"""`load` and the real client against a stand-in Hub, up and down.

No test measures time. A load has no timeout where the Hub answers, and a short one only where it never will.
"""

import collections
import contextlib
import json
import queue
import re
import shutil
import subprocess
import sys
import types

import pytest
from packaging.version import Version

from build_variants import ROOT, packing
from hub import REPO, build, closed_port
from loss_head_adapters import LoadError
from loss_head_adapters._loading import download
from loss_head_adapters._loading.builds import torch_backend
from processes import HANG_SECONDS, Program, environment, run

KERNELS = Version(pytest.importorskip("kernels").__version__)
TRUST = [REPO] if Version("0.17") <= KERNELS else True


def assert_got(outcome, source, revision, *why):
    """A fallback, and only a fallback, gives one warning, which says why."""
    assert (outcome.get("source"), outcome["revision"][: len(revision)]) == (source, revision), outcome
    assert len(outcome["warnings"]) == bool(why), outcome
    assert all(part in outcome["warnings"][0] for part in why), outcome


def test_get_kernel_downloads_a_build_that_works_beside_the_pip_copy(hub, tmp_path):
    pytest.importorskip("triton")
    commit = hub.publish()
    code = f"""
import kernels, loss_head, loss_head_adapters, pytest
with pytest.raises(ValueError, match="trust"):
    kernels.get_kernel({REPO!r}, version=1)
module = kernels.get_kernel({REPO!r}, version=1, trust_remote_code={TRUST!r})
assert module.__all__ == loss_head.__all__ and {commit!r} in module.__file__
loaded = loss_head_adapters.load({REPO!r}, timeout=1e9, warm_up=False, strict=True)
assert (loaded.source, loaded.revision) == ("hub", {commit!r})
for functions in (module, loss_head, loaded.kernels):
    for backend in ("torch", "triton"):
        check(functions.linear_cross_entropy, backend=backend)
    check(torch.compile(functions.linear_cross_entropy, fullgraph=True, backend="aot_eager"))

logits, teacher = hidden.double() @ weight.double().T, weight.detach().flip(0)
logprobs, teachers = logits.log_softmax(1), (hidden.double() @ teacher.double().T).log_softmax(1).detach()
expected = [*[logprobs[labels, labels].float()] * 2, (teachers.exp() * (teachers - logprobs)).sum(1).mean().float()]
for functions in (module, loaded.kernels):
    def others():
        return [
            functions.token_logprobs(logits.float(), labels).logprobs,
            functions.linear_logprobs(hidden, weight, labels).logprobs,
            functions.linear_jsd(hidden, weight, hidden, teacher, beta=0).loss,
        ]
    torch.testing.assert_close(others(), expected)
    torch.testing.assert_close(torch.compile(others, fullgraph=True, backend="aot_eager")(), expected)
"""
    run(code, tmp_path, HF_ENDPOINT=hub.url)
    assert any(path.endswith("/_triton/projection.py") for path in hub.downloads())


def test_get_kernel_takes_a_build_that_load_has_imported(hub, tmp_path):
    """In the second process `__init__.py` has the bytecode that `kernels` wrote in the first."""
    hub.publish()
    code = f"""
report({REPO!r}, strict=True)
import kernels
check(kernels.get_kernel({REPO!r}, version=1, trust_remote_code={TRUST!r}).linear_cross_entropy)
check(loaded.kernels.linear_cross_entropy)
"""
    for _ in range(2):
        run(code, tmp_path, HF_ENDPOINT=hub.url, PYTHONDONTWRITEBYTECODE=None)


@pytest.mark.parametrize("fault", [429, 503, "silent", "cut", "stalled"])
def test_a_failing_hub_gives_the_cache_or_else_the_bundled_copy(hub, tmp_path, fault):
    first = hub.publish(build("MARK = 1"))
    options, why = ({}, str(fault)) if isinstance(fault, int) else ({"timeout": 1}, "")
    why = "timeout of 1 s" if fault in ("silent", "stalled") else why
    with Program(tmp_path, HF_ENDPOINT=hub.url) as program:
        hub.fault = fault
        assert_got(program.load(REPO, **options), "bundled", "bundled-", REPO, why, "the bundled copy")

        hub.fault = None
        assert_got(program.load(REPO), "hub", first)

        # A newer commit that never arrives whole must not hide the one that did.
        hub.publish(build("MARK = 2"))
        hub.fault = fault
        assert_got(program.load(REPO, **options), "cache", first, REPO, why, first)
        assert program.run("print(loaded.kernels._module.MARK, end='')") == "1"

        refused = program.load(REPO, strict=True, **options)
        assert "strict=True" in refused["error"]
        assert refused["warnings"] == []


@pytest.mark.parametrize("fault", ["silent", "stalled"])
def test_a_request_that_hangs_for_ever_does_not_keep_the_process_from_exiting(hub, tmp_path, fault):
    hub.publish()
    hub.fault = fault
    with Program(tmp_path, HF_ENDPOINT=hub.url, HF_HUB_DOWNLOAD_TIMEOUT=10**6) as program:
        while not hub.hanging.is_set():  # Each attempt keeps the files that it got, until one reaches the stall.
            assert_got(program.load(REPO, timeout=2), "bundled", "bundled-", "timeout of 2 s")


@pytest.mark.parametrize(
    ("timeout", "pauses", "failure"),
    [
        ("auto", [9] * 13, None),
        ("auto", [9, 11], "nothing arrived within the timeout of 10 s"),
        ("auto", [9] * 14, "no complete answer within the timeout of 120 s"),
        (30, [29], None),
        (30, [16, 16], "no complete answer within the timeout of 30 s"),
    ],
)
def test_auto_waits_while_answers_arrive_and_a_number_covers_them_all(monkeypatch, timeout, pauses, failure):
    """The clock is the test's own, and moves by one pause for each answer."""
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(download, "monotonic", lambda: clock.now)
    waiter, remaining = download.Download(REPO, timeout), iter(pauses)

    def get(timeout):
        pause = next(remaining)
        clock.now += min(pause, timeout)
        if pause > timeout:
            raise queue.Empty
        return "an answer"

    with pytest.raises(LoadError, match=failure) if failure else contextlib.nullcontext():
        assert [waiter._next(types.SimpleNamespace(get=get)) for _ in pauses] == ["an answer"] * len(pauses)


def test_a_wait_for_the_hub_is_announced(hub, tmp_path):
    hub.fault = "silent"
    with Program(tmp_path, HF_ENDPOINT=hub.url) as program:
        program.begin_load(REPO)
        while program.line("stderr") != f"loss-head is fetching {REPO} from the Hub.\n":
            pass
        hub.fault = 503
        assert program.outcome()["source"] == "bundled"


def test_a_download_draws_no_progress_bars_and_changes_no_setting_of_the_process(hub, tmp_path):
    hub.publish()
    code = f"""
import contextlib, io, multiprocessing, os
from huggingface_hub import constants, utils
def settings():
    session, names = utils.get_session(), [name for name in vars(constants) if name.isupper()]
    variables = {{name: value for name, value in os.environ.items() if name.startswith(("HF_", "KERNELS_"))}}
    return session, session.timeout, utils.are_progress_bars_disabled(), variables, [vars(constants)[n] for n in names]
before = settings()
with contextlib.redirect_stderr(io.StringIO()) as errors:
    report({REPO!r}, strict=True)
assert settings() == before
multiprocessing.set_start_method("spawn")
assert "%|" not in errors.getvalue()
"""
    assert json.loads(run(code, tmp_path, HF_ENDPOINT=hub.url, TQDM_POSITION=-1))["source"] == "hub"


# This stands in for Colab. As there, a secret comes over a connection that only the notebook's own process can use.
COLAB = """
import builtins, socket, types
builtins.get_ipython = lambda: "<google.colab._shell.Shell object>"
browser, notebook = socket.socketpair()
browser.sendall(b"hf_secret")
userdata = types.SimpleNamespace(
    get=lambda name: notebook.recv(99).decode(), NotebookAccessError=KeyError, SecretNotFoundError=KeyError
)
sys.modules["google.colab"] = types.SimpleNamespace(userdata=userdata)
sys.modules["google.colab.errors"] = types.SimpleNamespace(Error=OSError)
"""


@pytest.mark.parametrize(
    "code",
    [
        f"from loss_head_adapters import load; load({REPO!r}, timeout=1e9, warm_up=False, strict=True)",
        "from loss_head_adapters._cli import main\n"
        f"assert main(['snapshot', 'pinned', '--repo-id={REPO}', '--timeout=inf']) == 0",
    ],
    ids=["load", "snapshot"],
)
def test_colabs_secret_opens_a_private_repository(hub, tmp_path, code):
    hub.publish(build(backends=[torch_backend()]))
    hub.token = "hf_secret"
    run(COLAB + code, tmp_path, HF_ENDPOINT=hub.url)


def test_a_closed_port(hub, tmp_path):
    commit = hub.publish()
    with Program(tmp_path, HF_ENDPOINT=closed_port()) as program:
        assert_got(program.load(REPO), "bundled", "bundled-", "refused")
        # The client retries this one.
        assert_got(program.load(REPO, revision=commit, timeout=2), "bundled", "bundled-", commit)
        assert "refused" in program.load(REPO, strict=True)["error"]
        assert "the bundled copy is version 1" in program.load(REPO, version=2)["error"]

        warm = f"import kernels; kernels.get_kernel({REPO!r}, version=1, trust_remote_code=True)"
        # Older clients do not record which commit a version was.
        warm = warm if Version("0.18.3") <= KERNELS else f"report({REPO!r})"
        run(warm, tmp_path, HF_ENDPOINT=hub.url)
        assert_got(program.load(REPO), "cache", commit, "refused")
        program.run("check(loaded.kernels.linear_cross_entropy)")


def test_a_warm_cache_and_pinned_revisions(hub, tmp_path):
    first = hub.publish(build("MARK = 1"))
    with Program(tmp_path, HF_ENDPOINT=hub.url, LOSS_HEAD_REPO=REPO) as program:
        assert_got(program.load(), "hub", first)
        assert not any("/organizations/" in path for _, path in hub.requests)
        hub.requests.clear()
        assert_got(program.load(), "hub", first)
        assert hub.requests == [("GET", f"/api/kernels/{REPO}/revision/v1")]

        same_build, other_build = hub.publish(build("MARK = 1"), branch="main"), hub.publish(build("MARK = 2"))
        hub.requests.clear()
        for revision in (first, first[:7]):
            assert_got(program.load(revision=revision, strict=True), "cache", first)
        bundled = program.run("print(loss_head_adapters._loading.builds.bundled_revision(), end='')")
        assert_got(program.load(revision=bundled, strict=True), "bundled", bundled)
        assert hub.requests == []

        assert_got(program.load(revision="main"), "hub", same_build)
        assert_got(program.load(), "hub", other_build)
        assert program.run("print(loaded.kernels._module.MARK, end='')") == "2"

        program.run("import pickle; open('pickled', 'wb').write(pickle.dumps(loaded.kernels.linear_cross_entropy))")
    hub.publish(build("MARK = 3"))
    hub.requests.clear()
    code = """
import pickle
function = pickle.load(open("pickled", "rb"))
check(function)
print(function.__self__._module.MARK)
"""
    assert run(code, tmp_path, HF_ENDPOINT=hub.url) == "2\n"
    assert hub.requests == []


@pytest.mark.parametrize("when", ["before the import", "after it"])
def test_offline_mode_makes_no_request(hub, tmp_path, when):
    commit, before = hub.publish(), when == "before the import"
    setup = "import kernels, os\nos.environ['HF_HUB_OFFLINE'] = '1'"
    with Program(tmp_path, setup, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="1" if before else None) as offline:
        assert_got(offline.load(REPO), "bundled", "bundled-", "HF_HUB_OFFLINE")
        assert "HF_HUB_OFFLINE" in offline.load(REPO, strict=True)["error"]
        assert hub.requests == []
        run(f"report({REPO!r})", tmp_path, HF_ENDPOINT=hub.url)
        hub.requests.clear()
        assert_got(offline.load(REPO, strict=True), "cache", commit)
        assert hub.requests == []


def test_builds_that_cannot_serve(hub, tmp_path):
    with Program(tmp_path, HF_ENDPOINT=hub.url, KERNELS_CACHE=tmp_path / "kernels") as program:
        assert_got(program.load("org/elsewhere"), "bundled", "bundled-", "404")
        good = hub.publish()
        assert_got(program.load(REPO), "hub", good)
        for files, why in [
            (build("raise ImportError('too new')"), "too new"),
            (build("del linear_jsd"), "lacks linear_jsd"),
            (build("MARK = 2", version=2), "version 2"),
            (build(backends=["metal"]), "variant"),
        ]:
            hub.publish(files)
            assert_got(program.load(REPO), "cache", good, why)


@pytest.mark.parametrize("name", ["_engine/plan.py", "metadata.json"])
def test_an_altered_cache_is_never_run_and_the_warning_gives_the_remedy(hub, tmp_path, name):
    commit = hub.publish()
    run(f"report({REPO!r})", tmp_path, HF_ENDPOINT=hub.url)
    (cache,) = tmp_path.glob("hf/hub/kernels--*")
    next(cache.glob(f"snapshots/*/build/*/{name}")).write_text("open('ran', 'w')")
    with Program(tmp_path, HF_ENDPOINT=hub.url) as program:
        for revision in (None, commit):
            assert_got(program.load(REPO, revision=revision), "bundled", "bundled-", name, f"Delete {cache} ")
        shutil.rmtree(cache)
        assert_got(program.load(REPO), "hub", commit)
        program.run("check(loaded.kernels.linear_cross_entropy)")
    assert not (tmp_path / "ran").exists()


def test_threads_that_load_at_once_get_one_module(hub, tmp_path):
    hub.publish()
    code = f"""
import concurrent.futures, loss_head_adapters
def load(_):
    return loss_head_adapters.load({REPO!r}, timeout=float("inf"), warm_up=False, strict=True).kernels
with concurrent.futures.ThreadPoolExecutor(3) as pool:
    results = list(pool.map(load, range(3)))
check(results[0].linear_cross_entropy)
assert len({{result._module for result in results}}) == 1
"""
    run(code, tmp_path, HF_ENDPOINT=hub.url)


def test_a_client_that_cannot_be_built_gives_the_bundled_copy(hub, tmp_path):
    hub.publish()
    variables = {"HF_ENDPOINT": hub.url, "SSL_CERT_FILE": tmp_path / "missing.pem"}
    outcome = json.loads(run(f"report({REPO!r})", tmp_path, **variables))
    assert outcome["source"] == "bundled"
    assert "FileNotFoundError" in outcome["warnings"][0]


def test_the_hub_needs_only_its_client(hub, tmp_path):
    commit = hub.publish()
    with Program(tmp_path, "sys.modules['kernels'] = None", HF_ENDPOINT=hub.url) as program:
        assert_got(program.load(REPO), "hub", commit)
        program.run("check(loaded.kernels.linear_cross_entropy)")

        program.run("sys.modules.update({'huggingface_hub': None, 'huggingface_hub.constants': None})")
        assert_got(program.load(), "bundled", "bundled-")
        assert_got(program.load(REPO), "bundled", "bundled-", "pip install 'huggingface_hub")
        assert "pip install 'huggingface_hub" in program.load(REPO, strict=True)["error"]


def test_local_kernels_overrides_the_hub(hub, tmp_path):
    packing.write_files(tmp_path, build())
    with Program(tmp_path, "import os", HF_ENDPOINT=hub.url) as program:
        for folder in (tmp_path, "build", f"build/torch-{torch_backend()}"):
            program.run(f"os.environ['LOCAL_KERNELS'] = 'org/other=elsewhere:{REPO}={folder}'")
            assert_got(program.load(REPO, strict=True), "hub", "local-")
        assert program.run("print(loaded.kernels._module.__file__, end='')").startswith(str(tmp_path / "build"))
        assert "LOCAL_KERNELS" in program.load(REPO, revision="0" * 40, strict=True)["error"]
    assert hub.requests == []


def test_eight_processes_starting_at_once(hub, tmp_path):
    def load_together(**options):
        hub.requests.clear()
        for program in programs:
            program.begin_load(REPO, **options)
        return [program.outcome() for program in programs]

    commit = hub.publish()
    with contextlib.ExitStack() as stack:
        programs = [stack.enter_context(Program(tmp_path, HF_ENDPOINT=hub.url)) for _ in range(8)]
        for program in programs:
            program.wait_until_ready()

        hub.fault = "silent"
        for outcome in load_together(timeout=1):
            assert_got(outcome, "bundled", "bundled-", "timeout of 1 s")

        hub.fault = None
        for outcome in load_together():
            assert_got(outcome, "hub", commit)
        assert set(collections.Counter(hub.downloads()).values()) == {1}
        for program in programs:
            program.process.stdin.close()
            program.process.stdin = None


def test_a_rank_that_stalls_or_dies_in_a_download_holds_up_no_other(hub, tmp_path):
    commit, hub.fault = hub.publish(), "stalled"
    doomed = Program(tmp_path, HF_ENDPOINT=hub.url, HF_HUB_DOWNLOAD_TIMEOUT=10**6)
    try:
        with Program(tmp_path, HF_ENDPOINT=hub.url) as program:
            doomed.begin_load(REPO)
            assert hub.hanging.wait(HANG_SECONDS)
            # The other process holds the client's lock on the stalled file.
            assert_got(program.load(REPO, timeout=1), "bundled", "bundled-", "timeout of 1 s")
            doomed.process.kill()
            hub.fault = None
            assert_got(program.load(REPO), "hub", commit)
    finally:
        doomed.process.kill()
        doomed.process.communicate()


def test_the_example_gives_every_rank_one_revision(hub, tmp_path):
    commit = hub.publish()
    script = ROOT / "examples" / "same_revision.py"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={closed_port().rpartition(':')[2]}", script, "--timeout=inf"]
    variables = environment(tmp_path, HF_ENDPOINT=hub.url, LOSS_HEAD_REPO=REPO, TRITON_INTERPRET=None)
    variables["CUDA_VISIBLE_DEVICES"] = ""
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert process.returncode == 0, process.stderr[-4000:]
    assert sorted(re.findall(r"rank \d: .*", process.stdout)) == [
        f"rank 0: {commit} from hub, torch",
        f"rank 1: {commit} from cache, torch",
    ]
    assert sum("/revision/" in path for _, path in hub.requests) == 1
