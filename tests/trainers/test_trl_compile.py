"""`torch.compile` on TRL's functions under `patch_trl`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tiny
from harness import BF16, DEVICE, FP32, head, logits, pair, randn
from loss_head_adapters import FallbackWarning, LoadError, patch_trl
from tiny import called, watching

utils = pytest.importorskip("trl.trainer.utils")
distillation = pytest.importorskip("trl.trainer.distillation_trainer")
pytestmark = [
    pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning"),
    pytest.mark.usefixtures("default_backend"),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def open_gate(monkeypatch):
    """Returns a function after which TRL sends the CPU's logits to its kernel, as it does a GPU's."""
    return lambda: monkeypatch.setattr(utils, "_supports_trl_loss_kernel", lambda *_: True)


def whole(function, backend="aot_eager", dynamic=True):
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=counter), counter


def with_gradients(function, inputs):
    outputs = function(**inputs)
    leaves = [inputs[name] for name in ("logits", "hidden", "weight") if name in inputs and inputs[name].requires_grad]
    return outputs, torch.autograd.grad(sum(o.square().sum() for o in outputs if o.requires_grad), leaves)


def from_logits(logits, labels):
    both = utils.selective_log_softmax_and_entropy(logits, labels, temperature=0.7, row_mask=labels % 3)
    return *both, utils.selective_log_softmax(logits, labels), utils.entropy_from_logits(logits)


def checkpointed(logits, labels):
    return (checkpoint(utils.selective_log_softmax, logits, labels, use_reentrant=False),)


def from_hidden(hidden, weight, labels):
    return utils._ChunkedLogProbFunction.apply(hidden, weight, None, labels, 0.7, 128, 9.0)[:2]


def checkpointed_head(hidden, weight, labels):
    return checkpoint(from_hidden, hidden, weight, labels, use_reentrant=False)


def divergences(hidden, weight, teacher_hidden, teacher_weight, mask):
    return distillation.ChunkedDivergenceFunction.apply(hidden, weight, None, teacher_hidden, teacher_weight, None, 0.3)


def divergence_loss(hidden, weight, teacher_hidden, teacher_weight, mask):
    return distillation._chunked_divergence_loss(hidden, teacher_hidden, weight, teacher_weight, mask, 0.3)


# The function, its inputs for a token count, and how many of its calls reach the kernels.
CASES = {
    "logits": (from_logits, lambda tokens: logits((2, tokens), dtype=FP32), 3),
    "checkpoint": (checkpointed, lambda tokens: logits((2, tokens), dtype=FP32), 2),  # Backward calls it again.
    "head": (from_hidden, lambda tokens: head(tokens, dtype=FP32), 1),
    "head in a checkpoint": (checkpointed_head, lambda tokens: head(tokens, dtype=FP32), 2),
    "frozen head": (from_hidden, lambda tokens: head(tokens, dtype=FP32, train=["hidden"]), 1),
    "divergences": (divergences, lambda tokens: pair(tokens, dtype=FP32), 1),
    "divergence loss": (divergence_loss, lambda tokens: pair((2, tokens), dtype=FP32, ignored=0.3), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_one_whole_graph_serves_and_counts_every_token_count(name, open_gate):
    function, make, served = CASES[name]
    calls = [make(tokens) for tokens in (5, 7, 11)]
    expected = [with_gradients(function, inputs) for inputs in calls]
    (compiled, counter), graphs = whole(function, "inductor" if name == "checkpoint" else "aot_eager"), []
    open_gate()
    with patch_trl(warm_up=False) as patch:
        for inputs, wanted in zip(calls, expected):
            torch.testing.assert_close(with_gradients(compiled, inputs), wanted, atol=1e-3, rtol=1e-3)
            graphs.append(counter.frame_count)
    assert len(set(graphs)) == 1
    assert (patch.stats.served, patch.stats.declined) == (3 * served, {})


@pytest.mark.parametrize(("dtype", "cast", "drops_rows"), [(FP32, False, True), (BF16, True, False)])
def test_a_model_with_the_fused_head_is_one_graph(dtype, cast, drops_rows, monkeypatch):
    """TRL drops the ignored rows on a GPU, so there the token count depends on the data."""
    monkeypatch.setattr(utils, "_use_triton", lambda device: drops_rows)
    model = tiny.model().to(dtype)
    utils.add_fused_lm_head(model, cast_lm_head_to_fp32=cast, outputs=("log_probs", "entropy"))

    def step(forward, length):
        outputs = forward(**tiny.batch(2, length), fused_lm_head=True)
        return outputs.log_probs, outputs.entropy, torch.autograd.grad(outputs.loss, model.lm_head.weight)

    expected = [step(model, length) for length in (9, 12)]
    compiled, counter = whole(model, "eager")
    with patch_trl(warm_up=False) as patch:
        results = [step(compiled, length) for length in (9, 12)]
    tolerance = 1e-4 if dtype == FP32 else 1e-2
    torch.testing.assert_close(results, expected, atol=tolerance, rtol=tolerance)
    assert (counter.frame_count, patch.stats.served) == (1, 2)


def test_a_graph_follows_the_patch_that_is_in_effect(open_gate):
    open_gate()
    inputs, (compiled, _) = logits((2, 5), dtype=FP32), whole(utils.selective_log_softmax)
    with patch_trl(warm_up=False) as first:
        compiled(*inputs.values())
    with patch_trl(warm_up=False) as second:
        compiled(*inputs.values())
        compiled(*inputs.values())
    assert (first.stats.served, second.stats.served) == (1, 2)


def test_logits_that_trl_keeps_from_its_kernel_compile_once():
    values, index = randn(2, 5, 30), torch.zeros(2, 5, 3, dtype=torch.long, device=DEVICE)
    expected = utils.selective_log_softmax(values, index)
    compiled, counter = whole(utils.selective_log_softmax, dynamic=False)
    with patch_trl(warm_up=False) as patch:
        torch.testing.assert_close([compiled(values, index) for _ in range(3)], [expected] * 3)
    assert (counter.frame_count, patch.stats.served, len(patch.stats.declined)) == (1, 0, 1)


def test_a_declined_head_warns_or_raises_when_it_is_compiled(monkeypatch):
    # TRL 1.21 keeps its Triton kernels out of a graph.
    monkeypatch.setattr("trl.kernels.chunked_logprob._use_triton", lambda device: False)

    def negated(hidden, weight, labels):
        return utils._ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, len(weight), None, -1.0, ())[0]

    inputs = head(5, dtype=FP32, train=[])
    expected, (compiled, _) = negated(**inputs), whole(negated, "eager", dynamic=False)
    with patch_trl(warm_up=False), pytest.warns(FallbackWarning, match="scaled or capped by -1.0"):
        torch.testing.assert_close(compiled(**inputs), expected)
    with patch_trl(warm_up=False, strict=True):
        with pytest.raises(RuntimeError, match=r"LoadError: .* strict=True"):
            compiled(**inputs)
        with pytest.raises(LoadError, match="strict=True"):
            torch.compile(negated, backend="eager")(**inputs)


def test_sft_keeps_its_one_pass_where_the_graph_may_break(tmp_path):
    trainer = tiny.trainer("SFT", tiny.model(), tmp_path, max_steps=2)
    trainer.model.forward = torch.compile(trainer.model.forward, backend="eager")
    with watching(patch := patch_trl(warm_up=False)) as calls:
        trainer.train()
    assert (called(calls), patch.stats.served) == ({"linear_cross_entropy"}, 2)
