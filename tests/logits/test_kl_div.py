"""`kl_div` between two patched heads."""

import warnings

import pytest
import torch
from torch.nn import functional

from harness import BF16, DEVICE, FP32
from heads import assert_as_dense, beside_oracle, new_batch, new_head, outcome
from loss_head_adapters import patch_head

pytestmark = pytest.mark.usefixtures("default_backend")


def kl(z, t, temperature=1.0, **options):
    target = (t / temperature).log_softmax(-1) if options.get("log_target") else (t / temperature).softmax(-1)
    return functional.kl_div((z / temperature).log_softmax(-1), target, **options)


SERVED = {
    "batchmean": lambda z, t, y: kl(z, t, 2.0, reduction="batchmean"),
    "a sum of some rows": lambda z, t, y: kl(z[y > 9], t[y > 9], reduction="sum", log_target=True),
    "each token": lambda z, t, y: kl(z[:, :-1], t[:, :-1], reduction="none").sum(dim=-1) * y[:, 1:],
    "kept dimensions": lambda z, t, y: torch.sum(kl(z, t, reduction="none"), 2, keepdim=True),
    "all terms": lambda z, t, y: kl(z, t, reduction="none").sum(),
    "reverse": lambda z, t, y: kl(t, z, reduction="none", log_target=True).sum(-1),
    "the module": lambda z, t, y: torch.nn.KLDivLoss(reduction="batchmean")(z.log_softmax(-1), t.softmax(-1)),
    "no gradient": lambda z, t, y: kl(z.detach(), t, reduction="sum"),
}


def written(z, t, y):
    terms = kl(z, t, reduction="none")
    terms[0] = 0
    return terms.sum(-1)


def edited_before_the_sum(z, t, y):
    target = t.softmax(-1)
    terms = functional.kl_div(z.log_softmax(-1), target, reduction="none")
    target.mul_(2)
    return terms.sum(-1)


DECLINED = {
    "the terms": lambda z, t, y: kl(z, t, reduction="none"),
    "masked terms": lambda z, t, y: (kl(z, t, reduction="none") * (y > 9)[..., None]).sum(),
    "a sum over tokens": lambda z, t, y: kl(z, t, reduction="none").sum(1),
    "a view of the terms": lambda z, t, y: kl(z, t, reduction="none")[1:, :, :7].sum(-1),
    "terms that are transposed in place": lambda z, t, y: (
        kl(z[:, :4], t[:, :4], reduction="none").transpose_(0, 1).sum(-1)
    ),
    "a write to the terms": written,
    "a write to a side": lambda z, t, y: edited_before_the_sum(z.detach(), t, y),
    "logits as the input": lambda z, t, y: functional.kl_div(z, t.softmax(-1), reduction="sum"),
    "a dense target": lambda z, t, y: functional.kl_div(z.log_softmax(-1), (t + t).softmax(-1), reduction="sum"),
    "one head": lambda z, t, y: kl(z, z.detach() / 2, reduction="sum"),
    "beside a loss": lambda z, t, y: (functional.cross_entropy(z[0], y[0]), kl(z, t, reduction="sum")),
    "before a loss": lambda z, t, y: (kl(z, t, reduction="sum"), functional.cross_entropy(z[0], y[0])),
    "both ways": lambda z, t, y: kl(z, t, reduction="sum") + kl(t, z, reduction="sum"),
}


def run(spelling):
    """Compares three steps with FP64, and returns the student's `stats` after each."""
    head, teacher, states, counts = new_head(), new_head(frozen=True), new_batch(seed=9)[0].detach(), []
    with beside_oracle(head) as (patch, oracle, _), beside_oracle(teacher) as (_, exact, _):

        def program(z, y):
            return spelling(z, exact(states.double()) if z.dtype == torch.float64 else teacher(states), y)

        for seed in range(3):
            assert_as_dense(program, head, oracle, *new_batch(seed=seed))
            counts.append((patch.stats.served, sum(patch.stats.declined.values())))
    return counts


@pytest.mark.parametrize("name", SERVED)
def test_it_takes_one_pass(name):
    assert run(SERVED[name]) == [(1, 0), (2, 0), (3, 0)]


@pytest.mark.parametrize("name", DECLINED)
def test_any_other_use_is_stock_from_the_second_step(name):
    first, _, last = run(DECLINED[name])
    assert last[0] == first[0]
    assert last[1] >= 3


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, False), (FP32, True), (BF16, True)], ids=str)
@pytest.mark.parametrize("spelling", [SERVED["batchmean"], SERVED["each token"], DECLINED["the terms"]])
def test_results_have_the_stock_dtypes(spelling, dtype, autocast):
    head, teacher, (hidden, labels) = new_head(dtype), new_head(dtype, frozen=True), new_batch(dtype)

    def dtypes():
        with torch.autocast(DEVICE.type, BF16, enabled=autocast), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values, gradients, _ = outcome(lambda z, y: spelling(z, teacher(hidden.detach()), y), head, hidden, labels)
        return [value.dtype for value in (*values, *gradients)]

    expected = dtypes()
    with patch_head(head, warm_up=False), patch_head(teacher, warm_up=False):
        assert dtypes() == expected
