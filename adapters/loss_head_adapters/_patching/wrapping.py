"""Wraps the forward of one model, so that our wrapper and those of other libraries can come off in any order."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch

from .._common.errors import LoadError
from .patch import Patch, SharedReplacements
from .replacing import shadowed

_REPLICATE = "_replicate_for_data_parallel"
# Accelerate keeps the forward that it has wrapped in these attributes: for its device hooks, and for its autocast.
_UNDER_HOOK, _UNDER_AUTOCAST = "_old_forward", "_original_forward"
_serials = itertools.count()
_replacements = SharedReplacements()


class _Wrapper(NamedTuple):
    patch: Patch
    key: str  # The attribute where the model keeps what the wrapper has replaced.
    spare_for: str | None  # In a spare wrapper, the `key` of the wrapper that it stands in for.


class _WeakMethod:
    """A function that is bound to a model as a method is, but weakly. So `del model` frees the weights at once."""

    def __init__(self, function: Callable[..., Any], model: Any) -> None:
        self.__func__, self._model, self.__doc__ = function, weakref.ref(model), function.__doc__

    @property
    def __self__(self) -> Any:
        if (model := self._model()) is None:
            raise LoadError("this forward belongs to a patched model that has been deleted. Keep that model")
        return model

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(MethodType(self.__func__, self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _WeakMethod:
        return _WeakMethod(self.__func__, copy.deepcopy(self.__self__, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)


_wrappers: weakref.WeakKeyDictionary[Any, _Wrapper] = weakref.WeakKeyDictionary()
_patches: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Patch, None]] = weakref.WeakKeyDictionary()


def wrap_forward(model: Any, patch: Patch, call: Callable[..., Any]) -> None:
    """Sends the model's calls to `call(model, previous_forward, args, kwargs)`, until `patch` is undone."""
    attributes = vars(model)
    if _has_device_hook(model):
        # Dispatching the model again rebuilds `forward` from this attribute, and drops any wrapper above it.
        _wrap(model, _UNDER_HOOK, patch, call)
    else:
        wrapper = _wrap(model, "forward", patch, call)
        if _UNDER_AUTOCAST in attributes:
            # To remove its autocast, Accelerate follows `__wrapped__` and installs the function at the end. We lead it
            # to a spare wrapper of the forward without autocast.
            wrapper.__wrapped__ = _wrap(model, _UNDER_AUTOCAST, patch, call, _wrappers[wrapper].key)
    attributes[_REPLICATE] = _WeakMethod(_replicate_for_data_parallel, model)
    _patches.setdefault(model, weakref.WeakKeyDictionary())[patch] = None
    reference = weakref.ref(model)
    patch.on_undo(lambda: _unwrap(reference()))
    if hasattr(torch.jit, "script"):  # The newest releases of torch have no TorchScript.
        _replacements.join(patch, [(torch.jit._recursive, "create_script_module", _script)])


def patches_of(model: Any) -> list[Patch]:
    """Returns the patches that were made for this model or its original and are not undone, the latest first.

    Other code may have replaced their wrappers since.
    """
    wrappers = filter(None, map(_wrapper_of, vars(model).values()))
    patches = [*reversed(list(_patches.get(model, ()))), *(wrapper.patch for wrapper in wrappers)]
    return [patch for patch in patches if patch.is_active]


def is_patched(model: Any, patch: Patch | None = None) -> bool:
    """Returns whether `patch`, or any patch, is among `patches_of(model)`."""
    return any(patch in (None, found) for found in patches_of(model))


def forward_slot(module: Any) -> str:
    """Returns the attribute that holds the module's own forward, under any device hook of Accelerate's."""
    return _UNDER_HOOK if _UNDER_HOOK in vars(module) else "forward"


def forward_function(module: Any) -> Any:
    """Returns the function of the module's forward, under that hook and under our wrappers, or None."""
    method = getattr(module, forward_slot(module))
    while (wrapper := _wrapper_of(method)) is not None:
        method = vars(module).get(wrapper.key) or MethodType(type(module).forward, module)
    return getattr(method, "__func__", None)


def _has_device_hook(model: Any) -> bool:
    """Returns whether the model's forward leads to Accelerate's hook, which is a `partial`."""

    def is_partial(function: Any) -> bool:
        return isinstance(function, functools.partial)

    return _UNDER_HOOK in vars(model) and is_partial(inspect.unwrap(model.forward, stop=is_partial))


def _wrap(model: Any, slot: str, patch: Patch, call: Callable[..., Any], spare_for: str | None = None) -> Any:
    """Wraps the forward that the model keeps in the attribute `slot`, and returns the wrapper.

    The wrapper holds no reference to the model, so a deep copy uses its own weights and a pickle opens unpatched.
    """
    signature, key = inspect.signature(model.forward), f"_forward_before_loss_head_{next(_serials)}"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(self, key, None)
        if inner is None:
            inner = functools.partial(type(self).forward, self)
        return call(self, inner, args, kwargs)

    # `functools.wraps` would set `__wrapped__`, and Accelerate would then remove our wrapper with its own.
    receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(forward)["__signature__"] = signature.replace(parameters=[receiver, *signature.parameters.values()])
    forward.__doc__, _wrappers[forward] = model.forward.__doc__, _Wrapper(patch, key, spare_for)
    attributes = vars(model)
    if slot in attributes:
        attributes[key] = attributes[slot]
    attributes[slot] = _WeakMethod(forward, model)
    return forward


def _unwrap(model: Any) -> None:
    """Removes our undone wrappers. One that other code has wrapped in the meantime stays, and passes calls on."""
    if model is None:
        return
    attributes: dict[Any, Any] = vars(model)
    has_removed = False
    for slot in ("forward", _UNDER_HOOK, _UNDER_AUTOCAST):
        while (wrapper := _wrapper_of(attributes.get(slot))) is not None and not wrapper.patch.is_active:
            if slot == _UNDER_AUTOCAST and wrapper.spare_for is None:
                break  # Accelerate's autocast has wrapped this one, and still calls it.
            if slot != _UNDER_AUTOCAST:
                attributes.pop(wrapper.spare_for, None)  # A spare is in use here, so the other wrapper is gone.
            del attributes[slot]
            has_removed = True
            if wrapper.key in attributes:
                attributes[slot] = attributes.pop(wrapper.key)
            elif slot != "forward":
                attributes[slot] = MethodType(type(model).forward, model)
    if "forward" not in attributes or (has_removed and not is_patched(model)):
        attributes.pop(_REPLICATE, None)


def _wrapper_of(method: Any) -> _Wrapper | None:
    return _wrappers.get(method.__func__) if isinstance(method, (MethodType, _WeakMethod)) else None


def _script(theirs: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript compiles the source of each forward, so it gets the stock ones. The model itself stays patched."""
    with contextlib.ExitStack() as stack:
        for module in model.modules() if isinstance(model, torch.nn.Module) else ():
            if (wrapper := _wrapper_of(vars(module).get("forward"))) is not None:
                wrapper.patch.decline("TorchScript has made a copy of it", may_raise=False)
                stack.enter_context(shadowed(module, "forward", MethodType(forward_function(module), module)))
        return theirs(model, *args, **kwargs)


def _replicate_for_data_parallel(model: Any) -> Any:
    """Binds our methods to the replica. DataParallel would leave them bound to the model on the first GPU."""
    replica = getattr(type(model), _REPLICATE)(model)
    methods = {name: value for name, value in vars(replica).items() if isinstance(value, (MethodType, _WeakMethod))}
    vars(replica).update({name: type(m)(m.__func__, replica) for name, m in methods.items() if m.__self__ is model})
    return replica
