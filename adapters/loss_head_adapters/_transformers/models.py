"""Finds the language model inside its wrappers, and the modules on the way down to one of its own."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._common.errors import LoadError, describe


def language_model(model: Any) -> Any:
    """Returns the transformers model with a language-model head that `model` is or wraps, or None."""
    try:
        from transformers import PreTrainedModel
    except ImportError as error:
        raise LoadError(f"this function needs transformers, which does not import ({describe(error)})") from error

    def outermost(module: nn.Module) -> list[Any]:
        """Skips models that are nested in another model, because they may never receive the labels."""
        is_model = isinstance(module, PreTrainedModel)
        return [module] if is_model else [inner for child in module.children() for inner in outermost(child)]

    candidates = outermost(model) if isinstance(model, nn.Module) else []
    return next((candidate for candidate in candidates if candidate.get_output_embeddings() is not None), None)


def checked_language_model(model: Any) -> Any:
    if (found := language_model(model)) is None:
        raise TypeError(
            "model must be a transformers model with a language-model head, such as AutoModelForCausalLM gives, "
            f"got {type(model).__name__}"
        )
    return found


def path_to(model: nn.Module, inner: Any) -> tuple[list[nn.Module], str]:
    """Returns the modules from `model` down to the parent of `inner`, and its name in that parent."""
    for name, child in model._modules.items():  # Most heads are children, which saves a walk through the decoder.
        if child is inner and child is not None:
            return [model], name
    for path, module in model.named_modules() if inner is not model else ():
        if module is inner:
            parts = path.split(".")
            return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))], parts[-1]
    return [], ""
