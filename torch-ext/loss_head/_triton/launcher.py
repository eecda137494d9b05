"""Launches kernels. Only this file and `compiling.py` rely on Triton's internals, and tests run both on each Triton.

Triton's own launch binds the arguments to names, reads its settings, builds a key from strings and compares each of the
kernel's constants, every time. That takes longer than the launch itself. So on NVIDIA's GPUs only the first launch
with each kind of arguments goes that way, and later ones call the compiled kernel that it returned.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from .compiling import is_compile_only, note_launch_time
from .intrinsics import INTERPRETED, NVIDIA

# Other backends specialise kernels on more than `_unpacker` looks at, such as the size of a tensor's storage on AMD.
_BINDS: bool = NVIDIA.value
_runtime = triton.knobs.runtime
# Which products fuse into sums varies between a kernel's variants, and their bits must not. Kernels call tl.fma.
_OPTIONS = {"enable_fp_fusion": False}
# This maps a kernel, a device and constants to the compiled variants. It holds no tensor, descriptor or stream.
_variants: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """This skips Triton's slow checks. Callers have asked `fits_descriptor`, and the driver checks too."""


def descriptor(matrix: Tensor, rows: int, cols: int, shape: tuple[int, int] | None = None) -> Descriptor:
    """Describes `matrix` to the copy engine, which will move tiles of `rows` by `cols`."""
    return Descriptor(matrix, shape or matrix.shape, matrix.stride(), [rows, cols])


def launch(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
    """`constants` are the kernel's last arguments and Triton's options.

    They are compared by identity, since Triton's own types are slow to hash. So each must be a small integer, a
    global or a cached value.
    """
    if is_compile_only.get():
        kernel.run(*args, grid=(programs,), warmup=True, **constants, **_OPTIONS)
        return
    hook = _runtime.launch_enter_hook  # A profiler's hook needs Triton's own launch. Later Tritons keep a list of them.
    if not _BINDS or getattr(hook, "calls", hook):
        _launch_by_triton(kernel, programs, args, constants)
        return
    active = driver.active
    device = active.get_current_device()
    key = kernel.fn, device, *constants, *map(id, constants.values())
    for unpack, run, function, metadata, _ in _variants.get(key, ()):
        if (values := unpack(*args)) is not None:
            run(programs, 1, 1, active.get_current_stream(device), function, metadata, None, None, None, *values)
            return
    if (compiled := _launch_by_triton(kernel, programs, args, constants)) is not None:
        unpack = _unpacker(kernel, args, constants)
        # The entry keeps `constants` alive, so that no other object can get one of their identities.
        variant = unpack, compiled.run, compiled.function, compiled.packed_metadata, (compiled, constants)
        _variants.setdefault(key, []).append(variant)


def _unpacker(kernel: Any, args: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
    """Writes a function that takes a launch's arguments and returns what the driver needs, with tensors as addresses.

    It returns None unless Triton would specialise the kernel for them as it did for `args`. A loop over the arguments
    would run three times as much Python as this straight line of tests.
    """
    lines: list[str] = []
    scope: dict[str, Any] = {}

    def require(expression: str, value: Any, comparison: str = "is not") -> None:
        known = f"known_{len(scope)}"
        scope[known] = value
        lines.append(f"if ({expression}) {comparison} {known}: return None")

    def visit(name: str, value: Any, specialised: bool) -> str:
        require(f"{name}.__class__", type(value))
        if isinstance(value, tuple):
            names = [f"{name}_{index}" for index in range(len(value))]
            lines.append(f"[{', '.join(names)}] = {name}")
            return f"({''.join(visit(*entry, True) + ', ' for entry in zip(names, value))})"
        if isinstance(value, Tensor):
            require(f"{name}.dtype", value.dtype)
            lines.append(f"{name} = {name}.data_ptr()")
            if specialised:
                require(f"not {name} & 15", value.data_ptr() % 16 == 0)
        elif isinstance(value, Descriptor):
            require(f"{name}.base.dtype, {name}.block_shape", (value.base.dtype, value.block_shape), "!=")
        elif isinstance(value, tl.constexpr):
            require(f"{name}.value", value.value, "!=")
        elif isinstance(value, int) and specialised:
            # Triton tells apart 1, multiples of 16, other integers, and those that need 64 bits.
            require(f"{name} == 1, not {name} & 15, {name} >> 31", (value == 1, value % 16 == 0, value >> 31), "!=")
        return name

    values, names = [], [f"argument_{index}" for index in range(len(args))]
    for name, value, parameter in zip(names, args, kernel.params):
        # An integer's width is part of its type, so only one with an annotation can go without a test.
        specialised = not parameter.do_not_specialize or (isinstance(value, int) and not parameter.annotation_type)
        values.append(visit(name, value, specialised) if specialised or not isinstance(value, int) else name)
    scope["last"] = [constants[name] for name in kernel.arg_names[len(args) :]]
    body = "\n    ".join([*lines, f"return {', '.join(values)}, *last"])
    exec(f"def unpack({', '.join(names)}):\n    {body}", scope)
    return scope["unpack"]


def _launch_by_triton(kernel: Any, programs: int, args: tuple[Any, ...], constants: dict[str, Any]) -> Any:
    """Returns the compiled kernel."""
    options, started = {**constants, **_OPTIONS}, time.perf_counter()
    try:
        return kernel[(programs,)](*args, **options)
    except TypeError:
        # Triton 3.6 cannot describe an epilogue to a compile hook, such as vLLM's, and raises before it launches.
        runtime = triton.knobs.runtime
        hooks = runtime.jit_cache_hook, runtime.jit_post_compile_hook
        if not any(hooks):
            raise
        runtime.jit_cache_hook = runtime.jit_post_compile_hook = None
        try:
            return kernel[(programs,)](*args, **options)
        finally:
            runtime.jit_cache_hook, runtime.jit_post_compile_hook = hooks
    finally:
        if not INTERPRETED:
            note_launch_time(time.perf_counter() - started)
