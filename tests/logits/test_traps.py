"""Ways in which a tensor with no memory could give other values or gradients than dense logits, and must not."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness import BF16, DEVICE, FP32
from heads import VOCAB, CountingGemms, assert_as_dense, beside_oracle, loss, new_batch, new_head, outcome, picked
from loss_head_adapters import LoadError, patch_head

pytestmark = pytest.mark.usefixtures("default_backend")


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -0.1


class ThroughNumpy(torch.autograd.Function):
    """Stands for another library's kernel, which is handed the tensor and asks for its memory."""

    @staticmethod
    def forward(ctx, logits):
        assert logits.data_ptr() == logits.untyped_storage().data_ptr() + logits.storage_offset() * logits.itemsize > 0
        ctx.save_for_backward(logits)
        return torch.from_dlpack(logits.detach()).square().sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient[..., None]


def hooked(z, y):
    z.register_hook(lambda gradient: gradient * 3)
    return loss(z / 2, y)


def retained(z, y):
    z.retain_grad()
    loss(z, y).backward(retain_graph=True)
    return z.grad


def as_a_leaf(z, y):
    leaf = z.detach().requires_grad_()
    loss(leaf, y).backward()
    return leaf.grad, z.sum()


def written_through_a_view(z, y):
    before, row = z * 2, z[1]
    z[:, :, 3] = -5.0
    return loss(z, y), loss(before, y), row.sum(-1)


def scaled_outside_the_graph(z, y):
    z = z.clone()
    z.detach().div_(4)
    return loss(z, y)


def scaled_in_a_helper(z, y):
    def helper(logits):
        logits /= 4

    earlier = z[:2]
    helper(z)
    return loss(earlier, y[:2])


def some_rows_scaled(z, y):
    z[:, 2:].mul_(3)
    return picked(z, y)


def squeezed_in_place(z, y):
    z = z[:1].clone()
    z.squeeze_(0)
    return picked(z, y[0])


def metric_in_inference_mode(z, y):
    z = z[:, :-1].contiguous()
    with torch.inference_mode():
        z[:, 1:].argmax(-1)
    return picked(z[:, 1:], y[:, 2:])


def as_data(value):
    taker = torch.zeros((), dtype=value.dtype, device=DEVICE)
    taker.data = value
    return taker + 1


def tensors_of_results(z, y):
    best, scores = z.argmax(-1), z.logsumexp(-1).sum(1)
    return torch.tensor(list(scores.detach())), torch.tensor(list(best[0])), scores


def masked_after_a_temperature(z, y):
    mask = z.new_zeros(VOCAB).index_fill(0, y[0, :1], torch.finfo(FP32).min)
    return picked(z / 2 + mask, y)[..., 0] * (y != y[0, 0])


