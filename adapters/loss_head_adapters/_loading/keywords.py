"""Lets kernels of an earlier revision, such as a snapshot's, take every call that needs none of the later keywords."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .._common.errors import LoadError
from .._common.functions import FUNCTIONS


def _parameters(module: ModuleType, functions: Iterable[str]) -> dict[str, inspect.Parameter]:
    return {
        name: each
        for function in functions
        for name, each in inspect.signature(getattr(module, function)).parameters.items()
    }


def later_keywords(module: ModuleType, functions: Iterable[str] = FUNCTIONS) -> dict[str, Any]:
    """Returns the keywords that these functions take as installed and not in `module`, each with its default."""
    taken, installed = (_parameters(owner, functions) for owner in (module, importlib.import_module("loss_head")))
    return {name: parameter.default for name, parameter in installed.items() if name not in taken}


def too_old(revision: str, feature: str) -> LoadError:
    remedy = "Load a newer revision, or write the snapshot again"
    return LoadError(f"the kernels of revision {revision} are too old for {feature}. {remedy}")


def without_later_keywords(options: dict[str, Any], later: dict[str, Any], revision: str) -> dict[str, Any]:
    """Leaves out each of the `later` keywords. Raises if one of them does not have its default."""
    for name, default in later.items():
        if name in options and not (type(options[name]) is type(default) and options[name] == default):
            raise too_old(revision, name)
    return {name: value for name, value in options.items() if name not in later}
