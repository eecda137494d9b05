"""Puts off a model's projections until their labels are known, where Megatron has no hook that gives us both.

The model's code still rolls the labels, masks and scales the losses, and logs them. It only gets no real logits.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves

from .._common.errors import LoadError
from .._compiling import eager_unless_fullgraph
from .._patch import shadowed
from .heads import FusedHead, losses, sequence_first


@dataclasses.dataclass(eq=False)
class DeferredLogits:
    """Stands in for the logits of one call of an output layer. Megatron only scales and transposes them."""

    head: FusedHead
    layer: Any
    hidden: Tensor
    weight: Tensor | None
    scale: float = 1.0
    is_top1: Tensor | None = None  # The loss leaves this here for the acceptance rate of multi-token prediction.

    def scores(self, labels: Tensor, **options: Any) -> dict[str, Any]:
        """Returns the fields of `linear_logprobs` for these logits. They are sequence first, even after `transpose`."""
        return self.head.scores(self.layer, self.hidden, self.weight, labels, logit_scale=self.scale, **options)

    def __mul__(self, factor: float) -> DeferredLogits:
        return dataclasses.replace(self, scale=self.scale * factor)

    def transpose(self, *dims: int) -> DeferredLogits:
        if sorted(dims) != [0, 1]:
            self._refuse(f"transpose{dims}")
        return self

    def contiguous(self) -> DeferredLogits:
        return self

    def _refuse(self, use: str) -> NoReturn:
        raise LoadError(
            f"loss-head makes no logits, and other code wants their {use}. Change that, or {self.head.remedy}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        logits = next(value for value in tree_leaves((args, kwargs)) if isinstance(value, cls))
        logits._refuse(function.__name__)


class _DeferringLayer:
    """Looks like the output layer, but a call only records its operands. So the layer's hooks run once, later."""

    def __init__(self, layer: Any, head: FusedHead) -> None:
        self._layer, self._head = layer, head

    def __call__(self, hidden: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[DeferredLogits, None]:
        return DeferredLogits(self._head, self._layer, hidden, weight), None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


@contextlib.contextmanager
def deferred_head(model: Any, head: FusedHead) -> Iterator[None]:
    """In this block the model's output layer returns `DeferredLogits`, and its loss method takes them."""
    loss = functools.partial(_eager_loss, ("is_top1",) if model.config.mtp_num_layers else ())
    layer = _DeferringLayer(model.output_layer, head)
    with shadowed(model, "output_layer", layer), shadowed(model, "compute_language_model_loss", loss):
        yield


def _loss(outputs: tuple[str, ...], labels: Tensor, logits: DeferredLogits) -> Tensor:
    scores = logits.scores(sequence_first(labels), outputs=outputs)
    logits.is_top1 = scores["is_top1"]
    return losses(scores["logprobs"])


_eager_loss = eager_unless_fullgraph(_loss)


def acceptance_replacements() -> list[tuple[Any, str, Callable[..., Any]]]:
    """From 0.19 on, multi-token prediction logs how often a head's argmax is the label, which it reads from logits."""
    module = importlib.import_module("megatron.core.transformer.multi_token_prediction")
    name = "_compute_mtp_acceptance_counts"
    return [(module, name, _acceptance_counts)] if hasattr(module, name) else []


def _acceptance_counts(theirs: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if not (args and isinstance(args[0], DeferredLogits)):
        return theirs(*args, **kwargs)
    logits, _, loss_mask = args[:3]
    counted = loss_mask.transpose(0, 1).bool()
    return (logits.is_top1 & counted).sum().float(), counted.sum().float()
