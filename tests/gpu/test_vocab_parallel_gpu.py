"""What only a GPU can show of sliced heads. Their ranks share it."""

import pytest

from harness import BF16, FP16, head, pair, randn, tensor
from processes import run
from ranks import compare

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "dtype", "budget"),
    [
        ("linear_cross_entropy", BF16, None),
        ("linear_cross_entropy", FP16, 2**24),
        ("linear_logprobs", BF16, 2**23),
        ("linear_jsd", BF16, None),
    ],
)
def test_many_tiles_on_each_rank(ranks, name, dtype, budget):
    inputs = (pair if name == "linear_jsd" else head)(1300, 768, 50304, dtype, spread=8.0, ignored=0.1)
    if "labels" in inputs:
        inputs["labels"].clamp_max_(50256)
    upstream = {"logprobs": randn(1300)} if name == "linear_logprobs" else {"loss": tensor(1024.0)}
    options = {"memory_budget": budget, "vocab_size": 50257, "sequence_parallel": True}
    compare(ranks, 4, name, inputs, upstream, atol=2e-4, error=4e-3, **options)


def test_the_collectives_run_on_nccl_and_in_a_cuda_graph(tmp_path):
    """One rank makes no collective, so this one is told that it has others."""
    code = """
import loss_head, torch.distributed as dist
from loss_head._api import linear_cross_entropy as _function
from loss_head._engine import shard as _shard
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
_function.sharding_of = lambda rows, device, vocab, group, start, split, reduces: _shard.Sharding(
    rows, rows, group.group_name, 1, split
)
for split in (False, True):
    options = {"vocab_group": dist.group.WORLD, "sequence_parallel": split, "skip_ignored": False}
    buffer = torch.zeros_like(weight)

    def step():
        loss = loss_head.linear_cross_entropy(hidden, weight, labels, weight_grad=buffer, **options).loss
        return loss.detach(), torch.autograd.grad(loss, hidden)[0]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    hidden.data.normal_()
    buffer.zero_()
    graph.replay()
    exact = [value.detach().double().requires_grad_() for value in (hidden, weight)]
    loss = torch.nn.functional.cross_entropy(exact[0] @ exact[1].T, labels)
    expected = [value.float() for value in (loss, *torch.autograd.grad(loss, exact))]
    torch.testing.assert_close([*results, buffer], expected, rtol=1e-4, atol=1e-4)
    del graph
dist.destroy_process_group()
print("done")
"""
    assert run(code, tmp_path).split()[-1] == "done"
