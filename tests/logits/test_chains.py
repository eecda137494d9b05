"""Seeded chains of operations on deferred and on dense logits, which must agree in values, aliasing and gradients."""

import random

import pytest
import torch
from torch.nn import functional

from harness import DEVICE
from heads import assert_as_dense, beside_oracle, new_batch, new_head
from loss_head_adapters import LoadError

pytestmark = pytest.mark.usefixtures("default_backend")


class Damped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 4


def pattern(shape, modulus, draw):
    """Integers that depend on the draw alone."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count, device=DEVICE) * draw.randrange(1, 9) + draw.randrange(9)) % modulus).view(shape)


def row_dim(z, draw):
    return draw.randrange(z.ndim - 1)


def sliced(z, draw):
    dim = row_dim(z, draw)
    return z[(*[slice(None)] * dim, slice(draw.randrange(z.shape[dim]), None, draw.choice([1, 1, 2])))]


def by_mask(z, draw):
    mask = pattern(z.shape[: draw.randrange(1, z.ndim)], 3, draw) > 0
    mask.view(-1)[0] = True
    return z[mask]


def temperatures(z, draw):
    return (pattern((*z.shape[:-1], 1), 4, draw) / 4 + 0.5).to(z.dtype)


def hooked(z, draw):
    if z.requires_grad:
        (z := z.clone()).register_hook(lambda gradient: gradient if gradient is None else gradient * 2)
    return z


def without_gradients(z, draw):
    with torch.no_grad():
        return z * 2


# Each of these makes a tensor from another, and keeps its columns last.
KEPT = [
    sliced,
    by_mask,
    lambda z, draw: z[draw.randrange(len(z))] if z.ndim > 2 else z[None],
    lambda z, draw: z.reshape(-1, z.shape[-1]),
    lambda z, draw: z.transpose(0, -2),
    lambda z, draw: draw.choice(z.split(2, row_dim(z, draw))),
    lambda z, draw: z.contiguous(),
    lambda z, draw: z.clone(),
    lambda z, draw: z.detach(),
    lambda z, draw: z.to(z.dtype, copy=True),
    lambda z, draw: z[..., : max(z.shape[-1] - 3, 5)],
    lambda z, draw: z / 1.5,
    lambda z, draw: 0.5 * z,
    lambda z, draw: z / temperatures(z, draw),
    lambda z, draw: 4 * (z / 4).tanh(),
    lambda z, draw: z + (pattern(z.shape[-1:], 5, draw) / 4).to(z.dtype),
    lambda z, draw: z.log_softmax(-1),
    lambda z, draw: z.div_(2),
    lambda z, draw: z.div_(temperatures(z, draw)),
    without_gradients,
]
UNKNOWN = [
    hooked,
    lambda z, draw: Damped.apply(z),
    lambda z, draw: z[..., 1:] if z.shape[-1] > 5 else z,
    lambda z, draw: z[None].expand(2, *z.shape),
    lambda z, draw: z[pattern((3,), len(z), draw)],
    lambda z, draw: z.add_(1),
    lambda z, draw: z.masked_fill_(pattern(z.shape[-1:], 7, draw) == 1, -3),
    lambda z, draw: z * -1,
    lambda z, draw: z.sin(),
]


def labels_of(z, draw):
    return pattern(z.shape[:-1], 5, draw)


def entropy(z, draw):
    logprobs = z.log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1)


def cross_entropy(z, draw):
    labels = labels_of(z, draw)
    labels.view(-1)[1::3] = -100
    options = {"reduction": draw.choice(["mean", "sum", "none"]), "label_smoothing": draw.choice([0, 0, 0.2])}
    return functional.cross_entropy(z.movedim(-1, 1), labels, **options)


READS = [
    entropy,
    cross_entropy,
    lambda z, draw: z.log_softmax(-1).gather(-1, labels_of(z, draw)[..., None]),
    lambda z, draw: z.gather(-1, labels_of(z, draw)[..., None]) - z.logsumexp(-1, keepdim=True),
    lambda z, draw: torch.stack([row.logsumexp(-1) for row in z]).mean(),
    lambda z, draw: z.detach().topk(3).values,
    lambda z, draw: z.log_softmax(-1).gather(-1, pattern((*z.shape[:-1], 3), 5, draw)),
    lambda z, draw: z.mean(-1),
    lambda z, draw: z.sum() / z.numel(),
]


def chain(seed, logits, is_wild):
    draw, tensors, results = random.Random(seed), [logits], []
    for _ in range(draw.randrange(1, 7)):
        operation = draw.choice(UNKNOWN if is_wild and draw.random() < 0.3 else KEPT)
        tensors.append(operation(draw.choice(tensors[-2:]), draw))
        if is_wild and draw.random() < 0.2:
            results.append(draw.choice(READS)(draw.choice(tensors), draw) * 1)
    read = draw.choice(tensors[-2:])
    results += [draw.choice(READS)(read, draw) for _ in range(draw.randrange(1, 3))]
    if is_wild and draw.random() < 0.5:  # A write shows which tensors share their memory.
        draw.choice(tensors).data.mul_(3)
        return [tensor.detach() for tensor in (*results, *tensors)]
    return results, [torch.tensor(tensor.stride()) * (torch.tensor(tensor.shape) > 1) for tensor in tensors]


def is_valid(seed, oracle, is_wild):
    """Torch refuses some chains, such as a write to a tensor that backward needs."""
    try:
        assert_as_dense(lambda z, _: chain(seed, z, is_wild), oracle, oracle, new_batch()[0].double(), None)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("is_wild", [False, True], ids=["known operations", "any operations"])
@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_chain_gives_what_it_gives_on_dense_logits(first, is_wild):
    served = 0
    for seed in range(first, first + 100):
        torch.manual_seed(seed)
        head = new_head(bias=seed % 3 == 0, frozen=seed % 5 == 0)
        with beside_oracle(head) as (patch, oracle, _):
            for step in range(2 * is_valid(seed, oracle, is_wild)):
                try:
                    assert_as_dense(
                        lambda z, _, s=seed: chain(s, z, is_wild), head, oracle, *new_batch(seed=step), 1e-4
                    )
                except LoadError as error:  # A hook that comes after a served read is refused.
                    if "register_hook" not in str(error):
                        raise
                except Exception as error:
                    raise AssertionError(f"seed {seed}, step {step}") from error
        served += patch.stats.served > 0
    assert served > (20 if is_wild else 50)
