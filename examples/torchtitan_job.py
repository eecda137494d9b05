"""A small torchtitan job that downloads nothing: its debug Llama, with two layers, on the bytes of this file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.models.common.attention import ScaledDotProductAttention
from torchtitan.models.llama3.config_registry import llama3_debugmodel


class ByteTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config, **_: Any) -> None:
        super().__init__()

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return 256


class OwnText(BaseDataLoader):
    """Each data-parallel rank draws batches of its own."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(
        self, config: Config, *, tokenizer: Any, dp_rank: int, seq_len: int, local_batch_size: int, **_: Any
    ) -> None:
        self._text = torch.tensor(tokenizer.encode(Path(__file__).read_text()))
        self._rank, self._length, self._rows = dp_rank, seq_len, local_batch_size

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        text, generator = self._text, torch.Generator().manual_seed(self._rank)
        positions = torch.arange(self._length).repeat(self._rows, 1)
        while True:
            places = positions + torch.randint(len(text) - self._length, (self._rows, 1), generator=generator)
            yield {"input": text[places], "positions": positions}, text[places + 1]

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
