"""The trainers of the TRL releases that Axolotl and LLaMA-Factory pin, each in a process of its own."""

import sys
from pathlib import Path

import pytest

from processes import SUPPORT, run

pytest.importorskip("trl")

BOTH = ["nll", "nll-head-lora", "nll-smoothed", "dft", "gkd"]
RELEASES = {"0.24.0": [*BOTH, "orpo"], "1.14.1": [*BOTH, "chunked", "chunked-bias"]}
CODE = """
import pytest, tiny, torch, trl, trl_runs
from loss_head_adapters import FallbackWarning, _trl, patch_trl
from stand_in_devices import FIRST, SECOND, StandInDevices
from trl_runs import CE, LOGPROBS, build, serving, train

assert trl.__version__ == version and _trl.TRL.fault() is None
assert _trl.serves(trl.SFTTrainer) and not _trl.serves(trl.RewardTrainer)
for name in names:
    trl_runs.check(name, ".")

# One pass gives the loss, the entropy and the accuracy.
trainer = build("nll", ".", max_steps=1, gradient_accumulation_steps=1)
with serving({LOGPROBS}), trl_runs.scored_tokens() as counts:
    trainer.train()
batch = next(iter(trainer.get_train_dataloader()))
assert counts == [batch["labels"].numel()]

trl_runs.check_evaluation(build("nll", "."), trainer.train_dataset, {LOGPROBS})

trainer.compute_loss_func = lambda outputs, labels, **_: outputs.logits.square().mean()
with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="pow needs dense logits"):
    trainer.train()

if "chunked" in names:  # TRL refuses LoRA on the head here, but takes it with the same loss from logits.
    expected = train(build("nll-head-lora", "."))
    with serving({CE}):
        tiny.assert_same_training(train(build("nll-head-lora", ".", loss_type="chunked_nll")), expected)
    with pytest.raises(ValueError, match="is not supported when `lm_head` is wrapped"):
        build("nll-head-lora", ".", loss_type="chunked_nll")

    # Under a `device_map` the head may be on another device than the hidden states, the labels and their count.
    chunked = sys.modules["trl.trainer.sft_trainer"]
    tensors = torch.randn(2, 5, 8), torch.randn(30, 8), torch.randint(30, (2, 5)), torch.tensor(9)
    expected = chunked._chunked_cross_entropy_loss(*tensors[:2], 4, tensors[2], None, tensors[3])
    with patch_trl(warm_up=False), StandInDevices():
        hidden, weight, labels, count = map(torch.Tensor.to, tensors, (FIRST, SECOND, FIRST, FIRST))
        results = chunked._chunked_cross_entropy_loss(hidden, weight, 4, labels, None, count)
        assert {result.device for result in results} == {FIRST}
    assert [float(result) for result in results] == pytest.approx([float(value) for value in expected], rel=1e-5)
print("done")
"""


def run_in(version, code, tmp_path, names=()):
    folder = Path(sys.prefix, f"trl-{version}")
    if not folder.is_dir():
        pytest.skip(f"`make test` installs TRL {version} for this")
    setting = f"sys.path[:0] = {[str(folder), str(SUPPORT)]!r}\nversion, names = {version!r}, {names!r}"
    assert run(setting + code, tmp_path, TRITON_INTERPRET=None).endswith("done\n")


@pytest.mark.parametrize("version", RELEASES)
def test_an_older_release_is_served(version, tmp_path):
    run_in(version, CODE, tmp_path, RELEASES[version])


POST_TRAINING = """
import tiny, torch, trl, trl_runs
from loss_head_adapters import patch_trl
trl_runs.fit_to_transformers()
for name in names:
    trl_runs.check(name, ".")

# From the second step on, each call of a model takes one pass: here the policy's and the reference's.
trainer, counts = trl_runs.build("dpo", ".", max_steps=3, gradient_accumulation_steps=1), []
class Counting(tiny.transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        counts.append(patch.stats.served)
trainer.add_callback(Counting())
with patch_trl(warm_up=False, strict=True) as patch:
    trainer.train()
assert [counts[1] - counts[0], counts[2] - counts[1]] == [2, 2], counts

if torch.cuda.is_available() and version == "1.14.1":  # There the stock runs above have taken TRL's Triton Function.
    logits = torch.zeros(2, 3, device="cuda", requires_grad=True)
    scores = trl.trainer.utils.selective_log_softmax(logits, logits.argmax(1))
    assert isinstance(scores.grad_fn, torch.autograd.function.BackwardCFunction)
print("done")
"""


@pytest.mark.parametrize("version", RELEASES)
def test_its_preference_and_rl_trainers_are_served(version, tmp_path):
    run_in(version, POST_TRAINING, tmp_path, ["dpo", "dpo-precomputed", "dpo-sft", "kto", "grpo", "rloo"])


UNKNOWN_HEAD = """
import pytest, tiny, trl_runs
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
trl_runs.check("orpo", ".")
trainer = tiny.trainer("SFT", tiny.model(), ".", max_steps=1)
with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="fused head of TRL 1.16.0 is not one that we know"):
    trainer.train()
with patch_trl(warm_up=False, strict=True), pytest.raises(LoadError, match="is not one that we know"):
    trainer.train()
print("done")
"""


def test_a_release_with_another_fused_head_has_its_logits_served(tmp_path):
    run_in("1.16.0", UNKNOWN_HEAD, tmp_path)
