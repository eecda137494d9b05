"""What only a GPU can show."""

import collections
import math

import pytest
import torch

import loss_head
from harness import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    assert_fields,
    assert_gradients,
    compare,
    expect,
    gradients,
    head,
    keywords,
    logits,
    low_rank,
    pair,
    randn,
    relative_error,
    same_bits,
    tensor,
    token_ids,
)

pytestmark = pytest.mark.gpu
LOGPROBS, CE, JSD = "linear_logprobs", "linear_cross_entropy", "linear_jsd"


@pytest.fixture
def large():
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties(DEVICE).total_memory < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=["our GEMMs", "cuBLAS"])
def either_gemm(request, monkeypatch):
    monkeypatch.setattr("loss_head._triton.products._is_faster", lambda *_: request.param != "cuBLAS")


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("name", "train", "size"),
    [
        (CE, None, None),
        (CE, None, 2**26),
        (LOGPROBS, None, 2**26),
        (LOGPROBS, None, 2**23),
        (LOGPROBS, ("hidden",), 2**25),
    ],
)
def test_many_tiles_for_each_program(either_gemm, dtype, name, train, size):
    inputs = head(1301, 768, 50257, dtype, spread=8.0, ignored=0.1, train=train)
    upstream = {"loss": tensor(1024.0)} if name == CE else {"logprobs": randn(1301).relu()}
    compare(name, inputs, upstream, memory_budget=size, atol=2e-4, error=4e-3)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("train", "size"), [(None, None), (None, 2**27), (("hidden",), 2**25)])
def test_many_tiles_of_a_divergence_and_of_ids(train, size):
    inputs = pair(701, 768, 50257, ignored=0.1, train=train, teacher_width=1024)
    compare(JSD, inputs, memory_budget=size, reduction="none", atol=2e-4, error=4e-3)
    inputs = head(701, 768, 50257, ignored=0.1, train=train) | {"ids": token_ids((701,), 100, 50257)}
    compare(LOGPROBS, inputs, ["logprobs", "id_logprobs"], memory_budget=size, atol=2e-4, error=4e-3)
    torch.cuda.empty_cache()


def test_many_tiles_of_a_low_rank_term_and_of_the_top_k():
    inputs = head(1500, 256, 50257, ignored=0.1, train=("hidden",))
    inputs |= low_rank(inputs, 24) | {"temperature": randn(1500).abs() + 0.5}
    compare(CE, inputs, memory_budget=2**26, atol=2e-4)
    top = loss_head.linear_logprobs(**keywords(inputs), top_k=64, memory_budget=2**26)
    # Near ties may be ordered otherwise in FP64, so the ids are checked by their scores.
    exact = expect(LOGPROBS, inputs, {}, top_k=64, ids=top.top_ids)[0]
    for scores in (exact.top_logprobs, exact.id_logprobs):
        torch.testing.assert_close(top.top_logprobs.double(), scores, rtol=2e-5, atol=2e-4)


def test_a_divergence_past_two_to_the_31(large):
    inputs = pair(14200, 64, 151936)
    result = loss_head.linear_jsd(**inputs, memory_budget=math.inf, reduction="none")
    upstream = {"loss": torch.cat((torch.zeros(14190, device=DEVICE), randn(10)))}
    actual = gradients(result, upstream, inputs)
    tail = inputs | {name: inputs[name][-10:] for name in ("hidden", "teacher_hidden")}
    exact = expect(JSD, tail, {"loss": upstream["loss"][-10:]}, reduction="none")[1]
    assert_gradients(actual | {"hidden": actual["hidden"][-10:]}, exact, tail)


def test_logits_past_two_to_the_31(backend, large):
    values = torch.zeros(14200, 151936, dtype=BF16, device=DEVICE)
    values[-1, -1] = 30
    labels = torch.full((14200,), 151935, device=DEVICE)
    scores = loss_head.token_logprobs(values.requires_grad_(), labels, backend=backend, inplace_backward=True)
    assert scores.logprobs[:-1].unique().item() == pytest.approx(-math.log(151936))
    assert scores.logprobs[-1].item() == pytest.approx(-151935 * math.exp(-30), rel=1e-4)
    (gradient,) = torch.autograd.grad(scores.logprobs.sum(), values)
    assert gradient[-2:, -1].tolist() == pytest.approx([1, 151935 * math.exp(-30)], rel=1e-2)


