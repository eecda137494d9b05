"""Other layouts of the four ranks, and what Megatron's schedules, context parallelism and packing need."""

import contextlib
import functools
from unittest import mock

import torch
from torch import nn

import megatron_models as models
from harness import DEVICE


@contextlib.contextmanager
def layout(tensor=1, pipeline=1, context=1, chunks=None):
    """Yields the settings of a model with this layout. The ranks that are left over are data parallel."""
    models.start()
    from megatron.core import parallel_state

    sizes = {"tensor_model_parallel_size": tensor, "pipeline_model_parallel_size": pipeline}
    sizes |= {"context_parallel_size": context, "virtual_pipeline_model_parallel_size": chunks}
    with mock.patch.dict(vars(parallel_state), groups(**sizes)), contextlib.ExitStack() as stack:
        if DEVICE.type == "cpu":
            stack.enter_context(mock.patch("torch.cuda.is_current_stream_capturing", return_value=False))
            stack.enter_context(mock.patch("torch.zeros", without_cuda(torch.zeros)))
        yield sizes


@functools.cache
def groups(**sizes):
    """Returns the globals in which Megatron keeps a layout. Each group has threads, so a layout is made only once."""
    from megatron.core import parallel_state

    state = vars(parallel_state)
    blank = {name: {} if isinstance(value, dict) else None for name, value in state.items() if name.isupper()}
    with mock.patch.dict(state, blank):
        parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
        return dict(state)


def without_cuda(function):
    """Megatron's schedules name CUDA outright."""
    return lambda *args, **kw: function(*args, **kw | ({"device": "cpu"} if kw.get("device") == "cuda" else {}))


def own_positions(length, rank, size):
    """Context parallelism cuts a sequence in 2·size parts, and gives each rank one early part and one late one."""
    parts = torch.arange(length).tensor_split(2 * size)
    return torch.cat([parts[rank], parts[-1 - rank]])


class Attention(nn.Module):
    """Causal attention over packed or split sequences, which Megatron leaves to Transformer Engine."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params=None, **__):
        from megatron.core import parallel_state
        from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather

        group, is_packed = parallel_state.get_context_parallel_group(), packed_seq_params is not None
        edges = packed_seq_params.cu_seqlens_q_padded if is_packed else torch.tensor([0, len(query) * group.size()])
        lengths = list(zip(edges.tolist(), edges.diff().tolist()))
        places = [
            torch.cat([start + own_positions(length, rank, group.size()) for start, length in lengths])
            for rank in range(group.size())
        ]
        rows, columns = places[group.rank()][:, None], torch.cat(places)
        starts = edges[torch.bucketize(rows, edges, right=True) - 1]
        parts = query, gather(key, group=group), gather(value, group=group)
        parts = [(part[:, None] if is_packed else part).permute(1, 2, 0, 3) for part in parts]
        attends = (starts <= columns) & (columns <= rows)
        result = nn.functional.scaled_dot_product_attention(*parts, attends.to(query.device))
        return result.permute(2, 0, 1, 3).flatten(2).contiguous()


def stages(config, wrap=models.wrapped, **options):
    """Returns this rank's model chunks in Megatron's DDP."""
    from megatron.core import parallel_state as state

    torch.manual_seed(0)
    chunks, count = [], config.virtual_pipeline_model_parallel_size
    for stage in range(count) if count else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        ends = {"pre_process": state.is_pipeline_first_stage(**place)}
        ends["post_process"] = state.is_pipeline_last_stage(**place)
        chunks.append(wrap(models.gpt_model(config, Attention, vp_stage=stage, **ends, **options)))
    return chunks


def main_grads(chunks):
    named = nn.ModuleList(chunks).named_parameters()
    return {name: value.main_grad.clone() for name, value in named if value.requires_grad}
