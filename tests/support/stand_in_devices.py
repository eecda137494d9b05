"""Stands in for several GPUs on a machine with none: "cpu:1" and "cpu:2" behave as separate devices.

torch accepts such names and then forgets their index. This mode remembers it for each storage, reports it as the
tensor's device, and refuses an operation on tensors of two devices, as CUDA does. Backward runs outside the mode.
"""

from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from loss_head_adapters._logits import Logits
from loss_head_adapters._logits.deferred import Deferred

HOST, FIRST, SECOND = torch.device("cpu"), torch.device("cpu", 1), torch.device("cpu", 2)
# These take tensors of two devices on real GPUs too, or only look at them.
MIXING = {"__set__", "copy_", "_has_compatible_shallow_copy_type", "backward", "grad"}


def device_of(tensor):
    if tensor.is_meta or isinstance(tensor, Deferred):  # A tensor with no memory keeps its device's index.
        return tensor.device
    return getattr(tensor.untyped_storage(), "stand_in_device", HOST)


def placed(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and not (tensor.is_meta or isinstance(tensor, Deferred)):
            tensor.untyped_storage().stand_in_device = device
    return result


class StandInDevices(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if Logits in types and torch._C._is_torch_function_enabled():  # Its own work must be inside the mode too.
            return NotImplemented
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in ("device", "is_cpu"):
                return device_of(args[0]) if attribute == "device" else device_of(args[0]) == HOST
        if name in MIXING or name == "__get__":
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self._moved(function, args, kwargs)
        if kwargs.get("device") is not None:
            return placed(function(*args, **kwargs), torch.device(kwargs["device"]))
        # A number on the host may join any tensor, and an index on the host may index any.
        counted = [tensor for tensor in tensors if device_of(tensor) != HOST or tensor.ndim]
        devices = {device_of(tensor) for tensor in counted}
        if name in ("__getitem__", "__setitem__") and device_of(args[0]) != HOST:
            devices.discard(HOST)
        if len(devices) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found {devices}")
        return placed(function(*args, **kwargs), devices.pop() if devices else HOST)

    def __enter__(self):
        """Torch leaves a mode while that handles a call, and so while deferred logits record it.

        Such logits cannot share memory that torch takes to be on another device.
        """

        def dispatch(cls, *args, record=Deferred.__torch_dispatch__.__func__, **kwargs):
            torch.overrides._push_mode(self)
            try:
                return record(cls, *args, **kwargs)
            finally:
                torch.overrides._pop_mode()

        self._recording = mock.patch.multiple(
            Deferred, __torch_dispatch__=classmethod(dispatch), _share_memory=mock.Mock()
        )
        self._recording.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._recording.stop()
        return super().__exit__(*error)

    def _moved(self, function, args, kwargs):
        source = target = device_of(args[0])
        for value in (*args[1:], *kwargs.values(), *[HOST] * (function.__name__ == "cpu")):
            if isinstance(value, (Tensor, torch.device, str)):
                target = device_of(value) if isinstance(value, Tensor) else torch.device(value)
        result = function(*args, **kwargs)
        return placed(result if target == source else result.clone(), target)
