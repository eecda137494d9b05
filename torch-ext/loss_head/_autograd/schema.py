"""Turns the records into a registered op's flat arguments and results, and back.

An op's schema has no place for a record, for a tuple of strings or for a result of None. It may have 64 arguments at
most, so all the flags travel as the bits of one integer, and each record of tensors after the first as one list.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._common.options import Options, Sharding, Transform

_NESTED: dict[str, Any] = {"Sharding": Sharding, "Transform": Transform}
_NAMES = "tuple[str, ...]"
# No real result has three dimensions of which the last is empty, so such a tensor can stand for None.
_ABSENT = 0, 0, 0


def _fields(record: Any) -> list[tuple[str, str]]:
    """Returns each field's name and its annotation as text. A tensor is left out: only the engine fills that in."""
    fields = [(name, getattr(hint, "__forward_arg__", hint)) for name, hint in record.__annotations__.items()]
    return [(name, hint) for name, hint in fields if not hint.startswith("Tensor")]


_FIELDS = {record: _fields(record) for record in (Options, *_NESTED.values())}


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields the names and annotations of a record's fields, with those of a nested record in its place."""
    for name, hint in _FIELDS[record]:
        if hint in _NESTED:
            yield from _leaves(_NESTED[hint], f"{prefix}{name}_")
        else:
            yield f"{prefix}{name}", hint


_LEAVES = list(_leaves(Options))


def schema(records: Sequence[Any], results: Sequence[Any], mutated: str | None = None) -> str:
    """Describes an op that takes the tensors of `records` and then the options, and returns those of `results`."""
    tensors = [f"{records[0].__name__.lower()}_{name}" for name in records[0]._fields]
    arguments = [f"Tensor(a!) {name}" if name == mutated else f"Tensor? {name}" for name in tensors]
    arguments += [f"Tensor?[] {record.__name__.lower()}_tensors" for record in records[1:]]
    returns = ["Tensor" for record in results for _ in record._fields]
    for name, hint in _LEAVES:
        if hint != "bool":
            arguments.append(f"{'str' if hint == _NAMES else hint.replace(' | None', '?')} {name}")
    return f"({', '.join(arguments)}, int flags) -> ({', '.join(returns)})"


def flat_options(options: Options) -> list[Any]:
    values: list[Any] = []
    for value, (_, hint) in zip(options, _FIELDS[Options]):
        values.extend(value[: len(_FIELDS[_NESTED[hint]])] if hint in _NESTED else [value])  # type: ignore[index]
    flat, flags = [], 0
    for place, (value, (_, hint)) in enumerate(zip(values, _LEAVES)):
        if hint != "bool":
            flat.append(",".join(value) if hint == _NAMES else value)
        elif value:
            flags += 1 << place
    return [*flat, flags]


def read_arguments(arguments: Sequence[Any], records: Sequence[Any]) -> tuple[Any, ...]:
    """Returns the options, then the records of tensors."""
    values, leaves = iter(arguments), []
    tensors = [records[0](*[next(values) for _ in records[0]._fields])]
    tensors += [record(*next(values)) for record in records[1:]]
    for place, (_, hint) in enumerate(_LEAVES):
        value = bool(arguments[-1] >> place & 1) if hint == "bool" else next(values)
        leaves.append(tuple(filter(None, value.split(","))) if hint == _NAMES else value)  # type: ignore[union-attr]
    return _from_leaves(Options, iter(leaves)), *tensors


def _from_leaves(record: Any, leaves: Iterator[Any]) -> Any:
    """As a closure this would refer to itself, and that cycle would hold a call's scratch until Python collects it."""
    return record(*[_from_leaves(_NESTED[h], leaves) if h in _NESTED else next(leaves) for _, h in _FIELDS[record]])


def is_absent(result: Tensor) -> bool:
    return result.ndim == len(_ABSENT) and result.shape[-1] == 0


def flat_results(records: Sequence[Any], like: Tensor) -> tuple[Any, ...]:
    values = [value for record in records for value in record]
    return tuple(like.new_empty(_ABSENT, dtype=torch.float32) if value is None else value for value in values)


def read_results(results: Sequence[Tensor], record: Any, start: int = 0) -> Any:
    return record(*[None if is_absent(value) else value for value in results[start : start + len(record._fields)]])
