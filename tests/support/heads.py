"""Runs one program on a patched head's output and on dense FP64 logits, and compares all that it returns."""

import contextlib
import copy
import warnings

import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import DEVICE, FP32, relative_error
from loss_head_adapters import FallbackWarning, patch_head

BATCH, LENGTH, WIDTH, VOCAB = 4, 7, 16, 50


def new_head(dtype=FP32, bias=False, frozen=False):
    head = nn.Linear(WIDTH, VOCAB, bias, DEVICE, dtype)
    nn.init.normal_(head.weight, std=0.6)
    return head.requires_grad_(not frozen)


def new_batch(dtype=FP32, seed=0):
    """Returns hidden states and labels."""
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(BATCH, LENGTH, WIDTH, generator=generator).to(DEVICE, dtype).requires_grad_()
    return hidden, torch.randint(VOCAB - 5, (BATCH, LENGTH), generator=generator).to(DEVICE)


def loss(z, y):
    return functional.cross_entropy(z.flatten(0, 1), y.flatten())


def picked(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])


def outcome(program, head, hidden, labels):
    """Returns the program's results, and the gradients of a sum of them in which each entry has its own weight."""
    results = tree_leaves(program(head(hidden), labels))
    learning = [value for value in results if value.requires_grad]
    leaves = [value for value in (hidden, *head.parameters()) if value.requires_grad]
    gradients = ()
    if learning:
        weights = (torch.arange(value.numel(), device=DEVICE).view(value.shape) % 4 + 1 for value in learning)
        total = sum((value * weight).sum() for value, weight in zip(learning, weights))
        gradients = torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True)
    return [value.detach().clone() for value in results], gradients, [value.requires_grad for value in results]


def assert_as_dense(program, head, oracle, hidden, labels, error=2e-5):
    values, gradients, learn = outcome(program, head, hidden, labels)
    exact = outcome(program, oracle, hidden.detach().double().requires_grad_(hidden.requires_grad), labels)
    assert (learn, [value.shape for value in values]) == (exact[2], [value.shape for value in exact[0]])
    for ours, expected in zip(values, exact[0]):
        torch.testing.assert_close(ours.to(expected.dtype), expected, rtol=error * 5, atol=error * 5, equal_nan=True)
    for ours, expected in zip(gradients, exact[1], strict=True):
        assert relative_error(ours, expected) < error * 5 or (ours - expected).abs().max() < error


@contextlib.contextmanager
def beside_oracle(head, **options):
    """Yields the head's patch, an unpatched FP64 copy of it, and a list that gets the patch's warnings."""
    oracle, messages = copy.deepcopy(head).double(), []
    with warnings.catch_warnings(record=True) as caught, patch_head(head, warm_up=False, **options) as patch:
        warnings.simplefilter("always")
        yield patch, oracle, messages
    messages += [str(warning.message) for warning in caught if warning.category is FallbackWarning]


class CountingGemms(TorchDispatchMode):
    """Counts the multiply-adds of torch's own products, in projections of the whole batch."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and args[-1].dtype != torch.float64:
            self.count += args[-2].numel() * args[-1].shape[1] / (BATCH * LENGTH * WIDTH * VOCAB)
        return function(*args, **kwargs or {})
