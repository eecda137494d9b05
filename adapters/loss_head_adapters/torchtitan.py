"""The override that gives a torchtitan job this head, with no edit:

    --override.imports loss_head_adapters.torchtitan.fused_loss

Unlike the rest of the package, this module imports torchtitan.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import tyro
from torch import Tensor
from torchtitan.components.loss import BaseLoss, ChunkedLossWrapper
from torchtitan.config import derive, override

from ._common.errors import LoadError, warn_of_fallback
from ._patch import Patch
from ._torchtitan.head import serve
from ._torchtitan.idle import not_chunked
from ._torchtitan.patch import new_head

__all__ = ["FusedLoss", "fused_loss"]


class FusedLoss(ChunkedLossWrapper):
    """A `ChunkedLossWrapper` that makes no logits. `num_chunks` applies only to the calls that it declines."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        options: Annotated[dict[str, Any], tyro.conf.Suppress] = dataclasses.field(default_factory=dict)
        """The keywords of `patch_torchtitan`."""

    def __init__(self, config: Config, **keywords: Any) -> None:
        self._head = new_head(**config.options)
        super().__init__(config, **keywords)

    @property
    def patch(self) -> Patch:
        """The handle, which has `stats` and `loaded`. After its `undo()`, this is the stock loss."""
        return self._head.patch

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.patch._active:
            return super().__call__(*args, **kwargs)
        return serve(self._head, ChunkedLossWrapper.__call__, self, *args, **kwargs)


# The target is every loss, so that a job whose loss we cannot replace is told why.
@override(target=BaseLoss.Config, description="loss-head's fused cross entropy in place of the chunked loss")
def fused_loss(config: Any, **options: Any) -> Any:
    """Returns a `FusedLoss.Config` in place of a `ChunkedLossWrapper.Config`. `options` are `patch_torchtitan`'s."""
    if type(config) in (ChunkedLossWrapper.Config, FusedLoss.Config):
        return derive(config, FusedLoss.Config, options=getattr(config, "options", {}) | options)
    name = type(config).__qualname__.removesuffix(".Config")
    is_chunked = isinstance(config, ChunkedLossWrapper.Config)
    why = f"its loss is the subclass {name}, which the override would discard" if is_chunked else not_chunked(name)
    if options.get("strict"):
        raise LoadError(f"loss-head cannot serve this job: {why}. strict=True does not allow the stock path")
    warn_of_fallback(f"loss-head leaves this job on its stock loss: {why}")
    return config