@pytest.mark.parametrize("transposed", [False, True])
def test_head_past_two_to_the_31(either_gemm, large, transposed):
    vocab, width = 262400, 8192
    weight = torch.zeros((width, vocab) if transposed else (vocab, width), dtype=BF16, device=DEVICE)
    weight = weight.T if transposed else weight
    weight[-1] = randn(width) / 32
    hidden = randn(3, width).bfloat16()
    result = loss_head.linear_cross_entropy(hidden, weight.requires_grad_(), tensor([vocab - 1] * 3))
    last = weight[-1].detach().double().requires_grad_()
    expected = torch.log1p((vocab - 1) * (-hidden.double() @ last).exp()).mean()
    assert result.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    (gradient,) = torch.autograd.grad(result.loss, weight)
    assert relative_error(gradient[-1], torch.autograd.grad(expected, last)[0]) < 6e-3


@pytest.mark.parametrize(("width", "outputs"), [(64, ["logprobs"]), (60, ["logprobs", "entropy"])])
def test_scratch_past_two_to_the_31(either_gemm, large, width, outputs):
    inputs = head(14200, width, 151936)
    scores = loss_head.linear_logprobs(**inputs, memory_budget=math.inf)
    upstream = {name: torch.cat((torch.zeros(14190, device=DEVICE), randn(10))) for name in outputs}
    actual = gradients(scores, upstream, inputs)
    tail = inputs | {"hidden": inputs["hidden"][-10:], "labels": inputs["labels"][-10:]}
    exact = expect(LOGPROBS, tail, {name: grad[-10:] for name, grad in upstream.items()})[1]
    assert_gradients(actual | {"hidden": actual["hidden"][-10:]}, exact, tail)


@pytest.mark.parametrize(
    ("name", "train", "size"),
    [
        (CE, None, None),
        (CE, None, 132_000),
        (LOGPROBS, None, 0),
        (LOGPROBS, ("hidden",), 0),
        ("token_logprobs", None, None),
        (JSD, None, 0),
        ("ids", None, None),
        ("all", None, 0),
    ],
)
def test_cuda_graph(backend, name, train, size):
    name, has_ids, has_all = (LOGPROBS, True, name == "all") if name in ("ids", "all") else (name, False, False)

    def fresh(spread):
        ordinary = (pair if name == JSD else head)(300, ignored=0.3, train=train, spread=spread)
        ordinary |= {"ids": token_ids((300,), 5, 400)} if has_ids else {}
        if has_all:
            ordinary |= {"support": token_ids((300,), 9, 400), "use_support": randn(300) > 0} | low_rank(ordinary)
            ordinary["temperature"] = randn(300).abs() + 1
        return logits(300, 400) | {"labels": ordinary["labels"]} if name == "token_logprobs" else ordinary

    inputs, upstream = fresh(3.0), {"loss": randn()} if name in (CE, JSD) else {"logprobs": randn(300)}
    upstream |= {"id_logprobs": randn(300, 5)} if has_ids else {}
    options = {"backend": backend} | ({} if name == "token_logprobs" else {"memory_budget": size})
    if has_all:
        options["top_k"], upstream["top_logprobs"] = 3, randn(300, 3)

    def step():
        result = getattr(loss_head, name)(**keywords(inputs), **options)
        return result, gradients(result, upstream, inputs)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        result, actual = step()
    with torch.cuda.graph(graph, stream=stream):
        result, actual = step()  # This frees what the first step saved, inside the capture.
    step()
    for spread in (3.0, 30.0):  # The second trips the guard.
        for key, value in fresh(spread).items():
            inputs[key].detach().copy_(value.detach())
        graph.replay()
        expected, expected_gradients = expect(name, inputs, upstream, **options)
        assert_fields(result, expected, atol=3e-4)
        assert_gradients(actual, expected_gradients, inputs)


