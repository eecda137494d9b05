"""Torch sees the tensors inside a result, and a pickled result opens elsewhere."""

import copy
import importlib.util
import io
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import loss_head
from harness import assert_fields, assert_gradients, expect, gradients, head, logits, pair, tensor

LOGITS, LOGPROBS, CE, JSD = NAMES = "token_logprobs", "linear_logprobs", "linear_cross_entropy", "linear_jsd"


def inputs_for(name, **options):
    return logits(6, 40) if name == LOGITS else (pair if name == JSD else head)(6, vocab=40, ignored=0.2, **options)


class Caller(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, inputs):
        return getattr(loss_head, self.name)(**inputs, backend="torch")


@pytest.mark.parametrize(("name", "tensors"), [(LOGITS, 2), (LOGPROBS, 2), (CE, 8), (JSD, 4)])
def test_a_result_is_a_pytree(name, tensors):
    inputs = inputs_for(name)
    result = Caller(name)(inputs)
    assert [torch.is_tensor(leaf) for leaf in pytree.tree_leaves(result)] == [True] * tensors
    detached = pytree.tree_map(torch.Tensor.detach, result)
    assert type(detached) is type(result)
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves(detached))
    assert_fields(detached, expect(name, inputs, {})[0])


def saved_and_loaded(program):
    torch.export.save(program, buffer := io.BytesIO())
    return torch.export.load(buffer)


TRACERS = {
    "export": lambda module, inputs: saved_and_loaded(torch.export.export(module, (inputs,), strict=False)).module(),
    "strict export": lambda module, inputs: torch.export.export(module, (inputs,), strict=True).module(),
    "make_fx": lambda module, inputs: make_fx(module, tracing_mode="fake")(inputs),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", NAMES)
def test_a_traced_module_returns_the_result(name, tracer):
    traced, inputs = TRACERS[tracer](Caller(name), inputs_for(name)), inputs_for(name)
    result = traced(inputs)
    assert type(result) is type(Caller(name)(inputs))
    assert_fields(result, expect(name, inputs, {})[0])


def test_checkpointing_that_is_not_reentrant_keeps_the_gradient():
    inputs, upstream = inputs_for(CE), {"loss": tensor(1.0)}
    result = checkpoint(Caller(CE), inputs, use_reentrant=False)
    assert_gradients(gradients(result, upstream, inputs), expect(CE, inputs, upstream)[1], inputs)


def test_a_weights_only_load_takes_the_classes_that_the_user_allows():
    inputs = inputs_for(CE, train=())
    torch.save(Caller(CE)(inputs), buffer := io.BytesIO())
    assert b"loss_head._results\nCrossEntropy" in buffer.getvalue(), "stored files have this name"
    with torch.serialization.safe_globals([loss_head.CrossEntropy, loss_head.TokenScores]):
        opened = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert_fields(opened, expect(CE, inputs, {})[0])


def test_a_result_of_other_kernels_opens_as_their_class_or_else_as_the_installed_one(monkeypatch):
    """This copy has a name of its own, as kernels from the Hub do."""
    package = "loss_head_elsewhere"
    spec = importlib.util.spec_from_file_location(package, Path(loss_head.__file__))
    other, ops = importlib.util.module_from_spec(spec), type(sys)("ops")
    ops.add_op_namespace_prefix = lambda name: f"{package}::{name}"
    monkeypatch.setitem(sys.modules, package, other)
    monkeypatch.setitem(sys.modules, f"{package}._ops", ops)
    spec.loader.exec_module(other)

    inputs = inputs_for(CE, train=())
    result, expected = other.linear_cross_entropy(**inputs, backend="torch"), expect(CE, inputs, {})[0]
    stored = pickle.dumps(result)
    for opened in (pickle.loads(stored), copy.copy(result), copy.deepcopy(result)):
        assert (type(opened), type(opened.per_token)) == (other.CrossEntropy, other.TokenScores)
        assert_fields(opened, expected)
    for name in [name for name in sys.modules if name.startswith(f"{package}.") and name != f"{package}._ops"]:
        del sys.modules[name]
    monkeypatch.setitem(sys.modules, package, None)
    opened = pickle.loads(stored)
    assert (type(opened), type(opened.per_token)) == (loss_head.CrossEntropy, loss_head.TokenScores)
    assert_fields(opened, expected)
