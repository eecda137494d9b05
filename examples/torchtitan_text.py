"""The data of the small torchtitan jobs, which download nothing: they train on the bytes of this file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torchtitan.components.tokenizer import BaseTokenizer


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


def batches(tokenizer: Any, seed: int, rows: int, length: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields the tokens, labels and positions of random stretches of the text, each of shape [rows, length]."""
    text, generator = torch.tensor(tokenizer.encode(Path(__file__).read_text())), torch.Generator().manual_seed(seed)
    positions = torch.arange(length).repeat(rows, 1)
    while True:
        places = positions + torch.randint(len(text) - length, (rows, 1), generator=generator)
        yield text[places], text[places + 1], positions
