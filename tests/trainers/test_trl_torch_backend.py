"""`patch_trl` where Triton cannot serve loss-head, as on an old GPU, and TRL's own Triton kernels still run."""

import pytest
import torch

import tiny
import trl_runs
from fallen_back import WHY_SLOWER
from harness import DEVICE, FP32, head, logits, pair
from loss_head_adapters import FallbackWarning, patch_trl
from trl_functions import distillation, left_as_found, utils  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")


@pytest.fixture
def patch(monkeypatch):
    """TRL's Triton kernels also run on the CPU here, in the interpreter."""
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: True)
    with patch_trl(warm_up=False) as made:
        yield made


def fall_back(patch):
    with pytest.warns(FallbackWarning, match="slower torch backend"):
        patch.loaded._fall_back("its kernels gave wrong results")


def score():
    inputs = head(5, dtype=FP32)
    return utils._ChunkedLogProbFunction.apply(inputs["hidden"], inputs["weight"], None, inputs["labels"], 1.0, 512)[0]


def score_logits():
    inputs = logits((2, 3), dtype=FP32)
    return utils._fused_logprob_entropy(inputs["logits"], inputs["labels"])[0]


def distil():
    inputs, mask = pair((1, 5), dtype=FP32), torch.ones(1, 5, device=DEVICE)
    operands = [inputs[name] for name in ("hidden", "teacher_hidden", "weight", "teacher_weight")]
    return distillation._chunked_divergence_loss(*operands, mask, 0.5)[0]


@pytest.mark.parametrize("call", [score, score_logits, distil])
def test_trls_kernels_take_the_calls_once_our_backend_is_torch(call, patch):
    torch.manual_seed(0)
    expected = call()
    fall_back(patch)
    torch.manual_seed(0)
    with pytest.warns(FallbackWarning, match=WHY_SLOWER):
        torch.testing.assert_close(call(), expected, atol=1e-4, rtol=1e-4)
    assert (patch.stats.served, list(patch.stats.declined.values())) == (1, [1])


def test_the_torch_backend_serves_where_trl_has_no_kernel_either(patch, monkeypatch):
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: False)
    fall_back(patch)
    score()
    assert (patch.stats.served, patch.stats.declined) == (1, {})


def test_the_torch_backend_keeps_an_adapted_head(patch, tmp_path):
    fall_back(patch)
    trainer = trl_runs.build("nll-head-lora", tmp_path, max_steps=1, gradient_accumulation_steps=1)
    moves = tiny.train(trainer)[1]
    assert [move.any() for name, move in moves.items() if "lm_head" in name] == [True, True]
    assert (patch.stats.served, patch.stats.declined) == (1, {})