DENSE = {
    "a Function that changes the gradient": lambda z, y: loss(Reversed.apply(z)[:, 1:], y[:, 1:]),
    "a Function that takes the memory": lambda z, y: ThroughNumpy.apply(z[1:] * 2),
    "a hook": hooked,
    "retain_grad": retained,
    "a leaf": as_a_leaf,
    "the gradient of the logits": lambda z, y: torch.autograd.grad(z.square().sum(), z),
    "a write": written_through_a_view,
    "a scale outside the graph": scaled_outside_the_graph,
    "a detached factor": lambda z, y: (z.softmax(-1).detach() * z.log_softmax(-1)).sum(-1),
    "factors of other rows": lambda z, y: (z[:2].softmax(-1) * z[2:].log_softmax(-1)).sum(-1),
    "a temperature that is negative": lambda z, y: picked(z / -2, y),
    "a temperature that learns": lambda z, y: picked(z / z.new_ones(()).add(1).requires_grad_(), y),
    "a bias after the cap": lambda z, y: picked(z.tanh() + torch.arange(VOCAB, device=DEVICE).to(z.dtype), y),
    "later columns": lambda z, y: picked(z[..., 2:], y),
    "a cut of the logprobs": lambda z, y: z.log_softmax(-1)[..., :-2].argmax(-1),
    "a softmax over the tokens": lambda z, y: z.log_softmax(1).gather(-1, y[..., None]),
    "a row twice": lambda z, y: picked(z[[0, 0]], y[:2]),
    "class weights": lambda z, y: functional.cross_entropy(z[0], y[0], z.new_ones(VOCAB).cumsum(0)),
    "a checkpoint": lambda z, y: checkpoint(loss, z, y, use_reentrant=False),
    "a list": lambda z, y: torch.tensor(z[0, :2].tolist()),
    "NumPy": lambda z, y: torch.from_numpy(z.numpy(force=True)),
    "a pickle": lambda z, y: pickle.loads(pickle.dumps(z.detach())),
    "a deep copy": lambda z, y: copy.deepcopy(list(z.detach())),
    "a tensor of some entries": lambda z, y: torch.tensor([z.detach()[0, 1, 2], z.detach()[1, 2, 3]]),
    "another tensor's data": lambda z, y: as_data(z.detach()[1]),
}
SERVED = {
    "a write in a helper": scaled_in_a_helper,
    "a write to some rows": some_rows_scaled,
    "a change of shape in place": squeezed_in_place,
    "a branch on the type": lambda z, y: loss(z, y) if torch.is_tensor(z) and z.grad_fn is not None else None,
    "a write to a result": lambda z, y: picked(z, y).mul_(2).add_(1),
    "a write to the labels": lambda z, y: (z.gather(-1, (own := y.clone())[..., None]).detach(), own.zero_())[0],
    "a copy of several results": lambda z, y: copy.deepcopy([z.detach().logsumexp(-1), z.detach().mean(-1)]),
    "a new tensor like them": lambda z, y: loss(z, y) + z.new_ones(()),
    "a metric in inference mode": metric_in_inference_mode,
    "a long sum": lambda z, y: sum([z.logsumexp(-1).mean()] * 600) / 600,
    "a result as text": lambda z, y: torch.tensor(float(f"{z.detach().logsumexp(-1).mean():.6f}")),
    "a tensor of results": tensors_of_results,
    "a result as another tensor's data": lambda z, y: as_data(z.detach().logsumexp(-1).mean()),
    "a mask of the least float": masked_after_a_temperature,
    "a Function of a result": lambda z, y: Reversed.apply(z.logsumexp(-1)),
    "a Function that takes a result's memory": lambda z, y: ThroughNumpy.apply(z.logsumexp(-1)),
}


@pytest.mark.parametrize("name", DENSE)
def test_what_the_kernels_cannot_serve_is_stock_and_says_so_once(name):
    head = new_head(bias=True)
    with beside_oracle(head) as (patch, oracle, messages):
        for seed in range(2):
            assert_as_dense(DENSE[name], head, oracle, *new_batch(seed=seed))
    assert (patch.stats.served, sum(patch.stats.declined.values()), len(messages)) == (0, 2, 1)
    with beside_oracle(head, logits="never"), pytest.raises(LoadError, match=r"needs dense logits.*patch.logits"):
        outcome(DENSE[name], head, *new_batch())


@pytest.mark.parametrize("name", SERVED)
def test_what_looks_like_a_trap_is_served(name):
    head = new_head()
    with beside_oracle(head, logits="never") as (patch, oracle, _):
        for seed in range(2):
            assert_as_dense(SERVED[name], head, oracle, *new_batch(seed=seed))
    assert patch.stats.served == 2


WASTEFUL = {
    "dense logits afterwards": lambda z, y: loss(z, y) + z.square().mean(),
    "the gradient of the mean logit": lambda z, y: loss(z, y) + z.mean(),
    "two scales": lambda z, y: (loss(z, y), (2 * z).logsumexp(-1) + 0 * y),
    "three labels": lambda z, y: (picked(z, y) * 1.0, picked(z, y.flip(1)), picked(z, y.flip(0))),
    "two sets of ids": lambda z, y: (
        z.gather(-1, torch.stack([y, y + 1], -1)),
        z.gather(-1, torch.stack([y, y + 2], -1)),
    ),
    "labels after a result is used": lambda z, y: (z.logsumexp(-1).square(), loss(z, y)),
    "each piece used at once": lambda z, y: [picked(*pair).square() for pair in zip(z, y)],
}


@pytest.mark.parametrize("name", WASTEFUL)
def test_past_its_first_step_no_program_runs_more_gemms_than_stock(name):
    head = new_head()
    with beside_oracle(head) as (patch, oracle, messages):
        assert_as_dense(WASTEFUL[name], head, oracle, *new_batch())
        served = patch.stats.served
        with CountingGemms() as gemms:
            assert_as_dense(WASTEFUL[name], head, oracle, *new_batch(seed=1))
    assert (patch.stats.served, gemms.count, len(messages)) == (served, pytest.approx(3), 1)