def test_compiled_with_cuda_graphs():
    torch.compiler.reset()

    def loss(hidden, weight, labels):
        return loss_head.linear_cross_entropy(hidden * 2, weight, labels).loss * 3

    compiled = torch.compile(loss, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        inputs = head(ignored=0.3)
        operands = inputs["hidden"], inputs["weight"]
        torch.compiler.cudagraph_mark_step_begin()
        results = [(value := f(**inputs), *torch.autograd.grad(value, operands)) for f in (loss, compiled)]
        torch.testing.assert_close(*results)


@pytest.fixture
def count_syncs(recwarn, monkeypatch):
    """In a forward and its backward. Torch's debug mode reports every wait but those for an event."""
    waits = []

    class CountedEvent(torch.Event):
        def synchronize(self):
            waits.append(super().synchronize())

    monkeypatch.setattr(torch, "Event", CountedEvent)
    monkeypatch.setattr("loss_head._engine.readback._idle", collections.defaultdict(list))

    def count(forward):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            waits.clear()
            recwarn.clear()
            with torch.autograd.set_multithreading_enabled(False):
                forward().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return len(waits) + sum("synchronizing" in str(warning.message) for warning in recwarn)

    return count


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(("train", "size"), [(None, None), (None, 0), (None, 132_000), (("hidden",), 0)])
@pytest.mark.parametrize("skip_ignored", [True, False])
def test_host_syncs(backend, count_syncs, dtype, train, size, skip_ignored):
    inputs, rows = head(300, dtype=dtype, bias=True, ignored=0.3, train=train), logits()
    options = {"backend": backend, "memory_budget": size, "skip_ignored": skip_ignored}
    assert count_syncs(lambda: loss_head.linear_cross_entropy(**inputs, **options).loss) == skip_ignored
    assert count_syncs(lambda: loss_head.linear_cross_entropy(**inputs, **options, grad_samples=9).loss) == skip_ignored
    sampled = options | {"grad_tolerance": 0.1}
    assert count_syncs(lambda: loss_head.linear_cross_entropy(**inputs, **sampled).loss) == skip_ignored
    assert count_syncs(lambda: loss_head.token_logprobs(**rows, backend=backend).entropy) == 0


@pytest.mark.parametrize("train", [None, ("hidden",)])
@pytest.mark.parametrize("skip_ignored", [True, False])
def test_host_syncs_of_divergences_and_ids(backend, count_syncs, train, skip_ignored):
    options = {"backend": backend, "memory_budget": 0, "skip_ignored": skip_ignored}
    models, inputs, rows = pair(300, ignored=0.3, train=train), head(6, ignored=0.3, train=train), logits(6, 400)
    assert count_syncs(lambda: loss_head.linear_jsd(**models, **options, reduction="none").loss) == skip_ignored
    assert count_syncs(lambda: loss_head.linear_jsd(**models | {"mask": None}, **options).loss) == 0
    ids = token_ids((6,), 5, 400)
    for selected in ({"ids": ids}, {"ids": ids, "support": ids}):
        assert (
            count_syncs(lambda p=selected: loss_head.linear_logprobs(**inputs, **p, **options).id_logprobs)
            == skip_ignored
        )
        assert count_syncs(lambda p=selected: loss_head.token_logprobs(**rows, **p, backend=backend).id_logprobs) == 0


@pytest.mark.parametrize("skip_ignored", [True, False])
def test_host_syncs_of_a_mixture_with_the_teachers_logits(backend, count_syncs, skip_ignored):
    inputs = head((2, 150), ignored=0.3) | {"teacher_logits": randn(2, 151, 400)[:, 1:]}
    terms = {"ce_weight": 0.5, "tv_weight": randn(2, 150).abs(), "outputs": ["agreement"]}
    options = {"backend": backend, "skip_ignored": skip_ignored}
    assert count_syncs(lambda: loss_head.linear_jsd(**inputs, **terms, **options).loss) == skip_ignored


def test_tf32_only_where_torch_allows_it(backend):
    inputs = head(width=256, dtype=FP32)
    exact = loss_head.linear_logprobs(**inputs, backend=backend).logprobs
    assert relative_error(exact, expect(LOGPROBS, inputs, {})[0].logprobs) < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        fast, _ = compare(LOGPROBS, inputs, backend=backend, atol=5e-2, error=2e-2)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.version.hip or not same_bits(fast.logprobs, exact)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_inputs_on_another_gpu(backend):
    inputs = {name: value.to("cuda:1") for name, value in head().items()}
    result, _ = compare(CE, inputs, {"loss": torch.ones((), device="cuda:1")}, backend=backend)
    assert (result.loss.device.index, torch.cuda.current_device()) == (1, 0)
