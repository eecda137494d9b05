"""Gives a library's real function one more parameter, as its next release might."""

import functools
import inspect
import sys

import torch

NAME, DEFAULT = "sharpness", 1.0
WHY = f"sets {NAME}, a parameter that .* does not know"


def add_parameter(monkeypatch, owner, name, *, before=None, scales=None, default=DEFAULT):
    """Adds `sharpness` before the parameter `before`, or last. It multiplies the argument `scales`."""
    stock = getattr(owner, name)
    if isinstance(stock, type):
        value = _function_with_parameter(stock, before, scales, default)
    else:
        value = _with_parameter(stock, before, scales, default)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    monkeypatch.setattr(owner, name, staticmethod(value) if is_static else value)


def _with_parameter(function, before, scales, default):
    """Writes the new function as source, so that Python itself binds its arguments and torch's compiler traces it."""
    old = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    place = len(old) if before is None else [p.name for p in old].index(before)
    added = inspect.Parameter(NAME, old[min(place, len(old) - 1)].kind, default=default)
    parameters = [*old[:place], added, *old[place:]]
    bare = inspect.Signature([p.replace(default=p.empty) for p in parameters])
    arguments = ", ".join(f"{p.name}={p.name}" + (f" * {NAME}" if p.name == scales else "") for p in old)
    source = f"lambda function: lambda {str(bare)[1:-1]}: function({arguments})"
    new = functools.wraps(function)(eval(source, vars(sys.modules[function.__module__]))(function))
    defaults = [p for p in parameters if p.default is not p.empty]
    new.__defaults__ = tuple(p.default for p in defaults if p.kind != p.KEYWORD_ONLY)
    new.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY}
    new.__signature__ = inspect.Signature(parameters)
    return new


def _function_with_parameter(stock, before, scales, default):
    forward = _with_parameter(stock.forward, before, scales, default)
    place = list(inspect.signature(forward).parameters).index(NAME) - 1

    def backward(ctx, *upstream):
        gradients = stock.backward(ctx, *upstream)
        return *gradients[:place], None, *gradients[place:]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(stock.__name__, (torch.autograd.Function,), methods)
