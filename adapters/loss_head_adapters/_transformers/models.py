"""Finds the language model inside its wrappers, and the wrappers around it."""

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
    found = next((candidate for candidate in candidates if candidate.get_output_embeddings() is not None), None)
    # A model that generates, such as BLIP, may leave its head and its labels to a decoder that is nested in it.
    nested = (child for outer in candidates if outer.can_generate() for child in outer.children())
    return found or next(filter(None, map(language_model, nested)), None)


def checked_language_model(model: Any) -> Any:
    if (found := language_model(model)) is None:
        raise TypeError(
            "model must be a transformers model with a language-model head, such as AutoModelForCausalLM gives, "
            f"got {type(model).__name__}"
        )
    return found


def path_to(model: nn.Module, inner: nn.Module) -> list[nn.Module]:
    """Returns the modules from `model` down to the parent of `inner`."""
    for path, module in model.named_modules() if inner is not model else ():
        if module is inner:
            parts = path.split(".")
            return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    return []
