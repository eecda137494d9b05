"""A custom op, and the way around the dispatcher for plain eager calls.

The dispatcher's Python layers take longer than all of a short call's kernels: their time grows with the square of the
number of arguments.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._ops import add_op_namespace_prefix

_Key = torch._C.DispatchKey
# Any key above a device's own, but for these, means that something traces, batches, fakes or negates.
_PASSIVE = functools.reduce(
    operator.or_,
    map(
        torch._C.DispatchKeySet,
        (_Key.BackendSelect, _Key.ADInplaceOrView, _Key.AutogradCPU, _Key.AutocastCPU, _Key.AutocastCUDA),
    ),
)


def _is_plain(tensors: Sequence[Tensor | None]) -> bool:
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set()
    for value in tensors:
        if value is not None:
            keys = keys | torch._C._dispatch_keys(value)
    return (keys - _PASSIVE).highestPriorityTypeId() in (_Key.CPU, _Key.CUDA)


def _refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    """Torch would take a custom op's missing rule for a derivative of 0."""
    if any(value is not None and forward_ad.unpack_dual(value).tangent is not None for value in tensors):
        raise NotImplementedError("loss_head has no forward-mode derivatives, but an input carries a tangent")


class Op:
    """Compilers, modes and tensor subclasses get the registered op. Other callers get `body` itself."""

    def __init__(
        self,
        name: str,
        body: Callable[..., Any],
        fake: Callable[..., Any] | None,
        schema: str,
        *,
        mutated: str | None = None,
        tags: Any = (),
        autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    ) -> None:
        """`mutated` can name only the first argument. `autograd` is a `setup_context` and a `backward`."""
        self._raw_body, self._mutates, self._function = body, mutated is not None, None
        self._tensors = schema.partition("->")[0].count("Tensor")  # They come first.
        self._op = torch.library.custom_op(
            add_op_namespace_prefix(name), body, mutates_args=[mutated] if mutated else [], schema=schema, tags=tags
        )
        if fake is not None:
            torch.library.register_fake(add_op_namespace_prefix(name), fake)
        if autograd is not None:
            setup_context, backward = autograd
            self._op.register_autograd(backward, setup_context=setup_context)

            def forward(ctx: Any, *inputs: Any) -> Any:
                output = self._body(*inputs)
                setup_context(ctx, inputs, output)
                return output

            methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
            self._function = type(name.title().replace("_", ""), (torch.autograd.Function,), methods)

    @functools.cached_property
    def _body(self) -> Callable[..., Any]:
        """Where the compiler has given up on a caller's frame, it must not start on the loops inside."""
        return torch.compiler.disable(self._raw_body)

    def __call__(self, *inputs: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(inputs[: self._tensors])
        if _is_plain(inputs[: self._tensors]):
            if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
                if self._mutates:
                    torch.autograd.graph.increment_version(inputs[0])
                return self._body(*inputs)
            if self._function is not None:
                return self._function.apply(*inputs)  # type: ignore[attr-defined]
        return self._op(*inputs)
