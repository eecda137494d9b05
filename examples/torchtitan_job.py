"""A small job for torchtitan 0.4: its debug Llama, with two layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.models.common.attention import InnerAttention
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from torchtitan_text import ByteTokenizer, batches

ROWS, LENGTH = 4, 64


def microbatch(tokens: Tensor, labels: Tensor, positions: Tensor) -> Any:
    """Packs the rows into one sequence, as torchtitan takes them."""
    return TokenizedTrainingMicrobatch(
        input=tokens.flatten(),
        labels=labels.flatten(),
        positions=positions.flatten(),
        padding_mask=torch.zeros(tokens.numel(), dtype=torch.bool),
        loss_token_counts=(labels != IGNORE_INDEX).sum(),
        routing_token_counts=torch.tensor([tokens.numel()]),
    )


class OwnText(BaseDataLoader):
    """Each data-parallel rank draws batches of its own."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config: Config, *, tokenizer: Any, dp_rank: int, **_: Any) -> None:
        self._batches = batches(tokenizer, dp_rank, ROWS, LENGTH)

    def __iter__(self) -> Iterator[Any]:
        return (microbatch(*batch) for batch in self._batches)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The job writes no checkpoints."""


class RowAttention(InnerAttention):
    """Causal attention within each packed row. torchtitan's own kinds of attention have no backward on the CPU."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, **_: Any) -> Tensor:
        q, k, v = (packed.unflatten(0, (ROWS, LENGTH)).transpose(1, 2) for packed in (q_THK, k_THK, v_THV))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(0, 1)


def small_llama() -> Any:
    config = llama3_debugmodel(LENGTH)
    del config.model.layers[2:]
    for attention in (layer.attention for layer in config.model.layers):
        attention.inner_attention = RowAttention.Config(sharding_config=attention.inner_attention.sharding_config)
    config.model.local_compile_regions = []  # Compiling would take longer than the job.
    config.tokenizer, config.dataloader, config.hf_assets_path = ByteTokenizer.Config(), OwnText.Config(), "."
    config.training.num_tokens_per_microbatch_per_dp_rank = ROWS * LENGTH
    config.training.mixed_precision_param = "bfloat16" if torch.cuda.is_available() else "float32"
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    return config
