"""The ways in which trainers read their logits. From the second step on, each takes one pass of the kernels."""

import pytest
import torch
from torch.nn import functional

from harness import BF16, DEVICE, FP16, FP32
from heads import BATCH, LENGTH, VOCAB, assert_as_dense, beside_oracle, new_batch, new_head, outcome

pytestmark = pytest.mark.usefixtures("default_backend")


def widened(z):
    """Casts as a trainer does, and leaves the oracle's logits in FP64."""
    return z if z.dtype == torch.float64 else z.float()


def masked(y):
    return y.masked_fill(y % 3 == 0, -100)


def picked(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None]).squeeze(-1)


def picked_by_row(z, y):
    return torch.stack([picked(row, labels) for row, labels in zip(z, y)])


def less_each_rows_normaliser(z, y):
    return torch.gather(z, dim=-1, index=y.unsqueeze(-1)).squeeze(-1) - torch.stack(
        [torch.logsumexp(r, dim=-1) for r in z]
    )


def entropy_in_pieces(z):
    logprobs = [functional.log_softmax(piece, dim=-1) for piece in z.reshape(-1, z.shape[-1]).split(5)]
    return torch.cat([-(torch.exp(piece) * piece).sum(-1) for piece in logprobs]).reshape(z.shape[:-1])


def shifted_loss(z, y, **options):
    return functional.cross_entropy(widened(z)[:, :-1].reshape(-1, z.size(-1)), masked(y)[:, 1:].flatten(), **options)


