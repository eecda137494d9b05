"""A tensor whose values are computed when something first needs them.

It has the shape, strides, dtype, device and `grad_fn` that the stock tensor would have, and no memory. Autograd runs
above `__torch_dispatch__`, so it treats the tensor as any other. Views share one `Buffer`, as they would share memory,
so once that has been computed they alias exactly as the stock tensors do.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from .._common.errors import LoadError

aten = torch.ops.aten
_serials = itertools.count()
_FACTORIES = (aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full)
_OFF_IN_A_LIST = (
    torch._C.DispatchKey.Python,
    torch._C.DispatchKey.PythonTLSSnapshot,
    torch._C.DispatchKey.ADInplaceOrView,
)


class Step:
    """One recorded operation. Its deferred arguments are `View`s, and `layout` has the strides of its result."""

    def __init__(self, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any], layout: Tensor) -> None:
        self.function, self.args, self.kwargs, self.layout = function, args, kwargs, layout
        self.serial = next(_serials)

    def sources(self) -> list[Step]:
        return [value.step for value in tree_leaves(self.args) if isinstance(value, View)]

    def replay(self, done: dict[Step, Tensor]) -> Tensor:
        args = tree_map_only(View, lambda view: viewed_as(done[view.step], view.layout), self.args)
        values, layout = self.function(*args, **self.kwargs), self.layout
        if values.stride() != layout.stride() or values.storage_offset() or values._is_view():
            return values.new_empty_strided(layout.shape, layout.stride()).copy_(values)
        return values


@dataclasses.dataclass(eq=False)
class View:
    """A deferred tensor as it was when an operation read it. Later writes to its buffer do not reach this."""

    step: Step
    layout: Tensor


def viewed_as(values: Tensor, layout: Tensor) -> Tensor:
    return values.as_strided(layout.shape, layout.stride(), layout.storage_offset())


class Owner(Protocol):
    """Computes all of its buffers at once, so a write to one of them cannot reach another that was copied from it."""

    buffers: weakref.WeakSet[Buffer]

    def compute(self, why: str) -> None: ...


class Buffer:
    """What a tensor and its views share: either a `step` and an `owner` that would compute its values, or the `values`.

    `form` and `gradients` are for `Logits`, which keeps there what the buffer holds and what its reads have left.
    """

    def __init__(self, owner: Owner, step: Step, device: torch.device, form: Any = None, gradients: Any = None) -> None:
        self.device, self.layout, self.form, self.gradients = device, step.layout, form, gradients
        self.owner: Any = owner
        self.step: Step | None = step
        self.values: Tensor | None = None
        self.tensors: list[weakref.ref[Deferred]] = []
        owner.buffers.add(self)

    def fill(self, values: Tensor) -> None:
        """Lets go of the head's operands, and gives the tensors memory for C++ code that reads it directly."""
        self.owner, self.step, self.form, self.values = None, None, None, values
        for tensor in self.live_tensors():
            tensor._share_memory()

    def live_tensors(self) -> list[Deferred]:
        return [tensor for reference in self.tensors if (tensor := reference()) is not None]


