"""A patched model's call, among PEFT, hooks, offloading, threads and the compiler."""

import contextlib
import inspect
import threading
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from harness import BF16, DEVICE, FP32, relative_error
from loss_head_adapters import FallbackWarning
from patching import compare, custom, is_deferred, patched, plain_loss, step
from tiny import assert_same_tensors, watching

pytestmark = pytest.mark.filterwarnings("error::loss_head_adapters.FallbackWarning")
quickly = pytest.mark.usefixtures("default_backend")


@quickly
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen", "saved"])
@pytest.mark.parametrize("patch_first", [False, True])
def test_peft(options, patch_first):
    _, expected = step(tiny.with_lora(tiny.model(), **options))
    base = tiny.model()
    patch = patched(base) if patch_first else None
    model = tiny.with_lora(base, **options)
    with patch or patched(model):
        outputs, gradients = step(model)
    assert is_deferred(outputs.logits)
    assert any("lm_head" in name for name in gradients) == bool(options)
    assert_same_tensors(gradients, expected)


@quickly
def test_the_head_is_the_one_in_place_now_and_its_hooks_fire_once():
    model, seen = tiny.model(), []
    with patched(model):
        model.resize_token_embeddings(200, mean_resizing=False)
        nn.init.zeros_(model.lm_head.weight)
        model.lm_head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape))
        outputs, gradients = step(model)
    assert (is_deferred(outputs.logits), seen) == (True, [(2, 9, tiny.WIDTH)])
    assert outputs.loss.item() == pytest.approx(torch.tensor(200.0).log().item())
    assert gradients["lm_head.weight"].any()


class CountedOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and not (op.is_view or result.is_meta):
            self.ops[op.overloadpacket.__name__] += 1
        return result


@quickly
@pytest.mark.parametrize("inputs", [{}, {"num_items_in_batch": 7}], ids=["mean", "sum"])
def test_a_plain_head_adds_few_ops_to_a_direct_call_of_the_kernels(inputs):
    model, batch = tiny.model(), tiny.batch()

    def ops_of(loss):
        model.zero_grad()
        with CountedOps() as counted:
            loss().backward()
        return counted.ops

    def direct():
        hidden = model.model(batch["input_ids"]).last_hidden_state[:, 0:, :]  # The model slices for `logits_to_keep`.
        labels = nn.functional.pad(batch["labels"], (0, 1), value=-100)[..., 1:].contiguous().view(-1)
        operands = hidden.reshape(-1, tiny.WIDTH), model.lm_head.weight, labels
        loss = patch.loaded.kernels.linear_cross_entropy(*operands, reduction="sum" if inputs else "mean").loss
        return loss / 7 if inputs else loss

    with patched(model) as patch:
        ops_of(direct)  # The first call may make constants that later ones reuse.
        added = ops_of(lambda: model(**batch, **inputs).loss) - ops_of(direct)
    # These number the tokens, mark the ignored ones, and keep a sample of the operands.
    assert set(added) <= {"arange", "eq", "masked_fill", "clone", "_unsafe_view", "cat", "nan_to_num_", "_to_copy"}
    assert sum(added.values()) <= 9


@quickly
@pytest.mark.parametrize("kind", ["hook", "global hook", "subclass", "accelerate"])
def test_what_joins_the_heads_call_between_steps_takes_effect(kind):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(nn.Linear):
        def __call__(self, hidden):
            return super().__call__(hidden * 2)

    class DoublingHook(ModelHook):
        def pre_forward(self, module, hidden):
            return (hidden * 2,), {}

    def double(module, inputs):
        return inputs[0] * 2 if module is head else None

    model = tiny.model()
    head = model.lm_head
    with patched(model) as patch, contextlib.ExitStack() as hooks:
        before = step(model)[0].loss
        if kind == "hook":
            head.register_forward_pre_hook(double)
        elif kind == "global hook":
            hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(double))
        elif kind == "subclass":
            head.__class__ = Doubling
        else:
            add_hook_to_module(head, DoublingHook())
        ours, gradients = step(model)
        with patch.logits():
            stock, expected = step(model)
    assert is_deferred(ours.logits)
    assert not torch.isclose(ours.loss, before)
    torch.testing.assert_close(ours.loss, stock.loss)
    assert_same_tensors(gradients, expected)


@quickly
def test_a_head_that_accelerate_offloads():
    import accelerate

    model = tiny.model()
    with torch.no_grad():
        expected = model(**tiny.batch()).loss
        accelerate.cpu_offload(model, DEVICE)
        with patched(model):
            outputs = model(**tiny.batch())
    assert (model.lm_head.weight.is_meta, is_deferred(outputs.logits)) == (True, True)
    torch.testing.assert_close(outputs.loss, expected)


