"""Unedited programs under `loss-head run`, each in real child processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from loss_head_adapters._cli import main
from processes import HANG_SECONDS, RUN, SUPPORT, environment, reports

pytest.importorskip("trl")

# Each use of a program's process costs the import of a trainer, so one program holds several cases.
START = """
import sys, warnings
import torch, transformers, tiny
warnings.filterwarnings("error", "loss-head")

def loads():
    import gc
    loaded = getattr(sys.modules.get("loss_head_adapters"), "Loaded", None)
    return sum(type(value) is loaded for value in gc.get_objects())

def train_sft_subclasses():
    import trl
    class Extending(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)
    class Replacing(trl.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss
    for subclass in (Extending, Replacing):
        config, data = trl.SFTConfig(**tiny.arguments("out")), tiny.dataset("completions")
        subclass(tiny.model(), config, train_dataset=data, processing_class=tiny.tokenizer()).train()

def record(name, trainer):
    torch.save(tiny.train(trainer), f"{name}.pt")
"""


def run(folder, *arguments, code, first=(), status=0, start=START, **variables):
    """Returns the output, and the lines that loss-head has written to stderr. `code` goes into program.py."""
    (folder / "program.py").write_text(start + code)
    variables = environment(folder, TRITON_INTERPRET=None, OMP_NUM_THREADS=1, **variables)
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*first, variables["PYTHONPATH"], SUPPORT]))
    process = subprocess.run(
        [*RUN, *arguments], cwd=folder, env=variables, capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert process.returncode == status, process.stderr[-4000:]
    lines = reports(process.stderr)
    return process.stdout, [re.sub(r" on (torch|triton)", "", line) for line in lines]


def assert_as_stock(folder, name, trainer):
    tiny.assert_same_training(torch.load(folder / f"{name}.pt", weights_only=False), tiny.train(trainer))


def test_each_trainer_gets_its_patch_from_one_load(tmp_path):
    code = """
class Subclass(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss

config = transformers.TrainingArguments(**tiny.arguments("out"))
classifier = transformers.LlamaForSequenceClassification(tiny.model().config)
transformers.Trainer(classifier, config, train_dataset=[{"input_ids": [2, 3], "labels": 1}] * 4).train()
assert loads() == 0

plain = tiny.trainer("plain", tiny.model(), "out", gradient_accumulation_steps=2, dataloader_num_workers=1)
record("plain", plain)
# Stock TRL refuses LoRA on the head as it builds the trainer, so the patch must be on by then.
tiny.trainer("SFT", tiny.with_lora(tiny.model(), target_modules=["lm_head"]), "out").train()
record("sft", tiny.trainer("SFT", tiny.model(), "out"))
train_sft_subclasses()
Subclass(model_init=lambda: tiny.model(), args=config, train_dataset=tiny.dataset("tokens")).train()
tiny.trainer("plain", tiny.with_lora(tiny.model()), "out", bf16=True, label_smoothing_factor=0.1).train()
tiny.trainer("plain", tiny.model(), "out").evaluate(tiny.dataset("tokens", rows=8))
assert loads() == 1

# The program does not know of the patch, and reads logits in a call with labels.
batch = tiny.batch()
warnings.filterwarnings("ignore", "loss-head")
squares = (plain.model(**inputs).logits.square() for inputs in (batch, {"input_ids": batch["input_ids"]}))
torch.testing.assert_close(*squares)
"""
    _, lines = run(tmp_path, "--strict", "--", sys.executable, "program.py", code=code)
    served = f"served {6 + 6 * 3 + 1 + 1} with patch_transformers and patch_trl"
    assert lines == [f"loss-head: {served}; declined 2: pow needs dense logits"]
    assert_as_stock(tmp_path, "plain", tiny.trainer("plain", tiny.model(), tmp_path, gradient_accumulation_steps=2))
    assert_as_stock(tmp_path, "sft", tiny.trainer("SFT", tiny.model(), tmp_path))


def test_a_program_that_patches_keeps_its_own_patches(tmp_path):
    code = """
from loss_head_adapters import patch_transformers, patch_trl
model = tiny.model()
own = patch_transformers(model)
tiny.trainer("plain", model, "out").train()
assert own.stats.served == 3 and loads() == 1 and type(model(**tiny.batch()).logits) is not torch.Tensor

trainer = tiny.trainer("SFT", tiny.model(), "out")
with patch_trl() as own:
    trainer.train()
    tiny.trainer("SFT", tiny.model(), "out").train()
assert own.stats.served == 6
from trl.trainer.utils import _ChunkedLogProbFunction
assert issubclass(_ChunkedLogProbFunction, torch.autograd.Function), "a second patch is left"
"""
    _, lines = run(tmp_path, "--", sys.executable, "program.py", code=code)
    assert lines == ["loss-head: served 10 with the program's own patch_transformers and the program's own patch_trl"]


@pytest.mark.parametrize(
    ("release", "code", "expected"),
    [
        ("0.24.0", "train_sft_subclasses()", r"served \d+ with patch_trl"),
        ("1.14.1", "train_sft_subclasses()", "served 6 with patch_trl"),
        (
            "0.24.0",
            "import trl; trl.__version__ = '0.23.0'; tiny.trainer('SFT', tiny.model(), 'out').train()",
            "served 5 with patch_transformers; .*TRL 0.23.0 is older",
        ),
    ],
    ids=["0.24.0", "1.14.1", "refused"],
)
def test_an_older_trl_is_served_or_leaves_its_model_to_patch_transformers(tmp_path, release, code, expected):
    if not (folder := Path(sys.prefix, f"trl-{release}")).is_dir():
        pytest.skip(f"`make test` installs TRL {release}")
    _, lines = run(tmp_path, "--", sys.executable, "program.py", code=code, first=[folder])
    assert re.fullmatch(f"loss-head: {expected}", "\n".join(lines))


def test_an_unknown_fused_head_of_trl_is_named_and_patch_trl_is_not_advised(tmp_path):
    code = """
import trl.trainer.utils
del trl.trainer.utils._supports_trl_loss_kernel
warnings.filterwarnings("always", "loss-head")
tiny.trainer("SFT", tiny.model(), "out", max_steps=1).train()

class FromLogits(trl.SFTTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["input_ids"]).logits.square().mean()
config, data = trl.SFTConfig(**tiny.arguments("out", max_steps=1)), tiny.dataset("completions")
FromLogits(tiny.model(), config, train_dataset=data, processing_class=tiny.tokenizer()).train()
"""
    _, (unknown, idle, report) = run(tmp_path, "--", sys.executable, "program.py", code=code)
    assert re.search("the fused head of TRL .* is not one that we know: .*_supports_trl_loss", unknown)
    assert "pow needs dense logits" in idle
    assert not re.search("[Uu]se patch_trl", report)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_ranks_of_a_launcher_are_patched(tmp_path, launcher):
    code = """
tiny.trainer("plain", tiny.model(), "out", use_cpu=True, ddp_backend=sys.argv[1] or None).train()
if torch.distributed.is_initialized():  # A thread of gloo's that outlives Python's exit aborts the process.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""
    command, ranks = {
        "torchrun": ("torch.distributed.run --standalone --nproc-per-node 2", [" (rank 0)", " (rank 1)"]),
        "accelerate": ("accelerate.commands.accelerate_cli launch --cpu --num_processes 1", [""]),
    }[launcher]
    program = [sys.executable, "-m", *command.split(), "program.py", "gloo" * (len(ranks) > 1)]
    _, lines = run(tmp_path, "--", *program, code=code, CUDA_VISIBLE_DEVICES="")
    assert sorted(lines) == [f"loss-head{rank}: served 3 with patch_transformers" for rank in ranks]


def test_the_last_line_gives_the_cause_where_a_program_silences_warnings(tmp_path):
    code = """
warnings.simplefilter("ignore")
class FromLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(inputs["input_ids"]).logits.square().mean()
config = transformers.TrainingArguments(**tiny.arguments("out"))
FromLogits(tiny.model(), config, train_dataset=tiny.dataset("tokens")).train()
"""
    _, (line,) = run(tmp_path, "--", sys.executable, "program.py", code=code)
    assert line.startswith("loss-head: served 0 with patch_transformers; ")
    assert line.endswith("declined 3: pow needs dense logits")


def test_a_forked_rank_takes_the_options_and_reports(tmp_path):
    code = """
import multiprocessing
def rank():
    from loss_head_adapters._transformers import TRANSFORMERS
    trainer = tiny.trainer("plain", tiny.model(), "out")
    trainer.train()
    print("patches:", [(p.loaded.source, *p.options, p.is_strict) for p in TRANSFORMERS.patches])

transformers.Trainer
child = multiprocessing.get_context("fork").Process(target=rank)
child.start()
child.join()
sys.exit(child.exitcode + loads())
"""
    assert main(["snapshot", str(tmp_path / "pinned")]) == 0
    options = ["--snapshot", "pinned", "--memory-budget", "64MiB", "--grad-samples", "30", "--fast", "--strict"]
    output, lines = run(tmp_path, *options, "--", sys.executable, "program.py", code=code, CUDA_VISIBLE_DEVICES="")
    assert f"patches: [('snapshot', {2**26}, 30, 0.003, True)]" in output
    assert lines == ["loss-head: served 3 with patch_transformers"]


def test_a_transformers_model_outside_a_trainer(tmp_path):
    code = """
def steps():
    model = tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0)
    ids = tiny.batch()["input_ids"]
    sampled = model.generate(ids, max_new_tokens=2, do_sample=False)
    with torch.no_grad():  # This is a sampling loop of the program's own.
        drawn = model(ids).logits[:, -1].softmax(-1).cumsum(-1)
    before, optimizer = loads(), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        model(**tiny.batch()).loss.backward()
        logprobs = (model(ids).logits[:, :-1] / 0.7).log_softmax(-1).gather(-1, ids[:, 1:, None])
        (-logprobs.mean()).backward()
        optimizer.step()
    return before, sampled, drawn + 0, tiny.trainable(model)
"""
    saving = "torch.save(steps(), 'ours.pt'); assert 'transformers.trainer' not in sys.modules"
    _, lines = run(tmp_path, "--strict", "--", sys.executable, "program.py", code=code + saving)
    assert lines == ["loss-head: served 4 with patch_transformers"]
    exec(code, names := {"tiny": tiny, "torch": torch, "loads": int})
    torch.testing.assert_close(torch.load(tmp_path / "ours.pt"), names["steps"](), atol=1e-5, rtol=1e-4)


PLAIN_LOOP = """
import sys, torch
from torch import nn
name, does = sys.argv[1:]
torch.manual_seed(0)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, head = nn.Embedding(50, 8), nn.Linear(8, 50)
        setattr(self, name, nn.Sequential(nn.LayerNorm(8), head) if does == "nested" else head)
        self.value_head = nn.Linear(8, 1) if does == "critic" else None
    def forward(self, ids):
        states, head = self.embedding(ids), getattr(self, name)
        return states @ head.weight.T if does == "weight" else head(states)
model, ids, log = Model(), torch.randint(50, (2, 6)), open("log", "w")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    with torch.set_grad_enabled(does != "scores"):
        logits = model(ids)
        loss = nn.functional.cross_entropy(logits.mT, ids) if does != "dense" else logits.square().mean()
    if does != "scores":
        loss.backward()
        optimizer.step()
    log.write(f"{loss.item():.4f} ")  # The program never closes this file.
"""
FAILS = "; --strict makes this a failure"
UNNAMED = "served 0; no model has a head named lm_head. Name the head's attribute with --head, as in --head output"


@pytest.mark.parametrize(
    ("flags", "program", "status", "line"),
    [
        ("--strict", "lm_head trains", 0, "served 2 with patch_head"),
        ("--strict", "lm_head scores", 0, "served 2 with patch_head"),
        ("--strict --head model.output.1", "output nested", 0, "served 2 with patch_head"),
        ("", "output trains", 0, UNNAMED),
        ("--strict", "output scores", 1, UNNAMED + FAILS),
        ("--strict", "output critic", 1, UNNAMED + FAILS),
        ("--strict", "lm_head weight", 1, f"served 0; the program trains without reading its head's output.*{FAILS}"),
        ("", "lm_head dense", 0, "served 0 with patch_head; declined 2: pow needs dense logits"),
        ("--strict", "lm_head dense", 1, f"served 0 with patch_head; declined 2: pow needs dense logits{FAILS}"),
        ("--strict", "classifier trains", 0, None),
    ],
)
def test_a_plain_loop_is_served_or_told_why_not(tmp_path, monkeypatch, flags, program, status, line):
    command = [*flags.split(), "--", sys.executable, "program.py", *program.split()]
    _, lines = run(tmp_path, *command, code=PLAIN_LOOP, start="", status=status)
    assert re.fullmatch(f"loss-head: {line}", lines[-1]) if line else not lines
    ours = (tmp_path / "log").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["program.py", *program.split()])
    exec(PLAIN_LOOP + "log.close()", {})
    assert ours == (tmp_path / "log").read_text() != ""