def preference(z, y):
    z = widened(z)
    logprobs = (picked(z[:, :-1], y[:, 1:]) * (y[:, 1:] > 9)).sum(-1)
    return logprobs, [torch.tensor(half.detach().mean().item()) for half in z.split(BATCH // 2)]


def preference_with_metrics(z, y):
    z, y, mask = z[..., :-1, :].contiguous(), y[:, 1:], y[:, 1:] > 9
    logprobs = picked_by_row(z, y)
    logprobs[~mask] = 0
    entropy, chosen = entropy_in_pieces(z.detach()), z.detach().chunk(2)[0]
    metrics = entropy[mask].mean(), chosen[mask[:2]].mean(-1).sum(), chosen.argmax(dim=-1) == y[:2]
    return logprobs, metrics, functional.cross_entropy(z[:2][mask[:2]], y[:2][mask[:2]])


def mean_first(z, y):
    means, logprobs = z.mean(-1), picked_by_row(z, y)
    means[y < 9] = 0
    logprobs[y < 9] = 0
    return means.detach(), logprobs


def tempered_in_place(z, y):
    z = z[:, -4:-1]
    z.div_(0.7)
    logprobs = less_each_rows_normaliser(z, y[:, -3:])
    with torch.no_grad():
        return logprobs, entropy_in_pieces(z)


def entropy_first(z, y):
    z = widened(z)
    z.div_(1.3)
    entropy = torch.logsumexp(z, dim=-1) - torch.sum(z.softmax(-1) * z, dim=-1)
    return entropy, less_each_rows_normaliser(z, y)


def evaluation(z, y):
    results = []
    for row, labels in zip(functional.log_softmax(z.detach(), dim=-1, dtype=widened(z).dtype), y):
        row, labels = row[2:].unsqueeze(0), labels[None, 2:]
        is_greedy = bool((row.argmax(dim=-1) == labels).all())
        results.append(torch.tensor([float(torch.gather(row, 2, labels.unsqueeze(-1)).sum()), is_greedy]))
    return results


def capped_pieces(z, y):
    z, y = (torch.tanh(z / 3) * 3)[..., :-1, :].reshape(-1, VOCAB), masked(y)[:, 1:].reshape(-1)
    losses = [functional.cross_entropy(*pair, reduction="none") for pair in zip(z.split(5), y.split(5))]
    return torch.cat(losses).sum() / (y != -100).sum()


def cut_and_capped(z, y):
    z = 2 * torch.tanh(widened(z[..., : VOCAB - 5]) / 2)
    return functional.cross_entropy(z.view(-1, z.size(-1)), y.masked_fill(y < 9, -1).view(-1), ignore_index=-1)


def per_token(z):
    return torch.linspace(0.5, 1.5, BATCH * LENGTH, device=DEVICE).view(BATCH, LENGTH, 1).bfloat16().to(z.dtype)


SPELLINGS = {
    "a model's loss": shifted_loss,
    "summed": lambda z, y: shifted_loss(z, y, reduction="sum") / 7,
    "smoothed": lambda z, y: shifted_loss(z, y, label_smoothing=0.1),
    "the module": lambda z, y: torch.nn.CrossEntropyLoss(reduction="none")(z.transpose(1, 2), masked(y)),
    "nll_loss": lambda z, y: functional.nll_loss(z.flatten(0, 1).log_softmax(1), masked(y).flatten()),
    "a loss and then the argmax": lambda z, y: (shifted_loss(z, y), z.argmax(-1)),
    "the argmax and then a loss": lambda z, y: (z.argmax(-1), shifted_loss(z, y)),
    "a logged loss and then the logprobs": lambda z, y: (
        shifted_loss(z, y).square(),
        shifted_loss(z, y, reduction="none"),
    ),
    "a loss and the top k": lambda z, y: (shifted_loss(z, y), z[y > 9].detach().topk(20)),
    "two labels for each token": lambda z, y: (shifted_loss(z, y), picked(z, y.flip(1))),
    "several entries of each row": lambda z, y: (z.topk(2).indices, z.gather(-1, torch.stack([y, y + 1, y], -1))),
    "the largest logit": lambda z, y: z.max(-1),
    "the top logprobs": lambda z, y: torch.topk(z.log_softmax(-1), k=3, dim=2),
    "a temperature": lambda z, y: picked(z / 0.7, y),
    "a temperature for each token": lambda z, y: picked(z / per_token(z), y),
    "a temperature for each token, in place": lambda z, y: picked(z.div_(per_token(z)), y),
    "a bias": lambda z, y: picked(z * 0.5 + torch.arange(VOCAB, device=DEVICE).to(z.dtype)[None] / 16, y),
    "take_along_dim": lambda z, y: torch.take_along_dim(z.log_softmax(dim=-1), y[..., None] - VOCAB, dim=2),
    "a probability": lambda z, y: z.softmax(-1).gather(2, y[..., None]),
    "rows by a mask": lambda z, y: picked(widened(z[y > 9]), y[y > 9]),
    "rows by their numbers": lambda z, y: (picked(z, y), z.detach().index_select(0, y[0, :2] % BATCH).mean(-1)),
    "a loop over rows": picked_by_row,
    "gather less logsumexp": less_each_rows_normaliser,
    "a preference": preference,
    "rows by tags": lambda z, y: (picked(z, y), z[y[:, 0] > 9].detach().nansum()),
    "a preference with metrics": preference_with_metrics,
    "the mean logit first": mean_first,
    "a temperature on a view": tempered_in_place,
    "the entropy first": entropy_first,
    "an evaluation": evaluation,
    "capped pieces": capped_pieces,
    "cut and capped": cut_and_capped,
}


@pytest.mark.parametrize("head_options", [{}, {"bias": True}, {"frozen": True}], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_from_the_second_step_all_reads_take_one_pass(name, head_options):
    head, counts = new_head(**head_options), []
    with beside_oracle(head, logits="never", strict=True) as (patch, oracle, _):
        for seed in range(3):
            assert_as_dense(SPELLINGS[name], head, oracle, *new_batch(seed=seed))
            counts.append(patch.stats.served)
    assert (counts[1] - counts[0], counts[2] - counts[1], patch.stats.declined) == (1, 1, {})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SPELLINGS)
def test_without_gradients(name, mode):
    head = new_head()
    with beside_oracle(head, logits="never", strict=True) as (patch, oracle, _), mode():
        for seed in range(2):
            served = patch.stats.served
            assert_as_dense(SPELLINGS[name], head, oracle, *new_batch(seed=seed))
    assert patch.stats.served - served == 1


@pytest.mark.parametrize(("dtype", "autocast"), [(BF16, False), (FP16, False), (FP32, True), (BF16, True)], ids=str)
@pytest.mark.parametrize("name", SPELLINGS)
def test_results_have_the_stock_dtypes(name, dtype, autocast):
    def dtypes():
        with torch.autocast(DEVICE.type, BF16, enabled=autocast):
            values, gradients, _ = outcome(SPELLINGS[name], head, *new_batch(dtype))
        return [value.dtype for value in (*values, *gradients)]

    head = new_head(dtype)
    expected = dtypes()
    with beside_oracle(head, logits="never"):
        assert [dtypes(), dtypes()] == [expected] * 2


@pytest.mark.parametrize("read", [picked, picked_by_row, less_each_rows_normaliser])
@pytest.mark.parametrize("learns", [True, False])
def test_a_confident_token_keeps_its_digits_in_each_spelling(read, learns):
    head, (hidden, _) = new_head(BF16), new_batch(BF16)
    hidden = (head.weight[: BATCH * LENGTH] * 6).detach().view_as(hidden).requires_grad_()
    labels = (hidden.double() @ head.weight.double().T).argmax(-1)
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.set_grad_enabled(learns):
        for _ in range(2):
            (ours,), gradients, _ = outcome(lambda z, y: read(z.float(), y), head, hidden, labels)
        others = oracle(hidden.double()).detach()
        others = (others - others.gather(-1, labels[..., None])).exp().scatter(-1, labels[..., None], 0).sum(-1)
    is_confident = (others < 1e-6) & (others > 1e-11)
    assert is_confident.sum() > 2
    torch.testing.assert_close(ours[is_confident].double(), -others[is_confident], rtol=2e-3, atol=0)
    assert not learns or gradients[0][is_confident].abs().sum(-1).gt(0).all()
