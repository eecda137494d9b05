"""Tells plain eager calls from those that something traces.

A plain call can skip the dispatcher, whose Python layers take longer than all of a short call's kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
# A thread has one of these sets of dispatch keys, outside and inside inference mode. Whatever traces, batches or fakes
# adds a key of its own.
_PLAIN_THREADS = _Keys(_Key.BackendSelect) | _Keys(_Key.ADInplaceOrView), _Keys(_Key.BackendSelect)
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether no mode is on, and each tensor's values lie in the CPU's or a CUDA device's memory as they are."""
    # Where the compiler has given up on a caller's frame, it would still trace the engine's loops, except in an op.
    if torch.compiler.is_compiling() or _frame_callback() is not None or torch.overrides.has_torch_function(tensors):
        return False
    for value in tensors:
        if value is not None and (
            type(value) not in _PLAIN_TYPES
            or not (value.is_cuda or value.is_cpu)
            or value.is_neg()
            or value._is_zerotensor()
            or _is_wrapped(value)
        ):
            return False
    return torch._C._dispatch_tls_local_include_set() in _PLAIN_THREADS


def records_graph() -> bool:
    return torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def refuse_tangents(tensors: Sequence[Tensor | None]) -> None:
    """Torch would take a custom op's missing rule for a derivative of 0."""
    if forward_ad._current_level >= 0 and any(
        value is not None and forward_ad.unpack_dual(value).tangent is not None for value in tensors
    ):
        raise NotImplementedError("loss_head has no forward-mode derivatives, but an input carries a tangent")


def refuse_batched(gradients: Sequence[Tensor]) -> None:
    """Torch would stop at an internal assertion."""
    if any(map(torch._C._functorch.is_legacy_batchedtensor, gradients)):
        raise NotImplementedError(
            "loss_head takes one upstream gradient at a time, so it has no is_grads_batched=True or vectorize=True. "
            "Loop over the gradients with retain_graph=True"
        )