def compute_all(buffers: Iterable[Buffer]) -> None:
    """Replays the steps in their order, and frees each result that is no buffer's after its last use."""
    waiting = {buffer: buffer.step for buffer in buffers if buffer.step is not None}
    uses, unseen = collections.Counter(waiting.values()), list(waiting.values())
    while unseen:
        for source in unseen.pop().sources():
            unseen += [] if source in uses else [source]
            uses[source] += 1
    done: dict[Step, Tensor] = {}
    with (
        torch._C.DisableTorchFunctionSubclass(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        for step in sorted(uses, key=lambda step: step.serial):
            done[step] = step.replay(done)
            for source in step.sources():
                uses[source] -= 1
                if not uses[source]:
                    del done[source]
        for buffer, step in waiting.items():
            buffer.fill(done[step].to(buffer.layout.dtype))


def recorded(value: Any) -> Any:
    """Returns an argument in a form that later writes cannot change."""
    if isinstance(value, Deferred):
        assert value._buffer.step is not None
        return View(value._buffer.step, value._layout)
    if isinstance(value, (list, tuple)):
        return [recorded(entry) for entry in value]
    return value.detach().clone() if isinstance(value, Tensor) else value


class Deferred(Tensor):
    """`_layout` is a tensor with this one's shape, strides and dtype, whose values mean nothing."""

    _buffer: Buffer
    _layout: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, buffer: Buffer, layout: Tensor) -> Any:
        geometry = layout.shape, layout.stride(), layout.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *geometry, dtype=layout.dtype, device=buffer.device)
        self._buffer, self._layout = buffer, layout
        if buffer.values is None:
            buffer.tensors.append(weakref.ref(self))
            torch._C._set_throw_on_mutable_data_ptr(self)  # C++ code would otherwise follow a null pointer.
        else:
            self._share_memory()
        return self

    def _share_memory(self) -> None:
        torch._functionalize_unsafe_set(self, self._values_for(""))  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        return vars(torch._C.TensorBase)["data"].__get__(self)

    @data.setter
    def data(self, _: Tensor) -> None:
        _refuse_other_memory("assigning .data")

    @classmethod
    def _record(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the deferred result of an operation that is no view, or None if it needs the values."""
        raise NotImplementedError

    def _values_for(self, use: str) -> Tensor:
        if self._buffer.values is None:
            self._buffer.owner.compute(use)
        assert self._buffer.values is not None
        return viewed_as(self._buffer.values, self._layout)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            # Autograd splits operations such as `reshape` into their parts, but it does not run in inference mode.
            if (
                torch.is_inference_mode_enabled()
                and (parts := function.decompose(*args, **kwargs)) is not NotImplemented
            ):
                return parts
            if function.overloadpacket in _FACTORIES:
                return function(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
            if torch.Tag.inplace_view in function.tags and isinstance(args[0], Deferred):
                return _changed_in_shape(function, args, kwargs)
            is_view = function.is_view or function is aten._unsafe_view.default
            if is_view and (views := _viewed(function, args, kwargs)) is not None:
                return views
            if not is_view and (result := cls._record(function, args, kwargs)) is not None:
                return result
            return _on_values(function, args, kwargs)


def _refuse_other_memory(use: str) -> NoReturn:
    raise LoadError(
        f"{use} would give other memory to a tensor that was made from deferred logits. "
        "Write to it in place, or call the model inside `with patch.logits():`"
    )


def _viewed(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    base = args[0]
    layouts = function(base._layout, *args[1:], **kwargs)
    is_single = isinstance(layouts, Tensor)
    if is_single and (layouts.dtype != base.dtype or layouts.is_neg()):
        return None
    if base.is_inference() or not torch.is_inference_mode_enabled():
        return _wrapped(base, layouts)
    with torch.inference_mode(False):  # A view of an ordinary tensor is an ordinary one in any mode.
        return _wrapped(base, layouts)


def _wrapped(base: Deferred, layouts: Any) -> Any:
    if isinstance(layouts, Tensor):
        return type(base)(base._buffer, layouts)
    return [type(base)(base._buffer, layout) for layout in layouts]


def _changed_in_shape(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs an operation such as `squeeze_`, which changes the tensor's shape and none of its values."""
    tensor = args[0]
    if function.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
        _refuse_other_memory(function.overloadpacket.__name__)
    tensor._layout = function(viewed_as(tensor._layout, tensor._layout), *args[1:], **kwargs)
    with torch._C._PreserveDispatchKeyGuard():  # This helper leaves a key of the meta device on in the thread.
        return return_and_correct_aliasing(function, args, kwargs, tensor)


@contextlib.contextmanager
def _above_autograd() -> Iterator[None]:
    """Leaves the dispatch that is under way, so that the kernels can run and record their graph."""
    with torch.overrides.enable_reentrant_dispatch():
        keys, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        if not torch._C._len_torch_dispatch_stack():  # A mode that has passed the operation on is off meanwhile.
            keys = keys.remove(torch._C.DispatchKey.Python).remove(torch._C.DispatchKey.PythonTLSSnapshot)
        with torch._C._ForceDispatchKeyGuard(keys, excluded):
            yield


def _on_values(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    deferred = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Deferred)]
    with _above_autograd():
        for tensor in deferred:
            tensor._values_for(function.overloadpacket.__name__)
    values = {id(tensor): tensor._values_for("") for tensor in deferred}
    plain_args, plain_kwargs = tree_map_only(Deferred, lambda tensor: values[id(tensor)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    # An operation in place returns the tensor that it was given.
    return next((tensor for tensor in deferred if values[id(tensor)] is result), result)


def _as_number(name: str) -> Callable[[Deferred], Any]:
    """`torch.tensor` converts the entries of a list with these methods, and turns off part of torch meanwhile."""

    def method(self: Deferred) -> Any:
        keys, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        for key in _OFF_IN_A_LIST:
            excluded = excluded.remove(key)
        with torch._C._ForceDispatchKeyGuard(keys, excluded):
            return getattr(self._values_for(name.strip("_")).detach(), name)()

    return torch.compiler.disable(method)


def _may_take_memory(taker: Tensor, giver: Tensor) -> bool:
    """Torch asks this in `taker.data = giver`, and then shares the memory without telling either tensor."""
    if isinstance(giver, Deferred):
        giver._values_for("assigning it to .data")
    return aten._has_compatible_shallow_copy_type.default.decompose(taker, giver)


def _on_plain_tensor(name: str) -> Callable[..., Any]:
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        plain = self._values_for(name.strip("_")).detach()
        if self.requires_grad:
            plain.requires_grad_()
        # `copy` remembers a tensor by its id, so it has to keep this one alive.
        attribute = functools.partial(copy.deepcopy, plain) if name == "__deepcopy__" else getattr(plain, name)
        return attribute(*args, **kwargs) if callable(attribute) else attribute

    return torch.compiler.disable(method)


# These ask for the tensor's memory and are no operations of the dispatcher's. Another library's kernel does the first.
for _name in (
    "data_ptr",
    "untyped_storage",
    "storage",
    "numpy",
    "tolist",
    "__array__",
    "__dlpack__",
    "__reduce_ex__",
    "__deepcopy__",
    "__format__",
    "__repr__",
):
    setattr(Deferred, _name, _on_plain_tensor(_name))
setattr(Deferred, "__cuda_array_interface__", property(_on_plain_tensor("__cuda_array_interface__")))  # noqa: B010
for _name in ("__float__", "__index__", "__complex__"):
    setattr(Deferred, _name, _as_number(_name))
# Only tensor subclasses and dispatch modes have this key. It comes before autograd, which would answer by itself.
_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _may_take_memory, "PythonTLSSnapshot")
