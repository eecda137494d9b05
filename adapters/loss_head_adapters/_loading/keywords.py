"""Lets kernels of an earlier revision, such as a snapshot's, take every call that needs none of the later keywords."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

from .._common.errors import LoadError
from .._common.functions import FUNCTIONS


def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters if inspect.isfunction(function) else {}


def later_keywords(module: ModuleType, functions: Iterable[str] = FUNCTIONS) -> dict[str, Any]:
    """Returns the keywords that these functions take as installed and not in `module`, each with its default."""
    taken = {name for function in functions for name in _parameters(getattr(module, function))}
    installed = (_parameters(getattr(importlib.import_module("loss_head"), function)) for function in functions)
    later = (each for parameters in installed for each in parameters.values() if each.name not in taken)
    return {each.name: each.default for each in later if each.kind is each.KEYWORD_ONLY}


def too_old(revision: str, feature: str) -> LoadError:
    remedy = "Load a newer revision, or write the snapshot again"
    return LoadError(f"the kernels of revision {revision} are too old for {feature}. {remedy}")


def without_later_keywords(options: dict[str, Any], later: dict[str, Any], revision: str) -> dict[str, Any]:
    """Leaves out each of the `later` keywords. Raises if one of them does not have its default."""
    for name, default in later.items():
        if name in options and not (type(options[name]) is type(default) and options[name] == default):
            raise too_old(revision, name)
    return {name: value for name, value in options.items() if name not in later}
