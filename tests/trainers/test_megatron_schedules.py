"""Pipeline and context parallelism, through Megatron's own schedules. Functions that take a group run on each rank."""

import importlib.util

import pytest
import torch

import megatron_layouts as layouts
import megatron_models as models
from harness import DEVICE, FP32
from megatron_models import BATCH, LENGTH, assert_same_step, patched

if importlib.util.find_spec("megatron") is None:
    pytest.skip("Megatron-Core is not installed", allow_module_level=True)

MICROBATCHES = 2
FUSION, SPLIT = {"gradient_accumulation_fusion": True}, {"sequence_parallel": True}
MTP = {"mtp_num_layers": 1}
# The layout, whether the head is tied, and the model's settings.
CASES = {
    "pipeline": ({"tensor": 2, "pipeline": 2}, True, FUSION | SPLIT),
    "interleaved pipeline": ({"tensor": 2, "pipeline": 2, "chunks": 2}, False, FUSION | MTP),
    "context": ({"tensor": 2, "context": 2}, False, FUSION | SPLIT | MTP),
    "pipeline and context": ({"pipeline": 2, "context": 2}, True, MTP | {"calculate_per_token_loss": True}),
}


def forward_step(seeds, model):
    from megatron.core import parallel_state

    group, inputs = parallel_state.get_context_parallel_group(), models.batch(next(seeds))
    own = layouts.own_positions(LENGTH, group.rank(), group.size()).to(DEVICE)
    inputs = {name: inputs[name][:, own] for name in ("input_ids", "position_ids", "labels")}
    mask = (inputs["labels"] >= 0).float()

    def loss(losses):
        return (losses * mask * (1 + own)).sum(), mask.sum().int(), losses.detach() * mask

    return model(**inputs, attention_mask=None, loss_mask=mask), loss


def scheduled_step(sizes, tied, settings):
    """Returns the step with its reduced gradients, its logs, and how often it made logits."""
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.pipeline_parallel import get_forward_backward_func

    layers = sizes["pipeline_model_parallel_size"] * (sizes["virtual_pipeline_model_parallel_size"] or 1)
    config = models.configuration(**sizes, **settings, num_layers=layers, pipeline_dtype=FP32)
    config.finalize_model_grads_func = finalize_model_grads
    chunks = layouts.stages(config, share_embeddings_and_output_weights=tied)
    optimizer = torch.optim.SGD(torch.nn.ModuleList(chunks).parameters())
    models.mtp_logs()
    with models.counting_logits() as made:
        losses = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(MICROBATCHES)) for _ in chunks],
            model=chunks,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
    optimizer.step()  # A strict patch raises here if it takes this stage for one that it did not serve.
    return (torch.stack(losses or [torch.ones(())]), layouts.main_grads(chunks)), models.mtp_logs(), len(made)


def against_stock(_, layout, tied, settings):
    with layouts.layout(**layout) as sizes:
        stock, stock_logs, stock_made = scheduled_step(sizes, tied, settings)
        with patched(strict=True) as patch:
            ours, logs, made = scheduled_step(sizes, tied, settings)
    if tied and "mtp_num_layers" in settings and stock_made:
        # This stage projects with its copy of the embedding, so the weight of its output layer is not used.
        assert not any(grads.pop("0.module.output_layer.weight").any() for _, grads in (ours, stock))
    assert_same_step(ours, stock)
    torch.testing.assert_close(logs, stock_logs)
    return stock_made, made, patch.stats.served


@pytest.mark.parametrize("name", CASES)
def test_a_scheduled_step_matches_stock_and_makes_no_logits(ranks, name):
    layout, tied, settings = CASES[name]
    calls, last_stage = MICROBATCHES * (1 + settings.get("mtp_num_layers", 0)), 4 // layout.get("pipeline", 1)
    expected = [(0, 0, 0)] * (4 - last_stage) + [(calls, 0, calls)] * last_stage
    assert ranks.run(4, against_stock, layout, tied, settings) == expected
