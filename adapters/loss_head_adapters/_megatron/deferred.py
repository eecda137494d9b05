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
from .._patching.compiling import eager_unless_fullgraph
from .._patching.replacing import shadowed
from .._patching.seams import Seam, with_real_logits
from .heads import FusedHead, losses, sequence_first
from .rules import LANGUAGE_MODULE, is_megatrons

_Function = Callable[..., Any]


@dataclasses.dataclass(eq=False)
class DeferredLogits:
    """Stands in for the logits of one call of an output layer. Megatron only scales and transposes them."""

    head: FusedHead
    layer: Any
    hidden: Tensor
    weight: Tensor | None
    call_layer: Callable[[], tuple[Tensor, Any]]  # Makes the call that this stands in for.
    scale: float = 1.0
    is_transposed: bool = False
    real_logits: Tensor | None = None  # These exist once a call has been declined.
    is_top1: Tensor | None = None  # The loss leaves this here for the acceptance rate of multi-token prediction.

    def scores(self, labels: Tensor, **options: Any) -> dict[str, Any]:
        """Returns the fields of `linear_logprobs` for these logits. They are sequence first, even after `transpose`."""
        return self.head.scores(self.layer, self.hidden, self.weight, labels, logit_scale=self.scale, **options)

    def made_real(self, why: str) -> Tensor:
        """Declines the head's call, and returns the logits that it would have made."""
        if self.real_logits is None:
            self.head.patch.decline(why)
            logits = self.call_layer()[0]
            logits = logits if self.scale == 1 else logits * self.scale
            self.real_logits = logits.transpose(0, 1).contiguous() if self.is_transposed else logits
        return self.real_logits

    def __mul__(self, factor: float) -> DeferredLogits:
        return dataclasses.replace(self, scale=self.scale * factor)

    def transpose(self, *dims: int) -> DeferredLogits:
        if sorted(dims) != [0, 1]:
            self._refuse(f"transpose{dims}")
        return dataclasses.replace(self, is_transposed=not self.is_transposed)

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

    def __init__(self, layer: Any, defer: _Function) -> None:
        self._layer, self._defer = layer, defer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._defer(type(self._layer).__call__, self._layer, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class DeferredHead:
    """Puts `head` in the place of a model's output layer and its loss method."""

    def __init__(self, head: FusedHead) -> None:
        self._head = head
        self._defer = _LAYER.fitted(self._deferred_logits, self._real_logits)
        self._loss_of = eager_unless_fullgraph(_LOSS.fitted(self._loss, with_real_logits))

    @contextlib.contextmanager
    def on(self, model: Any) -> Iterator[None]:
        """In this block the model's output layer returns `DeferredLogits`, and its loss method takes them."""
        loss = functools.partial(self._loss_of, type(model).compute_language_model_loss, model)
        layer = _DeferringLayer(model.output_layer, self._defer)
        with shadowed(model, "output_layer", layer), shadowed(model, "compute_language_model_loss", loss):
            yield

    def _deferred_logits(
        self, theirs: _Function, layer: Any, input_: Tensor, weight: Tensor | None = None, *args: Any, **kwargs: Any
    ) -> tuple[DeferredLogits, None]:
        call_layer = functools.partial(theirs, layer, input_, weight, *args, **kwargs)
        return DeferredLogits(self._head, layer, input_, weight, call_layer), None

    def _real_logits(self, why: str, theirs: _Function, /, *args: Any, **kwargs: Any) -> Any:
        self._head.patch.decline(why)
        return theirs(*args, **kwargs)

    def _loss(self, theirs: _Function, model: Any, labels: Tensor, logits: Any, return_argmax: bool = False) -> Any:
        if not isinstance(logits, DeferredLogits):
            return theirs(model, labels, logits, return_argmax)
        scores = logits.scores(sequence_first(labels), outputs=("is_top1",) if model.config.mtp_num_layers else ())
        logits.is_top1 = scores["is_top1"]
        return (losses(scores["logprobs"]), None) if return_argmax else losses(scores["logprobs"])


def acceptance_counts(
    _: Any, theirs: _Function, mtp_logits: Any, mtp_labels: Tensor, loss_mask: Tensor, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    if isinstance(mtp_logits, DeferredLogits) and mtp_logits.real_logits is not None:
        mtp_logits = mtp_logits.real_logits
    if not isinstance(mtp_logits, DeferredLogits):
        return theirs(mtp_logits, mtp_labels, loss_mask, *args, **kwargs)
    assert mtp_logits.is_top1 is not None
    counted = loss_mask.transpose(0, 1).bool()
    return (mtp_logits.is_top1 & counted).sum().float(), counted.sum().float()


def seams() -> list[Seam]:
    """An output layer whose `forward` other code has replaced is never deferred, so it may take any parameters."""
    return [*([_LAYER] if is_megatrons(getattr(*_LAYER.owner_and_name())) else []), _LOSS, *acceptance_seams()]


def acceptance_seams() -> list[Seam]:
    """From 0.19 on, multi-token prediction logs how often a head's argmax is the label, which it reads from logits."""
    return [_ACCEPTANCE] if hasattr(importlib.import_module(_ACCEPTANCE.module), _ACCEPTANCE.path) else []


_LAYER = Seam(
    "megatron.core.tensor_parallel.layers",
    "ColumnParallelLinear.forward",
    DeferredHead._deferred_logits,
    further=("runtime_gather_output", "inference_tp_ag_barrier", "output_dtype"),
)
_LOSS = Seam(
    LANGUAGE_MODULE, "LanguageModule.compute_language_model_loss", DeferredHead._loss, optional=("return_argmax",)
)
_ACCEPTANCE = Seam(
    "megatron.core.transformer.multi_token_prediction",
    "_compute_mtp_acceptance_counts",
    acceptance_counts,
    further=("output_layer", "runtime_gather_output", "tp_group", "preds"),
)
