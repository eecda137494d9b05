"""Runs torchtitan's chunked loss as one chunk, in which the head's forward returns the summed loss and no logits.

The rest of `ChunkedLossWrapper` stays in use, because FSDP and the pipeline schedules rely on its order of work. It
gathers the head, takes the head's backward at once, and hands dX to the decoder's backward later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch import Tensor

from .._patching.patch import Patch
from .._patching.replacing import shadowed, stock
from .._patching.seams import Seam, run_stock
from .rules import LOSS, logit_transform, tp_group, why_stock


class _UnknownArgumentError(Exception):
    """The loss passes `cross_entropy_loss` an argument that the kernels have not applied."""


class Head:
    """Serves the calls of a `ChunkedLossWrapper` for one patch."""

    def __init__(self, patch: Patch, skip_ignored: bool) -> None:
        self.patch, self._skip_ignored = patch, skip_ignored
        self._fitted_serve = _CALL.fitted(self._serve, functools.partial(run_stock, patch))
        self._fitted_loss = functools.partial(_CROSS_ENTROPY.fitted(self._already_summed, _give_up), None)

    def call(self, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Replaces `ChunkedLossWrapper.__call__`. Only the latest patch is in effect, so this skips earlier ones."""
        return self._fitted_serve(stock(theirs), *args, **kwargs)

    def _serve(
        self, theirs: Callable[..., Any], wrapper: Any, pred: Any, labels: Any, *args: Any, **kwargs: Any
    ) -> Any:
        call = functools.partial(theirs, wrapper, pred, labels, *args, **kwargs)
        if (layer := wrapper.lm_head) is None:  # torchtitan raises its own error for this.
            return call()
        if (why := why_stock(wrapper)) is not None:
            return run_stock(self.patch, why, call)
        # Multi-token prediction passes tuples, and the wrapper calls the head for each prediction in turn.
        each_labels = iter(labels if isinstance(labels, tuple) else [labels])
        served = self.patch.stats.served
        try:
            with (
                shadowed(wrapper, "num_chunks", 1),
                shadowed(layer, "forward", functools.partial(self._summed_loss, layer, each_labels)),
                shadowed(wrapper.loss_fn, "fn", self._fitted_loss),
            ):
                return call()
        except _UnknownArgumentError as error:  # No backward has run yet, so the call can start again.
            why, self.patch.stats.served = str(error), served
        return run_stock(self.patch, why, call)

    def _summed_loss(self, layer: Any, each_labels: Iterator[Tensor], hidden: Tensor) -> Tensor:
        """Takes the place of the layer's forward, which is the only time that FSDP has gathered its weight."""
        import spmd_types
        from torchtitan.components.loss import IGNORE_INDEX

        # The checker of SPMD types has no rules for the kernels.
        with spmd_types.no_typecheck():
            loss = self.patch.run(
                "linear_cross_entropy",
                hidden,
                layer.weight,
                labels=next(each_labels),
                bias=layer.bias,
                reduction="sum",
                ignore_index=IGNORE_INDEX,
                skip_ignored=self._skip_ignored,
                **logit_transform(layer),
                **_vocab_split(layer),
            ).loss
        if spmd_types.is_type_checking() and (group := tp_group()) is not None:
            spmd_types.assert_type(loss, {group: spmd_types.I})  # torchtitan declares the other axes afterwards.
        return loss

    def _already_summed(self, theirs: None, pred: Tensor, labels: Tensor, global_vocab_size: Any = None) -> Tensor:
        """Takes the place of `cross_entropy_loss`. Its `pred` is what `_summed_loss` has returned."""
        return pred


def _give_up(why: str, /, *_: Any, **__: Any) -> NoReturn:
    raise _UnknownArgumentError(why)


def _vocab_split(layer: Any) -> dict[str, Any]:
    """Returns the keywords for a head that may be split over the tensor-parallel ranks.

    The backward of the decoder's last norm sums dX over those ranks, so the kernels must not sum it too.
    """
    if (group := tp_group()) is not None:
        widest = -(-layer.out_features // group.size())
        place = {"vocab_group": group, "vocab_start": group.rank() * widest, "vocab_size": layer.out_features}
        return place | {"reduce_hidden_grad": False}
    # A DTensor's placements tell the kernels the rest. With this keyword they also leave each data-parallel rank its
    # own part of the loss, which the Trainer adds up.
    return {"reduce_hidden_grad": not hasattr(layer.weight, "device_mesh")}


_CALL = Seam(
    LOSS,
    "ChunkedLossWrapper.__call__",
    Head._serve,
    uses=("lm_head", "num_chunks", "loss_fn", "_gradient_backprop"),
    # The first two are the count of tokens, as 0.3 and 0.4 name it.
    further=("global_valid_tokens", "global_loss_token_counts", "loss_inputs"),
)
_CROSS_ENTROPY = Seam(
    LOSS, "cross_entropy_loss", Head._already_summed, uses=("IGNORE_INDEX", "spmd_mesh_size", "current_spmd_mesh")
)
SEAMS = (_CALL, _CROSS_ENTROPY, Seam(LOSS, "CrossEntropyLoss.__call__", None, uses=("fn",)))