@pytest.mark.parametrize("late", ["hook", "retain_grad", "grad", "inputs", "second derivative"])
@pytest.mark.parametrize("is_dense_too", [False, True])
@pytest.mark.filterwarnings("ignore::loss_head_adapters.FallbackWarning")
def test_asking_for_the_gradient_of_served_logits_raises(late, is_dense_too):
    head, (hidden, labels) = new_head(), new_batch()
    with patch_head(head, warm_up=False):
        logits = head(hidden)
        value = loss(logits, labels) + (logits.square().mean() if is_dense_too else 0)
        uses = {
            "hook": lambda: logits.register_hook(print),
            "retain_grad": logits.retain_grad,
            "grad": lambda: torch.autograd.grad(value, logits),
            "inputs": lambda: value.backward(inputs=[logits]),
            "second derivative": lambda: torch.autograd.grad(value, hidden, create_graph=True),
        }
        with pytest.raises(LoadError, match=r"with patch\.logits\(\)"):
            uses[late]()


@pytest.mark.parametrize("change", [lambda z: setattr(z, "data", z.data / 2), lambda z: z.detach().set_()])
def test_other_memory_is_refused(change):
    with patch_head(head := new_head(), warm_up=False), pytest.raises(LoadError, match="other memory"):
        change(head(new_batch()[0]))


def test_cpp_code_that_takes_the_memory_unannounced_gets_an_error():
    with patch_head(head := new_head(), warm_up=False), pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(head(new_batch()[0]).detach())


def test_waiting_reads_run_under_a_dispatch_mode():
    def pieces(z, y):
        return sum(functional.cross_entropy(*pair) for pair in zip(z, y)) / y.sum()

    with beside_oracle(head := new_head(), logits="never") as (_, oracle, _), CountingGemms():
        assert_as_dense(pieces, head, oracle, *new_batch())


def test_two_backwards_of_one_pass():
    def program(z, y):
        first, second = picked(z, y).sum(), z.logsumexp(-1).sum()
        first.backward(retain_graph=True)
        second.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            first.backward()

    head, (hidden, labels) = new_head(), new_batch()
    with beside_oracle(head, logits="never") as (_, oracle, _):
        for _ in range(2):
            program(head(hidden), labels)
            program(oracle(hidden.detach().double()), labels)
    torch.testing.assert_close(head.weight.grad, oracle.weight.grad.float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("label", [-100, VOCAB])
def test_a_label_outside_the_vocabulary_raises_as_it_does_in_gather(label):
    head, (hidden, labels) = new_head(), new_batch()
    with patch_head(head, warm_up=False), pytest.raises(ValueError, match="labels must be in"):
        picked(head(hidden), labels.fill_(label)).sum().item()


def test_an_offloaders_hooks_are_not_handed_the_logits():
    head, (hidden, labels) = new_head(), new_batch()
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.autograd.graph.save_on_cpu():
        assert_as_dense(lambda z, y: picked(z.tanh(), y), head, oracle, hidden, labels)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head_has_the_stock_gradient(reentrant):
    head, (hidden, labels) = new_head(), new_batch()
    with beside_oracle(head) as (_, oracle, _):
        checkpoint(lambda states: loss(head(states), labels), hidden, use_reentrant=reentrant).backward()
        loss(oracle(hidden.detach().double()), labels).backward()
    torch.testing.assert_close(head.weight.grad, oracle.weight.grad.float())


ENTRIES = {
    "topk": lambda z, y: z.topk(3),
    "max": lambda z, y: [each[..., None] for each in z.max(-1)],
    "gather": lambda z, y: (z.gather(-1, y[..., None]), y[..., None]),
}


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.filterwarnings("ignore::loss_head_adapters.FallbackWarning")
def test_dense_logits_have_the_entries_that_a_read_has_given(name, dtype):
    head, (hidden, labels) = new_head(dtype), new_batch(dtype)
    expected = head(hidden)[:, 1:].float() / 0.7
    with patch_head(head, warm_up=False) as patch:
        values, index = ENTRIES[name](logits := head(hidden)[:, 1:].float() / 0.7, labels[:, 1:])
        values, dense = values.tolist(), logits.abs() * logits.sign()
    assert (patch.stats.served, dense.gather(-1, index).tolist()) == (1, values)
    torch.testing.assert_close(dense, expected, atol=1e-5, rtol=1e-5 if dtype == FP32 else 2**-7)
