"""Argument checks. Each error names the argument, what it was and what is expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._backend import BACKENDS
from ._schema import OUTPUTS
from ._shard import Sharding

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
_NO_CAP = 2**60


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] | None, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if value.is_complex() or (dtypes is not None and value.dtype not in dtypes):
        expected = "a real dtype" if dtypes is None else " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have {expected} as its dtype, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def shape(name: str, value: Tensor, expected: Sequence[int], reason: str) -> None:
    if tuple(value.shape) != tuple(expected):
        raise ValueError(f"{name} must have shape {list(expected)}, {reason}, got {list(value.shape)}")


def rows(name: str, value: Any, last: str, device: torch.device | None = None) -> None:
    """`value` is `[..., last]`."""
    tensor(name, value, FLOATS, device)
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., {last}] with {last} at least 1, got {list(value.shape)}")


def per_token(name: str, value: Any, dtypes: Sequence[torch.dtype], rows_name: str, rows: Tensor) -> Tensor:
    """One entry for each of `rows`. Returns it flat."""
    tensor(name, value, dtypes, rows.device)
    shape(name, value, rows.shape[:-1], f"that of {rows_name} without its last dimension")
    return value.reshape(-1)


def labels(value: Any, rows_name: str, rows: Tensor) -> Tensor:
    return per_token("labels", value, _INTEGERS, rows_name, rows)


def token_ids(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor:
    """Returns them as `[tokens, K]`."""
    tensor(name, value, _INTEGERS, rows.device)
    if value.ndim != rows.ndim or tuple(value.shape[:-1]) != tuple(rows.shape[:-1]):
        expected = ", ".join([*(str(size) for size in rows.shape[:-1]), "K"])
        raise ValueError(
            f"{name} must have shape [{expected}], that of {rows_name} but for its last dimension, "
            f"got {list(value.shape)}"
        )
    return value.flatten(0, -2) if value.ndim > 1 else value[None]


def head(hidden: Any, weight: Any, bias: Any, prefix: str = "", device: torch.device | None = None) -> None:
    """`prefix` starts the three arguments' names."""
    rows(f"{prefix}hidden", hidden, "H", device)
    tensor(f"{prefix}weight", weight, FLOATS, hidden.device)
    if weight.ndim != 2 or weight.shape[0] == 0 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{prefix}weight must have shape [V, {hidden.shape[-1]}] with V at least 1, "
            f"to match the last dimension of {prefix}hidden, got {list(weight.shape)}"
        )
    if bias is not None:
        tensor(f"{prefix}bias", bias, FLOATS, hidden.device)
        shape(f"{prefix}bias", bias, weight.shape[:1], f"one entry for each row of {prefix}weight")


def _real(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def positive(name: str, value: Any) -> float:
    _real(name, value)
    if not 1e-12 <= value <= 1e12:  # Their products and quotients must fit in FP32.
        raise ValueError(f"{name} must be positive and finite, from 1e-12 to 1e12, got {value}")
    return float(value)


def not_negative(name: str, value: Any, at_most: float = math.inf) -> float:
    _real(name, value)
    if not (0 <= value <= at_most and value < math.inf):
        expected = "finite and not negative" if at_most == math.inf else f"between 0 and {at_most:g}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return float(value)


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def backend(value: Any) -> str:
    return choice("backend", value, BACKENDS)


def reduction(value: Any) -> str:
    return choice("reduction", value, ("mean", "sum", "none"))


def transform(logit_scale: Any, softcap: Any, temperature: Any) -> tuple[float, float | None, float]:
    cap = None if softcap is None else positive("softcap", softcap)
    return positive("logit_scale", logit_scale), cap, positive("temperature", temperature)


def vocab_size(value: Any, columns: int) -> int:
    if value is None:
        return columns
    if not 1 <= integer("vocab_size", value) <= columns:
        raise ValueError(f"vocab_size must be between 1 and the head's {columns} columns, got {value}")
    return int(value)


def sharding(vocab: Any, rows: int, group: Any, sequence_parallel: Any) -> Sharding:
    """`vocab` is the argument `vocab_size`, and `rows` are those of this rank's head."""
    flag("sequence_parallel", sequence_parallel)
    if group is None and sequence_parallel:
        raise ValueError("sequence_parallel=True needs a vocab_group, got None")
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"vocab_group must be a process group that this rank belongs to, or None, got {group!r}")
    ranks = 1 if group is None else group.size()
    vocab = vocab_size(vocab, rows * ranks)
    if group is None or ranks == 1:
        return Sharding(vocab, vocab, "", 1, False)
    return Sharding(vocab, vocab if vocab <= rows else rows, group.group_name, ranks, sequence_parallel)


def all_tokens(hidden: Tensor, sharding: Sharding) -> tuple[str, Tensor]:
    """A name and a stand-in for the tokens that labels, masks and results cover."""
    if not sharding.sequence_parallel:
        return "hidden", hidden
    if hidden.ndim < 2:
        raise ValueError(f"sequence_parallel=True needs hidden of shape [tokens, ..., H], got {list(hidden.shape)}")
    shape = hidden.shape[0] * sharding.ranks, *hidden.shape[1:]
    return f"the {sharding.ranks} ranks' hidden, joined along its first dimension,", hidden.new_empty(()).expand(shape)


def weight_grad(value: Any, weight: Tensor) -> Tensor | None:
    if value is not None:
        tensor("weight_grad", value, (torch.float32,), weight.device)
        shape("weight_grad", value, weight.shape, "that of weight")
        if value.requires_grad:
            raise ValueError("weight_grad must be a buffer that does not require grad, got one that does")
        if not value.is_contiguous():
            no_overlap("weight_grad needs a buffer", value)
    return value


def no_overlap(demand: str, values: Tensor) -> None:
    """Each dimension must step over all that the finer ones reach, as in any slice or permutation."""
    reach = 0
    for stride, size in sorted(zip(values.stride(), values.shape)):
        if size > 1 and stride <= reach and values.numel() > 0:
            raise ValueError(
                f"{demand} whose elements do not share memory, "
                f"got shape {list(values.shape)} with strides {list(values.stride())}"
            )
        reach += stride * (size - 1)


def memory_budget(value: Any) -> int | None:
    if value is None:
        return None
    _real("memory_budget", value)
    if not value >= 0:
        raise ValueError(f"memory_budget must be a number of bytes that is not negative, math.inf or None, got {value}")
    return _NO_CAP if value > _NO_CAP else int(value)


def outputs(value: Any, with_ids: bool) -> str:
    """The names asked for, comma-separated."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"outputs must be a collection of names, such as ('entropy',), got {value!r}")
    implied = ("id_logprobs",) if with_ids else ()
    names = [choice("each name in outputs", name, ("logprobs", *OUTPUTS, *implied)) for name in value]
    return ",".join([*(name for name in OUTPUTS if name in names), *implied])
