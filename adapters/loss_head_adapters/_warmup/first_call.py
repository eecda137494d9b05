"""Lists the calls that check a function just before its first real call.

They have that call's dtypes, widths and options, so they compile the kernels that it needs anyway. Their head has
random values and few rows. The caller's own would take gigabytes for a second gradient, and could hide a fault, as a
batch with no scored token or a student that equals its teacher does.
"""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._common.operands import DTYPES
from .rehearsal import PER_TOKEN, Model, Rehearsal, rehearsal_for, rehearsed_keywords, self_check
from .warm_up import check_options

# Triton compiles for each remainder of a size by 16, and `top_k` needs up to this many columns.
_ROWS = 4096
# The check draws these itself, or they depend on the size of the head.
_NOT_COPIED = {"bias", "low_rank", "differentiate", "vocab_size", "memory_budget", "num_items_in_batch"}


def rows_of_call(args: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """Returns the hidden states or the logits, or None if the call has no such tensor and is going to raise."""
    rows = args[0] if args else options.get("hidden", options.get("logits"))
    return rows if isinstance(rows, Tensor) and rows.dtype in DTYPES and rows.ndim > 0 else None


def dtype_of_call(rows: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(rows.device.type) if torch.is_autocast_enabled(rows.device.type) else rows.dtype


def kind_of_call(function: str, rows: Tensor, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, ...]:
    """Returns a key that two calls share if one check covers both. Every call computes it, so it must be quick."""
    modes = torch.is_grad_enabled(), dtype_of_call(rows)
    return function, rows.shape[-1], *modes, *options, *map(_kind, args), *map(_kind, options.values())


def _kind(value: Any) -> Any:
    """Other kernels serve a number that is 0 or 1, as `beta` and `top_k` may be, and each list of `outputs`."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Tensor):
        return value.dtype, value.requires_grad
    if isinstance(value, (int, float)):
        return value == 0, value == 1
    return tuple(map(_kind, value)) if isinstance(value, (tuple, list)) else type(value)


def rehearsal_of_call(module: ModuleType, function: str, args: tuple[Any, ...], options: dict[str, Any]) -> Rehearsal:
    """If the call has a bad argument, this is the check of a plain call, and the real one will raise its own error."""
    try:
        given = inspect.signature(getattr(module, function)).bind(*args, **options).arguments
        names = rehearsed_keywords(getattr(module, function)) - _NOT_COPIED
        copied = {name: value for name, value in given.items() if name in names and _is_setting(name, value)}
        copied |= {name: torch.empty(0, dtype=value.dtype) for name, value in copied.items() if torch.is_tensor(value)}
        hinted = given.get("differentiate")
        hint = ["entropy"] if _is_setting("differentiate", hinted) and "entropy" in (hinted or ()) else []
        rehearsal = rehearsal_for(module, _small_model(given), [function], hint, copied)
        learns = torch.is_grad_enabled() and any(map(_requires_grad, given.values()))
        rehearsal = rehearsal._replace(calls=[call for call in rehearsal.calls if bool(call.differentiated) == learns])
        check_options(module, rehearsal)
    except (AttributeError, LookupError, TypeError, ValueError):
        return self_check([function])
    return rehearsal


def _is_setting(name: str, value: Any) -> bool:
    """An iterator, such as a generator of `outputs`, can be read only once, and that is for the real call."""
    if name in (*PER_TOKEN, "teacher_logits", "labels"):  # The check draws a tensor of its own in the place of each.
        return value is not None
    return not (value is None or isinstance(value, Tensor) or hasattr(value, "__next__"))


def _requires_grad(value: Any) -> bool:
    values = value if isinstance(value, (tuple, list)) else [value]
    return any(isinstance(each, Tensor) and each.requires_grad for each in values)


def _small_model(given: dict[str, Any]) -> Model:
    def width(name: str) -> int:
        return 0 if given.get(name) is None else given[name].shape[-1]

    if "logits" in given:
        rows, dtype, frozen = width("logits"), given["logits"].dtype, False
    else:
        rows, dtype, frozen = len(given["weight"]), _gemm_dtype(given, ""), not given["weight"].requires_grad
    vocab = min(int(given.get("vocab_size") or rows), rows)
    small = vocab if vocab < 2 * _ROWS else _ROWS + vocab % _ROWS
    factor = given["low_rank"][0] if given.get("low_rank") is not None else None
    keeps_its_dtype = factor is not None and not torch.is_autocast_enabled(factor.device.type)
    return Model(
        hidden_size=width("hidden") or 1,
        vocab_size=small,
        dtype=dtype,
        bias=given.get("bias") is not None,
        frozen=frozen,
        padded_vocab_size=small + (rows - vocab) % _ROWS,
        teacher_hidden_size=width("teacher_hidden") or 1,
        teacher_dtype=_gemm_dtype(given, "teacher_") if given.get("teacher_weight") is not None else dtype,
        teacher_bias=given.get("teacher_bias") is not None,
        ids=width("ids"),
        support=width("support"),
        use_support=given.get("use_support") is not None,
        low_rank=0 if factor is None else factor.shape[-1],
        low_rank_dtype=given["low_rank"][1].dtype if keeps_its_dtype else dtype,
    )


def _gemm_dtype(given: dict[str, Any], prefix: str) -> torch.dtype:
    hidden, weight = given[f"{prefix}hidden"], given[f"{prefix}weight"]
    if torch.is_autocast_enabled(hidden.device.type):
        return torch.get_autocast_dtype(hidden.device.type)
    return torch.promote_types(hidden.dtype, weight.dtype)
