"""`patch_megatron`: checks that Megatron-Core's methods have the signatures we know, and replaces them."""

from __future__ import annotations

from typing import Any

from .._common.errors import check_flags
from .._patching.compiling import eager_unless_fullgraph
from .._patching.integration import Integration
from .._patching.patch import Patch
from .._patching.seams import Seam, with_real_logits
from . import deferred, forward, from_logits
from .heads import OutputProcessor
from .idle import Forwards
from .rules import is_inference


def _seams() -> list[Seam]:
    is_inference()  # This raises if the release has no such mode.
    return [*forward.SEAMS, from_logits.SEAM, *deferred.seams()]


MEGATRON = Integration("Megatron-Core", "megatron-core", "megatron.core", "patch_megatron", "0.18 to 0.21", _seams)


def patch_megatron(
    fused_linear_cross_entropy: bool = True,
    cross_entropy: bool = True,
    *,
    repo_id: str | None = None,
    skip_ignored: bool = False,
    **options: Any,
) -> Patch:
    """Gives Megatron-Core's models this head, whether they are built already or not.

    Args:
        fused_linear_cross_entropy: Labelled forwards of GPTModel and HybridModel go from hidden states to the loss,
            also in the heads of multi-token prediction.
        cross_entropy: The loss from logits, whichever implementation the config names, is `token_logprobs`.
        skip_ignored: Tokens with a negative label cost no GEMM time, for one host sync in each forward.
        options: Those of every patch, such as `memory_budget` and `strict`, and the keywords of `load`.
            The default budget is unlimited.

    Raises:
        LoadError: Megatron-Core is missing, or its methods differ from those we know. Nothing is patched then.
    """
    check_flags(fused_linear_cross_entropy=fused_linear_cross_entropy, cross_entropy=cross_entropy)
    check_flags(skip_ignored=skip_ignored)
    patch = MEGATRON.new_patch(repo_id, options)
    processor, fused = OutputProcessor(patch, skip_ignored), forward.SEAMS if fused_linear_cross_entropy else ()
    forwards = Forwards(patch, dict(seam.owner_and_name() for seam in fused), cross_entropy)
    for seam in fused:
        ours = forward.FusedForward(seam, patch, forwards, processor)
        patch.replace(*seam.owner_and_name(), seam.fitted(ours.serve, ours.run_stock))
    for seam in deferred.acceptance_seams() if fused else ():
        seam.install(patch, None, with_real_logits)
    if cross_entropy:
        loss = from_logits.SEAM.fitted(from_logits.LossFromLogits(patch, forwards).serve, forwards.run_stock)
        patch.replace(*from_logits.SEAM.owner_and_name(), eager_unless_fullgraph(loss))
    if fused or cross_entropy:
        forwards.watch()
    return patch


def megatron_output_processor(
    *,
    repo_id: str | None = None,
    skip_ignored: bool = False,
    **options: Any,
) -> OutputProcessor:
    """Returns the fused head, for `model(..., labels=labels, output_processor=processor)`. Nothing is patched.

    The arguments are those of `patch_megatron`. `processor.loaded` and `processor.stats` are as on its handle.
    """
    check_flags(skip_ignored=skip_ignored)
    MEGATRON.check_release()
    return OutputProcessor(Patch(repo_id, options), skip_ignored)