@quickly
def test_autocast_with_an_fp32_head():
    model, seen = tiny.model(), []
    model.model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with patched(model), torch.autocast(DEVICE.type, BF16):
        outputs, gradients = step(model)
    hidden, weight = (value.detach().bfloat16().double() for value in (seen[0][:, :-1], model.lm_head.weight))
    expected = plain_loss(hidden @ weight.requires_grad_().T, tiny.batch()["labels"][:, 1:])
    assert outputs.loss.item() == pytest.approx(expected.item(), abs=1e-5)
    assert gradients["lm_head.weight"].dtype == FP32
    assert relative_error(gradients["lm_head.weight"], torch.autograd.grad(expected * 3, weight)[0]) < 6e-3


@quickly
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generation_is_untouched(options):
    model, ids = tiny.model().eval(), tiny.batch(rows=1)["input_ids"].repeat(1, 2)
    expected = model.generate(ids, max_new_tokens=4, do_sample=False, **options)
    with patched(model, strict=True, logits="never") as patch:
        assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False, **options), expected)
    assert (patch.stats.served, patch.stats.declined) == (0, {})


@quickly
def test_a_call_without_labels_gives_the_stock_logits_under_a_strict_patch():
    model, ids = tiny.model().eval(), tiny.batch()["input_ids"]
    expected, signature = model(ids).logits, inspect.signature(model.forward)
    with watching(patch := patched(model, strict=True)) as calls:
        assert is_deferred(logits := model(ids).logits)
        with pytest.warns(FallbackWarning, match="equal needs dense logits"):
            assert torch.equal(logits, expected)
        whole = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(whole(ids, use_cache=False).logits, expected)
        assert inspect.signature(model.forward) == signature
        with patch.logits():
            assert torch.equal(model(**tiny.batch()).logits, expected)
        assert not calls


@quickly
def test_another_thread_gets_logits_meanwhile():
    seen = []

    def finish(logits, labels):
        if labels is not None:
            thread = threading.Thread(target=lambda: seen.append(model(tiny.batch()["input_ids"]).logits))
            thread.start()
            thread.join()
            return plain_loss(logits, labels)
        return None

    model = custom(finish)
    with pytest.warns(FallbackWarning, match="another thread"):
        assert is_deferred(compare(model)[1].logits)
    assert torch.equal(*seen)


@quickly
@pytest.mark.parametrize("served", [True, False])
def test_a_hook_finds_the_head_in_its_place(served):
    model = custom(lambda logits, labels: plain_loss(logits if served else logits + 1, labels))

    def double(module, inputs):
        return inputs[0] * 2 if module is model.lm_head else None

    warned = contextlib.nullcontext() if served else pytest.warns(FallbackWarning)
    with nn.modules.module.register_module_forward_pre_hook(double), warned:
        assert bool(compare(model)[2]) == served


@quickly
@pytest.mark.parametrize("ran_unpatched", [False, True])
def test_a_compiled_model(ran_unpatched):
    model, graphs = tiny.model("gemma2", head_dim=8, final_logit_softcapping=2.0), []
    _, expected = step(model)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: (graphs.append(graph), graph.forward)[1])
    if ran_unpatched:
        step(compiled, use_cache=False)
        graphs.clear()
    with patched(model), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        outputs, gradients = step(compiled, use_cache=False)
        count = len(graphs)
        step(compiled, use_cache=False)
    assert is_deferred(outputs.logits)
    assert_same_tensors({name.removeprefix("_orig_mod."): value for name, value in gradients.items()}, expected)
    assert len(graphs) == count
    assert max(len(graph.graph.nodes) for graph in graphs) > 100  # The decoder is one graph still.


@quickly
def test_a_whole_graph_gets_the_stock_head_and_says_so():
    model = tiny.model()
    stock, expected = step(model)
    torch.compiler.reset()
    with patched(model) as patch, pytest.warns(FallbackWarning, match="fullgraph=True"):
        outputs, gradients = step(torch.compile(model, fullgraph=True, backend="eager"), use_cache=False)
    torch.testing.assert_close(outputs.logits, stock.logits)
    assert_same_tensors({name.removeprefix("_orig_mod."): value for name, value in gradients.items()}, expected)
    assert (patch.stats.served, list(patch.stats.declined.values())) == (0, [1])
