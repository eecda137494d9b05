"""`loss-head compare` and the commands of a guide, on real programs in processes of their own."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from guides import blocks
from processes import HANG_SECONDS, environment

COMPARE = [sys.executable, "-m", "loss_head_adapters", "compare"]
# It sets no seed.
LOOP = """
import os, random, sys, torch
from torch import nn
device = "cuda" if torch.cuda.is_available() and "RANK" not in os.environ else "cpu"
print(os.getpid(), file=open("pids", "a"), flush=True)
model = nn.Sequential()
model.embedding, model.dropout, model.lm_head = nn.Embedding(300, 16), nn.Dropout(0.3), nn.Linear(16, 300)
model.to(device)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for step in range(9):
    for _ in range(2):
        ids = torch.randint(300, (4, random.randint(5, 9)), device=device)
        logits = model(ids)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()) / 2
        {edit}
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    {after}
torch.save(model.state_dict(), "weights.pt")
"""


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def compare(folder, *options, edit="", after="", code=None, launcher=()):
    (folder / "train.py").write_text(code or LOOP.format(edit=edit, after=after))
    command = [
        *COMPARE,
        "--steps",
        "3",
        "--json",
        "--no-warm-up",
        *options,
        "--",
        sys.executable,
        *launcher,
        "train.py",
    ]
    variables = environment(folder, TRITON_INTERPRET=None)
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert not (folder / "weights.pt").exists()
    assert code or not any(map(is_running, (folder / "pids").read_text().split()))
    return done, json.loads(done.stdout.splitlines()[-1]) if done.stdout else None


def test_a_plain_loop_agrees(tmp_path):
    """It has temporary files beside the user's in each step. One of them has the name of a file of the user's."""
    scratch = "os.mkdir('own'); open('own/train.py', 'w').write('x'); __import__('shutil').rmtree('own')"
    scratch += "; __import__('tempfile').NamedTemporaryFile(dir='.').close()"
    done, result = compare(tmp_path, after=scratch)
    assert (done.returncode, result["agree"]) == (0, True), done.stdout + done.stderr
    stock, patched = result["stock"], result["patched"]
    assert (patched["served"], patched["declined"]) == (6, {})
    assert patched["losses"] == pytest.approx(stock["losses"], rel=1e-4)
    assert [5 < loss < 7 for loss in stock["losses"]] == [True] * 3  # This is about the logarithm of the vocabulary.
    assert min(stock["grad_norms"]) > 0.1  # Clipping has left 0.01.
    assert min(run[name] for run in (stock, patched) for name in ("step_seconds", "peak_bytes")) > 0
    assert "patched run: 3 of 3 steps" in done.stderr
    assert "served 6 with patch_head" in done.stdout


def test_two_ranks_stop_where_one_of_them_would_save(tmp_path):
    after = "step == 1 and os.environ['RANK'] == '0' and torch.save(model.state_dict(), 'weights.pt')"
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    done, result = compare(tmp_path, after=after, launcher=launcher)
    assert (done.returncode, len(result["stock"]["losses"])) == (0, 2), done.stdout + done.stderr
    assert "stopped after step 2" in done.stdout


@pytest.mark.parametrize(
    ("edit", "agrees", "message"),
    [
        ("loss = loss * (1 if type(logits) is torch.Tensor else 1.005)", False, "loss-head changes this program"),
        ("loss = loss * len(open('pids').readlines())", False, "does not repeat itself"),
        ("loss = loss * float('nan')", False, "No stock step has a finite loss"),
        ("loss = loss + logits.square().mean()", True, "head was not served in the last step"),
    ],
)
def test_each_other_verdict_fails(tmp_path, edit, agrees, message):
    done, result = compare(tmp_path, edit=edit)
    assert (done.returncode, result["agree"]) == (1, agrees)
    assert message in done.stdout


@pytest.mark.parametrize(
    ("code", "messages"),
    [
        ("print('its last words'); exit(3)", ["its last words", "status 3 in the stock run"]),
        ("pass", ["no optimizer step"]),
    ],
)
def test_a_program_that_does_not_train(tmp_path, code, messages):
    done, _ = compare(tmp_path, code=code)
    assert done.returncode == 1
    assert all(message in done.stderr for message in messages)
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("", "torch.save(model.state_dict(), open('out/old', 'wb'))", "step 1, before the program could save out/old"),
        ("", "open('new', 'w').write('x'); os.replace('new', 'out/old')", "before the program could save out/old"),
        ("", "os.rename('out', 'backup')", "before the program could move out"),
        ("", "os.remove('out/old')", "before the program could delete out/old"),
        (
            "torch.save(obj=model.state_dict(), f='out/old')",
            "",
            "about to save out/old, and had taken no optimizer step",
        ),
        ("os.remove('out/step-9/best.pth.tar')", "", "about to delete out/step-9/best.pth.tar"),
        ("__import__('shutil').rmtree('out')", "", "about to delete out, and had taken no optimizer step"),
    ],
)
def test_the_files_of_the_user_are_kept(tmp_path, before, after, message):
    (tmp_path / "out" / "step-9").mkdir(parents=True)
    files = tmp_path / "out" / "old", tmp_path / "out" / "step-9" / "best.pth.tar"
    for file in files:
        file.write_text("weights")
    done, _ = compare(tmp_path, code=LOOP.format(edit="", after=after).replace("for step", f"{before}\nfor step"))
    assert message in done.stdout + done.stderr
    assert [file.read_text() for file in files] == ["weights"] * 2


def test_a_closure_and_an_evaluation_under_sampled_gradients(tmp_path):
    code = (
        LOOP.partition("for step")[0]
        + """
def loss():
    ids = torch.randint(300, (4, 9), device=device)
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
for step in range(9):
    with torch.no_grad():
        loss().item()
    optimizer.step(lambda: (optimizer.zero_grad(), loss().backward()))
"""
    )
    done, result = compare(tmp_path, "--fast", code=code)
    assert done.returncode == 0, done.stdout + done.stderr
    assert min(result["stock"]["grad_norms"]) > 0.1
    assert result["patched"]["losses"] == pytest.approx(result["stock"]["losses"], rel=1e-4)


def test_an_interruption_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(LOOP.format(edit="", after="__import__('signal').pause()"))
    command = [*COMPARE, "--", sys.executable, "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(tmp_path), stderr=subprocess.PIPE) as process:
        assert any(b"1 of 5 steps" in line for line in process.stderr)
        process.send_signal(signal.SIGTERM)
        assert process.wait(HANG_SECONDS) == 128 + signal.SIGTERM
    assert not is_running((tmp_path / "pids").read_text().strip())


def test_the_guide_for_a_cluster_with_no_network(tmp_path):
    (tmp_path / "train.py").write_text(LOOP.format(edit="", after=""))
    (script,) = [block for block in blocks("sh", "offline") if "snapshot" in block]
    prelude = 'loss-head() { "$PYTHON" -m loss_head_adapters "$@"; }\n'
    command = ["bash", "-ec", prelude + script.replace("-- python", '-- "$PYTHON"')]
    variables = environment(tmp_path, PYTHON=sys.executable, TRITON_INTERPRET=None)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "loss-head: served 18 with patch_head" in done.stderr
