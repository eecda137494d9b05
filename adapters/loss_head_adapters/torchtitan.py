"""The override that gives a torchtitan job this head, with no edit:

    --override loss_head_adapters.torchtitan.fused_loss

In torchtitan 0.3 the flag is `--override.imports`. Unlike the rest of the package, this module imports torchtitan.
Importing it raises `LoadError` if torchtitan is missing, or is a release that we cannot serve.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor

from ._common.errors import LoadError, describe, warn_of_fallback
from ._patching.patch import Patch, strict_error
from ._torchtitan.idle import not_chunked
from ._torchtitan.patch import TORCHTITAN, new_head

if (_fault := TORCHTITAN.fault()) is not None:
    raise LoadError(_fault)
try:
    from torchtitan.components.loss import BaseLoss, ChunkedLossWrapper
    from torchtitan.config import derive, override
except ImportError as error:
    raise LoadError(f"this torchtitan cannot take the override ({describe(error)}). Use patch_torchtitan") from error

__all__ = ["FusedLoss", "fused_loss"]


class FusedLoss(ChunkedLossWrapper):
    """A `ChunkedLossWrapper` that makes no logits. `num_chunks` applies only to the calls that it declines."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        options: dict[str, Any] = dataclasses.field(default_factory=dict)
        """The keywords of `patch_torchtitan`."""

    def __init__(self, config: Config, **keywords: Any) -> None:
        self._head = new_head(**config.options)
        super().__init__(config, **keywords)

    @property
    def patch(self) -> Patch:
        """The handle, which has `stats` and `loaded`. After its `undo()`, this is the stock loss."""
        return self._head.patch

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Tensor, dict[str, Tensor]]:
        if not self.patch.is_active:
            return super().__call__(*args, **kwargs)
        return self._head.call(ChunkedLossWrapper.__call__, self, *args, **kwargs)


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
        raise strict_error(f"loss-head cannot serve this job: {why}")
    warn_of_fallback(f"loss-head leaves this job on its stock loss: {why}")
    return config
