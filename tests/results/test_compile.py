"""torch.compile, with a whole graph and changing token counts."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import (
    DEVICE,
    ONE_CHUNK,
    ONE_TILE,
    assert_fields,
    assert_gradients,
    expect,
    gradients,
    head,
    keywords,
    logits,
    low_rank,
    pair,
    randn,
    token_ids,
)

OPTIONS = {"softcap": 30.0, "temperature": 0.7}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def check(compiled, name, inputs, outputs, **options):
    result = compiled(**keywords(inputs), **options)
    upstream = {output: randn(*getattr(result, output).shape) for output in outputs}
    expected, expected_gradients = expect(name, inputs, upstream, **options)
    assert_fields(result, expected)
    assert_gradients(gradients(result, upstream, inputs), expected_gradients, inputs)


@pytest.mark.parametrize(
    ("name", "train", "size", "outputs"),
    [
        ("linear_cross_entropy", None, ONE_CHUNK, ["loss"]),
        ("linear_logprobs", None, ONE_TILE, ["logprobs", "entropy"]),
        ("linear_logprobs", ("hidden",), None, ["logprobs"]),
        ("token_logprobs", None, None, ["logprobs", "entropy"]),
    ],
)
def test_one_graph_serves_every_token_count(backend, name, train, size, outputs):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(getattr(loss_head, name), fullgraph=True, dynamic=True, backend=counter)
    if name == "token_logprobs":
        calls = [logits((2, tokens)) for tokens in (3, 4, 5)]
    else:
        calls = [head((2, tokens), ignored=0.2, train=train) | {"memory_budget": size} for tokens in (10, 8, 50, 90)]
    check(compiled, name, calls[0], outputs, backend=backend, **OPTIONS)
    graphs = counter.frame_count
    for inputs in calls[1:]:
        check(compiled, name, inputs, outputs, backend=backend, **OPTIONS)
    assert counter.frame_count == graphs


@pytest.mark.parametrize(("train", "reduction"), [(None, "mean"), (None, "none"), (("hidden",), "sum")])
def test_one_graph_distils_every_token_count(backend, train, reduction):
    counter = CompileCounterWithBackend("inductor" if reduction == "mean" else "aot_eager")
    compiled = torch.compile(loss_head.linear_jsd, fullgraph=True, dynamic=True, backend=counter)
    options, graphs = {"backend": backend, "reduction": reduction, "memory_budget": 100_000, "beta": 0.3, **OPTIONS}, []
    for tokens in (10, 8, 50):
        check(compiled, "linear_jsd", pair((2, tokens), ignored=0.2, train=train), ["loss"], **options)
        graphs.append(counter.frame_count)
    assert len(set(graphs)) == 1


@pytest.mark.parametrize("name", ["token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"])
def test_one_graph_serves_every_temperature_and_mask_beside_the_top_k_and_a_low_rank(name):
    counter = CompileCounterWithBackend("inductor" if name == "linear_logprobs" else "aot_eager")
    compiled = torch.compile(getattr(loss_head, name), fullgraph=True, dynamic=True, backend=counter)
    graphs, outputs = [], ["logprobs", "top_logprobs"] if name.endswith("logprobs") else ["loss"]
    for tokens in (10, 7, 90):
        if name == "token_logprobs":
            inputs = logits((2, tokens), 400)
        else:
            inputs = (pair if name == "linear_jsd" else head)((2, tokens), ignored=0.2, train=("hidden",))
            inputs |= low_rank(inputs, 5, torch.float32) | {"memory_budget": ONE_CHUNK}
        if name.endswith("logprobs"):
            inputs["support"] = token_ids((2, tokens), 6, 400, including=inputs["labels"])
            inputs |= {"use_support": (randn(2, tokens) > 0).long(), "top_k": 3}
        check(compiled, name, inputs, outputs, backend="torch", temperature=randn(2, 1).abs() + 0.5)
        graphs.append(counter.frame_count)
    assert len(set(graphs)) == 1


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_with_a_temperature_the_top_k_and_a_low_rank(backend, use_reentrant):
    inputs, options = head(ignored=0.2), {"temperature": randn(150).abs() + 0.5, "top_k": 3, "backend": backend}
    inputs, upstream = inputs | low_rank(inputs), randn(150, 3)

    def top_logprobs(*values):
        return loss_head.linear_logprobs(**keywords(dict(zip(inputs, values))), **options).top_logprobs

    checkpoint(top_logprobs, *inputs.values(), use_reentrant=use_reentrant).backward(upstream)
    expected = expect("linear_logprobs", inputs, {"top_logprobs": upstream}, **options)[1]
    assert_gradients({name: inputs[name].grad for name in expected}, expected, inputs)


@pytest.mark.parametrize(("name", "labelled"), [("token_logprobs", True), ("linear_logprobs", False)])
def test_one_graph_serves_every_count_of_ids(backend, name, labelled):
    counter = CompileCounterWithBackend("aot_eager" if labelled else "inductor")
    compiled, graphs = torch.compile(getattr(loss_head, name), fullgraph=True, dynamic=True, backend=counter), []
    for tokens, count in ((9, 5), (11, 4), (12, 7)):
        inputs = (logits if name == "token_logprobs" else head)((2, tokens))
        inputs["ids"] = token_ids((2, tokens), count, 300)
        inputs |= {"support": inputs["ids"][..., 1:].clone()} if labelled else {"labels": None}
        check(compiled, name, inputs, ["id_logprobs"], backend=backend)
        graphs.append(counter.frame_count)
    assert len(set(graphs)) == 1


def test_a_graph_from_the_cache_serves_every_token_count_too():
    for _ in range(2):
        torch.compiler.reset()
        test_one_graph_serves_every_token_count("torch", "linear_cross_entropy", None, ONE_CHUNK, ["loss"])


def test_in_a_model_under_autocast(backend):
    model = torch.nn.ModuleList([torch.nn.Linear(8, 32), torch.nn.Linear(32, 400)]).to(DEVICE)
    features, labels, weights = randn(20, 8), head(20, ignored=0.2)["labels"], randn(20).abs()

    def loss(count):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            operands = model[0](features), model[1].weight, labels
            options = {"token_weights": weights, "num_items_in_batch": count, "label_smoothing": 0.1, "z_loss": 1e-3}
            return loss_head.linear_cross_entropy(*operands, bias=model[1].bias, backend=backend, **options).loss

    compiled = torch.compile(loss, fullgraph=True)
    for count in (17, 18, 19, torch.tensor(20, device=DEVICE)):
        results = [(value := f(count), *torch.autograd.grad(value, list(model.parameters()))) for f in (loss, compiled)]
        torch.testing.assert_close(*results, rtol=2e-2, atol=2e-3)


def test_detached_entropy_gets_no_gradient_pass(monkeypatch):
    monkeypatch.delattr(loss_head._torch, "exps_to_gradient")

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(**inputs):
        scores = loss_head.linear_logprobs(**inputs, backend="torch")
        return loss_head.TokenScores(scores.logprobs, scores.entropy.detach())

    check(step, "linear_logprobs", head(), ["logprobs"])


def test_inplace_backward(backend):
    compiled = torch.compile(loss_head.token_logprobs, fullgraph=True, backend="aot_eager")
    check(compiled, "token_logprobs", logits(), ["logprobs"], backend=backend, inplace_backward=True)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "token_logprobs"])
def test_compiled_autograd_after_an_eager_forward(name):
    """The number of scored tokens must not become a constant of the compiled backward."""
    counter, graphs = CompileCounterWithBackend("eager"), []
    for ignored in (1, 2, 3):
        inputs, field = (logits(), "logprobs") if name == "token_logprobs" else (head(6), "loss")
        inputs["labels"][:ignored] = -100
        result = getattr(loss_head, name)(**inputs, backend="torch")
        upstream = {field: torch.ones_like(getattr(result, field))}
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=counter)):
            getattr(result, field).backward(upstream[field])
        expected = expect(name, inputs, upstream)[1]
        assert_gradients({key: inputs[key].grad for key in expected}, expected, inputs)
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1] > 0


def test_a_second_backward_under_hooks_that_copy_only_small_tensors(backend):
    inputs, upstream = head(), {"logprobs": randn(150), "entropy": randn(150)}
    compiled = torch.compile(loss_head.linear_logprobs, fullgraph=True, backend="aot_eager")
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x.clone() if x.numel() < 100 else x)
    # Otherwise the compiler reuses the saved tensors' memory, and refuses a second backward.
    with torch._functorch.config.patch(donated_buffer=False):
        with hooks:
            result = compiled(**inputs, backend=backend)
        for retain_graph in (True, False):
            actual = gradients(result, upstream, inputs, retain_graph)
            assert_gradients(actual, expect("linear_logprobs", inputs, upstream)[1], inputs)


def test_each_function_has_its_own_limit_of_graphs():
    calls = {"token_logprobs": logits(), "linear_logprobs": head(6), "linear_cross_entropy": head(6)}
    with torch._dynamo.config.patch(recompile_limit=1):
        for name, inputs in calls.items():
            result = torch.compile(getattr(loss_head, name), fullgraph=True, backend="eager")(**inputs, backend="torch")
            assert_fields(result, expect(name, inputs, {})[0])
