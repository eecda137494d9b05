"""Which calls of a head `patch_head` serves, and what it refuses or reports."""

import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from heads import VOCAB, beside_oracle, loss, new_batch, new_head
from loss_head_adapters import FallbackWarning, LoadError, patch_head

pytestmark = pytest.mark.usefixtures("default_backend")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def test_a_second_patch_does_not_pass_another_librarys_wrapper_by():
    with patch_head(head := new_head(), warm_up=False), patch_head(head, warm_up=False):
        head.forward = lambda hidden, theirs=head.forward: theirs(hidden) * 2
        with pytest.raises(TypeError, match="a forward of its own"):
            patch_head(head)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_breaks_its_graph_or_keeps_the_stock_head(fullgraph):
    head, (hidden, labels) = new_head(), new_batch()
    torch.compiler.reset()
    with beside_oracle(head) as (patch, oracle, messages):
        step = torch.compile(lambda x: loss(head(x * 2) / 3, labels), fullgraph=fullgraph, backend="aot_eager")
        for _ in range(2):
            step(hidden).backward()
            loss(oracle(hidden.detach().double() * 2) / 3, labels).backward()
    torch.compiler.reset()
    torch.testing.assert_close(head.weight.grad, oracle.weight.grad.float())
    assert (patch.stats.served, ["fullgraph" in text for text in messages]) == ((0, [True]) if fullgraph else (2, []))


def test_generation_and_a_block_that_asks_for_logits_are_stock():
    head, (hidden, _) = new_head(), new_batch()
    with patch_head(head, warm_up=False, strict=True) as patch:
        with torch.no_grad():
            assert type(head(hidden[:, -1:])) is torch.Tensor
        with patch.logits():
            assert type(head(hidden)) is torch.Tensor
        assert type(head(hidden)) is not torch.Tensor
        torch.save(head, saved := io.BytesIO())
    assert (
        type(head(hidden)) is type(torch.load(io.BytesIO(saved.getvalue()), weights_only=False)(hidden)) is torch.Tensor
    )


def test_a_head_that_learns_without_being_called_is_reported():
    head, (hidden, labels) = new_head(), new_batch()
    with patch_head(head, warm_up=False):
        loss(hidden @ head.weight.T, labels).backward()
        with pytest.warns(FallbackWarning, match="trains this head without calling it"):
            torch.optim.SGD(head.parameters()).step()


@pytest.mark.parametrize(
    ("head", "options", "error", "message"),
    [
        (nn.Embedding(3, 3), {}, TypeError, "torch.nn.Linear, got Embedding"),
        (
            type("Scaled", (nn.Linear,), {"forward": lambda self, x: x})(3, 3),
            {},
            TypeError,
            "Scaled with a forward of its own",
        ),
        (nn.Linear(3, 3), {"logits": "always"}, ValueError, "logits must be 'on_demand' or 'never'"),
    ],
)
def test_a_bad_argument(head, options, error, message):
    with pytest.raises(error, match=message):
        patch_head(head, **options)


def test_never_refuses_a_head_that_would_go_back_to_dense_logits():
    head, (hidden, labels) = new_head(), new_batch()
    with patch_head(head, warm_up=False, logits="never"):
        with pytest.warns(FallbackWarning):
            (loss(logits := head(hidden), labels) + logits.mean()).backward()
        with pytest.raises(LoadError, match="logits='never'"):
            head(hidden)


@pytest.mark.parametrize(
    "tracer",
    [
        pytest.param(lambda f, x: torch.jit.trace(f, x), id="jit", marks=needs_torchscript),
        pytest.param(lambda f, x: make_fx(f)(x), id="fx"),
    ],
)
@torch.no_grad()
def test_a_tracer_gets_the_stock_head(tracer):
    head, (hidden, _), (other, _) = new_head(), new_batch(), new_batch(seed=1)
    expected = head(other)
    with patch_head(head, warm_up=False), pytest.warns(FallbackWarning, match="being traced"):
        traced = tracer(head, hidden)
    assert torch.equal(traced(other), expected)


@needs_torchscript
def test_torchscript_copies_the_stock_head():
    model, (hidden, labels) = nn.Sequential(nn.Tanh(), new_head()), new_batch()
    expected = model(hidden)
    with patch_head(model[1], warm_up=False) as patch:
        with pytest.warns(FallbackWarning, match="TorchScript"):
            assert torch.equal(torch.jit.script(model)(hidden), expected)
        loss(model(hidden), labels).backward()
    assert patch.stats.served == 1


def test_a_head_on_the_meta_device_gives_its_shape():
    with patch_head(head := new_head().to("meta"), warm_up=False):
        assert head(new_batch()[0].to("meta")).shape[-1] == VOCAB
