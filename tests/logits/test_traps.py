"""Ways in which a tensor with no memory could give other values or gradients than dense logits, and must not."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from harness import BF16, DEVICE, FP32
from heads import VOCAB, CountingGemms, assert_as_dense, beside_oracle, new_batch, new_head, outcome
from loss_head_adapters import FallbackWarning, LoadError, patch_head

pytestmark = pytest.mark.usefixtures("default_backend")


def loss(z, y):
    return functional.cross_entropy(z.flatten(0, 1), y.flatten())


def picked(z, y):
    return z.log_softmax(-1).gather(-1, y[..., None])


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


def swap_data(head, hidden):
    head.weight.data = torch.zeros_like(head.weight)


def swap_parameter(head, hidden):
    head.weight = nn.Parameter(torch.zeros_like(head.weight))


def fused_step(head, hidden):
    head.weight.grad = torch.ones_like(head.weight)
    torch.optim.AdamW([head.weight], fused=True).step()


CHANGES = {
    "a swap of data": (swap_data, False),
    "a swap of Parameters": (swap_parameter, False),
    "a write to the head": (lambda head, hidden: head.weight.detach()[3, 3].add_(1), True),
    "a write through data": (lambda head, hidden: head.weight.data.lerp_(torch.zeros_like(head.weight), 0.01), True),
    "a write to one row through data": (lambda head, hidden: head.weight.data[-3].zero_(), True),
    "a write to the bias": (lambda head, hidden: head.bias.data.mul_(2), True),
    "a write to the hidden states": (lambda head, hidden: hidden.detach()[0, 1].zero_(), True),
    "a fused optimizer": (fused_step, False),
}


@pytest.mark.parametrize("read", [loss, lambda z, y: z.square().mean()], ids=["served", "dense"])
@pytest.mark.parametrize("name", CHANGES)
def test_a_read_after_a_change_has_the_calls_values_or_raises(name, read):
    (change, raises), head, (hidden, labels) = CHANGES[name], new_head(bias=True), new_batch()
    with beside_oracle(head) as (_, oracle, _), torch.no_grad():
        logits, expected = head(hidden), read(oracle(hidden.double()), labels)
        change(head, hidden)
        if raises:
            with pytest.raises(LoadError, match="has changed since the model's call"):
                read(logits, labels)
        else:
            torch.testing.assert_close(read(logits, labels), expected.float())


def test_a_result_that_is_first_used_after_the_optimizers_step_has_the_calls_values():
    head, (hidden, _) = new_head(), new_batch()
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.no_grad():
        kept = head(hidden).logsumexp(-1).mean()
        fused_step(head, hidden)
        torch.testing.assert_close(kept.item(), oracle(hidden.double()).logsumexp(-1).mean().item(), rtol=1e-5, atol=0)


def test_a_write_to_hidden_states_from_inference_mode_changes_nothing():
    head = new_head()
    with beside_oracle(head, logits="never") as (_, oracle, _), torch.inference_mode():
        hidden = new_batch()[0].repeat(1, 9, 1)
        logits, expected = head(hidden), oracle(hidden.double()).logsumexp(-1)
        hidden[:, 1].zero_()
        torch.testing.assert_close(logits.logsumexp(-1), expected.float())


@pytest.mark.parametrize("learns", [False, True])
def test_kept_results_hold_no_hidden_states_and_make_a_tensor(learns):
    head, kept, memories = new_head(), [], []
    with beside_oracle(head, logits="never"), torch.set_grad_enabled(learns):
        for seed in range(3):
            hidden, labels = new_batch(seed=seed)
            memories.append(weakref.ref((hidden := hidden * 1).untyped_storage()))
            logits = head(hidden)
            other = (logits.gather(-1, labels[..., None]) - logits.logsumexp(-1, True)).mean()
            value = torch.stack([picked(*pair) for pair in zip(logits, labels)]).mean()
            if learns:
                (value + other).backward()
            kept += [value.detach(), other.detach()]
            del hidden, logits, value, other
    gc.collect()
    assert [memory() for memory in memories] == [None] * 3
    torch.testing.assert_close(*torch.tensor(kept).view(3, 2).T)


@pytest.mark.parametrize("change", [lambda z: setattr(z, "data", z.data / 2), lambda z: z.detach().set_()])
def test_other_memory_is_refused(change):
    with patch_head(head := new_head(), warm_up=False), pytest.raises(LoadError, match="other memory"):
        change(head(new_batch()[0]))


def test_waiting_reads_run_under_a_dispatch_mode():
    def pieces(z, y):
        return sum(functional.cross_entropy(*pair) for pair in zip(z, y)) / y.sum()

    with beside_oracle(head := new_head(), logits="never") as (_, oracle, _), CountingGemms():
        assert_as_dense(pieces, head, oracle, *new_batch())


def test_a_second_patch_does_not_pass_another_librarys_wrapper_by():
    with patch_head(head := new_head(), warm_up=False), patch_head(head, warm_up=False):
        head.forward = lambda hidden, theirs=head.forward: theirs(hidden) * 2
        with pytest.raises(TypeError, match="a forward of its own"):
            patch_head(head)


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


def test_nothing_outlives_a_step_but_its_loss():
    head, (leaf, labels) = new_head(), new_batch()
    gc.disable()
    try:
        with patch_head(head, warm_up=False):
            for _ in range(2):
                hidden = leaf * 2
                memory, logits = weakref.ref(hidden.untyped_storage()), head(hidden)
                value = picked(logits, labels).sum() + logits.logsumexp(-1).sum()
                value.backward()
                del hidden, logits
                assert memory() is None
    finally:
        gc.enable()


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


@pytest.mark.parametrize("keep", [lambda z: z[0, -1].detach().clone(), lambda z: z.detach()], ids=["a row", "all"])
@pytest.mark.filterwarnings("ignore::loss_head_adapters.FallbackWarning")
def test_logits_that_are_kept_do_not_each_keep_a_head(keep):
    def train(head):
        optimizer, kept, memories = torch.optim.SGD(head.parameters(), lr=0.1), [], []
        for seed in range(6):
            hidden, labels = new_batch(seed=seed)
            memories.append(weakref.ref((hidden := hidden.detach()).untyped_storage()))
            loss(logits := head(hidden), labels).backward()
            kept.append(keep(logits))
            del logits
            optimizer.step()
        return kept, sum(memory() is not None for memory in memories[:3])

    twin = copy.deepcopy(head := new_head())
    with patch_head(head, warm_up=False):
        kept, held = train(head)
    torch.testing.assert_close(kept, train(twin)[0], atol=1e-4, rtol=1e-4)
    assert held == 0


def test_never_refuses_a_head_that_would_go_back_to_dense_logits():
    head, (hidden, labels) = new_head(), new_batch()
    with patch_head(head, warm_up=False, logits="never"):
        with pytest.warns(FallbackWarning):
            (loss(logits := head(hidden), labels) + logits.mean()).backward()
        with pytest.raises(LoadError, match="logits='never'"):
            head(hidden)


@pytest.mark.parametrize("tracer", [torch.jit.trace, lambda f, x: make_fx(f)(x)], ids=["jit", "fx"])
@torch.no_grad()
def test_a_tracer_gets_the_stock_head(tracer):
    head, (hidden, _), (other, _) = new_head(), new_batch(), new_batch(seed=1)
    expected = head(other)
    with patch_head(head, warm_up=False), pytest.warns(FallbackWarning, match="being traced"):
        traced = tracer(head, hidden)
    assert torch.equal(traced(other), expected)


def test_a_head_on_the_meta_device_gives_its_shape():
    with patch_head(head := new_head().to("meta"), warm_up=False):
        assert head(new_batch()[0].to("meta")).shape[-1] == VOCAB
