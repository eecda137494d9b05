"""A seam is another library's function that we replace or call.

This file checks that a seam is as we know it, and fits our replacement to a release that has added parameters.
"""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from types import CodeType
from typing import Any, NamedTuple

from .._common.errors import describe
from .patch import Patch
from .replacing import stock

_Function = Callable[..., Any]
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_COMPARED_BY_VALUE = ((int, float), str, tuple, list, dict)


class Seam(NamedTuple):
    module: str
    path: str
    # Our replacement, or None if we only call it. It takes one argument of ours, their function and its arguments.
    ours: _Function | None
    caller: str | None = None  # A function of theirs that must use this name, or replacing it has no effect.
    uses: tuple[str, ...] = ()  # The names that this function must mention, because we rely on what it does with them.
    optional: tuple[str, ...] = ()  # The parameters of ours that some releases lack. Each has a default.
    # If ours ends in `*args, **kwargs`, these are the further parameters that it knows, wherever a release has them.
    # None means any, for a wrapper that only passes them on.
    further: tuple[str, ...] | None = None

    def owner_and_name(self) -> tuple[Any, str]:
        owner, _, name = self.path.rpartition(".")
        module = importlib.import_module(self.module)
        return getattr(module, owner) if owner else module, name

    def fitted(self, ours: _Function, decline: _Function) -> _Function:
        """Returns a replacement that takes the parameters of the installed release. `first_difference` must be None.

        `ours` is `self.ours` with its first argument bound. It is called with the parameters that it knows, and the
        `theirs` that it gets takes the same ones. A call that sets any other parameter goes to
        `decline(why, theirs, *args, **kwargs)` instead, which `run_stock` suits.
        """
        found, known = _signatures(self)
        if found == known:
            return ours
        return _fitted(ours, decline, found, known, self.optional)

    def install(self, patch: Patch, first: Any, decline: _Function) -> None:
        """Puts `self.ours` in until the patch is undone, with `first` as its first argument."""
        assert self.ours is not None
        patch.replace(*self.owner_and_name(), self.fitted(functools.partial(self.ours, first), decline))


def run_stock(patch: Patch, why: str, theirs: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Declines a call with the usual warning, and runs the library's own code."""
    patch.decline(why)
    return theirs(*args, **kwargs)


def with_real_logits(why: str, theirs: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the library's own code, after `made_real(why)` of any deferred logits, which declines the call."""

    def real(value: Any) -> Any:
        return value.made_real(why) if hasattr(type(value), "made_real") else value

    return theirs(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def first_difference(seams: Iterable[Seam]) -> str | None:
    """Says how the installed library differs from these seams in a way that we cannot serve, or returns None."""
    try:
        return next(filter(None, map(_difference, seams)), None)
    except Exception as error:  # This imports and inspects a release that we may never have seen.
        return describe(error)


def _difference(seam: Seam) -> str | None:
    owner, name = seam.owner_and_name()
    theirs = stock(getattr(owner, name))
    if seam.ours is not None:
        found, known = _signatures(seam)
        lacked = set(known.names).difference(found.names, seam.optional)
        required = set(found.names).difference(known.names, found.defaults)
        if lacked or required:
            return f"{seam.module}.{seam.path} takes ({', '.join(found.names)}), not ({', '.join(known.names)})"
    if seam.caller is not None:
        caller = getattr(*seam._replace(path=seam.caller).owner_and_name())
        if not _mentions(inspect.unwrap(caller).__code__, name):
            return f"{seam.module}.{seam.caller} does not use {name}"
    for used in seam.uses:
        if not _mentions(inspect.unwrap(theirs).__code__, used):
            return f"{seam.module}.{seam.path} does not use {used}"
    return None


def _mentions(code: CodeType, name: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return name in (*code.co_names, *code.co_varnames) or any(_mentions(nested, name) for nested in inner)


class _Signature(NamedTuple):
    """A signature as plain values, which torch's compiler can trace."""

    names: tuple[str, ...]  # These leave out `*args` and `**kwargs`.
    positional: tuple[str, ...]
    defaults: dict[str, Any]
    has_args: bool
    has_kwargs: bool

    @classmethod
    def of(cls, parameters: list[Parameter]) -> _Signature:
        named, kinds = [p for p in parameters if p.kind not in _VARIADIC], {p.kind for p in parameters}
        return cls(
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.kind is not Parameter.KEYWORD_ONLY),
            {p.name: p.default for p in named if p.default is not Parameter.empty},
            Parameter.VAR_POSITIONAL in kinds,
            Parameter.VAR_KEYWORD in kinds,
        )


def _signatures(seam: Seam) -> tuple[_Signature, _Signature]:
    """Returns the parameters of the installed function, and those that our replacement knows."""
    assert seam.ours is not None
    theirs, ours, further = stock(getattr(*seam.owner_and_name())), seam.ours, seam.further
    # An autograd Function's `ctx`, and the first two arguments of ours, are not the caller's.
    found = _parameters(theirs.forward)[1:] if hasattr(theirs, "forward") else _parameters(theirs)
    known = _parameters(ours)[2:]
    passes_on = tuple(p.kind for p in known[-2:]) == _VARIADIC
    known = known[:-2] if passes_on else known
    if "." in seam.path and found and known:  # We have other names for a method's `self`, which `*args` may also hold.
        found = [known[0], *(found if found[0].kind in _VARIADIC else found[1:])]
    if passes_on:
        names = {p.name for p in known}
        rest = found[max((place + 1 for place, p in enumerate(found) if p.name in names), default=0) :]
        known += [p for p in rest if further is None or p.name in further or p.kind in _VARIADIC]
    return _Signature.of(found), _Signature.of(known)


def _parameters(function: Any) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _fitted(
    ours: _Function, decline: _Function, found: _Signature, known: _Signature, optional: tuple[str, ...]
) -> _Function:
    lacked = tuple(name for name in optional if name not in found.names)
    # Where a caller leaves a parameter out, the release's default holds, and not ours.
    defaults = {
        name: default
        for name, default in found.defaults.items()
        if name in known.names and not (name in known.defaults and _is_default(known.defaults[name], default))
    }

    def call_theirs(theirs: _Function, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(known.positional, args), **kwargs)
        # An autograd Function takes no keywords.
        positional = [given[name] if name in given else found.defaults[name] for name in found.positional]
        keywords = {name: given[name] for name in given if name not in found.positional and name not in lacked}
        return theirs(*positional, **keywords)

    def call_ours(theirs: _Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(found.positional):
            return decline("the call has more arguments than loss-head knows", theirs, *args, **kwargs)
        given = dict(defaults)
        for name, value in dict(zip(found.positional, args), **kwargs).items():
            if name in known.names or (known.has_kwargs and name not in found.names):
                given[name] = value
            elif name not in found.defaults or not _is_default(value, found.defaults[name]):
                why = f"the call sets {name}, a parameter that this release of loss-head does not know"
                return decline(why, theirs, *args, **kwargs)
        return ours(functools.partial(call_theirs, theirs), **given)

    return call_ours


def _is_default(value: Any, default: Any) -> bool:
    """Never compares a tensor, whose `==` would give a tensor or wait for the GPU."""
    if default is None:
        return value is None
    for kind in _COMPARED_BY_VALUE:
        if isinstance(default, kind):
            return isinstance(value, kind) and value == default
    return value is default
