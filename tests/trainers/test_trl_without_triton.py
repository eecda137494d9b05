"""`patch_trl` where loss-head has only its torch backend: on an old GPU, and with a broken Triton."""

import pytest
import torch

import tiny
import trl_runs
from harness import DEVICE, FP32, head, logits, pair
from loss_head_adapters import FallbackWarning, patch_trl
from old_gpu import WHY_SLOWER, on_an_old_gpu
from trl_functions import distillation, left_as_found, utils  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")


@pytest.fixture
def patch(monkeypatch):
    """TRL's Triton kernels also run on the CPU here, in the interpreter."""
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: True)
    with patch_trl(warm_up=False) as made:
        yield made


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
def test_trls_kernels_take_the_calls_on_an_old_gpu(call, patch):
    torch.manual_seed(0)
    expected = call()
    torch.manual_seed(0)
    with on_an_old_gpu(), pytest.warns(FallbackWarning, match=WHY_SLOWER):
        torch.testing.assert_close(call(), expected, atol=1e-4, rtol=1e-4)
    assert (patch.stats.served, list(patch.stats.declined.values())) == (1, [1])


def test_an_old_gpu_is_served_where_trl_has_no_kernel_either(patch, monkeypatch):
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: False)
    with on_an_old_gpu():
        score()
    assert (patch.stats.served, patch.stats.declined) == (1, {})


def test_an_old_gpu_keeps_an_adapted_head(patch, tmp_path):
    trainer = trl_runs.build("nll-head-lora", tmp_path, max_steps=1, gradient_accumulation_steps=1)
    with on_an_old_gpu():
        moves = tiny.train(trainer)[1]
    assert [move.any() for name, move in moves.items() if "lm_head" in name] == [True, True]
    assert (patch.stats.served, patch.stats.declined) == (1, {})


def test_a_triton_that_compiles_nothing_leaves_every_call_with_the_torch_backend(monkeypatch):
    """TRL's kernels would fail too, so they must not be handed the later calls."""

    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: True)
    monkeypatch.setattr("triton.runtime.KernelInterface.__getitem__", launch)
    monkeypatch.setattr("loss_head._triton.launcher._variants", {})
    with patch_trl() as patch:
        with pytest.warns(FallbackWarning, match="slower torch backend.*C compiler"):
            score()
        score().sum().backward()
    assert (patch.stats.served, patch.stats.declined) == (2, {})
