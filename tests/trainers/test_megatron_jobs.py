"""`patch_megatron` amid what real jobs do. Functions that take a group run on each rank."""

import contextlib
import copy
import importlib.util
import os
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_models as models
from harness import DEVICE
from loss_head_adapters import megatron_output_processor
from megatron_models import BATCH, LENGTH, VOCAB, assert_same_step, patched
from mishaps import ObjectWrapper, function_wrapper, runs_out_of_memory, short_of_memory

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

FUSED_LOSS = {"cross_entropy_loss_fusion": True}  # With this the ranks also agree on their backend.
BOTH_HEADS = pytest.mark.parametrize("flags", [(True, False), (False, True)], ids=["fused", "from logits"])


def compiled_whole(_, fused):
    """Returns the number of graphs after each call, and the number of served calls."""
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter, graphs = models.model(), CompileCounterWithBackend("aot_eager"), []

    def loss(values, labels):
        if fused:
            return model._postprocess(values, None, None, labels, None, None, None)
        return model.compute_language_model_loss(labels, values * 2)

    def results(function, length):
        torch.manual_seed(0)
        values = torch.randn(length, BATCH, 32 if fused else VOCAB // 2, device=DEVICE, requires_grad=True)
        losses = function(values, torch.randint(VOCAB, (BATCH, length), device=DEVICE))
        return losses, torch.autograd.grad(losses.square().sum(), values)

    expected = {length: results(loss, length) for length in (5, 7, 9)}
    with patched() as patch, mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        whole = not fused or models.version() < (0, 20)  # From 0.20 on, Megatron's own head breaks the graph.
        compiled = torch.compile(loss, fullgraph=whole, dynamic=True, backend=counter)
        for length, wanted in expected.items():
            torch.testing.assert_close(results(compiled, length), wanted, atol=1e-3, rtol=1e-3)
            graphs.append(counter.frame_count)
    assert "forward" not in vars(model.output_layer)
    return graphs, patch.stats.served


@pytest.mark.parametrize("fused", [False, True])
def test_it_compiles_once_wherever_stock_compiles(ranks, fused):
    for graphs, served in ranks.run(4, compiled_whole, fused):
        assert (len(set(graphs)), served) == (1, 3)


def out_of_memory(_, flags):
    model, alive = models.model(gradient_accumulation_fusion=True), []
    ddp = models.wrapped(model)
    model.output_layer.register_forward_pre_hook(lambda _, inputs: alive.append(weakref.ref(inputs[0])))
    with patched(*flags) as patch:
        with short_of_memory(patch.loaded):
            assert runs_out_of_memory(lambda: ddp(**models.batch()))
            is_freed = alive[0]() is None
        return is_freed, ddp(**models.batch()).isfinite().all().item()


@BOTH_HEADS
def test_an_error_frees_the_hidden_states_at_once(ranks, flags):
    assert ranks.run(4, out_of_memory, flags) == [(True, True)] * 4


def nothing_scored(_, flags):
    model, inputs = models.model(), models.batch()
    inputs["labels"].fill_(-100)
    for options in ({}, {"memory_budget": 0}, {"skip_ignored": True}):
        with patched(*flags, **options):
            losses = model(**inputs)
        (losses.sum() / (inputs["labels"] >= 0).sum()).backward()
        assert not losses.any()
        assert not any(parameter.grad.any() for parameter in model.parameters()), options


@BOTH_HEADS
def test_a_batch_without_labels_has_no_gradient_even_if_divided_by_its_count(ranks, flags):
    ranks.run(4, nothing_scored, flags)


def inference_mode(_, flags):
    model = models.model(gradient_accumulation_fusion=True)
    ddp, expected = models.wrapped(model), model(**models.batch())[:, 2:].detach()
    with patched(*flags) as patch:
        with torch.inference_mode():
            reference, labels = ddp(**models.batch()), models.batch()["labels"]
        losses = ddp(**models.batch() | {"labels": labels})
        (losses - reference).exp().sum().backward()
    torch.testing.assert_close([reference[:, 2:], losses[:, 2:]], [expected] * 2)
    return patch.stats.served, model.output_layer.weight.main_grad.any().item()


@BOTH_HEADS
def test_a_reference_and_labels_from_inference_mode(ranks, flags):
    assert ranks.run(4, inference_mode, flags) == [(2, True)] * 4


class HeldGroup(dist.ProcessGroup):
    """Holds the real group, so that a trainer can destroy that and make another while the model keeps this one."""

    def __init__(self, group):
        super().__init__(group.rank(), group.size())
        self.group = group


def unwrapping(function):
    def real(value):
        return value.group if isinstance(value, HeldGroup) else value

    return lambda *args, **kwargs: function(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def held_group(_, flags):
    stock, model = models.step(models.model(sequence_parallel=True)), models.model(sequence_parallel=True, **FUSED_LOSS)
    model.tp_group = HeldGroup(model.tp_group)
    if flags[0]:
        model.output_layer.tp_group = model.tp_group
    names = "all_reduce all_gather_into_tensor all_gather_single reduce_scatter_tensor reduce_scatter_single"
    names += " get_rank get_world_size get_backend get_process_group_ranks"
    with contextlib.ExitStack() as stack:
        for name in filter(lambda name: hasattr(dist, name), names.split()):
            stack.enter_context(mock.patch.object(dist, name, unwrapping(getattr(dist, name))))
        patch = stack.enter_context(patched(*flags))
        assert_same_step(models.step(model), stock)
    return patch.stats.served


@BOTH_HEADS
def test_a_process_group_that_holds_the_real_one(ranks, flags):
    assert ranks.run(4, held_group, flags) == [2] * 4


def wrapped_by_another(_, wrap):
    model, inputs = models.model(), models.batch()
    owner, expected = type(model), model(**inputs)
    stock = owner._postprocess
    try:
        patch = patched()
        ours = owner._postprocess
        owner._postprocess = theirs = wrap(ours)
        torch.testing.assert_close(model(**inputs)[:, 2:], expected[:, 2:])
        patch.undo()
        assert owner._postprocess is theirs
        assert torch.equal(model(**inputs), expected)
        owner._postprocess = ours
        assert torch.equal(model(**inputs), expected)
        with patched() as second:
            assert model(**inputs).shape == (BATCH, LENGTH)
        return owner._postprocess is stock, patch.stats.served, second.stats.served
    finally:
        owner._postprocess = stock


@pytest.mark.parametrize("wrap", [function_wrapper, ObjectWrapper])
def test_the_patch_comes_off_before_a_later_wrapper(ranks, wrap):
    assert ranks.run(4, wrapped_by_another, wrap) == [(True, 1, 1)] * 4


def copied(_):
    model, processor = models.model(), megatron_output_processor(warm_up=False)
    expected = model(**models.batch(), output_processor=processor)
    copies = copy.deepcopy(processor), pickle.loads(pickle.dumps(processor))
    assert all(torch.equal(model(**models.batch(), output_processor=other), expected) for other in copies)
    return [other.stats.served for other in (processor, *copies)]


def test_a_copy_of_a_processor_counts_for_itself(ranks):
    assert ranks.run(4, copied)[0] == [1, 2, 2]
