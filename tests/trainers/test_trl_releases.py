"""SFT of the TRL releases that Axolotl and LLaMA-Factory pin, each in a process of its own."""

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


@pytest.mark.parametrize("version", RELEASES)
def test_an_older_release_is_served(version, tmp_path):
    folder = Path(sys.prefix, f"trl-{version}")
    if not folder.is_dir():
        pytest.skip(f"`make test` installs TRL {version} for this")
    setting = f"sys.path[:0] = {[str(folder), str(SUPPORT)]!r}\nversion, names = {version!r}, {RELEASES[version]!r}"
    assert run(setting + CODE, tmp_path, TRITON_INTERPRET=None).endswith("done\n")
