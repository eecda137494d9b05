"""Sampled gradients at sizes that fill the GPU, and in CUDA graphs."""

import math

import pytest
import torch

import loss_head
from harness import (
    BF16,
    FP16,
    FP32,
    compare_sampled,
    gradients,
    language_head,
    large_head,
    randn,
    relative_error,
    same_bits,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("train", [None, ("hidden",)])
def test_many_tiles_of_which_some_are_flat(dtype, train):
    inputs = language_head(4224, 1024, 16900, dtype, ignored=0.1, train=train)
    inputs["hidden"].data[1000:1500] *= 0.1
    upstream = {"logprobs": randn(4224) * (randn(4224) > -1)}
    for size in (None, 2**25):
        exact, sampled = compare_sampled("linear_logprobs", inputs, upstream, 3000, memory_budget=size)
        assert 2e-4 < relative_error(sampled, exact.double()) < 6e-3


def test_scratch_past_two_to_the_31():
    inputs = large_head(2176, 16, 2**21)
    exact, sampled = compare_sampled("linear_cross_entropy", inputs, {"loss": randn()}, 20000, memory_budget=math.inf)
    assert 0 < relative_error(sampled[-128:], exact[-128:].double()) < 1e-2
    torch.cuda.empty_cache()


@pytest.mark.parametrize("tokens", [1, 2048])
def test_a_given_budget_covers_the_sample(backend, tokens):
    inputs, budget = language_head(tokens, 64, 65536, train=("hidden",)), 2**23 if tokens == 1 else 2**26
    for _ in range(2):  # The first call allocates cuBLAS's workspace.
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        loss_head.linear_logprobs(**inputs, memory_budget=budget, grad_samples=3000, backend=backend)
    assert torch.cuda.max_memory_allocated() - held < budget + 2**21


@pytest.mark.parametrize(
    ("train", "sampling"),
    [(None, {"grad_samples": 30}), (("hidden",), {"grad_samples": 30}), (None, {"grad_tolerance": 0.5})],
    ids=str,
)
def test_each_replay_of_a_cuda_graph_draws_anew(backend, train, sampling):
    inputs, upstream = language_head(train=train), {"logprobs": randn(150)}

    def step():
        scores = loss_head.linear_logprobs(**inputs, **sampling, skip_ignored=False, backend=backend)
        return gradients(scores, upstream, inputs)["hidden"]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    torch.manual_seed(1)
    expected = [step(), step()]
    assert not same_bits(*expected)
    torch.manual_seed(1)
    for gradient in expected:
        graph.replay()
        assert same_bits(replayed, gradient)
