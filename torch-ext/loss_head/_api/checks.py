"""Argument checks. Each error names the argument, what it was and what is expected."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._common.options import LEAST_FACTOR, MOST_FACTOR, Transform
from .._engine.backend import BACKENDS

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
_MASKS = (torch.bool, torch.uint8, torch.int8, torch.int16, *_INTEGERS)
MOST_TOP_K = 4096
_NO_CAP = 2**60
_FP32_MAX = torch.finfo(torch.float32).max
_OUTPUTS = ("entropy", "logsumexp", "is_top1", "mean_logits", "log_sum_sq_probs", "tail_logprob")
_LOG2E = math.log2(math.e)


def is_dtensor(value: Any) -> bool:
    """Asks without importing the class, which is slow, and which a torch without `distributed` lacks."""
    return hasattr(type(value), "device_mesh")


def _is_quantised(kind: type[Tensor]) -> bool:
    """Whether this is one of torchao's quantised types, which take only the ops that they list.

    They share one `__torch_dispatch__`, except NF4. Its wrappers of a plain weight have their own, which takes any op.
    """
    if not kind.__module__.startswith("torchao."):
        return False
    # The compiler of torch 2.11 takes `==` to be False of a method's `__module__`, whatever that is.
    return kind.__name__ == "NF4Tensor" or kind.__torch_dispatch__.__module__.startswith("torchao.utils")


def _check_type(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if is_dtensor(value):
        raise TypeError(
            f"{name} may be a DTensor only if weight or logits is one. Pass {name}.full_tensor(), or {name}.to_local() "
            "if this rank's shard is what the call needs"
        )
    if _is_quantised(type(value)):
        raise TypeError(
            f"{name} must hold plain values, got a quantised {type(value).__name__}. Dequantise it, or leave this "
            "layer out of the quantisation"
        )


def tensor(name: str, value: Any, dtypes: Sequence[torch.dtype] | None, device: torch.device | None = None) -> None:
    if type(value) is not Tensor and type(value) is not Parameter:
        _check_type(name, value)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got {'a nested one' if value.is_nested else value.layout}")
    if value.is_complex() if dtypes is None else value.dtype not in dtypes:
        expected = "a real dtype" if dtypes is None else " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must have {expected} as its dtype, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other inputs, got {value.device}")


def shape(name: str, value: Tensor, expected: tuple[int, ...], reason: str) -> None:
    if value.shape != expected:
        raise ValueError(f"{name} must have shape {list(expected)}, {reason}, got {list(value.shape)}")


def broadcasts(name: str, value: Tensor, expected: tuple[int, ...], reason: str) -> None:
    misfits = [size for size, wanted in zip(reversed(value.shape), reversed(expected)) if size != 1 and size != wanted]
    if value.ndim > len(expected) or misfits:
        raise ValueError(
            f"{name} must have shape {list(expected)}, {reason}, or broadcast to it, got {list(value.shape)}"
        )


def rows(name: str, value: Any, last: str, device: torch.device | None = None) -> None:
    """Checks that `value` is `[..., last]`."""
    tensor(name, value, FLOATS, device)
    if value.ndim == 0 or value.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., {last}] with {last} at least 1, got {list(value.shape)}")


def per_token(name: str, value: Any, dtypes: Sequence[torch.dtype], rows_name: str, rows: Tensor) -> Tensor:
    """Checks that `value` has one entry for each of `rows`, and returns it flat."""
    tensor(name, value, dtypes, rows.device)
    shape(name, value, rows.shape[:-1], f"that of {rows_name} without its last dimension")
    return value if value.ndim == 1 else value.reshape(-1)


def labels(value: Any, rows_name: str, rows: Tensor) -> Tensor:
    return per_token("labels", value, _INTEGERS, rows_name, rows)


def mask(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor:
    """Returns 1 for True and 0 for False, flat. Any positive integer is True, so a mask may number packed texts.

    A negative one gives -1. It shows that the caller has passed labels, and the engine treats it as a bad label.
    """
    value = per_token(name, value, _MASKS, rows_name, rows)
    return value if value.dtype == torch.bool else value.sign()


def token_ids(name: str, value: Any, rows_name: str, rows: Tensor) -> Tensor:
    """Checks `ids` or `support`, and returns it as `[tokens, K]`."""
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


def is_autocast(value: Tensor) -> bool:
    return not value.is_meta and torch.is_autocast_enabled(value.device.type)


def real(name: str, value: Any) -> float:
    """Returns a number that torch can take. A float or a small int stays as it is, since it may be symbolic."""
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if isinstance(value, int) and -_NO_CAP <= value <= _NO_CAP:
        return value
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf


def positive(name: str, value: Any) -> float:
    value = real(name, value)
    if not LEAST_FACTOR <= value <= MOST_FACTOR:
        raise ValueError(f"{name} must be positive and finite, from 1e-12 to 1e12, got {value}")
    return float(value)


def not_negative(name: str, value: Any, at_most: float = _FP32_MAX) -> float:
    value = real(name, value)
    if not 0 <= value <= at_most:
        expected = "finite in FP32 and not negative" if at_most == _FP32_MAX else f"between 0 and {at_most:g}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return float(value) + 0.0  # The sum turns -0.0 into 0.0, so that equal options print alike on all ranks.


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"{name} must fit in int64, got {real(name, value)}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """A comparison of NumPy's numbers gives NumPy's own boolean, which is no subclass of Python's."""
    if not isinstance(value, bool) and (type(value).__module__, type(value).__name__.rstrip("_")) != ("numpy", "bool"):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def backend(value: Any) -> str:
    return choice("backend", value, BACKENDS)


