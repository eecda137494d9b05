"""A small job for torchtitan 0.3: its debug Llama, with two layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from torchtitan_text import ByteTokenizer, batches


class OwnText(BaseDataLoader):
    """Each data-parallel rank draws batches of its own."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(
        self, config: Config, *, tokenizer: Any, dp_rank: int, seq_len: int, local_batch_size: int, **_: Any
    ) -> None:
        self._batches = batches(tokenizer, dp_rank, local_batch_size, seq_len)

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        return (({"input": tokens, "positions": positions}, labels) for tokens, labels, positions in self._batches)

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The job writes no checkpoints."""


def small_llama() -> Any:
    config = llama3_debugmodel()
    model = config.model_spec.model
    del model.layers[2:]
    for layer in model.layers:  # FlexAttention has no backward on the CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.tokenizer, config.dataloader, config.hf_assets_path = ByteTokenizer.Config(), OwnText.Config(), "."
    config.training.seq_len, config.training.local_batch_size = 64, 4
    config.training.mixed_precision_param = "bfloat16" if torch.cuda.is_available() else "float32"
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    return config
