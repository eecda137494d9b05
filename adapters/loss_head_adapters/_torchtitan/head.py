"""Runs torchtitan's chunked loss as one chunk, in which the head's forward returns the summed loss and no logits.

The rest of `ChunkedLossWrapper` stays in use, because FSDP and the pipeline schedules rely on its order of work. It
gathers the head, takes the head's backward at once, and hands dX to the decoder's backward later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from .._patch import Patch, shadowed, stock
from .rules import logit_transform, tp_group, why_stock


class Head(NamedTuple):
    """A patch and the options of its calls."""

    patch: Patch
    skip_ignored: bool

    def summed_loss(self, layer: Any, labels: Tensor, hidden: Tensor) -> Tensor:
        """Takes the place of the layer's forward, which is the only time that FSDP has gathered its weight."""
        import spmd_types
        from torchtitan.components.loss import IGNORE_INDEX

        # The checker of SPMD types has no rules for the kernels. torchtitan declares the type of the loss afterwards.
        with spmd_types.no_typecheck():
            loss = self.patch.loaded.kernels.linear_cross_entropy(
                *(hidden, layer.weight, labels),
                bias=layer.bias,
                reduction="sum",
                ignore_index=IGNORE_INDEX,
                memory_budget=self.patch._memory_budget,
                grad_samples=self.patch._grad_samples,
                skip_ignored=self.skip_ignored,
                **logit_transform(layer),
                **_vocab_split(layer),
            ).loss
            self.patch._count_served()
            self.patch._await_gradient(loss)
        return loss


def _vocab_split(layer: Any) -> dict[str, Any]:
    """Returns the keywords for a head that may be split over the tensor-parallel ranks.

    The backward of the decoder's last norm sums dX over those ranks, so the kernels must not sum it too.
    """
    if (group := tp_group()) is not None:
        widest = -(-layer.out_features // group.size())
        place = {"vocab_group": group, "vocab_start": group.rank() * widest, "vocab_size": layer.out_features}
        return place | {"reduce_hidden_grad": False}
    # A DTensor's placements tell the kernels the rest.
    return {"reduce_hidden_grad": not hasattr(layer.weight, "device_mesh")}


def _already_summed(loss: Tensor, labels: Tensor, **_: Any) -> Tensor:
    return loss


def serve(
    head: Head,
    theirs: Callable[..., Any],
    wrapper: Any,
    pred: Tensor,
    labels: Tensor,
    global_valid_tokens: Tensor | None = None,
    **loss_inputs: Any,
) -> Any:
    """Replaces `ChunkedLossWrapper.__call__`."""
    # Only the latest patch is in effect, so the call skips any earlier one.
    call = functools.partial(stock(theirs), wrapper, pred, labels, global_valid_tokens, **loss_inputs)
    if (layer := wrapper.lm_head) is None:  # torchtitan raises its own error for this.
        return call()
    if (why := why_stock(wrapper)) is not None:
        head.patch._decline(why)
        return call()
    with (
        shadowed(wrapper, "num_chunks", 1),
        shadowed(layer, "forward", functools.partial(head.summed_loss, layer, labels)),
        shadowed(wrapper.loss_fn, "fn", _already_summed),
    ):
        return call()