def reduction(value: Any) -> str:
    return choice("reduction", value, ("mean", "sum", "none"))


def transform(logit_scale: Any, softcap: Any, temperature: Any, prefix: str = "") -> Transform:
    """A logit is `softcap * tanh(logit_scale * raw / softcap) / temperature`. `prefix` starts the first two names."""
    cap = None if softcap is None else positive(f"{prefix}softcap", softcap)
    scale = positive(f"{prefix}logit_scale", logit_scale)
    temperature = 1.0 if isinstance(temperature, Tensor) else positive("temperature", temperature)
    logit_factor = (scale if cap is None else cap) / temperature
    return Transform(logit_factor, logit_factor * _LOG2E, scale / temperature, None if cap is None else scale / cap)


def temperatures(value: Any, rows_name: str, rows: Tensor) -> Tensor | None:
    """Returns a flat FP32 copy of a tensor of temperatures, with one for each of `rows`. A number gives None."""
    if not isinstance(value, Tensor):
        return None
    tensor("temperature", value, (*FLOATS, torch.float64, *_INTEGERS), rows.device if value.ndim else None)
    tokens = rows.shape[:-1]
    broadcasts("temperature", value, tokens, f"that of {rows_name} without its last dimension")
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "temperature must not require grad, because it gets no gradient. Detach it. To learn a temperature, divide "
            "the logits by it, or hidden and any bias, and leave this keyword out"
        )
    # A product takes a scalar from the CPU with no sync, which a copy would need.
    return (rows.new_ones(tokens, dtype=torch.float32) * value.detach().float()).reshape(-1)


def weight_grad(value: Any, weight: Tensor, is_written: bool) -> Tensor | None:
    if value is not None:
        tensor("weight_grad", value, (torch.float32,), weight.device)
        shape("weight_grad", value, weight.shape, "that of weight")
        if value.requires_grad:
            raise ValueError("weight_grad must be a buffer that does not require grad, got one that does")
        if is_written and not torch.compiler.is_compiling() and value.is_inference():
            raise ValueError("weight_grad must be a buffer that backward may write, got one from inference mode")
        if not value.is_contiguous():
            no_overlap("weight_grad needs a buffer", value)
    return value


def no_overlap(demand: str, values: Tensor) -> None:
    """Each stride must exceed the span of the smaller ones, as it does in any slice or permutation."""
    reach = 0
    for stride, size in sorted(zip(values.stride(), values.shape)):
        if size > 1 and stride <= reach and values.numel() > 0:
            raise ValueError(
                f"{demand} whose elements do not share memory, "
                f"got shape {list(values.shape)} with strides {list(values.stride())}"
            )
        reach += stride * (size - 1)


def memory_budget(value: Any) -> int | str | None:
    if isinstance(value, str) and value != "auto":
        raise TypeError(f"memory_budget must be a number of bytes, math.inf, 'auto' or None, got the str {value!r}")
    if value is None or isinstance(value, str):
        return value
    value = real("memory_budget", value)
    if not value >= 0:
        raise ValueError(f"memory_budget must be a number of bytes that is not negative, math.inf or None, got {value}")
    return _NO_CAP if value > _NO_CAP else int(value)


def names_in(name: str, value: Any, choices: Sequence[str]) -> list[str]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a collection of names, such as ('entropy',), got {value!r}")
    return [choice(f"each name in {name}", entry, choices) for entry in value]


def top_k(value: Any, vocab: int) -> int:
    """Returns 0 for None."""
    if value is None:
        return 0
    if not 1 <= integer("top_k", value) <= min(vocab, MOST_TOP_K):
        limit = f"{MOST_TOP_K}, the most that is served" if vocab > MOST_TOP_K else f"the vocabulary's {vocab} columns"
        raise ValueError(f"top_k must be None, or between 1 and {limit}, got {value}")
    return int(value)


def grad_samples(value: Any) -> int:
    """Returns 0 for None."""
    if value is not None and integer("grad_samples", value) < 1:
        raise ValueError(f"grad_samples must be a positive integer, or None for the exact gradient, got {value}")
    return 0 if value is None else int(value)


def grad_tolerance(value: Any) -> float:
    """Returns 0 for None."""
    if value is not None and not 0 < real("grad_tolerance", value) < 1:
        raise ValueError(f"grad_tolerance must be between 0 and 1, or None for the exact gradient, got {value}")
    return 0.0 if value is None else float(value)


def outputs(value: Any, with_ids: bool, with_top: bool) -> tuple[str, ...]:
    """Returns the scores to make beside the label's logprob, in a fixed order."""
    implied = (*(["id_logprobs"] if with_ids else []), *(["top_logprobs", "top_ids"] if with_top else []))
    names = names_in("outputs", value, ("logprobs", *_OUTPUTS, *implied))
    if "tail_logprob" in names and not implied:
        raise ValueError("outputs may name 'tail_logprob' only with ids or top_k, outside which it lies, got neither")
    return *[name for name in _OUTPUTS if name in names], *implied


def differentiate(value: Any) -> list[str]:
    scores = "logprobs", "entropy", "logsumexp", "id_logprobs", "top_logprobs", "tail_logprob"
    return names_in("differentiate", value, scores)
