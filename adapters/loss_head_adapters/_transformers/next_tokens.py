"""Decides which tokens `score` can score: those that the model predicts from the earlier tokens of their own text."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_OTHER_WAYS = (
    "To get its loss with no logits, call patch_transformers(model) and then the model with labels. "
    "To score each position against its own label, call loss_head.token_logprobs(logits, labels)"
)
# An additive attention mask hides a token with -10000 or less. Smaller entries are biases.
_HIDDEN = -1000


def check_causal(model: Any, batch: Mapping[str, Any]) -> None:
    """Raises if position `t` of the model does not predict token `t + 1` from the past alone."""
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        fault = f"the encoder-decoder {name}"
    elif _is_masked_lm(model):
        fault = f"the masked language model {name}"
    elif cause := _why_it_sees_later_tokens(model.config, batch):
        fault = f"a {name} that sees later tokens, because {cause}"
    else:
        return
    raise TypeError(f"model must be a causal language model, got {fault}. {_OTHER_WAYS}")


def _is_masked_lm(model: Any) -> bool:
    """Goes by the classes' names, which remote code follows too. Some causal models are also "ForPreTraining"."""
    names = [base.__name__ for base in type(model).__mro__]
    is_named_so = any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in names)
    return is_named_so and not any(name.endswith(("ForCausalLM", "GenerationMixin")) for name in names)


def _why_it_sees_later_tokens(config: Any, batch: Mapping[str, Any]) -> str | None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    family, text = config.model_type, config.get_text_config()
    if family in ("xlnet", "cpmant"):
        return "its architecture attends in both directions"
    # Only the families that have an encoder read these switches. GPT-NeoX, for one, is causal with is_decoder=False.
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES or family == "bert-generation":
        switch = "causal" if hasattr(config, "causal") else "is_decoder"
        if not getattr(config, switch, False):
            return f"its config does not have {switch}=True"
    if batch.get("is_causal", getattr(text, "is_causal", True)) is False:
        return "is_causal is False"
    # PaliGemma sets this for its prefix alone.
    if getattr(text, "use_bidirectional_attention", None) in (True, "all") and family != "paligemma":
        return "its config has use_bidirectional_attention"
    return None


def next_tokens(config: Any, batch: Any, ignore_index: Any) -> Tensor:
    """Returns the label of each position but the last.

    The batch's own labels say what to score, as they do for the model's loss. Without them the labels are the next
    tokens, with `ignore_index` at those that are not predicted.
    """
    if not isinstance(batch, Mapping):
        raise TypeError(f"batch must be a dictionary of the model's inputs, got {type(batch).__name__}")
    name = "input_ids" if batch.get("labels") is None else "labels"
    if (tokens := batch.get(name)) is None:
        raise ValueError(f"batch must hold input_ids or labels, got {list(batch)}")
    if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
        got = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
        raise TypeError(f"batch[{name!r}] must be a tensor of token ids, as return_tensors='pt' gives, got {got}")
    if tokens.ndim != 2 or tokens.shape[1] == 0:
        raise ValueError(f"batch[{name!r}] must be [batch, length], got {list(tokens.shape)}")
    if batch.get("shift_labels") is not None:
        raise ValueError("score shifts the labels itself, so batch must hold labels and not shift_labels")
    if name == "labels":
        return tokens[:, 1:]
    if not isinstance(ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")

    labels = tokens[:, 1:]
    for key, unpredicted in _unpredicted(config, batch, tokens):
        if unpredicted is not None:
            labels = labels.masked_fill(unpredicted.to(labels.device), int(ignore_index))
        else:
            form = list(batch[key].shape) if isinstance(batch[key], Tensor) else type(batch[key]).__name__
            raise ValueError(
                f"without labels, {key} must be a tensor that fits input_ids, which is {list(tokens.shape)}, got {form}"
            )
    return labels


def _unpredicted(config: Any, batch: Mapping[str, Any], tokens: Tensor) -> Iterator[tuple[str, Tensor | None]]:
    """Yields each input that divides a row, with the next tokens that it rules out, or None if its form is unknown."""
    readers = {
        "attention_mask": _by_mask,
        "seq_idx": _by_text_numbers,
        "cu_seq_lens_q": _by_offsets,
        "cu_seqlens": _by_offsets,
        "position_ids": lambda positions, shape: _by_positions(positions, shape, batch.get("attention_mask") is None),
    }
    # A prefix LM reads its prefix in both directions, so each token of the prefix is seen by the one before it.
    if config.model_type == "paligemma":
        readers["token_type_ids"] = lambda types, shape: types[:, 1:] == 0 if types.shape == shape else None
    elif config.model_type == "hrm_text" and config.prefix_lm:
        readers["token_type_ids"] = lambda types, shape: types[:, 1:] == 1 if types.shape == shape else None
    for key, read in readers.items():
        if (value := batch.get(key)) is not None:
            yield key, read(value, tokens.shape) if isinstance(value, Tensor) else None


def _by_mask(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Takes a mask that has 0 at padding and may number the texts, or one that says which tokens each token sees."""
    rows, length = shape
    if mask.shape == shape:
        return (mask[:, 1:] != mask[:, :-1]) | (mask[:, 1:] == 0)
    if mask.ndim != 4 or len(mask) not in (1, rows) or mask.shape[2:] != (length, length):
        return None

    def sees(offset: int) -> Tensor:
        entries = mask[:, 0].diagonal(offset, 1, 2)
        return entries > _HIDDEN if mask.is_floating_point() else entries != 0

    return ~(sees(0)[:, 1:] & sees(-1))


def _by_text_numbers(texts: Tensor, shape: torch.Size) -> Tensor | None:
    return texts[:, 1:] != texts[:, :-1] if texts.shape == shape else None


def _by_offsets(offsets: Tensor, shape: torch.Size) -> Tensor:
    """FlashAttention's offsets count through all the rows."""
    places = torch.arange(shape.numel(), dtype=offsets.dtype, device=offsets.device).view(shape)
    return torch.isin(places, offsets)[:, 1:]


def _by_positions(positions: Tensor, shape: torch.Size, splits_at_gaps: bool) -> Tensor | None:
    """A text starts where the positions stop rising. Without an attention mask, transformers splits at a gap too."""
    rows, length = shape
    if positions.shape[-1:] != (length,) or positions.ndim > 3 or positions.shape[-2:-1] not in ((), (1,), (rows,)):
        return None
    if positions.ndim == 3 and len(positions) not in (1, 4):
        # These are the axes of a vision-language model, each of which also falls back within an image.
        return (positions[..., 1:] == 0).all(0)
    steps = (positions[0] if positions.ndim == 3 else positions).diff()  # Of four axes, the first is the text's.
    return steps != 1 if splits_at_gaps else steps <= 0
