"""A temperature for each token. It scales the differences of a row's unscaled logits, and so rounds no logit."""

from __future__ import annotations

import torch
from torch import Tensor

from .._common.options import LEAST_FACTOR, MOST_FACTOR, Transform


def is_out_of_range(temperature: Tensor) -> Tensor:
    return temperature.clamp(LEAST_FACTOR, MOST_FACTOR) != temperature


def with_temperature(
    transform: Transform, temperature: Tensor | None, labels: Tensor, ignore_index: int, order: Tensor | None = None
) -> Transform:
    """Returns the transform of the tokens at the positions `order`, whose labels or targets are `labels`.

    A temperature outside the range makes its row NaN. An ignored row gets 1, whatever it holds.
    """
    if temperature is None:
        return transform
    temperature = temperature if order is None else temperature.index_select(0, order)
    inverse = temperature.reciprocal().masked_fill_(is_out_of_range(temperature), torch.nan)
    return transform._replace(inverse_temperature=inverse.masked_fill_(labels.long() == ignore_index, 1))
